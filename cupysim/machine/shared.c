// Shared memory: bounds, unwritten reads, races, bank conflicts and asynchronous copies.
//
// Each cell remembers its last write, and who has read it or used atomics on it. Two accesses by
// different threads race, unless both read, both are atomic, or a barrier or a warp sync that both took
// part in lies between them. The check does not depend on the order in which the warps happened to run.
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
  Visitors readers, atomics;
} Cell;

static u8* memory;
static Cell* cells;  // one per `shared_granule` bytes
static u32 granule_shift;

void prepare_shared(void) {
  static size_t memory_capacity, cells_capacity;
  size_t size = DYNAMIC_SHARED_START + launch.dynamic_shared_bytes, before = cells_capacity;
  granule_shift = __builtin_ctz(launch.kernel->shared_granule);
  memory = grow(memory, &memory_capacity, size);
  cells = grow(cells, &cells_capacity, (size >> granule_shift) * sizeof(Cell));
  // The clock never goes back, so what earlier blocks left in the cells is too old to matter.
  if (cells_capacity != before) memset(cells, 0, cells_capacity);
}

// Of `others` in the same warp, those whose doings at `time` are not ordered before what `lane` does now.
INLINE Lanes unordered_lanes(const Warp* w, u32 lane, Lanes others, u64 time) {
  if (time < w->synced_at) return 0;
  others &= ~(1u << lane);
  if (time < w->partly_synced_at)
    EACH_LANE(l, others) others &= ~((u32)(time < w->lane_synced_at[lane][l]) << l);
  return others;
}

INLINE void check_last_write(Warp* w, u32 lane, const Cell* cell, u32 address, Access access) {
  if (cell->written_at < launch.block_started_at) {
    if (access & READ)
      fault(w, lane, "shared %s at %#x: nothing has written this memory", verb(access), address);
  } else if (cell->in_flight) {
    fault(w, lane, "shared %s at %#x while a cp.async by thread %u is in flight there: wait for it first",
          verb(access), address, cell->writer);
  } else if (cell->written_at >= launch.barrier_at &&
             (cell->writer / LANES != w->index ||
              unordered_lanes(w, lane, 1u << cell->writer % LANES, cell->written_at))) {
    fault(w, lane,
          "race on shared memory at %#x: this %s follows a write by thread %u with no barrier between",
          address, verb(access), cell->writer);
  }
}

INLINE void check_visitors(Warp* w, u32 lane, const Visitors* those, Access theirs, u32 address,
                           Access access) {
  if (those->at >= launch.barrier_at &&
      (those->warp != w->index || unordered_lanes(w, lane, those->lanes, those->at)))
    fault(w, lane,
          "race on shared memory at %#x: this %s follows another thread's %s with no barrier between",
          address, verb(access), verb(theirs));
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

INLINE void access_cell(Warp* w, u32 lane, Cell* cell, u32 address, Access access) {
  check_last_write(w, lane, cell, address, access);
  if (access != READ) check_visitors(w, lane, &cell->readers, READ, address, access);
  if (access != ATOMIC) check_visitors(w, lane, &cell->atomics, ATOMIC, address, access);
  if (access & READ) {
    join(w, lane, access == READ ? &cell->readers : &cell->atomics);
  } else {
    cell->written_at = launch.now;
    cell->writer = w->index * LANES + lane;
    cell->in_flight = access == ASYNC_WRITE;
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

INLINE void access_cells(Warp* w, Lanes lanes, const u64 address[LANES], u32 width, Access access) {
  Cell* const all_cells = cells;
  const u32 shift = granule_shift;
  EACH_LANE(l, lanes) {
    Cell* cell = all_cells + ((u32)address[l] >> shift);
    for (const Cell* stop = cell + (width >> shift); cell < stop; cell++)
      access_cell(w, l, cell, address[l], access);
  }
}

void locate_shared(Warp* w, Lanes lanes, const u64 address[LANES], u32 width, Access access,
                   u8* host[LANES]) {
  const Kernel* kernel = launch.kernel;
  const u8* owned = kernel->shared_map;
  const u64 static_end = kernel->shared_map_bytes,
            dynamic_end = DYNAMIC_SHARED_START + launch.dynamic_shared_bytes;
  u8* const base = memory;
  EACH_LANE(l, lanes) {
    u64 at = (u32)address[l], end = at + width;
    if (at >= DYNAMIC_SHARED_START ? end > dynamic_end : end > static_end || !owned[at] || !owned[end - 1])
      fault(w, l,
            "shared %s of %u bytes at %#x out of bounds (the launch has %u static and %u dynamic bytes)",
            verb(access), width, (u32)at, kernel->static_shared_bytes, launch.dynamic_shared_bytes);
    host[l] = base + at;
  }
  if (state.tracing) count_bank_conflicts(lanes, address, width);
  if (kernel->trusted) return;
  // Reads far outnumber writes, and get a copy of the loop to themselves.
  access == READ ? access_cells(w, lanes, address, width, READ)
                 : access_cells(w, lanes, address, width, access);
}

INSTRUCTION(bar_warp_sync, 1) {
  const u32* members = OPERAND(0);
  if (!gather_members(w, members)) return;
  launch.now++;
  for (Lanes rest = w->on, group; rest; rest &= ~group) {
    group = members[__builtin_ctz(rest)] & w->on;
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
    *copy = (AsyncCopy){l, w->committed_groups[l], targets[l] - memory, in->count};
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

// Lands each lane's committed groups, except for its `spared` newest.
static void land_copies(Warp* w, u32 spared) {
  u32 kept = 0;
  for (const AsyncCopy* copy = w->copies; copy < w->copies + w->copy_count; copy++) {
    if (!w->enabled[copy->lane] || w->committed_groups[copy->lane] - copy->group <= spared) {
      w->copies[kept++] = *copy;
      continue;
    }
    memcpy(memory + copy->address, copy->data, copy->size);
    for (u32 i = copy->address >> granule_shift; i < (copy->address + copy->size) >> granule_shift; i++) {
      cells[i].written_at = launch.now;
      cells[i].in_flight = false;
    }
  }
  w->copy_count = kept;
}

INSTRUCTION(cp_async_wait_group, 1) { land_copies(w, OPERAND(0)[0]); }

INSTRUCTION(cp_async_wait_all, 0) {
  run_cp_async_commit_group(w, in);
  land_copies(w, 0);
}
