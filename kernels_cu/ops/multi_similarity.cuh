// The epilogue of the multi-similarity loss. The scale is 1, so a logit is a cosine s, and a term is
//   softplus(log Σ_positives e^(-α (s - base))) / α + softplus(log Σ_negatives e^(β (s - base))) / β.
#pragma once
#include "pairs/epilogue.cuh"
#include "pairs/exponentials.cuh"

namespace cupyops {

template <class Real, bool ParameterGrads>
struct MultiSimilarity : EpilogueTraits {
  using C = Real;
  using Sums = Exponentials<C, false>;
  static constexpr int kCoefficients = 4;
  static constexpr bool kLabelled = true, kExponential = true;

  C alpha, beta, base;

  struct Partial {
    Sums negatives, positives;
  };

  __device__ static Partial empty() { return {Sums::empty(), Sums::empty()}; }
  __device__ static Partial merge(const Partial& a, const Partial& b) {
    return {Sums::merge(a.negatives, b.negatives), Sums::merge(a.positives, b.positives)};
  }

  template <int N, class Pairs>
  __device__ void absorb(Partial& partial, const Values<C, N>& t, const ForwardRow<C>& row,
                         Pairs pairs) const {
    Values<C, N> negatives, positives;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool positive = pairs(i).same_label && t[i] > -infinity<C>();
      negatives[i] = positive ? -infinity<C>() : t[i];
      positives[i] = positive ? -t[i] : -infinity<C>();
    }
    partial.negatives.absorb(negatives, beta * row.scale_log2);
    partial.positives.absorb(positives, alpha * row.scale_log2);
  }

  __device__ Term<C, kCoefficients> term(const Partial& partial, const ForwardRow<C>&, Positive<C>) const {
    const auto& [negatives, positives] = partial;
    const C far = positives.log_sum_minus(-alpha * base), near = negatives.log_sum_minus(beta * base);
    const C push = negatives.over_sum(op::sigmoid(near)), pull = positives.over_sum(op::sigmoid(far));
    const C value = op::softplus(far) / alpha + op::softplus(near) / beta;
    return {value, 1, 0, 0, 0, fmax(push, pull), {negatives.shift, push, positives.shift, -pull}};
  }

  __device__ C dlogit(const Values<C, kCoefficients>& coefficients, C t, C scale_log2, Pair pair) const {
    const auto& [negative_shift, push, positive_shift, pull] = coefficients.at;
    const C slope = (pair.same_label ? -alpha : beta) * scale_log2;
    return (pair.same_label ? pull : push) *
           fast_exp2(fma(t, slope, -(pair.same_label ? positive_shift : negative_shift)));
  }
};

}  // namespace cupyops
