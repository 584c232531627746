// Warpgroups, which are four warps that run wgmma's instructions alike, and their registers (setmaxnreg).
#include "machine.h"

static u32 free_registers;  // for each lane

void reset_warpgroups(void) {
  free_registers = 0;
  for (Warp* w = warps; w < warps + launch.warp_count; w++) {
    w->registers = launch.kernel->entry_registers;
    w->group_trace = 0;
  }
}

bool gather_warpgroup(Warp* w) {
  if (w->index / 4 * 4 + 4 > launch.warp_count) fault(w, 0, "a warpgroup of fewer than four warps");
  if (!gather_whole_warp(w)) return false;
  w->group_trace = w->group_trace * 1000003 + w->pc;
  w->group_pc = w->pc;
  return true;
}

void finish_warpgroup(Warp* w) {
  Warp* first = &warps[w->index / 4 * 4];
  if (w->group_trace == first->group_trace) return;
  Warp* blamed = w->group_trace ? w : first;
  blamed->pc = blamed->group_pc;
  fault(blamed, 0, "warps %u and %u are of one warpgroup, but ran different wgmma or setmaxnreg instructions",
        first->index, w->index);
}

// The immediate is the new count. What a warp gives up goes to a pool of its block's own.
INSTRUCTION(setmaxnreg_dec, 0) {
  if (!gather_warpgroup(w)) return;
  if (in->immediate > w->registers)
    fault(w, 0, "setmaxnreg.dec to %ld registers, but the warp has %u", in->immediate, w->registers);
  free_registers += w->registers - in->immediate;
  w->registers = in->immediate;
  launch.events++;
}

INSTRUCTION(setmaxnreg_inc, 0) {
  if (in->immediate < w->registers)
    fault(w, 0, "setmaxnreg.inc to %ld registers, but the warp has %u", in->immediate, w->registers);
  u32 wanted = in->immediate - w->registers;
  if (wanted > free_registers) {
    set_wait(w, "%u more registers a thread, which is more than the block has: %u are free", wanted,
             free_registers);
    return park(w, w->active, w->pc - 1, &w->polling);
  }
  if (!gather_warpgroup(w)) return;
  free_registers -= wanted;
  w->registers = in->immediate;
}
