// mbarrier: phases, arrivals and byte counts, and the landing of the copies that report to one.
//
// Copies land as late as they may: when no warp can go on, and a thread waits for a phase that lacks
// nothing else. A wait that fails lets the other warps run.
#include "machine.h"

enum { MAX_COUNT = (1 << 20) - 1 };

typedef struct {
  bool valid, polled;
  bool observed;  // whether a wait has seen the last phase end
  u32 address, count, pending, phase;
  u32 deferred;          // of the pending arrivals, those that cp.async will make
  s64 expected, copied;  // bytes in this phase
  u32 copier, copier_pc;
  u64 initialised_at;
  Clock arrived, completed;
} Mbarrier;

static Mbarrier mbarriers[MBARRIERS];

// With READ, the access also checks that the thread has seen the init.
static u32 address_of(Warp* w, const Instruction* in, u32 operand, u32 lane, Access access) {
  u8* host[LANES];
  u64 address = read_wide(OPERAND(operand), lane) + in->immediate;
  if (in->space == GENERIC && address >> WINDOW_SHIFT != SHARED)
    fault(w, lane, "an mbarrier outside shared memory");
  locate(w, SHARED, 1u << lane, OPERAND(operand), in->immediate, 8, access, host);
  return address;
}

static Mbarrier* at_address(u32 address) {
  for (Mbarrier* b = mbarriers; b < mbarriers + launch.mbarrier_count; b++)
    if (b->address == address) return b;
  return NULL;
}

static Mbarrier* find(Warp* w, const Instruction* in, u32 operand, u32 lane) {
  u32 address = OPERAND(operand)[lane] + in->immediate;
  Mbarrier* b = at_address(address);
  if (!b || !b->valid) fault(w, lane, "no mbarrier has been initialised at %#x", address);
  if (b->initialised_at >= launch.barrier_at) address_of(w, in, operand, lane, READ);
  return b;
}

// The lanes among `lanes` that agree with the first of them on an operand. Most often that is all of them.
static Lanes alike(const u32* row, Lanes lanes) {
  Row same;
  u32 first = row[__builtin_ctz(lanes)];
  EVERY_LANE(l) same[l] = row[l] == first;
  return nonzero_lanes(same) & lanes;
}

static _Noreturn void blame_copier(const Mbarrier* b, const char* problem) {
  Warp* w = &warps[b->copier / LANES];
  w->pc = b->copier_pc;
  fault(w, b->copier % LANES, "%s: the mbarrier at %#x expects %ld bytes, and its bulk copies bring %ld",
        problem, b->address, b->expected, b->copied);
}

static void complete(Mbarrier* b) {
  b->phase++;
  b->pending = b->count;
  b->expected = b->copied = 0;
  b->observed = false;
  b->completed = b->arrived;
  b->completed.landed[b - mbarriers] = ++launch.now;
}

static void check_observed(Warp* w, u32 lane, const Mbarrier* b) {
  if (!b->observed)
    fault(w, lane, "an arrival at the mbarrier at %#x, though no wait has seen its phase %u end", b->address,
          b->phase - 1);
}

// Operands: the address, and the arrivals of a phase.
INSTRUCTION(mbarrier_init, 2) {
  EACH_LANE(l, w->on) {
    u32 address = address_of(w, in, 0, l, WRITE), count = OPERAND(1)[l];
    if (!count || count > MAX_COUNT) fault(w, l, "an mbarrier cannot count %u arrivals", count);
    Mbarrier* b = at_address(address);
    if (!b && launch.mbarrier_count == MBARRIERS) fault(w, l, "cupysim lacks room for over 64 mbarriers");
    b = b ?: &mbarriers[launch.mbarrier_count++];
    *b = (Mbarrier){.valid = true, .observed = true, .address = address, .count = count, .pending = count};
    b->initialised_at = launch.now;
  }
}

INSTRUCTION(mbarrier_inval, 1) {
  EACH_LANE(l, w->on) {
    Mbarrier* b = find(w, in, 0, l);
    if (b->copied) blame_copier(b, "an mbarrier is given up with copies in flight");
    b->valid = false;
  }
}

// Operands: the address, and bytes.
INSTRUCTION(mbarrier_expect_tx, 2) {
  EACH_LANE(l, w->on) {
    Mbarrier* b = find(w, in, 0, l);
    b->expected += OPERAND(1)[l];
    if (b->expected > MAX_COUNT) fault(w, l, "an mbarrier cannot expect %ld bytes", b->expected);
  }
}

// Operands: the address, the state that names the phase, and the arrivals of each lane.
INSTRUCTION(mbarrier_arrive, 3) {
  for (Lanes rest = w->on, lanes; rest; rest &= ~lanes) {
    lanes = alike(OPERAND(0), rest);
    Mbarrier* b = find(w, in, 0, __builtin_ctz(lanes));
    EACH_LANE(l, lanes) {
      u32 count = OPERAND(2)[l];
      check_observed(w, l, b);
      if (count > b->pending - b->deferred)
        fault(w, l, "more arrivals at the mbarrier at %#x than the %u of a phase", b->address, b->count);
      b->pending -= count;
      OPERAND(1)[l] = b->phase;
      OPERAND(1)[LANES + l] = 0;
    }
    publish(w, lanes, &b->arrived);
    launch.events++;
    if (b->pending || b->expected) continue;
    if (b->copied) blame_copier(b, "a wrong byte count");
    complete(b);
  }
}

// Operands: the address, the result, and a parity or a state.
INSTRUCTION(mbarrier_wait, 3) {
  Lanes failed = 0;
  for (Lanes rest = w->on, lanes; rest; rest &= ~lanes) {
    lanes = alike(OPERAND(2), alike(OPERAND(0), rest));
    u32 first = __builtin_ctz(lanes), parity = OPERAND(2)[first] & 1;
    Mbarrier* b = find(w, in, 0, first);
    bool ended = parity != b->phase % 2;
    EACH_LANE(l, lanes) OPERAND(1)[l] = ended;
    if (ended) {
      b->observed = true;
      learn(w, lanes, &b->completed);
    } else {
      b->polled = true;
      failed |= lanes;
      set_wait(w, "phase %u of the mbarrier at %#x, which lacks %u of %u arrivals and %u of %u bytes",
               b->phase, b->address, b->pending - b->deferred, b->count, (u32)MAX(b->expected - b->copied, 0),
               (u32)b->expected);
    }
  }
  if (failed) park(w, failed, w->pc, &w->polling);
}

static void note_copier(const Warp* w, u32 lane, Mbarrier* b) {
  b->copier = w->index * LANES + lane;
  b->copier_pc = w->pc;
}

// Operands: the address, and by how much the pending count rises to make room for this arrival.
INSTRUCTION(cp_async_mbarrier_arrive, 2) {
  for (Lanes rest = w->on, lanes; rest; rest &= ~lanes) {
    lanes = alike(OPERAND(0), rest);
    u32 first = __builtin_ctz(lanes), count = __builtin_popcount(lanes);
    Mbarrier* b = find(w, in, 0, first);
    check_observed(w, first, b);
    b->pending += count * OPERAND(1)[first];
    b->deferred += count;
    if (b->deferred > b->pending)
      fault(w, first, "more arrivals at the mbarrier at %#x than the %u of a phase", b->address, b->count);
    note_copier(w, first, b);
    assign_copies(w, lanes, b - mbarriers);
    launch.events++;
  }
}

u32 report_bulk_copy(Warp* w, const Instruction* in, u32 operand, u32 lane, u32 bytes) {
  Mbarrier* b = find(w, in, operand, lane);
  b->copied += bytes;
  note_copier(w, lane, b);
  launch.events++;
  return b - mbarriers;
}

bool land_awaited_copies(void) {
  for (Mbarrier* b = mbarriers; b < mbarriers + launch.mbarrier_count; b++) {
    if (!b->valid || !b->polled || b->pending != b->deferred || b->copied < b->expected) continue;
    if (b->copied > b->expected) blame_copier(b, "a wrong byte count");
    if (b->deferred) land_assigned_copies(b - mbarriers);
    b->deferred = 0;
    b->polled = false;
    complete(b);
    return true;
  }
  return false;
}

void finish_mbarriers(void) {
  for (const Mbarrier* b = mbarriers; b < mbarriers + launch.mbarrier_count; b++)
    if (b->copied || b->deferred) blame_copier(b, "the block exits with copies in flight");
}
