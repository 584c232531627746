// The epilogues of the contrastive losses (pairs/epilogue.cuh). With `ParameterGrads`, the forward pass also
// finds each term's gradients with respect to the scale and the bias.
#pragma once
#include "ops/activations.cuh"
#include "pairs/epilogue.cuh"

namespace cupyops {

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ double fast_exp2(double x) { return exp2(x); }

// Σ 2^logit as 2^shift sum, with a running maximum for the shift, and Σ t 2^logit likewise.
template <class C, bool ParameterGrads>
struct Exponentials {
  C shift, sum, moment;

  __device__ static Exponentials empty() { return {-kLargest<C>, 0, 0}; }

  template <int N>
  __device__ void absorb(const Values<C, N>& t, C scale_log2) {
    C largest = t[0];
#pragma unroll
    for (int i = 1; i < N; ++i) largest = fmax(largest, t[i]);  // a NaN reaches the sum instead
    const C raised = fmax(shift, largest * scale_log2);
    C new_sum, new_moment = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const C power = fast_exp2(fma(t[i], scale_log2, -raised));
      new_sum = i ? new_sum + power : power;
      if constexpr (ParameterGrads) new_moment = fma(power, op::above_minus_infinity(t[i]), new_moment);
    }
    const C decay = fast_exp2(shift - raised);
    *this = {raised, fma(sum, decay, new_sum), ParameterGrads ? fma(moment, decay, new_moment) : 0};
  }

  __device__ static Exponentials merge(const Exponentials& a, const Exponentials& b) {
    const C shift = fmax(a.shift, b.shift), p = fast_exp2(a.shift - shift), q = fast_exp2(b.shift - shift);
    return {shift, fma(a.sum, p, b.sum * q), ParameterGrads ? fma(a.moment, p, b.moment * q) : 0};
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
template <class Real, bool ParameterGrads>
struct CrossEntropy {
  using C = Real;
  using Partial = Exponentials<C, ParameterGrads>;
  using Coefficients = Values<C, 2>;
  static constexpr int kCoefficients = 2;
  static constexpr bool kLabelled = false;  // whether equal ids make positives, rather than nothing

  __device__ static Partial empty() { return Partial::empty(); }
  __device__ static Partial merge(const Partial& a, const Partial& b) { return Partial::merge(a, b); }

  template <int N, class SameLabel>
  __device__ static void absorb(Partial& partial, const Values<C, N>& t, const ForwardRow<C>& row,
                                SameLabel) {
    partial.absorb(t, row.scale_log2);
  }

  __device__ static Term<C, kCoefficients> term(const Partial& partial, const ForwardRow<C>& row,
                                                Positive<C> positive) {
    const C d = partial.log_sum_minus(positive.logit);
    const C miss = op::sigmoid(d);  // the probability of all negatives
    const C dscale = miss * fma(partial.mean_t(), row.to_similarity, -positive.similarity);
    return {op::softplus(d), 1, dscale, 0, -miss, miss, {partial.shift, partial.over_sum(miss)}};
  }

  __device__ static C dlogit(const Coefficients& coefficients, C t, C scale_log2, bool) {
    return coefficients[1] * fast_exp2(fma(t, scale_log2, -coefficients[0]));
  }
};

// logsumexp(all) - mean(positives), as softplus(d) + (logsumexp(positives) - mean(positives)) with
// d = logsumexp(negatives) - logsumexp(positives). The bracket is exactly zero for a single positive.
template <class Real, bool ParameterGrads>
struct Supervised {
  using C = Real;
  using Sums = Exponentials<C, ParameterGrads>;
  using Coefficients = Values<C, 5>;
  static constexpr int kCoefficients = 5;
  static constexpr bool kLabelled = true;

  struct Partial {
    Sums negatives, positives;
    C count, total;  // of the positives, and of their t
  };

  __device__ static Partial empty() { return {Sums::empty(), Sums::empty(), 0, 0}; }
  __device__ static Partial merge(const Partial& a, const Partial& b) {
    return {Sums::merge(a.negatives, b.negatives), Sums::merge(a.positives, b.positives), a.count + b.count,
            a.total + b.total};
  }

  template <int N, class SameLabel>
  __device__ static void absorb(Partial& partial, const Values<C, N>& t, const ForwardRow<C>& row,
                                SameLabel same) {
    Values<C, N> negatives, positives;
    C total = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool positive = same(i) && t[i] > -infinity<C>();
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

  __device__ static C dlogit(const Coefficients& coefficients, C t, C scale_log2, bool positive) {
    const C power = fast_exp2(fma(t, scale_log2, positive ? -coefficients[2] : -coefficients[0]));
    return positive ? fma(coefficients[3], power, coefficients[4]) : coefficients[1] * power;
  }
};

// Σ softplus(negatives) + softplus(-positive).
template <class Real, bool ParameterGrads>
struct Sigmoid {
  using C = Real;
  using Partial = Values<C, 3>;  // the sums of softplus(logit), of σ(logit) and of t σ(logit)
  using Coefficients = Values<C, 2>;
  static constexpr int kCoefficients = 2;
  static constexpr bool kLabelled = false;

  __device__ static Partial empty() { return {}; }
  __device__ static Partial merge(const Partial& a, const Partial& b) { return a + b; }

  // Σ log(1 + small) is log1p of Π (1 + small) - 1: one logarithm for all N, and no 1 swallows a small term.
  template <int N, class SameLabel>
  __device__ static void absorb(Partial& partial, const Values<C, N>& t, const ForwardRow<C>& row,
                                SameLabel) {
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
    const C miss = op::sigmoid(-positive.logit);
    const C dscale = fma(partial[2], row.to_similarity, -miss * positive.similarity);
    const C value = partial[0] + op::softplus(-positive.logit);
    return {value, 1, dscale, partial[1] - miss, -miss, fmin(partial[0], C(1)), {-row.bias_log2, 1}};
  }

  __device__ static C dlogit(const Coefficients& coefficients, C t, C scale_log2, bool) {
    return coefficients[1] * fast_reciprocal(1 + fast_exp2(fma(-t, scale_log2, coefficients[0])));
  }
};

}  // namespace cupyops
