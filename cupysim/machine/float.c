// Floating-point instructions, one row each: name, number of inputs, types, value.
// The scheduler has already set the processor's rounding mode for .rz, .rm and .rp.
#include <float.h>

#include "lanewise.h"

// A number beats NaN, and +0 beats -0.
#define NEGATIVE(a) (copysign(1, a) < 0)
#define MINIMUM(a, b) (a < b || b != b || (a == b && NEGATIVE(a)) ? a : b)
#define MAXIMUM(a, b) (a > b || b != b || (a == b && NEGATIVE(b)) ? a : b)

// The product of two 16-bit floats is exact as a double; the sum's error, if any, goes into its last bit.
INLINE f32 fma_to_odd(f64 a, f64 b, f64 c) {
  f64 product = a * b, sum = product + c, part = sum - product;
  f64 error = (product - (sum - part)) + (c - part);
  return round_to_odd(fabs(error) > 0 ? sum + copysign(sum * 0x1p-52, error) : sum);
}

// Within 1e-11 of 2^a. libm's does not vectorise, and every softmax and activation leans on it.
INLINE f64 power_of_two(f32 a) {
  f64 x = a < -200 ? -200 : a > 200 ? 200 : a, shifted = x + (0x1.8p52 + 1023);
  f64 r = (x - (shifted - (0x1.8p52 + 1023))) * M_LN2, series = 1.0 / 362880;
  static const f64 factorials[] = {40320, 5040, 720, 120, 24, 6, 2, 1, 1};
#pragma GCC unroll 9
  for (u32 i = 0; i < 9; i++) series = series * r + 1 / factorials[i];
  return series * as_f64(as_u64(shifted) << 52);
}

// Moves `exact` by up to `bound`, and as near to that as float32 allows, to a side that a hash of the
// value picks. Results that the manual fixes (0, 1, infinities, NaN) are left alone.
static f32 perturb(f64 exact, f64 bound) {
  f32 rounded = exact;
  if (!isnormal(rounded) || fabs(exact) == 1) return rounded;
  f32 moved = as_u64(exact) * 0x9e3779b97f4a7c15 >> 63 ? exact + bound : exact - bound;
  return fabs(moved - exact) > bound ? nextafterf(moved, rounded) : moved;
}

static f64 ulp(f32 x) { return as_f32(as_u32(x) & 0x7f800000) * 0x1p-23; }

// `bound` is the manual's greatest error, in terms of the operands and the exact result `y`.
#define APPROXIMATE(name, inputs, exact, bound)                                     \
  TYPED(name##_exact, inputs, f32, exact)                                                                             \
  TYPED(name##_perturbed, inputs, f32, ({ f64 y = exact; perturb(y, bound); }))                                                                             \
  INSTRUCTION(name##_f32, inputs + 1) {                                             \
    (state.perturbed ? run_##name##_perturbed_f32 : run_##name##_exact_f32)(w, in); \
  }

// The double-precision seeds read and write only the upper word.
INLINE f64 upper_word(f64 a) {
  return as_f64(a != a ? 0x7fffffffull << 32 : as_u64(a) & (fabs(a) < DBL_MIN ? 1ull << 63 : ~0ull << 32));
}

EVERY_FLOAT(add, 2, a + b)
EVERY_FLOAT(sub, 2, a - b)
EVERY_FLOAT(mul, 2, a * b)
EVERY_FLOAT(neg, 1, -a)
EVERY_FLOAT(abs, 1, fabs(a))
EVERY_FLOAT(min, 2, MINIMUM(a, b))
EVERY_FLOAT(max, 2, MAXIMUM(a, b))
EVERY_FLOAT(min_NaN, 2, a != a || b != b ? NAN : MINIMUM(a, b))
EVERY_FLOAT(max_NaN, 2, a != a || b != b ? NAN : MAXIMUM(a, b))
TYPED(fma, 3, f32, fmaf(a, b, c))
TYPED(fma, 3, f64, fma(a, b, c))
HALF(fma, 3, fma_to_odd(a, b, c))
ALIAS(mad_f32, fma_f32, 4)
ALIAS(mad_f64, fma_f64, 4)
REAL(div, 2, a / b)
REAL(rcp, 1, 1 / a)
REAL(sqrt, 1, sqrt(a))
MIXED(copysign_f32, 2, u32, u32, u32, u32, (a & 1u << 31) | (b & ~(1u << 31)))
TYPED(copysign, 2, f64, copysign(b, a))

APPROXIMATE(div_approx, 2, fabsf(b) > 0x1p126f ? a * copysignf(0, b) : (f64)a / b, 2 * ulp(y))
APPROXIMATE(div_full, 2, (f64)a / b, 2 * ulp(y))
APPROXIMATE(rcp_approx, 1, 1.0 / a, ulp(y))
APPROXIMATE(sqrt_approx, 1, sqrt(a), 0x1p-23 * y)
APPROXIMATE(rsqrt_approx, 1, 1 / sqrt(a), exp2(-22.9) * y)
APPROXIMATE(ex2_approx, 1, power_of_two(a), 2.5 * ulp(y))  // 2 from the correctly rounded result
APPROXIMATE(lg2_approx, 1, log2(a), 0x1p-22 * fmax(1, fabs(y)))
APPROXIMATE(sin_approx, 1, sin(a), exp2(fabs(a) <= 2 * M_PI ? -20.5 : -14.7))
APPROXIMATE(cos_approx, 1, cos(a), exp2(fabs(a) <= 2 * M_PI ? -20.5 : -14.7))
APPROXIMATE(tanh_approx, 1, tanh(a), 0x1p-11 * fabs(y))
HALF(ex2_approx, 1, power_of_two(a))
HALF(tanh_approx, 1, tanh(a))
TYPED(rcp_approx, 1, f64, upper_word(1 / upper_word(a)))
TYPED(rsqrt_approx, 1, f64, in->flags & FTZ ? upper_word(1 / sqrt(upper_word(a))) : 1 / sqrt(a))

#define TEST(name, ...) \
  MIXED(testp_##name##_f32, 1, pred, f32, f32, f32, __VA_ARGS__)                 \
  MIXED(testp_##name##_f64, 1, pred, f64, f64, f64, __VA_ARGS__)
TEST(finite, fabs(a) < INFINITY)
TEST(infinite, fabs(a) == INFINITY)
TEST(number, a == a)
TEST(notanumber, a != a)
TEST(normal, a == 0 || isnormal(a))
TEST(subnormal, fpclassify(a) == FP_SUBNORMAL)

COMPARISON(f32)
COMPARISON(f64)

INSTRUCTION(compare_half, 3) {
  Row result = {0};
  bool pair = in->flags & PAIR;
  for (u32 half = 0; half <= pair; half++) {
    f32 a[LANES], b[LANES];
    widen(in, in->type, OPERAND(1), half, a);
    widen(in, in->type, OPERAND(2), half, b);
    u32 truth = in->immediate & (pair ? 0xffffu << 16 * half : ~0u), outcomes = in->outcomes;
    EVERY_LANE(l) result[l] |= OUTCOME(a[l], b[l]) & outcomes ? truth : 0;
  }
  u32* d = OPERAND(0);
  EVERY_LANE(l) write_lane(w, d, l, result[l]);
}
