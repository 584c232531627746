// An epilogue: what a loss does with the logits of one row. Both paths run the same one. It has
//   Partial                     what the forward pass keeps of a row's logits; `empty()` before the first
//   absorb(partial, t, ...)     adds N logits, t[i] scale_log2 + bias_log2 to base 2; -inf is masked
//   merge(a, b)                 the Partial of two parts together
//   term(partial, row, ...)     the row's term of the loss, and all that its gradient needs
//   dlogit(coefficients, ...)   the term's gradient with respect to one logit, from what `term` left
// The positive is not among those logits. Its gradient, `dpositive`, is exact and is applied in float32,
// whereas the textbook's "probability - 1" cancels to noise once training works.
#pragma once
#include "pairs/table.cuh"

namespace cupyops {

// The forward pass's view of a row. With t = (its product with another row) (that row's descale) sign,
// their similarity is t to_similarity, and their logit to base 2 is t scale_log2 + bias_log2.
template <class C>
struct ForwardRow {
  C to_similarity, scale_log2, bias_log2;
  C sign;  // of the scale, so that scale_log2 is positive and the largest t is the largest logit

  ForwardRow() = default;
  __device__ ForwardRow(const Table& table, RowStats<C> stats, int row) {
    const C descale = stats.at(table, stats.kDescale, row);
    sign = copysign(C(1), stats.scale_log2());
    to_similarity = descale * sign;
    scale_log2 = fabs(stats.row_scale_log2(descale)), bias_log2 = stats.bias() * kLog2E<C>;
  }
};

// The row's pair with its partner.
template <class C>
struct Positive {
  C similarity, logit;  // the logit to base e
};

// One row of the state that the forward pass saves for the backward pass.
template <class C, int Coefficients>
struct Term {
  C value;
  C counted;                   // 1 if a mean counts it, else 0
  C dscale, dbias, dpositive;  // its gradients with respect to the scale, the bias and the positive's logit
  C bound;                     // no other dlogit is larger
  // Shifts at the even places. The others are multiplied by the incoming gradient, as is a last odd one out.
  Values<C, Coefficients> coefficients;

  __device__ static constexpr bool is_shift(int i) { return i % 2 == 0 && i + 1 < Coefficients; }
};

// The backward pass's view of a row. With `HasTerm`, the row's own term depends on the logits at hand.
template <class Epilogue, bool HasTerm>
struct BackwardRow {
  using C = typename Epilogue::C;
  static constexpr int kFields = HasTerm ? 1 + Epilogue::kCoefficients : 1;

  Values<C, kFields> fields;  // its descale, then its coefficients

  __device__ static int stat(int field) {
    return field ? RowStats<C>::kCoefficients + field - 1 : RowStats<C>::kDescale;
  }

  __device__ static BackwardRow read(const Table& table, RowStats<C> stats, int row) {
    BackwardRow result;
#pragma unroll
    for (int i = 0; i < kFields; ++i) result.fields[i] = stats.at(table, stat(i), row);
    return result;
  }

  __device__ C descale() const { return fields[0]; }

  __device__ C dlogit(C t, C scale_log2, bool positive) const {
    typename Epilogue::Coefficients coefficients;
#pragma unroll
    for (int i = 0; i < Epilogue::kCoefficients; ++i) coefficients[i] = fields[1 + i];
    return Epilogue::dlogit(coefficients, t, scale_log2, positive);
  }
};

// The loss's gradient with respect to the logit of two rows, through the terms of both. `product` is that of
// the stored rows or `masked_product`, and `scale_log2` is the own row's.
template <class Epilogue, bool OwnHasTerm, bool OtherHasTerm, class C>
__device__ __forceinline__ C pair_dlogit(const BackwardRow<Epilogue, OwnHasTerm>& own,
                                         const BackwardRow<Epilogue, OtherHasTerm>& other, C product,
                                         C scale_log2, bool same_label) {
  const C t = product * other.descale();
  const bool positive = Epilogue::kLabelled && same_label && t > -infinity<C>();
  if constexpr (OwnHasTerm && OtherHasTerm) {
    return own.dlogit(t, scale_log2, positive) + other.dlogit(t, scale_log2, positive);
  } else if constexpr (OwnHasTerm) {
    return own.dlogit(t, scale_log2, positive);
  } else {
    return other.dlogit(t, scale_log2, positive);
  }
}

// The product of two rows whose logit is -inf.
template <class C>
__device__ C masked_product(C scale_log2) {
  return copysign(infinity<C>(), -scale_log2);
}

}  // namespace cupyops
