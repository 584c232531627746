// Turns one C expression in the operands `a`, `b`, `c` and `e` into an instruction for a whole warp.
// Disabled lanes compute too, on junk, and their results are dropped: an expression must never trap.
#pragma once

#include "machine.h"

typedef u32 pred;

#define ACCESSORS(T, read, write)                                          \
  INLINE T get_##T(const u32* row, u32 l, u32 subnormals) { return read; } \
  INLINE void put_##T(const Warp* w, u32* row, u32 l, T x, u32 subnormals) { write; }

ACCESSORS(pred, row[l] != 0, write_lane(w, row, l, x))
ACCESSORS(u16, row[l], write_lane(w, row, l, x))
ACCESSORS(s16, row[l], write_lane(w, row, l, x))
ACCESSORS(u32, row[l], write_lane(w, row, l, x))
ACCESSORS(s32, row[l], write_lane(w, row, l, x))
ACCESSORS(u64, read_wide(row, l), write_wide(w, row, l, x))
ACCESSORS(s64, read_wide(row, l), write_wide(w, row, l, x))
ACCESSORS(f32, as_f32(flush(row[l], subnormals)), write_lane(w, row, l, flush(canonical(x), subnormals)))
ACCESSORS(f64, as_f64(read_wide(row, l)), write_wide(w, row, l, as_u64(x)))

// The general form: D is the result's type; A, B and C are the operands'. `e` is always a u32.
#define MIXED(name, inputs, D, A, B, C, ...)                                                   \
  INSTRUCTION(name, inputs + 1) {                                                              \
    enum { BITS = 8 * sizeof(A) };                                                             \
    const u32 *ra = OPERAND(1), *rb = OPERAND(2), *rc = OPERAND(3), *re = OPERAND(4);          \
    const u32 subnormals = subnormal_mask(in), outcomes = in->outcomes, truth = in->immediate; \
    u32* rd = OPERAND(0);                                                                      \
    EVERY_LANE(l) {                                                                            \
      A a = get_##A(ra, l, subnormals);                                                        \
      B b = get_##B(rb, l, subnormals);                                                        \
      C c = get_##C(rc, l, subnormals);                                                        \
      u32 e = re[l];                                                                           \
      put_##D(w, rd, l, __VA_ARGS__, subnormals);                                              \
    }                                                                                          \
  }

// Result and operands of one type.
#define TYPED(name, inputs, T, ...) MIXED(name##_##T, inputs, T, T, T, T, __VA_ARGS__)

#define SIGNED(name, inputs, ...) \
  TYPED(name, inputs, s16, __VA_ARGS__)                           \
  TYPED(name, inputs, s32, __VA_ARGS__)                           \
  TYPED(name, inputs, s64, __VA_ARGS__)

// Also serves the untyped .b16, .b32 and .b64.
#define UNSIGNED(name, inputs, ...) \
  TYPED(name, inputs, u16, __VA_ARGS__)                             \
  TYPED(name, inputs, u32, __VA_ARGS__)                             \
  TYPED(name, inputs, u64, __VA_ARGS__)

// A 64-bit result as its `low` and `high` words, from the operands' (`a` and `a1`, `b` and `b1`, `c` and
// `c1`). Address arithmetic is much of what kernels do, and this is faster than assembling 64-bit values.
#define WORDS(name, inputs, low, high)                                                                 \
  INSTRUCTION(name, inputs + 1) {                                                                      \
    const u32 *ra = OPERAND(1), *rb = OPERAND(2), *rc = OPERAND(3);                                    \
    u32* rd = OPERAND(0);                                                                              \
    EVERY_LANE(l) {                                                                                    \
      u32 a = ra[l], a1 = ra[LANES + l], b = rb[l], b1 = rb[LANES + l], c = rc[l], c1 = rc[LANES + l]; \
      write_lane(w, rd, l, low);                                                                       \
      write_lane(w, rd + LANES, l, high);                                                              \
    }                                                                                                  \
  }

// For operations whose bits do not depend on the sign. `low` serves 16 and 32 bits too.
#define WRAPPING(name, inputs, low, high)   \
  TYPED(name, inputs, u32, low)                                     \
  WORDS(name##_u64, inputs, low, high)                                     \
  ALIAS(name##_u16, name##_u32, inputs + 1) \
  ALIAS(name##_s16, name##_u32, inputs + 1) \
  ALIAS(name##_s32, name##_u32, inputs + 1) \
  ALIAS(name##_s64, name##_u64, inputs + 1)

// Serves f16, bf16 and their packed pairs: computes in float32 and rounds once more.
#define HALF(name, inputs, ...)                                                         \
  INSTRUCTION(name##_half, inputs + 1) {                                                \
    Row result;                                                                         \
    for (u32 half = 0; half <= !!(in->flags & PAIR); half++) {                          \
      f32 x[3][LANES], y[LANES];                                                        \
      for (u32 i = 0; i < inputs; i++) widen(in, in->type, OPERAND(1 + i), half, x[i]); \
      EVERY_LANE(l) {                                                                   \
        f32 a = x[0][l], b = x[1 % inputs][l], c = x[2 % inputs][l];                    \
        y[l] = __VA_ARGS__;                                                             \
      }                                                                                 \
      narrow(in, y, half, result);                                                      \
    }                                                                                   \
    u32* rd = OPERAND(0);                                                               \
    EVERY_LANE(l) write_lane(w, rd, l, result[l]);                                      \
  }

#define REAL(name, inputs, ...) \
  TYPED(name, inputs, f32, __VA_ARGS__)                         \
  TYPED(name, inputs, f64, __VA_ARGS__)

#define EVERY_FLOAT(name, inputs, ...) \
  REAL(name, inputs, __VA_ARGS__)      \
  HALF(name, inputs, __VA_ARGS__)

// A comparison has one of four outcomes; `lt`, `geu`, `nan` and the rest are sets of them.
enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
#define OUTCOME(a, b) (a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED)
#define COMPARISON(T) MIXED(compare_##T, 2, u32, T, T, T, OUTCOME(a, b) & outcomes ? truth : 0)
