// bar.sync and bar.arrive with a thread count: barriers for some of a block's warps.
#include "machine.h"

enum { NAMED_BARRIERS = 16 };

typedef struct {
  u32 threads;           // that it waits for
  u32 arrived, waiting;  // a bit for each warp
  u32 last_pc;
  Clock clock;
} NamedBarrier;

static NamedBarrier barriers[NAMED_BARRIERS];

void reset_named_barriers(void) {
  for (NamedBarrier* b = barriers; b < barriers + NAMED_BARRIERS; b++) b->arrived = b->waiting = 0;
}

// Operands: the barrier's number, and the threads that it waits for.
static void arrive(Warp* w, const Instruction* in, bool waits) {
  if (!gather_whole_warp(w)) return;
  u32 number = OPERAND(0)[0], threads = OPERAND(1)[0];
  if (number >= NAMED_BARRIERS) fault(w, 0, "there is no barrier %u: a block has 16", number);
  if (!threads || threads % LANES || threads > launch.warp_count * LANES)
    fault(w, 0, "barrier %u is to wait for %u threads, which are not whole warps of this block", number,
          threads);
  NamedBarrier* b = &barriers[number];
  if (b->arrived && b->threads != threads)
    fault(w, 0, "barrier %u is told to wait for both %u and %u threads", number, b->threads, threads);
  if (b->arrived >> w->index & 1)
    fault(w, 0, "this warp arrives at barrier %u again, before the others have come once", number);
  if (!b->arrived) b->clock = (Clock){0};
  b->threads = threads;
  b->arrived |= 1u << w->index;
  b->last_pc = w->pc;
  w->synced_at = ++launch.now;
  share_within_warp(w, w->present);
  publish(w, w->present, &b->clock);
  launch.events++;
  if (waits) {
    b->waiting |= 1u << w->index;
    set_wait(w, "barrier %u, for %u threads", number, threads);
    park(w, w->active, w->pc, &w->at_named_barrier);
  }
  if (__builtin_popcount(b->arrived) * LANES < threads) return;
  EACH_LANE(i, b->waiting) {
    learn(&warps[i], warps[i].present, &b->clock);
    warps[i].ready |= warps[i].at_named_barrier;
    warps[i].at_named_barrier = 0;
  }
  b->arrived = b->waiting = 0;
}

INSTRUCTION(bar_sync_named, 2) { arrive(w, in, true); }
INSTRUCTION(bar_arrive_named, 2) { arrive(w, in, false); }

void finish_named_barriers(void) {
  for (const NamedBarrier* b = barriers; b < barriers + NAMED_BARRIERS; b++) {
    if (!b->arrived) continue;
    Warp* w = &warps[__builtin_ctz(b->arrived)];
    w->pc = b->last_pc;
    fault(w, 0, "the block exits while barrier %u has %u of its %u threads", (u32)(b - barriers),
          __builtin_popcount(b->arrived) * LANES, b->threads);
  }
}
