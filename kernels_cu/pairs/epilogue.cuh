// An epilogue: what a loss does with the logits of one row. Both paths run the same one. It is a struct that
// derives from EpilogueTraits, whose members are the loss's parameters, each of type C. It has
//   Partial                     its statistics of a row's logits; `empty()` before the first
//   absorb(partial, t, ...)     adds N logits, t[i] scale_log2 + bias_log2 to base 2; -inf is masked
//   merge(a, b)                 the Partial of two parts together
//   term(partial, row, ...)     the row's term of the loss, and all that its gradient needs
//   dlogit(coefficients, ...)   the term's gradient with respect to one logit, from what `term` left
// The positive is not among those logits. Its gradient, `dpositive`, is exact and is applied in float32,
// whereas the textbook's "probability - 1" cancels to noise once training works.
#pragma once
#include "common/team.cuh"
#include "pairs/table.cuh"

namespace cupyops {

// An epilogue declares again those that are true of it.
struct EpilogueTraits {
  // Equal ids make positives, which are among the logits, rather than pairs that are left out.
  static constexpr bool kLabelled = false;
  // A shift s and the coefficient c after it enter a dlogit only as c 2^(x - s), for an x of at most s.
  static constexpr bool kExponential = false;
  // `term` reads the positive's sine.
  static constexpr bool kAngular = false;
};

// Which two rows of the table a logit joins. `row` has the term at hand.
struct Pair {
  int row, column;
  bool same_label;  // in the backward pass, only if the logit is not masked
};

// The forward pass's view of a row. With t = (its product with another row) (that row's descale) to_t,
// their similarity is t to_similarity, and their logit to base 2 is t scale_log2 + bias_log2.
template <class C>
struct ForwardRow {
  C to_t;  // it has the scale's sign, so that scale_log2 is positive and the largest t is the largest logit
  C to_similarity, scale_log2, bias_log2;

  ForwardRow() = default;
  __device__ ForwardRow(RowStats<C> stats, int side, C descale) {
    const C scale = stats->scale;
    descale *= stats->side_descales[side];
    to_t = copysign(stats->side_descales[1 - side], scale), to_similarity = copysign(descale, scale);
    scale_log2 = fabs(row_scale(scale * kLog2E<C>, descale)), bias_log2 = stats->bias * kLog2E<C>;
  }
  __device__ ForwardRow(const Table& table, RowStats<C> stats, int row)
      : ForwardRow(stats, table.side(row), stats.at(table, stats.kDescale, row)) {}
};

// The row's pair with its partner. Without a partner, the similarity is NaN.
template <class C>
struct Positive {
  C similarity, sine;
  C scale, bias;

  __device__ C logit() const { return fma(similarity, scale, bias); }  // to base e
};

// One row of the state that the forward pass saves for the backward pass.
template <class C, int Coefficients>
struct Term {
  C value;
  C counted;                   // 1 if a mean counts it, else 0
  C dscale, dbias, dpositive;  // its gradients with respect to the scale, the bias and scale x positive
  C bound;                     // no other dlogit is larger
  // Shifts at the even places. The others are multiplied by the incoming gradient, as is a last odd one out.
  Values<C, Coefficients> coefficients;
  C copy_dlogit;  // if the negatives that matter seem to be copies of the positive, the dlogit of each

  __device__ static constexpr bool is_shift(int i) { return i % 2 == 0 && i + 1 < Coefficients; }
};

template <class Epilogue>
__device__ typename Epilogue::Partial merged(Team team, const typename Epilogue::Partial& partial) {
  return team.reduce(partial, [](const auto& a, const auto& b) { return Epilogue::merge(a, b); });
}

// A team merges the splits of one row's Partial, which lie `stride` apart.
template <class Epilogue, class Partial>
__device__ Partial merged(Team team, const Partial* partials, int splits, i64 stride) {
  Partial partial = Epilogue::empty();
  for (int split = team.member(); split < splits; split += team.size()) {
    partial = Epilogue::merge(partial, partials[split * stride]);
  }
  return merged<Epilogue>(team, partial);
}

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

  // Where all shifts are equal, this tells the compiler so, and two terms then share one exponential.
  __device__ BackwardRow with_shift(C shift) const {
    BackwardRow result = *this;
#pragma unroll
    for (int i = 1; i + 1 < kFields; i += 2) result.fields[i] = shift;
    return result;
  }

  __device__ C dlogit(const Epilogue& epilogue, C t, C scale_log2, Pair pair) const {
    Values<C, Epilogue::kCoefficients> coefficients;
#pragma unroll
    for (int i = 0; i < Epilogue::kCoefficients; ++i) coefficients[i] = fields[1 + i];
    return epilogue.dlogit(coefficients, t, scale_log2, pair);
  }
};

// The loss's gradient with respect to the logit of two rows, through the terms of both. `product` is that of
// the stored rows or `masked_product`. `scale_log2` is the own row's, which is the pair's `row`.
template <class Epilogue, bool OwnHasTerm, bool OtherHasTerm, class C>
__device__ __forceinline__ C pair_dlogit(const Epilogue& epilogue,
                                         const BackwardRow<Epilogue, OwnHasTerm>& own,
                                         const BackwardRow<Epilogue, OtherHasTerm>& other, C product,
                                         C scale_log2, Pair pair) {
  const C t = product * other.descale();
  pair.same_label = Epilogue::kLabelled && pair.same_label && t > -infinity<C>();
  const Pair reversed{pair.column, pair.row, pair.same_label};
  if constexpr (OwnHasTerm && OtherHasTerm) {
    return own.dlogit(epilogue, t, scale_log2, pair) + other.dlogit(epilogue, t, scale_log2, reversed);
  } else if constexpr (OwnHasTerm) {
    return own.dlogit(epilogue, t, scale_log2, pair);
  } else {
    return other.dlogit(epilogue, t, scale_log2, reversed);
  }
}

}  // namespace cupyops
