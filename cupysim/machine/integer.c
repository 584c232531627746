// Integer, logic and bit instructions, one row each: name, number of inputs, types, value.
#include "lanewise.h"

INLINE u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
#pragma GCC unroll 4
  for (u32 i = 0; i < 4; i++) {
    u32 selector = selectors >> 4 * i, byte = (selector & 4 ? high : low) >> 8 * (selector & 3) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

INLINE u32 apply_truth_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
#pragma GCC unroll 8
  for (u32 i = 0; i < 8; i++)
    result |= -(table >> i & 1) & (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return result;
}

INLINE u64 low_bits(u32 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }
INLINE u32 low_bits32(u32 count) { return count >= 32 ? ~0u : (1u << count) - 1; }

static u64 extract_unsigned(u64 a, u8 start, u8 length) {
  return start > 63 ? 0 : a >> start & low_bits(length);
}

static s64 extract_signed(s64 a, u8 start, u8 length) {
  u32 unused = 64 - MIN(length, 64);
  return length ? (s64)((u64)(a >> MIN(start, 63)) << unused) >> unused : 0;
}

static u64 reverse_bits(u64 a) {
  u64 result = 0;
  for (u32 i = 0; i < 64; i++) result |= (a >> i & 1) << (63 - i);
  return result;
}

INLINE s32 top_bit(u64 a) { return a ? 63 - __builtin_clzll(a) : -1; }

WRAPPING(mov, 1, a, a1)
WRAPPING(add, 2, a + b, a1 + b1 + (a + b < a))
WRAPPING(sub, 2, a - b, a1 - b1 - (a < b))
WRAPPING(neg, 1, -a, -a1 - (a != 0))
WRAPPING(mul_lo, 2, a * b, a * b1 + a1 * b + ((u64)a * b >> 32))
WRAPPING(mad_lo, 3, a * b + c, a * b1 + a1 * b + c1 + (((u64)a * b + c) >> 32))
WRAPPING(and, 2, a & b, a1 & b1)
WRAPPING(or, 2, a | b, a1 | b1)
WRAPPING(xor, 2, a ^ b, a1 ^ b1)
WRAPPING(not, 1, ~a, ~a1)

TYPED(mov, 1, pred, a)
TYPED(and, 2, pred, a & b)
TYPED(or, 2, pred, a | b)
TYPED(xor, 2, pred, a ^ b)
TYPED(not, 1, pred, !a)
MIXED(selp_u32, 3, u32, u32, u32, pred, c ? a : b)
WORDS(selp_u64, 3, c ? a : b, c ? a1 : b1)

SIGNED(abs, 1, a < 0 ? -a : a)
SIGNED(min, 2, MIN(a, b))
SIGNED(max, 2, MAX(a, b))
UNSIGNED(min, 2, MIN(a, b))
UNSIGNED(max, 2, MAX(a, b))
UNSIGNED(cnot, 1, !a)
TYPED(add_sat, 2, s32, MAX(INT32_MIN, MIN(INT32_MAX, (s64)a + b)))
TYPED(sub_sat, 2, s32, MAX(INT32_MIN, MIN(INT32_MAX, (s64)a - b)))

// The manual leaves division by zero unspecified. Up to 32 bits a quotient of doubles is exact, and
// vectorises.
#define QUOTIENT(a, b) (BITS == 64 ? a / b : (__typeof__(a))((f64)a / b))
SIGNED(div, 2, b == 0 ? -1 : b == -1 ? -a : QUOTIENT(a, b))
SIGNED(rem, 2, b == 0 ? -1 : b == -1 ? 0 : a - QUOTIENT(a, b) * b)
UNSIGNED(div, 2, b == 0 ? -1 : QUOTIENT(a, b))
UNSIGNED(rem, 2, b == 0 ? -1 : a - QUOTIENT(a, b) * b)

#define HIGH_PRODUCTS(T, Wide) \
  TYPED(mul_hi, 2, T, (Wide)a * b >> BITS)                        \
  TYPED(mad_hi, 3, T, ((Wide)a * b >> BITS) + c)
#define WIDE_PRODUCTS(T, Wide) \
  HIGH_PRODUCTS(T, Wide)       \
  MIXED(mul_wide_##T, 2, Wide, T, T, T, (Wide)a * b)                        \
  MIXED(mad_wide_##T, 3, Wide, T, T, Wide, (Wide)a * b + c)
WIDE_PRODUCTS(u16, u32)
WIDE_PRODUCTS(s16, s32)
WIDE_PRODUCTS(u32, u64)
WIDE_PRODUCTS(s32, s64)
HIGH_PRODUCTS(u64, unsigned __int128)
HIGH_PRODUCTS(s64, __int128)
TYPED(mul24_lo, 2, u32, (a & 0xffffff) * (b & 0xffffff))
TYPED(mul24_lo, 2, s32, (a << 8 >> 8) * (b << 8 >> 8))

// lower.py builds add.cc, subc, madc and the rest from these; `c` is the incoming carry.
#define CARRIES(T) \
  MIXED(addc_##T, 3, T, T, T, pred, a + b + c)            \
  MIXED(subc_##T, 3, T, T, T, pred, a - b - c)            \
  MIXED(addc_carry_##T, 3, pred, T, T, pred, c ? a + b + 1 <= a : a + b < a)            \
  MIXED(subc_carry_##T, 3, pred, T, T, pred, c ? a <= b : a < b)
CARRIES(u32)
CARRIES(u64)

#define SHIFTS(U, S) \
  MIXED(shl_##U, 2, U, U, u32, U, b < BITS ? a << b : 0)              \
  MIXED(shr_##U, 2, U, U, u32, U, b < BITS ? a >> b : 0)              \
  MIXED(shr_##S, 2, S, S, u32, S, a >> MIN(b, BITS - 1))
SHIFTS(u16, s16)
SHIFTS(u32, s32)
// A negative count is a huge one, and shifts everything out.
INLINE u32 left(u32 a, u32 count) { return count < 32 ? a << count : 0; }
INLINE u32 right(u32 a, u32 count) { return count < 32 ? a >> count : 0; }
WORDS(shl_u64, 2, left(a, b), b < 64 ? left(a1, b) | right(a, 32 - b) | left(a, b - 32) : 0)
WORDS(shr_u64, 2, b < 64 ? right(a, b) | left(a1, 32 - b) | right(a1, b - 32) : 0, right(a1, b))
WORDS(shr_s64, 2, b < 32 ? a >> b | left(a1, 32 - b) : (s32)a1 >> MIN(b - 32, 31), (s32)a1 >> MIN(b, 31))
TYPED(shf_l_wrap, 3, u32, ((u64)b << 32 | a) << (c & 31) >> 32)
TYPED(shf_r_wrap, 3, u32, ((u64)b << 32 | a) >> (c & 31))
TYPED(shf_l_clamp, 3, u32, ((u64)b << 32 | a) << MIN(c, 32) >> 32)
TYPED(shf_r_clamp, 3, u32, ((u64)b << 32 | a) >> MIN(c, 32))

#define BIT_FIELDS(U, S) \
  MIXED(popc_##U, 1, u32, U, U, U, __builtin_popcountll(a))                  \
  MIXED(clz_##U, 1, u32, U, U, U, BITS - 1 - top_bit(a))                  \
  MIXED(bfind_##U, 1, u32, U, U, U, top_bit(a))                  \
  MIXED(bfind_##S, 1, u32, S, S, S, top_bit(a < 0 ? ~a : a))                  \
  MIXED(bfind_shiftamt_##U, 1, u32, U, U, U, a ? BITS - 1 - top_bit(a) : -1)                  \
  MIXED(bfe_##U, 3, U, U, u32, u32, extract_unsigned(a, b, c))                  \
  MIXED(bfe_##S, 3, S, S, u32, u32, extract_signed(a, b, c))                  \
  TYPED(brev, 1, U, reverse_bits(a) >> (64 - BITS))
BIT_FIELDS(u32, s32)
BIT_FIELDS(u64, s64)
#define INSERT(ones) ((c & 0xff) < BITS ? b ^ ((b ^ a << (c & 0xff)) & ones(e & 0xff) << (c & 0xff)) : b)
MIXED(bfi_u32, 4, u32, u32, u32, u32, INSERT(low_bits32))
MIXED(bfi_u64, 4, u64, u64, u64, u32, INSERT(low_bits))
TYPED(prmt, 3, u32, permute_bytes(a, b, c))
#define BYTE_PRODUCT(shift) ((signed char)(a >> shift) * (signed char)(b >> shift))
TYPED(dp4a, 3, s32, (u32)c + BYTE_PRODUCT(0) + BYTE_PRODUCT(8) + BYTE_PRODUCT(16) + BYTE_PRODUCT(24))
TYPED(lop3, 4, u32, apply_truth_table(a, b, c, e))

MIXED(isspacep_global, 1, pred, u64, u64, u64, a >> WINDOW_SHIFT == GLOBAL)
MIXED(isspacep_shared, 1, pred, u64, u64, u64, a >> WINDOW_SHIFT == SHARED)
MIXED(isspacep_local, 1, pred, u64, u64, u64, a >> WINDOW_SHIFT == LOCAL)

COMPARISON(u16)
COMPARISON(s16)
COMPARISON(u32)
COMPARISON(s32)
COMPARISON(u64)
COMPARISON(s64)
