// The log-sum-exp of part of a row, in a form that merges.
#pragma once
#include "common/math.cuh"

namespace cupyops {

// A running maximum starts finite, so that a part with nothing but -inf has weight 0 and not NaN.
template <class C>
constexpr C kNoMaximum = -kLargest<C>;

// The sum of exp((x - max) * factor) is 1 + rest. The maximum's own 1 is kept apart, or in a confident row
// it would swallow the rest, which is all of a cross-entropy and of its gradient.
template <class C>
struct LogSum {
  C max = kNoMaximum<C>, rest = -1;

  // Of the x in a Chunk, which is padded with -inf.
  template <class Chunk>
  __device__ static LogSum of(const Chunk& chunk, C factor = 1) {
    LogSum part;
    C others = 0;
    chunk.each([&](const auto& e) { part.max = fmax(part.max, e.x); });
    chunk.each([&](const auto& e) {
      const C weight = fast_exp((e.x - part.max) * factor);
      e.x == part.max ? part.rest += 1 : others += weight;
    });
    part.rest += others;
    return part;
  }

  __device__ static LogSum merge(const LogSum& a, const LogSum& b, C factor = 1) {
    const LogSum high = a.max < b.max ? b : a, low = a.max < b.max ? a : b;
    const C weight = low.max == high.max ? 1 : high.weight(low.max, factor);  // both may be infinite
    return {high.max, high.rest + low.sum() * weight};
  }

  __device__ C weight(C x, C factor = 1) const { return fast_exp((x - max) * factor); }
  __device__ C sum() const { return 1 + rest; }
  __device__ C log() const { return log1p(rest); }
};

}  // namespace cupyops
