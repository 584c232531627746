// Who has seen what, in kernels whose warps meet at mbarriers and named barriers rather than all at once.
//
// Each warp has a vector clock. An arrival adds the warp's clock to the barrier's, and a wait that succeeds
// adds the barrier's to the warp's. Times never go back, so what earlier blocks left in a clock is harmless.
#include "machine.h"

void merge_clock(Clock* into, const Clock* from) {
  for (u32 i = 0; i < launch.warp_count; i++) {
    Seen* a = &into->warps[i];
    const Seen* b = &from->warps[i];
    a->all = MAX(a->all, b->all);
    a->lanes = (a->some > a->all ? a->lanes : 0) | (b->some > a->all ? b->lanes : 0);
    a->some = MAX(a->some, b->some);
    a->fenced = MAX(a->fenced, b->fenced);
    a->multiplied = MAX(a->multiplied, b->multiplied);
  }
  for (u32 i = 0; i < launch.mbarrier_count; i++) into->landed[i] = MAX(into->landed[i], from->landed[i]);
}

void publish(Warp* w, Lanes lanes, Clock* barrier) {
  u64 now = ++launch.now;
  merge_clock(barrier, lanes & w->informed ? &w->seen_by_informed : &w->seen);
  Seen* own = &barrier->warps[w->index];
  // A lane speaks for the others only as far as their last sync.
  own->all = MAX(own->all, lanes == w->present ? now : w->synced_at);
  own->lanes = (own->some > own->all ? own->lanes : 0) | lanes;
  own->some = now;
}

void learn(Warp* w, Lanes lanes, const Clock* barrier) {
  if (lanes == w->present) {
    merge_clock(&w->seen, barrier);
  } else {
    if (!w->informed) w->seen_by_informed = w->seen;
    w->informed |= lanes;
  }
  if (w->informed) merge_clock(&w->seen_by_informed, barrier);
}

void share_within_warp(Warp* w, Lanes lanes) {
  if (lanes & w->informed) w->informed |= lanes;
  if (w->informed != w->present) return;
  merge_clock(&w->seen, &w->seen_by_informed);
  w->informed = 0;
}

void share_within_block(void) {
  for (Warp* w = warps; w < warps + launch.warp_count; w++) {
    share_within_warp(w, w->present);
    merge_clock(&warps[0].seen, &w->seen);
  }
  for (Warp* w = warps + 1; w < warps + launch.warp_count; w++) merge_clock(&w->seen, &warps[0].seen);
}

// It covers the ordinary writes that the warp has made or seen, so it may stand on either side of a barrier.
INSTRUCTION(fence_proxy_async, 0) {
  const Clock* known = clock_of(w, __builtin_ctz(w->on));
  u64 now = ++launch.now;
  for (u32 i = 0; i < launch.warp_count; i++) {
    u64 fenced = i == w->index ? now : MAX(launch.barrier_at, known->warps[i].some);
    w->seen.warps[i].fenced = w->seen_by_informed.warps[i].fenced = MAX(fenced, known->warps[i].fenced);
  }
}
