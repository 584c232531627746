// Shared memory as bulk copies and wgmma reach it: in units of 16 bytes, and not in program order.
//
// A copy's write is over for those who have seen its mbarrier's phase end. A wgmma's read is over for those
// who have seen its warp's wait. An ordinary write reaches either only through fence.proxy.async.
#include "machine.h"

typedef struct {
  u64 copied_at;   // when the last bulk copy to it started
  u64 touched_at;  // of the last ordinary access since then
  u32 mbarrier;    // to which that copy reports
} Unit;

static Unit* units;
static u64* multiplied_at;  // for each unit and warp: when its last wgmma that reads the unit started

void prepare_async_proxy(u32 bytes) {
  static size_t units_capacity, times_capacity;
  units = grow_zeroed(units, &units_capacity, bytes / UNIT * sizeof(Unit));
  multiplied_at = grow_zeroed(multiplied_at, &times_capacity, bytes / UNIT * launch.warp_count * sizeof(u64));
}

// Whether a bulk copy has written the unit.
INLINE bool check_copy(Warp* w, u32 lane, const Clock* seen, const Unit* unit, u32 address,
                       const char* what) {
  if (unit->copied_at < launch.block_started_at) return false;
  if (unit->copied_at >= seen->landed[unit->mbarrier])
    fault(w, lane, "%s at %#x while a bulk copy may be in flight there: wait for its mbarrier first", what,
          address);
  return true;
}

INLINE void check_products(Warp* w, u32 lane, u32 address, const char* what) {
  const u64* times = multiplied_at + address / UNIT * launch.warp_count;
  const Clock* seen = clock_of(w, lane);
  for (u32 i = 0; i < launch.warp_count; i++) {
    if (times[i] >= launch.block_started_at && times[i] >= seen->warps[i].multiplied)
      fault(w, lane, "%s at %#x while a wgmma of warp %u may still read it", what, address, i);
  }
}

bool check_ordinary_access(Warp* w, u32 lane, u32 address, Access access) {
  Unit* unit = &units[address / UNIT];
  unit->touched_at = launch.now;
  if (access & WRITE) check_products(w, lane, address, "shared write");
  return check_copy(w, lane, clock_of(w, lane), unit, address,
                    access & WRITE ? "shared write" : "shared read");
}

u8* write_by_copy(Warp* w, u32 lane, u32 address, u32 mbarrier) {
  u8* host = shared_bytes_at(w, lane, address, UNIT, WRITE);
  Unit* unit = &units[address / UNIT];
  check_copy(w, lane, clock_of(w, lane), unit, address, "a bulk copy");
  check_products(w, lane, address, "a bulk copy");
  if (unit->touched_at >= launch.block_started_at) check_against_threads(w, lane, address, WRITE, true);
  *unit = (Unit){launch.now, 0, mbarrier};
  return host;
}

const u8* read_by_wgmma(Warp* w, u32 address) {
  const u8* host = shared_bytes_at(w, 0, address, UNIT, READ);
  const Unit* unit = &units[address / UNIT];
  bool copied = check_copy(w, 0, &w->seen, unit, address, "a wgmma reads");
  if (!copied || unit->touched_at >= launch.block_started_at)
    check_against_threads(w, 0, address, READ, copied);
  multiplied_at[address / UNIT * launch.warp_count + w->index] = launch.now;
  return host;
}
