// wgmma with 16-bit operands and float32 sums. Each warp makes its own 16 rows of the product.
//
// The sums are made at once, but until the wait any use of the registers or any write to the operands is a
// fault. So no correct program can tell that from a product that ends as late as it may.
#include "machine.h"

// One register of one warp. hopper.py puts a `watch` before each instruction that has such an operand.
typedef struct {
  u64 issued_at, touched_at;
  u32 columns;  // of the wgmma that has it for its sums; 0 if it is part of A
} Watch;

static Watch* watches;

void prepare_wgmma(void) {
  static size_t capacity;
  watches = grow_zeroed(watches, &capacity, (size_t)launch.warp_count * launch.kernel->rows * sizeof(Watch));
}

INLINE Watch* watch_of(const Warp* w, u32 row) { return &watches[w->index * launch.kernel->rows + row]; }

INLINE bool is_in_flight(const Warp* w, u64 issued_at) {
  return issued_at >= launch.block_started_at && issued_at >= w->seen.warps[w->index].multiplied;
}

INLINE void check_idle(Warp* w, const Watch* watch) {
  if (is_in_flight(w, watch->issued_at))
    fault(w, __builtin_ctz(w->on), "this touches %s of a wgmma in flight: commit it and wait for it first",
          watch->columns ? "an accumulator" : "an operand");
}

INSTRUCTION(watch, VARIADIC) {
  for (u32 i = 0; i < in->count; i++) {
    Watch* watch = watch_of(w, in->operand[i]);
    check_idle(w, watch);
    watch->touched_at = launch.now;
  }
}

// A move between PTX's registers only renames a value: ptxas gives both one register.
INSTRUCTION(watch_move, 2) {
  Watch *target = watch_of(w, in->operand[0]), *source = watch_of(w, in->operand[1]);
  if (!is_in_flight(w, source->issued_at)) check_idle(w, target);
  *target = *source;
}

INSTRUCTION(wgmma_fence, 0) {
  if (gather_warpgroup(w)) w->registers_fenced_at = ++launch.now;
}

INSTRUCTION(wgmma_commit_group, 0) {
  if (!gather_warpgroup(w)) return;
  memmove(w->committed_at + 1, w->committed_at, sizeof w->committed_at - sizeof(u64));
  w->committed_at[0] = ++launch.now;
}

// The immediate is how many of the newest groups may stay in flight.
INSTRUCTION(wgmma_wait_group, 0) {
  if (!gather_warpgroup(w)) return;
  u64 done = MAX(w->seen.warps[w->index].multiplied, w->committed_at[in->immediate]);
  w->seen.warps[w->index].multiplied = w->seen_by_informed.warps[w->index].multiplied = done;
}

void finish_wgmma(Warp* w) {
  if (!is_in_flight(w, w->multiplied_at)) return;
  w->pc = w->multiplied_pc;
  fault(w, 0, "the warp exits with a wgmma in flight");
}

static void take_register(Warp* w, u32 row, u32 columns) {
  Watch* watch = watch_of(w, row);
  if (watch->columns != columns) check_idle(w, watch);
  if (w->registers_fenced_at < launch.block_started_at || watch->touched_at >= w->registers_fenced_at)
    fault(w, 0,
          "a wgmma needs a wgmma.fence before the first of its kind, and after any use of its registers");
  watch->issued_at = launch.now;
  watch->columns = columns;
}

typedef struct {
  u32 start, leading, stride, swizzle_bytes;
  bool transposed;  // the rows, not the 16 items of K, are adjacent
} Matrix;

static Matrix described(Warp* w, const u32* descriptor, bool transposed) {
  static const u32 swizzles[] = {UNIT, 128, 64, 32};
  u64 bits = read_wide(descriptor, 0);
  for (u32 l = 1; l < LANES; l++)
    if (read_wide(descriptor, l) != bits) fault(w, l, "the lanes give wgmma different descriptors");
  if (bits >> 49 & 7) fault(w, 0, "cupysim lacks a descriptor's base offset");
  return (Matrix){(bits & 0x3fff) * UNIT, (bits >> 16 & 0x3fff) * UNIT, (bits >> 32 & 0x3fff) * UNIT,
                  swizzles[bits >> 62], transposed};
}

// Where the 8 x 8 matrix of the rows from 8 `group` on and the items from 8 `half` on begins. Its eight lines
// are a swizzle's width apart.
INLINE u32 core_matrix(const Matrix* m, u32 group, u32 half) {
  u32 across = m->swizzle_bytes / UNIT;
  if (across == 1) return m->start + group * m->stride + half * m->leading;
  if (!m->transposed) return m->start + group * m->stride + half * UNIT;
  return m->start + group % across * UNIT + group / across * m->leading + half * m->stride;
}

// Eight rows of 16 items.
static void read_rows(Warp* w, const Instruction* in, const Matrix* m, u32 group, f32 rows[8][16]) {
  for (u32 half = 0; half < 2; half++) {
    Row words;
    f32 items[2][LANES];
    u32 first = core_matrix(m, group, half);
    for (u32 line = 0; line < 8; line++)
      memcpy(words + 4 * line, read_by_wgmma(w, swizzled(first + line * m->swizzle_bytes, m->swizzle_bytes)),
             UNIT);
    for (u32 i = 0; i < 2; i++) widen(in, in->type, words, i, items[i]);
#pragma GCC unroll 64
    for (u32 i = 0; i < 64; i++) {
      f32 item = items[i % 2][i / 2];
      *(m->transposed ? &rows[i % 8][8 * half + i / 8] : &rows[i / 8][8 * half + i % 8]) = item;
    }
  }
}

enum { NEGATED = 1, TRANSPOSED_A = 2, TRANSPOSED_B = 4, A_IN_REGISTERS = 8 };

// Operands: whether to add to the sums, B's descriptor, and A's descriptor or four registers. The sums are
// the `count` rows listed from the immediate on, in mma's layout for each 8 columns. `outcomes` has the
// flags.
INSTRUCTION(wgmma, VARIADIC) {
  if (!gather_warpgroup(w)) return;
  const u32* sums = launch.kernel->row_lists + in->immediate;
  const u32 columns = 2 * in->count, flags = in->outcomes;
  const f32 sign = flags & NEGATED ? -1 : 1;
  w->multiplied_at = launch.now;
  w->multiplied_pc = w->pc;
  for (u32 i = 0; i < in->count; i++) take_register(w, sums[i], columns);

  f32 a_by_k[16][16], rows[8][16];
  if (flags & A_IN_REGISTERS) {
    for (u32 i = 0; i < 8; i++) {
      f32 items[LANES];
      take_register(w, in->operand[2 + i / 2], 0);
      widen(in, in->type, OPERAND(2 + i / 2), i % 2, items);
      for (u32 l = 0; l < LANES; l++)
        a_by_k[i / 4 * 8 + l % 4 * 2 + i % 2][i / 2 % 2 * 8 + l / 4] = sign * items[l];
    }
  } else {
    const Matrix a = described(w, OPERAND(2), flags & TRANSPOSED_A);
    for (u32 half = 0; half < 2; half++) {
      read_rows(w, in, &a, w->index % 4 * 2 + half, rows);
      for (u32 i = 0; i < 8 * 16; i++) a_by_k[i % 16][8 * half + i / 16] = sign * rows[i / 16][i % 16];
    }
  }

  const Matrix b = described(w, OPERAND(1), flags & TRANSPOSED_B);
  const bool adds = OPERAND(0)[0];
  for (u32 group = 0; group < columns / 8; group++) {
    f32 product[8][16];
    read_rows(w, in, &b, group, rows);
    for (u32 n = 0; n < 8; n++) {
#pragma omp simd
      for (u32 m = 0; m < 16; m++) {
        f32 sum = 0;
#pragma GCC unroll 16
        for (u32 k = 0; k < 16; k++) sum += a_by_k[k][m] * rows[n][k];
        product[n][m] = sum;
      }
    }
    for (u32 i = 0; i < 4; i++) {
      u32* d = w->rows[sums[4 * group + i]];
      EVERY_LANE(l)
        d[l] = canonical((adds ? as_f32(d[l]) : 0) + product[l % 4 * 2 + i % 2][i / 2 * 8 + l / 4]);
    }
  }
  launch.record.flops += 2 * 16 * columns * 16;
}
