// cvt, and the 16-bit float formats.
#include "lanewise.h"

INLINE bool is_signed(Type type) { return type >= S8 && type <= S64; }
INLINE u32 integer_bits(Type type) { return 8 << type % 4; }

INLINE f32 from_bf16(u32 bits) { return as_f32(bits << 16); }

INLINE f32 from_f16(u32 bits) {
  u32 magnitude = bits & 0x7fff, rebiased = (magnitude << 13) + (112 << 23);
  u32 wide = magnitude < 0x400 ? as_u32((s32)magnitude * 0x1p-24f) : rebiased;
  return as_f32((magnitude >= 0x7c00 ? rebiased | 0x7f800000 : wide) | (bits & 0x8000) << 16);
}

INLINE u32 to_bf16(f32 x) { return x != x ? 0x7fff : (as_u32(x) + 0x7fff + (as_u32(x) >> 16 & 1)) >> 16; }

INLINE u32 to_f16(f32 x) {
  u32 magnitude = as_u32(x) & 0x7fffffff;
  u32 normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  u32 subnormal = as_u32(fabsf(x) + 0.5f) - as_u32(0.5f);  // the sum's last bit is worth 2^-24
  return x != x ? 0x7fff
                : (fabsf(x) < 0x1p-14f ? subnormal : MIN(normal, 0x7c00)) | (as_u32(x) >> 16 & 0x8000);
}

// Steps a 16-bit neighbour of `x` to the other one if it lies on the wrong side.
static u32 round_directed(u32 bits, f32 x, Type type, Rounding rounding) {
  f32 near = fabsf(type == F16 ? from_f16(bits) : from_bf16(bits));
  bool outwards = rounding == (x < 0 ? DOWN : UP);
  return outwards ? bits + (near < fabsf(x)) : bits - (near > fabsf(x));
}

// Reads the lower or upper half of a row as float32. In a cvt, .ftz concerns only its float32 side.
void widen(const Instruction* in, Type type, const u32* row, u32 half, f32* values) {
  if (type == F16) {
    EVERY_LANE(l) values[l] = from_f16(row[l] >> 16 * half);
  } else {
    EVERY_LANE(l) values[l] = from_bf16(row[l] >> 16 * half);
  }
  if (in->flags & FTZ && in->type == in->source_type) {
    f32 least = type == F16 ? 0x1p-14f : 0x1p-126f;
    EVERY_LANE(l) values[l] = fabsf(values[l]) < least ? copysignf(0, values[l]) : values[l];
  }
}

// Rounds to the instruction's 16-bit type. The lower half of `row` must be written before the upper.
void narrow(const Instruction* in, const f32* values, u32 half, u32* row) {
  Row bits;
  if (in->type == F16) {
    EVERY_LANE(l) bits[l] = to_f16(values[l]);
  } else {
    EVERY_LANE(l) bits[l] = to_bf16(values[l]);
  }
  if (in->rounding || in->flags & (FTZ | SAT | RELU | SATFINITE)) {
    u32 infinity = in->type == F16 ? 0x7c00 : 0x7f80, one = in->type == F16 ? 0x3c00 : 0x3f80;
    for (u32 l = 0; l < LANES; l++) {
      if (in->rounding) bits[l] = round_directed(bits[l], values[l], in->type, in->rounding);
      if (in->flags & FTZ && in->type == in->source_type && !(bits[l] & infinity)) bits[l] &= 0x8000;
      if (in->flags & SAT) bits[l] = values[l] > 0 ? MIN(bits[l], one) : 0;
      if (in->flags & RELU && bits[l] & 0x8000) bits[l] = 0;
      if (in->flags & SATFINITE && (bits[l] & 0x7fff) == infinity) bits[l]--;
    }
  }
  EVERY_LANE(l) row[l] = half ? row[l] | bits[l] << 16 : bits[l];
}

INLINE s64 extend(u64 bits, u32 unused, bool sign) {
  return sign ? (s64)(bits << unused) >> unused : (s64)(bits << unused >> unused);
}

static void read_integers(const Instruction* in, const u32* row, s64* values) {
  u32 unused = 64 - integer_bits(in->source_type);
  bool sign = is_signed(in->source_type);
  EVERY_LANE(l) values[l] = extend(read_wide(row, l), unused, sign);
}

static void write_integers(Warp* w, const Instruction* in, const s64* values) {
  u32 unused = 64 - integer_bits(in->type), *d = OPERAND(0);
  bool sign = is_signed(in->type);
  if (unused) {
    EVERY_LANE(l) write_lane(w, d, l, extend(values[l], unused, sign));
  } else {
    EVERY_LANE(l) write_wide(w, d, l, values[l]);
  }
}

static void read_singles(const Instruction* in, const u32* row, f32* values) {
  u32 subnormals = subnormal_mask(in);
  if (in->source_type == F32) {
    EVERY_LANE(l) values[l] = get_f32(row, l, subnormals);
  } else {
    widen(in, in->source_type, row, 0, values);
  }
}

static void write_singles(Warp* w, const Instruction* in, f32* values) {
  u32 subnormals = subnormal_mask(in), *d = OPERAND(0);
  if (in->type == F32) {
    if (in->flags & SAT)
      EVERY_LANE(l) values[l] = values[l] > 0 ? MIN(values[l], 1) : 0;
    EVERY_LANE(l) put_f32(w, d, l, values[l], subnormals);
  } else {
    Row bits;
    narrow(in, values, 0, bits);
    EVERY_LANE(l) write_lane(w, d, l, bits[l]);
  }
}

static void read_doubles(const Instruction* in, const u32* row, f64* values) {
  if (in->source_type == F64) {
    EVERY_LANE(l) values[l] = as_f64(read_wide(row, l));
  } else if (in->source_type >= F16) {
    f32 singles[LANES];
    read_singles(in, row, singles);
    EVERY_LANE(l) values[l] = singles[l];
  } else {
    s64 x[LANES];
    read_integers(in, row, x);
    // Bound for a narrower float, an integer too long for a double is rounded to odd, not rounded twice.
    if (in->type != F64)
      EVERY_LANE(l) x[l] = (u64)(x[l] + (1ll << 53)) >> 54 && x[l] & 0x7ff ? (x[l] & ~0x7ffll) | 0x800 : x[l];
    if (in->source_type == U64) {
      EVERY_LANE(l) values[l] = (u64)x[l];
    } else {
      EVERY_LANE(l) values[l] = x[l];
    }
  }
}

static void write_doubles_as_integers(Warp* w, const Instruction* in, const f64* values) {
  u32 bits = integer_bits(in->type), sign = is_signed(in->type);
  s64 x[LANES], greatest = ~0ull >> (64 - bits + sign);
  s64 nan = bits == 64 || in->source_type == F64 ? 1ull << (bits - 1) : 0;
  f64 above = 2.0 * (1ull << (bits - sign - 1)), least = sign ? -above : 0;
  for (u32 l = 0; l < LANES; l++) {
    f64 y = values[l] < least ? least : values[l];
    x[l] = y != y ? nan : y >= above ? greatest : y < 0x1p63 ? (s64)y : (s64)(u64)y;
  }
  write_integers(w, in, x);
}

INSTRUCTION(cvt_integer, 2) {
  s64 x[LANES];
  read_integers(in, OPERAND(1), x);
  if (in->flags & SAT) {
    u64 greatest = ~0ull >> (64 - integer_bits(in->type) + is_signed(in->type));
    s64 least = is_signed(in->type) ? ~greatest : 0;
    for (u32 l = 0; l < LANES; l++)
      x[l] = x[l] < 0 && is_signed(in->source_type) ? MAX(x[l], least) : (s64)MIN((u64)x[l], greatest);
  }
  write_integers(w, in, x);
}

// Among f16, bf16 and f32.
INSTRUCTION(cvt_single, 2) {
  f32 x[LANES];
  read_singles(in, OPERAND(1), x);
  if (in->flags & INTEGRAL)
    EVERY_LANE(l) x[l] = rintf(x[l]);
  write_singles(w, in, x);
}

// Everything else goes by way of a double.
INSTRUCTION(cvt_double, 2) {
  f64 x[LANES];
  read_doubles(in, OPERAND(1), x);
  if (in->flags & INTEGRAL)
    EVERY_LANE(l) x[l] = rint(x[l]);
  if (in->type < F16) {
    write_doubles_as_integers(w, in, x);
  } else if (in->type == F64) {
    u32* d = OPERAND(0);
    if (in->flags & SAT)
      EVERY_LANE(l) x[l] = x[l] > 0 ? MIN(x[l], 1) : 0;
    EVERY_LANE(l) write_wide(w, d, l, as_u64(x[l]));
  } else {
    f32 singles[LANES];
    if (in->type == F32) {
      EVERY_LANE(l) singles[l] = x[l];
    } else {
      EVERY_LANE(l) singles[l] = round_to_odd(x[l]);
    }
    write_singles(w, in, singles);
  }
}

// Two float32 values into a packed pair, the first operand in the upper half.
INSTRUCTION(cvt_pair, 3) {
  Row bits;
  for (u32 half = 0; half < 2; half++) {
    f32 x[LANES];
    read_singles(in, OPERAND(2 - half), x);
    narrow(in, x, half, bits);
  }
  u32* d = OPERAND(0);
  EVERY_LANE(l) write_lane(w, d, l, bits[l]);
}

// Address arithmetic is full of these, so they skip the general route.
WORDS(cvt_u64_u32, 1, a, 0)
WORDS(cvt_s64_s32, 1, a, (s32)a >> 31)
MIXED(cvt_u32_u64, 1, u32, u32, u32, u32, a)
