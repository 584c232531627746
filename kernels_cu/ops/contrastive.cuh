// The epilogues of the contrastive losses (pairs/epilogue.cuh). With `ParameterGrads`, the forward pass also
// finds each term's gradients with respect to the scale and the bias.
#pragma once
#include "ops/activations.cuh"
#include "pairs/epilogue.cuh"
#include "pairs/exponentials.cuh"

namespace cupyops {

// Cross-entropy, as softplus(d) with d = logsumexp(negatives) - positive.
template <class Real, bool ParameterGrads>
struct CrossEntropy : EpilogueTraits {
  using C = Real;
  using Partial = Exponentials<C, ParameterGrads>;
  using Coefficients = Values<C, 2>;
  static constexpr int kCoefficients = 2;
  static constexpr bool kExponential = true;

  __device__ static Partial empty() { return Partial::empty(); }
  __device__ static Partial merge(const Partial& a, const Partial& b) { return Partial::merge(a, b); }

  template <int N, class Pairs>
  __device__ static void absorb(Partial& partial, const Values<C, N>& t, const ForwardRow<C>& row, Pairs) {
    partial.absorb(t, row.scale_log2);
  }

  __device__ static Term<C, kCoefficients> term(const Partial& partial, const ForwardRow<C>& row,
                                                Positive<C> positive) {
    const C d = partial.log_sum_minus(positive.logit());
    const C miss = op::sigmoid(d);  // the probability of all negatives
    const C dscale = miss * fma(partial.mean_t(), row.to_similarity, -positive.similarity);
    const C largest = partial.over_sum(miss);
    return {op::softplus(d),
            1,
            dscale,
            0,
            -miss,
            miss,
            {partial.shift, largest},
            has_copies(partial, positive) ? largest : 0};
  }

  // Whether a few negatives that tie with the positive, as far as rounded rows can, make up the sum.
  __device__ static bool has_copies(const Partial& partial, Positive<C> positive) {
    const bool tie =
        fabs(fma(partial.shift, kLn2<C>, -positive.logit())) < C(0x1p-10) * fabs(positive.logit());
    return tie && partial.sum < 16 && fabs(partial.sum - rint(partial.sum)) < C(0.125);
  }

  __device__ static C dlogit(const Coefficients& coefficients, C t, C scale_log2, Pair) {
    return coefficients[1] * fast_exp2(fma(t, scale_log2, -coefficients[0]));
  }
};

// logsumexp(all) - mean(positives), as softplus(d) + (logsumexp(positives) - mean(positives)) with
// d = logsumexp(negatives) - logsumexp(positives). The bracket is exactly zero for a single positive.
template <class Real, bool ParameterGrads>
struct Supervised : EpilogueTraits {
  using C = Real;
  using Sums = Exponentials<C, ParameterGrads>;
  using Coefficients = Values<C, 5>;
  static constexpr int kCoefficients = 5;
  static constexpr bool kLabelled = true, kExponential = true;

  struct Partial {
    Sums negatives, positives;
    C count, total;  // of the positives, and of their t
  };

  __device__ static Partial empty() { return {Sums::empty(), Sums::empty(), 0, 0}; }
  __device__ static Partial merge(const Partial& a, const Partial& b) {
    return {Sums::merge(a.negatives, b.negatives), Sums::merge(a.positives, b.positives), a.count + b.count,
            a.total + b.total};
  }

  template <int N, class Pairs>
  __device__ static void absorb(Partial& partial, const Values<C, N>& t, const ForwardRow<C>& row,
                                Pairs pairs) {
    Values<C, N> negatives, positives;
    C total = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool positive = pairs(i).same_label && t[i] > -infinity<C>();
      negatives[i] = positive ? -infinity<C>() : t[i];
      positives[i] = positive ? t[i] : -infinity<C>();
      if (positive) partial.count += 1, total += t[i];
    }
    partial.total += total;
    partial.negatives.absorb(negatives, row.scale_log2);
    partial.positives.absorb(positives, row.scale_log2);
  }

  __device__ static Term<C, kCoefficients> term(const Partial& partial, const ForwardRow<C>& row,
                                                Positive<C>) {
    const auto& [negatives, positives, count, total] = partial;
    if (count == 0) {
      const C zero = 0 * (negatives.sum + row.scale_log2);  // or NaN
      return {zero, 0, zero, 0, 0, 0, {negatives.shift, zero, 0, 0, 0}};
    }
    const C mean_t = total / count;
    const C d = negatives.log_sum_minus(positives.shift * kLn2<C>) - log(positives.sum);
    const op::Logistic<C> share(d);
    C value = op::softplus(d), dt = share.of_x * (negatives.mean_t() - positives.mean_t());
    Coefficients coefficients{negatives.shift, negatives.over_sum(share.of_x), positives.shift, 0,
                              -share.of_x};
    if (count > 1) {
      value += positives.log_sum_minus(mean_t * row.scale_log2 * kLn2<C>);
      dt += positives.mean_t() - mean_t;
      coefficients[3] = positives.over_sum(share.of_minus_x), coefficients[4] = -1 / count;
    }
    return {value, 1, dt * row.to_similarity, 0, 0, count > 1 ? 1 : share.of_x, coefficients};
  }

  __device__ static C dlogit(const Coefficients& coefficients, C t, C scale_log2, Pair pair) {
    const bool positive = pair.same_label;
    const C power = fast_exp2(fma(t, scale_log2, positive ? -coefficients[2] : -coefficients[0]));
    return positive ? fma(coefficients[3], power, coefficients[4]) : coefficients[1] * power;
  }
};

// Σ softplus(negatives) + softplus(-positive).
template <class Real, bool ParameterGrads>
struct Sigmoid : EpilogueTraits {
  using C = Real;
  using Partial = Values<C, 3>;  // the sums of softplus(logit), of σ(logit) and of t σ(logit)
  using Coefficients = Values<C, 2>;
  static constexpr int kCoefficients = 2;

  __device__ static Partial empty() { return {}; }
  __device__ static Partial merge(const Partial& a, const Partial& b) { return a + b; }

  // Σ log(1 + small) is log1p of Π (1 + small) - 1: one logarithm for all N, and no 1 swallows a small term.
  template <int N, class Pairs>
  __device__ static void absorb(Partial& partial, const Values<C, N>& t, const ForwardRow<C>& row, Pairs) {
    C linear = 0, product = 0, sigmoids = 0, moment = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const C logit = fma(t[i], row.scale_log2, row.bias_log2), small = fast_exp2(-fabs(logit));
      linear += fmax(logit, C(0));
      product = fma(product, small, product + small);
      if constexpr (ParameterGrads) {
        const C sigmoid = (logit > 0 ? 1 : small) * fast_reciprocal(1 + small);
        sigmoids += sigmoid;
        moment = fma(sigmoid, op::above_minus_infinity(t[i]), moment);
      }
    }
    partial = partial + Partial{fma(linear, kLn2<C>, log1p(product)), sigmoids, moment};
  }

  __device__ static Term<C, kCoefficients> term(const Partial& partial, const ForwardRow<C>& row,
                                                Positive<C> positive) {
    const C miss = op::sigmoid(-positive.logit());
    const C dscale = fma(partial[2], row.to_similarity, -miss * positive.similarity);
    const C value = partial[0] + op::softplus(-positive.logit());
    return {value, 1, dscale, partial[1] - miss, -miss, fmin(partial[0], C(1)), {-row.bias_log2, 1}};
  }

  __device__ static C dlogit(const Coefficients& coefficients, C t, C scale_log2, Pair) {
    return coefficients[1] * fast_reciprocal(1 + fast_exp2(fma(-t, scale_log2, coefficients[0])));
  }
};

}  // namespace cupyops
