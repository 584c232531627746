// Runs a grid: block after block, and within a block each warp until it ends or has to wait.
//
// When a warp diverges, the lanes with the lowest program counter run first and the rest are parked.
// flow.py orders the code so that this reunites them where their paths join, as a card does.
#include <fenv.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

#include "machine.h"

Launch launch;

enum { MAX_LOOP_TURNS = 1 << 28 };  // per block; summing 2^32 elements in one block takes half as many

enum { MAX_IDLE_ROUNDS = 4096 };  // in which threads only poll; a kernel may well peek a few times

Warp warps[WARPS];
static u32 loop_turns;
static jmp_buf on_fault;
static char message[4096];

void fault(const Warp* w, u32 lane, const char* format, ...) {
  char cause[2560];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(cause, sizeof cause, format, arguments);
  va_end(arguments);

  u32 line = launch.kernel->code[w->pc - 1].line, thread = w->index * LANES + lane;
  const char* text = launch.kernel->source;
  for (u32 i = 1; i < line; i++) text = strchr(text, '\n') + 1;
  text += strspn(text, " \t");
  snprintf(message, sizeof message,
           "%s\n  kernel %.800s, block (%u, %u, %u), thread (%u, %u, %u)\n  PTX line %u: %.*s", cause,
           launch.kernel->name, launch.block_index[0], launch.block_index[1], launch.block_index[2],
           launch.thread_index[0][thread], launch.thread_index[1][thread], launch.thread_index[2][thread],
           line, (int)MIN(strcspn(text, "\n"), 300), text);
  longjmp(on_fault, 1);
}

// Scratch memory that is kept between launches. Growing it drops its contents.
void* grow(void* buffer, size_t* capacity, size_t bytes) {
  if (buffer && bytes <= *capacity) return buffer;
  free(buffer);
  *capacity = (bytes / 4096 + 1) * 4096;
  buffer = aligned_alloc(4096, *capacity);
  if (!buffer) abort();
  return buffer;
}

// For tables of times. The clock never goes back, so what earlier launches left there is too old to matter.
void* grow_zeroed(void* buffer, size_t* capacity, size_t bytes) {
  if (buffer && bytes <= *capacity) return buffer;
  free(buffer);
  *capacity = bytes + 1;
  buffer = calloc(*capacity, 1);
  if (!buffer) abort();
  return buffer;
}

INLINE void enable(Warp* w, Lanes lanes) {
  w->on = lanes;
  EVERY_LANE(l) w->enabled[l] = -(lanes >> l & 1);
}

INLINE Lanes parked_at(const Warp* w, u32 pc) {
  Row here;
  EVERY_LANE(l) here[l] = w->parked_pc[l] == pc;
  return nonzero_lanes(here);
}

INLINE u32 lowest_pc(const Warp* w, Lanes lanes) {
  u32 lowest = UINT32_MAX;
  for (u32 l = 0; l < LANES; l++) lowest = MIN(lowest, w->parked_pc[l] | ((lanes >> l & 1) - 1));
  return lowest;
}

// Moves active lanes to one of the parked sets, and has the scheduler choose again.
void park(Warp* w, Lanes lanes, u32 pc, Lanes* set) {
  EVERY_LANE(l) w->parked_pc[l] = lanes >> l & 1 ? pc : w->parked_pc[l];
  *set |= lanes;
  w->active &= ~lanes;
  w->stop = 0;
}

static void run_guarded_or_rounded(Warp* w, const Instruction* in) {
  static const int modes[] = {
      [NEAREST] = FE_TONEAREST, [TO_ZERO] = FE_TOWARDZERO, [DOWN] = FE_DOWNWARD, [UP] = FE_UPWARD};
  Lanes on = w->active;
  if (in->guard) on &= nonzero_lanes(w->rows[in->guard]) ^ (in->flags & GUARD_NEGATED ? ALL_LANES : 0);
  if (!on) return;
  bool partial = on != w->active;
  if (partial) enable(w, on);
  if (in->rounding) fesetround(modes[in->rounding]);
  in->run(w, in);
  if (in->rounding) fesetround(FE_TONEAREST);
  if (partial) enable(w, w->active);
}

static void run_warp(Warp* w) {
  const Instruction* code = launch.kernel->code;
  w->ready |= w->polling;
  w->polling = 0;
  while (w->ready) {
    w->pc = lowest_pc(w, w->ready);
    w->active = w->ready & parked_at(w, w->pc);
    w->ready &= ~w->active;
    w->stop = lowest_pc(w, w->ready);
    enable(w, w->active);
    while (w->pc < w->stop) {
      const Instruction* in = &code[w->pc++];
      if (in->guard | in->rounding) {
        run_guarded_or_rounded(w, in);
      } else {
        in->run(w, in);
      }
    }
    if (w->active) park(w, w->active, w->pc, &w->ready);
  }
  if (w->waiting && !w->polling) {
    u32 lane = __builtin_ctz(w->waiting);
    w->pc = w->parked_pc[lane] + 1;
    fault(w, lane, "a warp-wide instruction that only lanes 0x%08x reach, though its mask names others",
          w->waiting & parked_at(w, w->pc - 1));
  }
}

// Begins every instruction that has a member mask. Lanes whose partners are elsewhere wait for them;
// the result says whether any lanes are left to go ahead.
bool gather_members(Warp* w, const u32* members) {
  u32 pc = w->pc - 1;
  Lanes arrived = w->waiting ? w->active | (w->waiting & parked_at(w, pc)) : w->active;
  Row lacking, named;
  EVERY_LANE(l) {
    lacking[l] = members[l] & w->present & ~arrived;
    named[l] = members[l] >> l & 1;
  }
  Lanes strangers = arrived & ~nonzero_lanes(named), early = arrived & nonzero_lanes(lacking);
  if (strangers) {
    u32 lane = __builtin_ctz(strangers);
    fault(w, lane, "lane %u runs a warp-wide instruction whose mask 0x%08x leaves it out", lane,
          members[lane]);
  }
  w->waiting &= ~arrived;
  w->active = arrived;
  if (early) park(w, early, pc, &w->waiting);
  if (w->on != w->active) enable(w, w->active);
  return w->active;
}

bool gather_whole_warp(Warp* w) {
  if (w->present != ALL_LANES)
    fault(w, 0, "an instruction for whole warps in a warp of fewer than 32 threads");
  Row everyone;
  EVERY_LANE(l) everyone[l] = ALL_LANES;
  return gather_members(w, everyone);
}

INSTRUCTION(bra, VARIADIC) {
  if (in->immediate < w->pc && ++loop_turns > MAX_LOOP_TURNS)
    fault(w, __builtin_ctz(w->on), "an endless loop: the block has gone round %d times", MAX_LOOP_TURNS);
  if (w->on == w->active) {
    w->pc = in->immediate;
  } else {
    park(w, w->on, in->immediate, &w->ready);
  }
}

INSTRUCTION(exit, 0) {
  w->active &= ~w->on;
  w->stop = 0;
}

INSTRUCTION(trap, 0) { fault(w, __builtin_ctz(w->on), "the kernel trapped or failed an assertion"); }

// The reducing barriers have the operands (result, barrier number, predicate).
INSTRUCTION(bar_sync, 1) { park(w, w->active, w->pc, &w->at_barrier); }
INSTRUCTION(bar_red_popc_u32, 3) { run_bar_sync(w, in); }
INSTRUCTION(bar_red_and_pred, 3) { run_bar_sync(w, in); }
INSTRUCTION(bar_red_or_pred, 3) { run_bar_sync(w, in); }

static void reduce_at_barrier(const Instruction* in) {
  u32 votes = 0, threads = 0;
  for (Warp* w = warps; w < warps + launch.warp_count; w++) {
    votes += __builtin_popcount(nonzero_lanes(OPERAND(2)) & w->present);
    threads += __builtin_popcount(w->present);
  }
  u32 result = votes;
  if (in->run == ptx_bar_red_and_pred.run) result = votes == threads;
  if (in->run == ptx_bar_red_or_pred.run) result = votes > 0;
  for (Warp* w = warps; w < warps + launch.warp_count; w++)
    EVERY_LANE(l) OPERAND(0)[l] = result;
}

// Called when no warp can run. Returns false if that is because the block has finished.
static bool release_barrier(void) {
  const Warp* first = warps;
  while (first < warps + launch.warp_count && !first->at_barrier) first++;
  if (first == warps + launch.warp_count) return false;

  u32 pc = first->parked_pc[__builtin_ctz(first->at_barrier)];
  for (Warp* w = warps; w < warps + launch.warp_count; w++) {
    Lanes expected = launch.kernel->trusted ? w->at_barrier : w->present;
    Lanes absent = expected & ~(w->at_barrier & parked_at(w, pc));
    if (absent) {
      u32 lane = __builtin_ctz(absent);
      w->pc = pc;
      fault(w, lane, "a barrier that not all threads reach: this one %s",
            w->at_barrier >> lane & 1 ? "waits at another barrier" : "has exited");
    }
    w->ready = expected;
    w->at_barrier = 0;
  }
  const Instruction* barrier = &launch.kernel->code[pc - 1];
  if (barrier->run != ptx_bar_sync.run) reduce_at_barrier(barrier);
  if (launch.kernel->asynchronous) share_within_block();
  launch.barrier_at = ++launch.now;
  return true;
}

static void run_warps(void) {
  for (u32 i = 0; i < launch.warp_count; i++)
    run_warp(&warps[state.reversed ? launch.warp_count - 1 - i : i]);
}

static Warp* first_blocked_warp(void) {
  for (Warp* w = warps; w < warps + launch.warp_count; w++)
    if (w->polling | w->at_named_barrier) return w;
  return NULL;
}

// Neighbours that do the same share a line.
static _Noreturn void report_deadlock(Warp* blamed) {
  char report[2048] = "", states[WARPS + 1][192] = {0};
  for (const Warp* w = warps; w < warps + launch.warp_count; w++) {
    char* text = states[w->index];
    const u32* n = w->wait_figures;
    if (w->polling | w->at_named_barrier) {
      text += sprintf(text, "at PTX line %u, for ", launch.kernel->code[w->wait_pc - 1].line);
      sprintf(text, w->wait_format, n[0], n[1], n[2], n[3], n[4], n[5]);
    } else {
      strcpy(text, w->at_barrier ? "at the whole block's barrier" : "exited");
    }
  }
  for (u32 first = 0, last = 0; last < launch.warp_count; last++) {
    if (!strcmp(states[last], states[last + 1])) continue;
    size_t used = strlen(report);
    snprintf(report + used, sizeof report - used, "\n    warps %u to %u: %s", first, last, states[last]);
    first = last + 1;
  }
  blamed->pc = blamed->wait_pc;
  fault(blamed, __builtin_ctz(blamed->polling | blamed->at_named_barrier), "a deadlock:%s", report);
}

static void run_asynchronous_block(void) {
  launch.mbarrier_count = 0;
  reset_named_barriers();
  reset_warpgroups();
  for (u32 idle = 0;;) {
    u64 events = launch.events;
    run_warps();
    Warp* blocked = first_blocked_warp();
    if (launch.events != events || (blocked ? land_awaited_copies() : release_barrier())) {
      idle = 0;
    } else if (!blocked) {
      break;
    } else if (++idle == MAX_IDLE_ROUNDS) {
      report_deadlock(blocked);
    }
  }
  finish_mbarriers();
  finish_named_barriers();
  for (Warp* w = warps; w < warps + launch.warp_count; w++) {
    finish_warpgroup(w);
    finish_wgmma(w);
  }
}

static void run_block(void) {
  launch.block_started_at = launch.barrier_at = ++launch.now;
  loop_turns = 0;
  for (Warp* w = warps; w < warps + launch.warp_count; w++) {
    w->ready = w->present;
    w->waiting = w->at_barrier = w->polling = w->at_named_barrier = w->informed = w->copy_count = 0;
    EVERY_LANE(l) w->parked_pc[l] = w->committed_groups[l] = 0;
    if (launch.kernel->local_bytes) memset(w->local, POISON, LANES * launch.kernel->local_bytes);
  }
  if (launch.kernel->asynchronous) return run_asynchronous_block();
  do {
    run_warps();
  } while (release_barrier());
}

static void prepare_warps(void) {
  static Row* rows;
  static u8* local;
  static size_t rows_capacity, local_capacity;
  const Kernel* kernel = launch.kernel;
  const u64* block = launch.record.block;

  u32 threads = 0;
  for (u32 z = 0; z < block[2]; z++)
    for (u32 y = 0; y < block[1]; y++)
      for (u32 x = 0; x < block[0]; x++, threads++) {
        launch.thread_index[0][threads] = x;
        launch.thread_index[1][threads] = y;
        launch.thread_index[2][threads] = z;
      }
  launch.warp_count = (threads + LANES - 1) / LANES;

  // Without a barrier each warp runs to its end, so all can use one register file, which stays in cache.
  size_t files = kernel->has_barrier ? launch.warp_count : 1, frame = (size_t)LANES * kernel->local_bytes;
  rows = grow(rows, &rows_capacity, files * kernel->rows * sizeof(Row));
  local = grow(local, &local_capacity, launch.warp_count * frame);
  for (u32 i = 0; i < launch.warp_count; i++) {
    Warp* w = &warps[i];
    w->index = i;
    w->present = ALL_LANES >> (LANES - MIN(LANES, threads - i * LANES));
    w->rows = rows + i % files * kernel->rows;
    w->local = local + i * frame;
    if (i >= files) continue;
    for (const Constant* c = kernel->constants; c < kernel->constants + kernel->constant_count; c++) {
      EVERY_LANE(l) w->rows[c->row][l] = c->value;
      EVERY_LANE(l) w->rows[c->row + 1][l] = c->value >> 32;
    }
  }
}

const char* run_grid(void) {
  if (setjmp(on_fault)) {
    fesetround(FE_TONEAREST);
    return message;
  }
  prepare_warps();
  prepare_shared();
  if (launch.kernel->asynchronous) prepare_wgmma();
  const u64* grid = launch.record.grid;
  u64 blocks = grid[0] * grid[1] * grid[2];
  for (u64 i = 0; i < blocks; i++) {
    u64 block = state.reversed ? blocks - 1 - i : i;
    launch.block_index[0] = block % grid[0];
    launch.block_index[1] = block / grid[0] % grid[1];
    launch.block_index[2] = block / grid[0] / grid[1];
    run_block();
  }
  return NULL;
}

#define SPECIAL_REGISTER(name, value)         \
  INSTRUCTION(read_##name, 1) {               \
    u32* d = OPERAND(0);                      \
    size_t first_thread = w->index * LANES;   \
    (void)first_thread;                       \
    EVERY_LANE(l) write_lane(w, d, l, value); \
  }
#define SPECIAL_VECTOR(name, values, suffix)   \
  SPECIAL_REGISTER(name##_x, values[0] suffix) \
  SPECIAL_REGISTER(name##_y, values[1] suffix) \
  SPECIAL_REGISTER(name##_z, values[2] suffix)

SPECIAL_VECTOR(tid, launch.thread_index, [first_thread + l])
SPECIAL_VECTOR(ntid, launch.record.block, )
SPECIAL_VECTOR(ctaid, launch.block_index, )
SPECIAL_VECTOR(nctaid, launch.record.grid, )
SPECIAL_REGISTER(laneid, l)
SPECIAL_REGISTER(warpid, w->index)
SPECIAL_REGISTER(lanemask_eq, 1u << l)
SPECIAL_REGISTER(lanemask_lt, (1u << l) - 1)
SPECIAL_REGISTER(lanemask_le, (2u << l) - 1)
SPECIAL_REGISTER(lanemask_gt, -(2u << l))
SPECIAL_REGISTER(lanemask_ge, -(1u << l))
SPECIAL_REGISTER(dynamic_smem_size, launch.dynamic_shared_bytes)
