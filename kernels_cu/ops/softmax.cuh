// softmax(x) = exp(x - max) / sum, and its gradient.
#pragma once
#include "common/log_sum.cuh"
#include "row/op.cuh"

namespace cupyops {

// With Contrastive, x is multiplied by parameter 0 and the diagonal is left out.
template <class C, bool Contrastive>
struct Softmax : RowOp<C> {
  struct Stats {
    C max = kNoMaximum<C>, sum = 0;
  };

  i64 diagonal;
  C factor;

  __device__ explicit Softmax(const Row<C>& row)
      : diagonal(row.number), factor(Contrastive ? row.parameters[0] : 1) {}

  __device__ static C padding() { return -infinity<C>(); }
  __device__ bool left_out(const Element<C>& e) const { return Contrastive && e.is_at(diagonal); }
  __device__ C logit(const Element<C>& e) const { return left_out(e) ? padding() : e.x; }
  __device__ C weight(C x, C max) const { return fast_exp(Contrastive ? (x - max) * factor : x - max); }

  template <class Chunk>
  __device__ Stats gather(const Chunk& chunk) const {
    Stats stats;
    chunk.each([&](const Element<C>& e) { stats.max = fmax(stats.max, logit(e)); });
    chunk.each([&](const Element<C>& e) { stats.sum += weight(logit(e), stats.max); });
    return stats;
  }

  __device__ Stats merge(const Stats& a, const Stats& b) const {
    const Stats high = a.max < b.max ? b : a, low = a.max < b.max ? a : b;
    return {high.max, high.sum + low.sum * weight(low.max, high.max)};
  }

  __device__ auto finish(const Stats& stats) const {
    return [*this, max = stats.max, inverse = 1 / stats.sum](const Element<C>& e) {
      return Values<C, 3>{left_out(e) ? 0 : weight(e.x, max) * inverse};
    };
  }
};

// p (y - sum of p y), for p = softmax(x) and the incoming gradient y. That difference cancels in a row
// with one large p, so y is measured from its value at the maximum, the pivot.
template <class C>
struct SoftmaxBackward : RowOp<C> {
  struct Stats {
    C max = kNoMaximum<C>, sum = 0, pivot = 0, dot = 0;
  };

  __device__ explicit SoftmaxBackward(const Row<C>&) {}

  __device__ static C padding() { return -infinity<C>(); }

  template <class Chunk>
  __device__ static Stats gather(const Chunk& chunk) {
    Stats stats;
    chunk.each([&](const Element<C>& e) {
      stats.pivot = e.x > stats.max ? e.y : stats.pivot;
      stats.max = fmax(stats.max, e.x);
    });
    chunk.each([&](const Element<C>& e) {
      const C weight = fast_exp(e.x - stats.max);
      stats.sum += weight;
      stats.dot += weight * (e.y - stats.pivot);
    });
    return stats;
  }

  __device__ static Stats merge(const Stats& a, const Stats& b) {
    const Stats high = a.max < b.max ? b : a, low = a.max < b.max ? a : b;
    const C weight = fast_exp(low.max - high.max), low_dot = low.dot + low.sum * (low.pivot - high.pivot);
    return {high.max, high.sum + weight * low.sum, high.pivot, high.dot + weight * low_dot};
  }

  __device__ static auto finish(const Stats& stats) {
    const C inverse = 1 / stats.sum, mean = stats.dot * inverse;
    return [=](const Element<C>& e) {
      return Values<C, 3>{fast_exp(e.x - stats.max) * inverse * (e.y - stats.pivot - mean)};
    };
  }
};

}  // namespace cupyops
