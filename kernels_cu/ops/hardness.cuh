// The epilogue of InfoNCE with hardness weights (pairs/epilogue.cuh).
#pragma once
#include "ops/contrastive.cuh"

namespace cupyops {

// A negative's logit gains hardness × cosine, so it is the logit of a larger scale. The addend has no
// gradient, so the dlogits reach the rows and the scale just as CrossEntropy's do.
template <class Real, bool ParameterGrads>
struct HardenedCrossEntropy : CrossEntropy<Real, ParameterGrads> {
  using Base = CrossEntropy<Real, ParameterGrads>;
  using typename Base::C, typename Base::Partial;

  C hardness;  // not negative, as the scale is not, so a masked logit stays -inf

  // For a ForwardRow or a Logit. Both passes must round it alike.
  template <class Row>
  __device__ C hardened_scale_log2(const Row& row) const {
    return fma(hardness * kLog2E<C>, row.to_cosine, row.scale_log2);
  }

  template <int N>
  __device__ void absorb(Partial& partial, const Logits<C, N>& logits) const {
    partial.absorb(logits.t, hardened_scale_log2(logits.row));
  }

  template <int N>
  __device__ C absorb_and_keep(Partial& partial, const Logits<C, N>& logits, Values<C, N>& kept) const {
    partial.absorb(logits.t, hardened_scale_log2(logits.row), kept);
    return partial.shift;
  }

  __device__ auto term(const Partial& partial, const ForwardRow<C>& row, Positive<C> positive) const {
    auto term = Base::term(partial, row, positive);
    // A copy of the positive is a negative, and has the addend.
    Positive<C> copy = positive;
    copy.scale += hardness;
    term.copy_dlogit = Base::has_copies(partial, copy) ? term.weight(0) : 0;
    return term;
  }

  template <class OfRow>
  __device__ C dlogit(const OfRow& of_row, Logit<C> logit) const {
    logit.scale_log2 = hardened_scale_log2(logit);
    return Base::dlogit(of_row, logit);
  }
};

}  // namespace cupyops
