// What a sweep needs to know of one row.
#pragma once
#include "search/rows.cuh"
#include "search/sweep.cuh"

namespace cupyops {

// X is the inputs' common type, and T that of the products: the same, or float16 for float.
template <class X, class T, class C = Compute<X>>
struct Scaling {
  C power;  // of two, which brings a row that is rounded into float16's range
  RowScale<C> scale;

  __device__ Scaling(C squares, i64 metric) {
    power = kSame<X, T> ? 1 : binade(InverseNorm<C>(squares, 0x1p-60).value);
    const C weight =
        metric == kCosine ? InverseNorm<C>(squares, kNormEps<C>).value : fma(C(0), squares, C(1));
    scale = {weight / power, metric == kEuclidean ? -squares / 2 : 0};
  }
};

// 64 bits that equal rows share, and two others with a probability of about 2^-64. Equal rows need not have
// equal products: a GEMM may sum them in different orders.
template <class X>
__device__ i64 fingerprint(const RowTeam<X>& rows, const SourceRow& row) {
  using C = Compute<X>;
  constexpr u64 kOdd = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio
  u64 sum = 0;
  rows.for_packs(
      [&](i64 column, const auto& items) {
#pragma unroll
        for (int i = 0; i < rows.N; ++i) {
          u64 x = items[i] == 0 ? 0 : bit_cast<Choose<kSame<C, float>, u32, u64>>(items[i]);
          x += (column + i + 1) * kOdd;
          x = (x ^ x >> 32) * kOdd;
          x = (x ^ x >> 29) * kOdd;
          sum += x ^ x >> 32;
        }
      },
      row);
  return rows.team.sum(sum);
}

}  // namespace cupyops
