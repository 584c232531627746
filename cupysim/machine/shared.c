// Shared memory: bounds, unwritten reads, races, bank conflicts and asynchronous copies.
//
// Each cell remembers its last write, and who has read it or used atomics on it. Two accesses by
// different threads race, unless both read, both are atomic, or a barrier or a warp sync that both took
// part in lies between them. The check does not depend on the order in which the warps happened to run.
// In an asynchronous kernel, a chain of mbarriers and named barriers orders them too (order.c).
#include "machine.h"

enum { SEVERAL_WARPS = 0xff, BANKS = 32 };

// Threads whose accesses do not conflict with each other.
typedef struct {
  u64 at;  // of the latest
  Lanes lanes;
  u32 warp;
} Visitors;

typedef struct {
  u64 written_at;
  u32 writer;
  bool in_flight;  // the write is a cp.async that has not been waited for
  u8 mbarrier;     // that announced the write, if it was such a copy
  Visitors readers, atomics;
} Cell;

static u8* memory;
static Cell* cells;        // one per `shared_granule` bytes
static Visitors* by_warp;  // in an asynchronous kernel: each cell's readers and atomics, for each warp
static u32 granule_shift;

void prepare_shared(void) {
  static size_t memory_capacity, cells_capacity, by_warp_capacity;
  size_t size = (launch.kernel->dynamic_shared_start + launch.dynamic_shared_bytes) / UNIT * UNIT + UNIT;
  granule_shift = __builtin_ctz(launch.kernel->shared_granule);
  size_t count = size >> granule_shift;
  memory = grow(memory, &memory_capacity, size);
  cells = grow_zeroed(cells, &cells_capacity, count * sizeof(Cell));
  if (!launch.kernel->asynchronous) return;
  by_warp = grow_zeroed(by_warp, &by_warp_capacity, 2 * count * launch.warp_count * sizeof(Visitors));
  prepare_async_proxy(size);
}

INLINE Visitors* visitors_by_warp(const Cell* cell, Access access) {
  return by_warp + (2 * (cell - cells) + (access == ATOMIC)) * launch.warp_count;
}

// Of `others` in the same warp, those whose doings at `time` are not ordered before what `lane` does now.
INLINE Lanes unordered_lanes(const Warp* w, u32 lane, Lanes others, u64 time) {
  if (time < w->synced_at) return 0;
  others &= ~(1u << lane);
  if (time < w->partly_synced_at)
    EACH_LANE(l, others) others &= ~((u32)(time < w->lane_synced_at[lane][l]) << l);
  return others;
}

// Whether what the `lanes` of a warp did at `time` is ordered before what `lane` does now.
INLINE bool is_ordered(const Warp* w, u32 lane, u32 warp, Lanes lanes, u64 time, bool asynchronous) {
  if (time < launch.barrier_at || (warp == w->index && !unordered_lanes(w, lane, lanes, time))) return true;
  if (!asynchronous) return false;
  const Seen* seen = &clock_of(w, lane)->warps[warp];
  return time < seen->all || (time < seen->some && !(lanes & ~seen->lanes));
}

// `copied` says that a bulk copy has written the cell.
INLINE void check_last_write(Warp* w, u32 lane, const Cell* cell, u32 address, Access access, bool copied,
                             bool asynchronous) {
  if (cell->written_at < launch.block_started_at) {
    if (access & READ && !copied)
      fault(w, lane, "shared %s at %#x: nothing has written this memory", verb(access), address);
  } else if (cell->in_flight || (asynchronous && cell->mbarrier != NO_MBARRIER &&
                                 cell->written_at >= clock_of(w, lane)->landed[cell->mbarrier])) {
    fault(w, lane, "shared %s at %#x while a cp.async by thread %u is in flight there: wait for it first",
          verb(access), address, cell->writer);
  } else if (!(asynchronous && cell->mbarrier != NO_MBARRIER) &&
             !is_ordered(w, lane, cell->writer / LANES, 1u << cell->writer % LANES, cell->written_at,
                         asynchronous)) {
    fault(w, lane,
          "race on shared memory at %#x: this %s follows a write by thread %u with no barrier between",
          address, verb(access), cell->writer);
  }
}

INLINE void check_visitors(Warp* w, u32 lane, const Cell* cell, Access theirs, u32 address, Access access,
                           bool asynchronous) {
  const Visitors* those = theirs == READ ? &cell->readers : &cell->atomics;
  if (those->at < launch.barrier_at) return;
  if (asynchronous) those = visitors_by_warp(cell, theirs);
  for (const Visitors* end = those + (asynchronous ? launch.warp_count : 1); those < end; those++) {
    if (!is_ordered(w, lane, those->warp, those->lanes, those->at, asynchronous))
      fault(w, lane,
            "race on shared memory at %#x: this %s follows another thread's %s with no barrier between",
            address, verb(access), verb(theirs));
  }
}

INLINE void join(const Warp* w, u32 lane, Visitors* those) {
  if (those->at < launch.barrier_at) {
    those->warp = w->index;
    those->lanes = 1u << lane;
  } else if (those->warp == w->index) {
    those->lanes = unordered_lanes(w, lane, those->lanes, those->at) | 1u << lane;
  } else {
    those->warp = SEVERAL_WARPS;
  }
  those->at = launch.now;
}

INLINE void check_cell(Warp* w, u32 lane, const Cell* cell, u32 address, Access access, bool copied,
                       bool asynchronous) {
  check_last_write(w, lane, cell, address, access, copied, asynchronous);
  if (access != READ) check_visitors(w, lane, cell, READ, address, access, asynchronous);
  if (access != ATOMIC) check_visitors(w, lane, cell, ATOMIC, address, access, asynchronous);
}

INLINE void access_cell(Warp* w, u32 lane, Cell* cell, u32 address, Access access, bool asynchronous) {
  bool copied = asynchronous && check_ordinary_access(w, lane, (cell - cells) << granule_shift, access);
  check_cell(w, lane, cell, address, access, copied, asynchronous);
  if (access & READ) {
    join(w, lane, access == READ ? &cell->readers : &cell->atomics);
    if (asynchronous) join(w, lane, visitors_by_warp(cell, access) + w->index);
  } else {
    cell->written_at = launch.now;
    cell->writer = w->index * LANES + lane;
    cell->in_flight = access == ASYNC_WRITE;
    cell->mbarrier = NO_MBARRIER;
  }
}

// Checks a bulk copy's write to a unit, or a wgmma's read, against the threads' own accesses.
void check_against_threads(Warp* w, u32 lane, u32 address, Access access, bool copied) {
  for (const Cell* cell = cells + (address >> granule_shift);
       cell < cells + ((address + UNIT) >> granule_shift); cell++) {
    check_cell(w, lane, cell, address, access, copied, true);
    if (cell->written_at >=
        MAX(launch.block_started_at, clock_of(w, lane)->warps[cell->writer / LANES].fenced))
      fault(w, lane, "a %s at %#x follows a write by thread %u with no fence.proxy.async between",
            access == READ ? "wgmma's read" : "bulk copy", address, cell->writer);
  }
}

// A wavefront moves 128 bytes, a word per bank. So 64-bit accesses are served by half-warps and 128-bit
// ones by quarter-warps, and each further word that such a group wants from one bank costs another.
static void count_bank_conflicts(Lanes lanes, const u64 address[LANES], u32 width) {
  u32 unit = MAX(width, 4), group = 4 * BANKS / unit;
  for (u32 first = 0; first < LANES; first += group) {
    u32 wanted[BANKS][LANES], wavefronts = 1;
    u8 depth[BANKS] = {0};
    EACH_LANE(l, lanes & ALL_LANES >> (LANES - group) << first) {
      u32 index = (u32)address[l] / unit, bank = index % group, i = 0;
      while (i < depth[bank] && wanted[bank][i] != index) i++;
      if (i == depth[bank]) wanted[bank][depth[bank]++] = index;
      wavefronts = MAX(wavefronts, depth[bank]);
    }
    launch.record.bank_conflicts += wavefronts - 1;
  }
}

INLINE void access_cells(Warp* w, Lanes lanes, const u64 address[LANES], u32 width, Access access,
                         bool asynchronous) {
  Cell* const all_cells = cells;
  const u32 shift = granule_shift;
  EACH_LANE(l, lanes) {
    Cell* cell = all_cells + ((u32)address[l] >> shift);
    for (const Cell* stop = cell + (width >> shift); cell < stop; cell++)
      access_cell(w, l, cell, address[l], access, asynchronous);
  }
}

INLINE u8* within_bounds(Warp* w, u32 lane, u64 at, u32 width, Access access) {
  const Kernel* kernel = launch.kernel;
  const u8* owned = kernel->shared_map;
  const u64 end = at + width, start = kernel->dynamic_shared_start;
  if (at >= start ? end > start + launch.dynamic_shared_bytes
                  : end > kernel->shared_map_bytes || !owned[at] || !owned[end - 1])
    fault(w, lane,
          "shared %s of %u bytes at %#x out of bounds (the launch has %u static and %u dynamic bytes)",
          verb(access), width, (u32)at, kernel->static_shared_bytes, launch.dynamic_shared_bytes);
  return memory + at;
}

u8* shared_bytes_at(Warp* w, u32 lane, u32 address, u32 width, Access access) {
  return within_bounds(w, lane, address, width, access);
}

void locate_shared(Warp* w, Lanes lanes, const u64 address[LANES], u32 width, Access access,
                   u8* host[LANES]) {
  EACH_LANE(l, lanes) host[l] = within_bounds(w, l, (u32)address[l], width, access);
  if (state.tracing) count_bank_conflicts(lanes, address, width);
  if (launch.kernel->trusted) return;
  if (launch.kernel->asynchronous) return access_cells(w, lanes, address, width, access, true);
  // Reads far outnumber writes, and get a copy of the loop to themselves.
  access == READ ? access_cells(w, lanes, address, width, READ, false)
                 : access_cells(w, lanes, address, width, access, false);
}

INSTRUCTION(bar_warp_sync, 1) {
  const u32* members = OPERAND(0);
  if (!gather_members(w, members)) return;
  launch.now++;
  for (Lanes rest = w->on, group; rest; rest &= ~group) {
    group = members[__builtin_ctz(rest)] & w->on;
    share_within_warp(w, group);
    if (group == w->present) {
      w->synced_at = launch.now;
      return;
    }
    // Each member learns what any of them had seen, so order carries across a chain of syncs.
    u64 seen[LANES] = {0};
    EACH_LANE(member, group)
      EVERY_LANE(l) seen[l] = MAX(seen[l], w->lane_synced_at[member][l]);
    EACH_LANE(member, group) seen[member] = launch.now;
    EACH_LANE(member, group) memcpy(w->lane_synced_at[member], seen, sizeof seen);
    w->partly_synced_at = launch.now;
  }
}

// Operands: shared address, global address, bytes to read (the rest is zero-filled). The data is held
// back until its wait, and any access to the destination before then faults.
INSTRUCTION(cp_async, VARIADIC) {
  u64 sources[LANES];
  u8* targets[LANES];
  Lanes reading = 0;
  locate(w, SHARED, w->on, OPERAND(0), in->immediate, in->count, ASYNC_WRITE, targets);
  if (w->copy_count + LANES > w->copy_capacity)
    w->copies = realloc(w->copies, (w->copy_capacity = 2 * w->copy_capacity + LANES) * sizeof(AsyncCopy));
  EACH_LANE(l, w->on) {
    AsyncCopy* copy = &w->copies[w->copy_count++];
    *copy = (AsyncCopy){l, w->committed_groups[l], targets[l] - memory, in->count, NO_MBARRIER};
    u32 size = OPERAND(2)[l];
    if (!size) continue;
    sources[l] = read_wide(OPERAND(1), l);
    if (size > copy->size) fault(w, l, "cp.async of %u bytes is told to read %u", copy->size, size);
    if (sources[l] % copy->size)
      fault(w, l, "misaligned read of %u bytes at %p", copy->size, (void*)sources[l]);
    check_global(w, l, sources[l], size, READ);
    memcpy(copy->data, (void*)sources[l], size);
    reading |= 1u << l;
  }
  if (state.tracing && reading) count_request(reading, sources, in->count, READ);
}

INSTRUCTION(cp_async_commit_group, 0) {
  EVERY_LANE(l) w->committed_groups[l] += w->enabled[l] & 1;
}

static void land(const AsyncCopy* copy, u32 mbarrier) {
  memcpy(memory + copy->address, copy->data, copy->size);
  for (u32 i = copy->address >> granule_shift; i < (copy->address + copy->size) >> granule_shift; i++) {
    cells[i].written_at = launch.now;
    cells[i].in_flight = false;
    cells[i].mbarrier = mbarrier;
  }
}

void assign_copies(Warp* w, Lanes lanes, u32 mbarrier) {
  for (AsyncCopy* copy = w->copies; copy < w->copies + w->copy_count; copy++)
    if (lanes >> copy->lane & 1 && copy->mbarrier == NO_MBARRIER) copy->mbarrier = mbarrier;
}

void land_assigned_copies(u32 mbarrier) {
  for (Warp* w = warps; w < warps + launch.warp_count; w++) {
    u32 kept = 0;
    for (const AsyncCopy* copy = w->copies; copy < w->copies + w->copy_count; copy++) {
      if (copy->mbarrier == mbarrier) {
        land(copy, mbarrier);
      } else {
        w->copies[kept++] = *copy;
      }
    }
    w->copy_count = kept;
  }
}

// Lands each lane's committed groups, except for its `spared` newest.
static void land_copies(Warp* w, u32 spared) {
  u32 kept = 0;
  for (const AsyncCopy* copy = w->copies; copy < w->copies + w->copy_count; copy++) {
    if (!w->enabled[copy->lane] || w->committed_groups[copy->lane] - copy->group <= spared) {
      w->copies[kept++] = *copy;
    } else {
      land(copy, NO_MBARRIER);
    }
  }
  w->copy_count = kept;
}

INSTRUCTION(cp_async_wait_group, 1) { land_copies(w, OPERAND(0)[0]); }

INSTRUCTION(cp_async_wait_all, 0) {
  run_cp_async_commit_group(w, in);
  land_copies(w, 0);
}
