// Layer norm and RMS norm: (x - mean) / sqrt(variance + eps) * weight + bias. RMS norm takes the mean for 0.
// Parameter 0 is eps, and in the backward pass y is the incoming gradient.
#pragma once
#include "row/op.cuh"

namespace cupyops {

// A mean of 1e4 is off by 5e-4 in one float, and so would every centred value be. So it has two.
template <class C>
struct Mean {
  C high, low;

  __device__ C centre(C x) const { return x - high - low; }
};

// Sums over a row, of the centred values c and of g = y * weight.
template <class C>
struct Moments {
  Mean<C> mean;
  C cc, g, gc;
};

// Each thread centres its own elements, and parts are merged by Chan's formulas, so nothing cancels.
template <class C, bool Backward>
struct Centred : RowOp<C> {
  struct Stats {
    Mean<C> mean;
    C count;
    Values<C, Backward ? 3 : 1> sums;  // cc, g, gc
  };

  template <class Chunk>
  __device__ static Stats gather(const Chunk& chunk) {
    const C count = chunk.count(), inverse = fast_reciprocal(count);
    if (count == 0) return {};
    C sum = 0;
    chunk.each([&](const Element<C>& e) { sum += e.x; });
    const C high = rounded_product(sum, inverse);  // what is subtracted must be what is kept
    C c = 0, cc = 0, g = 0, gc = 0;
    chunk.each([&](const Element<C>& e) {
      const C centred = e.inside ? e.x - high : 0, weighted = e.y * e.weight;
      c += centred, cc += centred * centred, g += weighted, gc += weighted * centred;
    });
    const C low = c / count;
    Stats stats{{high, low}, count, {maximum(cc - low * c, C(0))}};
    if constexpr (Backward) stats.sums[1] = g, stats.sums[2] = gc - low * g;
    return stats;
  }

  __device__ static Stats merge(const Stats& a, const Stats& b) {
    if (a.count == 0 || b.count == 0) return a.count == 0 ? b : a;
    const C count = a.count + b.count, inverse = fast_reciprocal(count);
    const C gap = (b.mean.high - a.mean.high) + (b.mean.low - a.mean.low);
    const C from_a = gap * (b.count * inverse), to_b = gap * (a.count * inverse);  // of the merged mean
    const C shift = a.mean.low + from_a, high = a.mean.high + shift;
    Stats stats{{high, shift - (high - a.mean.high)}, count, a.sums + b.sums};
    stats.sums[0] += a.count * from_a * gap;
    if constexpr (Backward) stats.sums[2] += b.sums[1] * to_b - a.sums[1] * from_a;
    return stats;
  }

  __device__ static Moments<C> moments(const Stats& stats) {
    if constexpr (Backward) return {stats.mean, stats.sums[0], stats.sums[1], stats.sums[2]};
    return {stats.mean, stats.sums[0]};
  }
};

template <class C, bool Backward>
struct Uncentred : Summing<Uncentred<C, Backward>, C, Backward ? 2 : 1> {
  using Sums = Values<C, Backward ? 2 : 1>;

  __device__ static Sums terms(const Element<C>& e) {
    Sums sums{e.x * e.x};
    if constexpr (Backward) sums[1] = e.y * e.weight * e.x;
    return sums;
  }

  __device__ static Moments<C> moments(const Sums& sums) { return {{}, sums[0], 0, sums[Backward]}; }
};

// With n = c / sqrt(variance + eps), the gradient with respect to x is
// (g - mean of g - n * mean of g n) / sqrt(variance + eps). Those of the weight and the bias sum y n and y.
template <class C, template <class, bool> class Kind, bool Backward>
struct Norm : Kind<C, Backward> {
  C eps, length;

  __device__ explicit Norm(const Row<C>& row) : eps(row.parameters[0]), length(row.length) {}

  __device__ auto finish(const typename Norm::Stats& stats) const {
    const Moments<C> sums = this->moments(stats);
    const C inverse = 1 / checked_sqrt(sums.cc / length + eps);
    const C g_mean = sums.g / length, gn_mean = sums.gc * inverse / length;
    return [=](const Element<C>& e) -> Values<C, 3> {
      const C n = sums.mean.centre(e.x) * inverse;
      if constexpr (Backward) return {(e.y * e.weight - g_mean - n * gn_mean) * inverse, e.y * n, e.y};
      return {fma(n, e.weight, e.bias)};
    };
  }
};

}  // namespace cupyops
