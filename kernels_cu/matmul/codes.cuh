// Rows of int8 codes and of packed bits, read as the numbers that they stand for.
#pragma once
#include "matmul/arrays.cuh"

namespace cupyops {

// Eight bits. Each stands for 1 or -1, so that a product of two rows is their width less twice their
// distance.
struct Bits {
  u8 byte;
};

// Positions in _TYPE_CODES of matmul/arrays.py.
constexpr i64 kInt8Code = 4;
constexpr i64 kBitsCode = 12;

template <class C, class T, int N>
__device__ __forceinline__ C number_at(const Pack<T, N>& pack, int i) {
  if constexpr (kSame<T, i8> && N >= 4) {
    // The byte becomes the last bits of 2^23, which takes a quarter of a conversion's time.
    const u32 biased = pack.words[i / 4] ^ 0x80808080u;
    return __uint_as_float(__byte_perm(biased, 0x4b000000u, 0x7440 + i % 4)) - (0x1p23f + 128);
  } else {
    return pack[i];
  }
}

// Codes i and i + 1 of a word, as a pair of the 16-bit type T. A code is its low seven bits less its top one.
// Each part is put into the last bits of a power of two, which cancels in their difference.
template <class T>
__device__ __forceinline__ u32 pair_at(u32 word, int i) {
  constexpr u32 kPower = kSame<T, bf16> ? 0x43004300 : 0x64006400;  // whose last bit is worth 1
  const u32 codes = __byte_perm(word, 0, i ? 0x4342 : 0x4140);
  const u32 low = (codes & 0x007f007f) | kPower;
  const u32 top = (codes & 0x00800080) | kPower;
  u32 pair;
  if constexpr (kSame<T, bf16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(top), "r"(0xbf80bf80), "r"(low));  // top times -1
  } else {
    asm("sub.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(low), "r"(top));
  }
  return pair;
}

// The sum of the squares of sixteen codes, which is below 2^23.
__device__ __forceinline__ float squares_of(const Pack<i8>& pack) {
  int sum = 0x4b000000;
#pragma unroll
  for (int w = 0; w < 4; ++w) asm("dp4a.s32.s32 %0, %1, %1, %0;" : "+r"(sum) : "r"(pack.words[w]));
  return __int_as_float(sum) - 0x1p23f;
}

// A MatrixRow that may also hold codes. The columns and the width of packed bits count bits.
struct CodedRow : MatrixRow {
  template <class T, int N, bool Dense = false>
  __device__ Values<Compute<T>, N> load(i64 column, i64 width) const {
    static_assert(!Dense && 8 % N == 0);
    const Vector& items = matrix.items;
    if (items.type < kInt8Code) return MatrixRow::load<T, N>(column, width);
    const i8* const codes = static_cast<const i8*>(data) + row * matrix.row_stride;
    Values<Compute<T>, N> values{};
    if (column >= width) return values;
    if (items.type == kBitsCode) {
      const int bits = codes[column / 8 * items.stride] >> column % 8;
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = bits >> i & 1 ? 1 : -1;
    } else {
      const auto pack =
          Pack<i8, N>::load(codes + column * items.stride, Span<N>::of(column, width), items.stride);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = number_at<Compute<T>>(pack, i);
    }
    return values;
  }
};

}  // namespace cupyops
