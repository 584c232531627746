// logsumexp, log_softmax and the cross-entropy with a label, each with its gradient. p is softmax(x).
#pragma once
#include "common/log_sum.cuh"
#include "row/op.cuh"

namespace cupyops {

template <class C>
struct OfLogits : RowOp<C> {
  using Stats = LogSum<C>;

  __device__ static C padding() { return -infinity<C>(); }
  __device__ static Stats merge(const Stats& a, const Stats& b) { return Stats::merge(a, b); }

  template <class Chunk>
  __device__ static Stats gather(const Chunk& chunk) {
    return Stats::of(chunk);
  }
};

// The value is max + log(sum), and its gradient p.
template <class C>
struct LogSumExp : OfLogits<C> {
  C grad;

  __device__ explicit LogSumExp(const Row<C>& row) : grad(row.grad) {}

  struct Result {
    C value;
    LogSum<C> all;
    C scale;

    __device__ Values<C, 3> operator()(const Element<C>& e) const { return {all.weight(e.x) * scale}; }
  };

  __device__ Result finish(const LogSum<C>& all) const {
    return {all.max + all.log(), all, grad / all.sum()};
  }
};

template <class C>
struct LogSoftmax : OfLogits<C> {
  __device__ explicit LogSoftmax(const Row<C>&) {}

  __device__ static auto finish(const LogSum<C>& all) {
    return [max = all.max, log = all.log()](const Element<C>& e) { return Values<C, 3>{e.x - max - log}; };
  }
};

// y - p * sum of y, for the incoming gradient y. That cancels where p is nearly 1, so the y at the maximum is
// summed apart.
template <class C>
struct LogSoftmaxBackward : OfLogits<C> {
  struct Stats {
    LogSum<C> all;
    C at_max = 0, elsewhere = 0;
  };

  __device__ explicit LogSoftmaxBackward(const Row<C>&) {}

  template <class Chunk>
  __device__ static Stats gather(const Chunk& chunk) {
    Stats stats{LogSum<C>::of(chunk)};
    chunk.each(
        [&](const Element<C>& e) { e.x == stats.all.max ? stats.at_max += e.y : stats.elsewhere += e.y; });
    return stats;
  }

  __device__ static Stats merge(const Stats& a, const Stats& b) {
    Stats stats{LogSum<C>::merge(a.all, b.all), 0, a.elsewhere + b.elsewhere};
    a.all.max == stats.all.max ? stats.at_max += a.at_max : stats.elsewhere += a.at_max;
    b.all.max == stats.all.max ? stats.at_max += b.at_max : stats.elsewhere += b.at_max;
    return stats;
  }

  __device__ static auto finish(const Stats& stats) {
    const C inverse = 1 / stats.all.sum(), share = (stats.at_max + stats.elsewhere) * inverse;
    return [=](const Element<C>& e) {
      const C at_max = (e.y * stats.all.rest + (e.y - stats.at_max) - stats.elsewhere) * inverse;
      return Values<C, 3>{e.x - stats.all.max == 0 ? at_max : e.y - stats.all.weight(e.x) * share};
    };
  }
};

// -(1 - s) log p[label] - s * mean of log p, for the smoothing s in parameter 0. Its gradient is
// p - s / classes, less 1 - s at the label. A row whose label is the integer parameter is not even read.
template <class C>
struct CrossEntropy : OfLogits<C> {
  struct Stats {
    LogSum<C> all;
    C picked = 0;           // x at the label
    C count = 0, gaps = 0;  // for smoothing: the sum of max - x, which unlike that of x does not cancel
  };

  Row<C> row;

  __device__ explicit CrossEntropy(const Row<C>& row) : row(row) {}

  __device__ bool reads_row() const { return row.label != row.integer; }
  __device__ C smoothing() const { return row.parameters[0]; }

  template <class Chunk>
  __device__ Stats gather(const Chunk& chunk) const {
    Stats stats{LogSum<C>::of(chunk), chunk.pick(row.label)};
    if (smoothing() > 0) {
      stats.count = chunk.count();
      chunk.each([&](const Element<C>& e) { stats.gaps += e.inside ? stats.all.max - e.x : 0; });
    }
    return stats;
  }

  __device__ static Stats merge(const Stats& a, const Stats& b) {
    const LogSum<C> all = LogSum<C>::merge(a.all, b.all);
    const auto gaps = [&](const Stats& part) {
      return part.count > 0 ? fma(part.count, all.max - part.all.max, part.gaps) : 0;
    };
    return {all, a.picked + b.picked, a.count + b.count, gaps(a) + gaps(b)};
  }

  struct Result {
    C value;
    LogSum<C> all;
    i64 label;
    C at_label, scale, uniform;

    __device__ Values<C, 3> operator()(const Element<C>& e) const {
      return {e.is_at(label) ? at_label : fma(all.weight(e.x), scale, -uniform)};
    }
  };

  __device__ Result finish(const Stats& stats) const {
    const LogSum<C> all = stats.all;
    if (!reads_row()) return {0, all};
    const C s = smoothing(), one = u64(row.label) < u64(row.length) ? 1 : not_a_number<C>();
    const C gap = all.max - stats.picked, value = all.log() + (1 - s) * gap + s * stats.gaps / C(row.length);
    const C grad = row.grad * one, scale = grad / all.sum(), uniform = grad * s / C(row.length);
    const C at_label =
        ((gap == 0 ? 0 : all.weight(stats.picked) - 1) - all.rest) * scale + (grad * s - uniform);
    return {value * one, all, row.label, at_label, scale, uniform};
  }
};

// How many of the labels x differ from the integer parameter.
template <class C>
struct CountedLabels : Summing<CountedLabels<C>, C, 1> {
  C ignored;

  __device__ explicit CountedLabels(const Row<C>& row) : ignored(row.integer) {}

  __device__ Values<C, 1> terms(const Element<C>& e) const { return {C(e.inside && e.x != ignored)}; }

  struct Result {
    C value;
  };

  __device__ static Result finish(const Values<C, 1>& sums) { return {sums[0]}; }
};

}  // namespace cupyops
