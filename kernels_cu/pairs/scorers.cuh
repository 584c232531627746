// What a loss does with the logits of one row. Both paths run these. A scorer has
//   Stats                      what the forward pass keeps of a row's logits; `empty()` before the first
//   absorb(stats, t, ...)      adds N logits t[i] gain + bias, to base 2, with gain > 0; -inf is left out
//   merge(a, b)                the Stats of two parts together
//   term(stats, row)           the row's term of the loss, and all that its gradient needs
//   weight(weights, ...)       the term's slope by one of those logits, from what `term` left in `weights`
// The positive is not among those logits. Its slope, -pull, is exact and is applied in float32, whereas the
// textbook's "probability - 1" cancels to noise once training works.
#pragma once
#include "elementwise/activations.cuh"
#include "pairs/table.cuh"

namespace cupyops {

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ double fast_exp2(double x) { return exp2(x); }

// The forward pass's view of a row: its similarity to another is t to_similarity, its logit t gain + bias.
template <class C>
struct ScoredRow {
  C to_similarity, gain, bias;
  C sign;  // of the scale; it is part of t, so that the largest t is the largest logit

  ScoredRow() = default;
  __device__ ScoredRow(const Table& table, Facts<C> facts, int row) {
    const C unit = facts.at(table, facts.kUnit, row);
    sign = copysign(C(1), facts.gain());
    to_similarity = unit * sign, gain = unit * fabs(facts.gain()), bias = facts.bias() * kLog2E<C>;
  }
};

// The row's pair with its partner.
template <class C>
struct Positive {
  C similarity, logit;  // the logit to base e
};

// One row of the state that the forward pass leaves to the backward pass.
template <class C, int Weights>
struct Term {
  C value;
  C counted;  // 1 if a mean counts it, else 0
  C by_scale, by_bias;
  C pull;
  C bound;  // no weight is larger
  // Shifts at the even places. The others are multiplied by the incoming gradient, as is a last odd one out.
  Values<C, Weights> weights;

  __device__ static constexpr bool is_shift(int i) { return i % 2 == 0 && i + 1 < Weights; }
};

// Σ 2^logit as 2^shift sum, with a running maximum for the shift, and Σ t 2^logit likewise.
template <class C, bool Slopes>
struct Exponentials {
  C shift, sum, moment;

  __device__ static Exponentials empty() { return {-kLargest<C>, 0, 0}; }

  template <int N>
  __device__ void absorb(const Values<C, N>& t, C gain) {
    C largest = t[0];
#pragma unroll
    for (int i = 1; i < N; ++i) largest = fmax(largest, t[i]);  // a NaN reaches the sum instead
    const C raised = fmax(shift, largest * gain);
    C new_sum, new_moment = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const C power = fast_exp2(fma(t[i], gain, -raised));
      new_sum = i ? new_sum + power : power;
      if constexpr (Slopes) new_moment = fma(power, op::above_minus_infinity(t[i]), new_moment);
    }
    const C decay = fast_exp2(shift - raised);
    *this = {raised, fma(sum, decay, new_sum), Slopes ? fma(moment, decay, new_moment) : 0};
  }

  __device__ static Exponentials merge(const Exponentials& a, const Exponentials& b) {
    const C shift = fmax(a.shift, b.shift), p = fast_exp2(a.shift - shift), q = fast_exp2(b.shift - shift);
    return {shift, fma(a.sum, p, b.sum * q), Slopes ? fma(a.moment, p, b.moment * q) : 0};
  }

  // log Σ e^logit - other, for logits to base e. Logits so large that even their maximum underflowed give
  // NaN.
  __device__ C log_sum_minus(C other) const {
    return sum == 0 && shift > -kLargest<C> ? not_a_number<C>() : fma(shift, kLn2<C>, -other) + log(sum);
  }
  __device__ C over_sum(C x) const { return sum == 0 ? 0 : x / sum; }
  __device__ C mean_t() const { return over_sum(moment); }
};

// Cross-entropy, as softplus(d) with d = logsumexp(negatives) - positive.
template <class Real, bool Slopes>
struct CrossEntropy {
  using C = Real;
  using Stats = Exponentials<C, Slopes>;
  using Weights = Values<C, 2>;
  static constexpr int kWeights = 2;
  static constexpr bool kLabelled = false;  // whether equal ids make positives, rather than nothing

  __device__ static Stats empty() { return Stats::empty(); }
  __device__ static Stats merge(const Stats& a, const Stats& b) { return Stats::merge(a, b); }

  template <int N, class SameLabel>
  __device__ static void absorb(Stats& stats, const Values<C, N>& t, const ScoredRow<C>& row, SameLabel) {
    stats.absorb(t, row.gain);
  }

  __device__ static Term<C, kWeights> term(const Stats& stats, const ScoredRow<C>& row,
                                           Positive<C> positive) {
    const C d = stats.log_sum_minus(positive.logit), pull = op::sigmoid(d);
    const C by_scale = pull * fma(stats.mean_t(), row.to_similarity, -positive.similarity);
    return {op::softplus(d), 1, by_scale, 0, pull, pull, {stats.shift, stats.over_sum(pull)}};
  }

  __device__ static C weight(const Weights& weights, C t, C gain, bool) {
    return weights[1] * fast_exp2(fma(t, gain, -weights[0]));
  }
};

// logsumexp(all) - mean(positives), as softplus(d) + (logsumexp(positives) - mean(positives)) with
// d = logsumexp(negatives) - logsumexp(positives). The bracket is exactly zero for a single positive.
template <class Real, bool Slopes>
struct Supervised {
  using C = Real;
  using Sums = Exponentials<C, Slopes>;
  using Weights = Values<C, 5>;
  static constexpr int kWeights = 5;
  static constexpr bool kLabelled = true;

  struct Stats {
    Sums negatives, positives;
    C count, total;  // of the positives, and of their t
  };

  __device__ static Stats empty() { return {Sums::empty(), Sums::empty(), 0, 0}; }
  __device__ static Stats merge(const Stats& a, const Stats& b) {
    return {Sums::merge(a.negatives, b.negatives), Sums::merge(a.positives, b.positives), a.count + b.count,
            a.total + b.total};
  }

  template <int N, class SameLabel>
  __device__ static void absorb(Stats& stats, const Values<C, N>& t, const ScoredRow<C>& row,
                                SameLabel same) {
    Values<C, N> negatives, positives;
    C total = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool positive = same(i) && t[i] > -infinity<C>();
      negatives[i] = positive ? -infinity<C>() : t[i];
      positives[i] = positive ? t[i] : -infinity<C>();
      if (positive) stats.count += 1, total += t[i];
    }
    stats.total += total;
    stats.negatives.absorb(negatives, row.gain);
    stats.positives.absorb(positives, row.gain);
  }

  __device__ static Term<C, kWeights> term(const Stats& stats, const ScoredRow<C>& row, Positive<C>) {
    const auto& [negatives, positives, count, total] = stats;
    if (count == 0) {
      const C zero = 0 * (negatives.sum + row.gain);  // or NaN
      return {zero, 0, zero, 0, 0, 0, {negatives.shift, zero, 0, 0, 0}};
    }
    const C mean_t = total / count;
    const C d = negatives.log_sum_minus(positives.shift * kLn2<C>) - log(positives.sum);
    const op::Logistic<C> share(d);
    C value = op::softplus(d), by_t = share.of_x * (negatives.mean_t() - positives.mean_t());
    Weights weights{negatives.shift, negatives.over_sum(share.of_x), positives.shift, 0, -share.of_x};
    if (count > 1) {
      value += positives.log_sum_minus(mean_t * row.gain * kLn2<C>);
      by_t += positives.mean_t() - mean_t;
      weights[3] = positives.over_sum(share.of_minus_x), weights[4] = -1 / count;
    }
    return {value, 1, by_t * row.to_similarity, 0, 0, count > 1 ? 1 : share.of_x, weights};
  }

  __device__ static C weight(const Weights& weights, C t, C gain, bool positive) {
    const C power = fast_exp2(fma(t, gain, positive ? -weights[2] : -weights[0]));
    return positive ? fma(weights[3], power, weights[4]) : weights[1] * power;
  }
};

// Σ softplus(negatives) + softplus(-positive).
template <class Real, bool Slopes>
struct Sigmoid {
  using C = Real;
  using Stats = Values<C, 3>;  // the sums of softplus(logit), of σ(logit) and of t σ(logit)
  using Weights = Values<C, 2>;
  static constexpr int kWeights = 2;
  static constexpr bool kLabelled = false;

  __device__ static Stats empty() { return {}; }
  __device__ static Stats merge(const Stats& a, const Stats& b) { return a + b; }

  // Σ log(1 + small) is log1p of Π (1 + small) - 1: one logarithm for all N, and no 1 swallows a small term.
  template <int N, class SameLabel>
  __device__ static void absorb(Stats& stats, const Values<C, N>& t, const ScoredRow<C>& row, SameLabel) {
    C linear = 0, product = 0, sigmoids = 0, moment = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const C logit = fma(t[i], row.gain, row.bias), small = fast_exp2(-fabs(logit));
      linear += fmax(logit, C(0));
      product = fma(product, small, product + small);
      if constexpr (Slopes) {
        const C sigmoid = (logit > 0 ? 1 : small) * fast_reciprocal(1 + small);
        sigmoids += sigmoid;
        moment = fma(sigmoid, op::above_minus_infinity(t[i]), moment);
      }
    }
    stats = stats + Stats{fma(linear, kLn2<C>, log1p(product)), sigmoids, moment};
  }

  __device__ static Term<C, kWeights> term(const Stats& stats, const ScoredRow<C>& row,
                                           Positive<C> positive) {
    const C pull = op::sigmoid(-positive.logit);
    const C by_scale = fma(stats[2], row.to_similarity, -pull * positive.similarity);
    const C value = stats[0] + op::softplus(-positive.logit);
    return {value, 1, by_scale, stats[1] - pull, pull, fmin(stats[0], C(1)), {-row.bias, 1}};
  }

  __device__ static C weight(const Weights& weights, C t, C gain, bool) {
    return weights[1] * fast_reciprocal(1 + fast_exp2(fma(-t, gain, weights[0])));
  }
};

// The backward pass's view of a row. It has weights if its term depends on the logits at hand.
template <class Scorer, bool Weighs>
struct WeighedRow {
  using C = typename Scorer::C;
  static constexpr int kFields = Weighs ? 1 + Scorer::kWeights : 1;

  Values<C, kFields> fields;  // its unit, then its weights

  __device__ static int fact(int field) { return field ? Facts<C>::kWeights + field - 1 : Facts<C>::kUnit; }

  __device__ static WeighedRow read(const Table& table, Facts<C> facts, int row) {
    WeighedRow result;
#pragma unroll
    for (int i = 0; i < kFields; ++i) result.fields[i] = facts.at(table, fact(i), row);
    return result;
  }

  __device__ C unit() const { return fields[0]; }

  __device__ C weight(C t, C gain, bool positive) const {
    typename Scorer::Weights weights;
#pragma unroll
    for (int i = 0; i < Scorer::kWeights; ++i) weights[i] = fields[1 + i];
    return Scorer::weight(weights, t, gain, positive);
  }
};

// The loss's slope by the logit of two rows, times the unit of `other`. `product` is that of the stored rows,
// or `left_out(gain)`, and `gain` includes the unit of `own`.
template <class Scorer, bool OwnWeighs, bool OtherWeighs, class C>
__device__ __forceinline__ C pair_weight(const WeighedRow<Scorer, OwnWeighs>& own,
                                         const WeighedRow<Scorer, OtherWeighs>& other, C product, C gain,
                                         bool same_label) {
  const C t = product * other.unit();
  const bool positive = Scorer::kLabelled && same_label && t > -infinity<C>();
  if constexpr (OwnWeighs && OtherWeighs) {
    return (own.weight(t, gain, positive) + other.weight(t, gain, positive)) * other.unit();
  } else if constexpr (OwnWeighs) {
    return own.weight(t, gain, positive) * other.unit();
  } else {
    return other.weight(t, gain, positive) * other.unit();
  }
}

// The product of two rows whose logit is -inf.
template <class C>
__device__ C left_out(C gain) {
  return copysign(infinity<C>(), -gain);
}

}  // namespace cupyops
