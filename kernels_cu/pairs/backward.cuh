// The consumers of a loss's backward pass, which turn each slice's logits into dlogits.
#pragma once
#include "matmul/mma.cuh"
#include "pairs/scores.cuh"

namespace cupyops {

template <class Layout, class Epilogue, class Mask, bool OwnHasTerm, bool OtherHasTerm>
struct BackwardConsumer : MaskedConsumer<Layout, Epilogue, Mask, OwnHasTerm, OtherHasTerm> {
  using Base = MaskedConsumer<Layout, Epilogue, Mask, OwnHasTerm, OtherHasTerm>;
  using Base::Base, Base::params, Base::stats, Base::R, typename Base::C;

  BackwardRow<Epilogue, OwnHasTerm> rows[R];
  Values<C, R> scales_log2, to_cosines;

  __device__ void start() {
#pragma unroll
    for (int r = 0; r < R; ++r) {
      rows[r] = rows[r].read(params.table, stats, this->own(r));
      scales_log2[r] = times_row_scale(stats->scale_log2, rows[r].row_scale());
      to_cosines[r] = rows[r].row_scale() * stats->side_scales[0] * stats->side_scales[1];
    }
  }

  // The logit of the thread's row r and column c, from their masked product.
  __device__ Logit<C> logit(const typename Base::ColumnData& data, int r, int c, C product,
                            C column_scale) const {
    const C t = product * column_scale;
    return {t, to_cosines[r], scales_log2[r], this->same_id(data, r, c) && t > -infinity<C>()};
  }
};

// For narrow rows. The dlogits lie in the registers just as a left operand must, so they are multiplied by
// the slice's rows at once, and added to this block's rows of sums.
template <class Layout, class Epilogue, class Mask, class T, int Width, bool OwnHasTerm, bool OtherHasTerm>
struct LossBackward : BackwardConsumer<Layout, Epilogue, Mask, OwnHasTerm, OtherHasTerm> {
  using Base = BackwardConsumer<Layout, Epilogue, Mask, OwnHasTerm, OtherHasTerm>;
  using Base::layout, Base::params, Base::stats, Base::rows, Base::N, Base::R, typename Base::Scores;
  static constexpr bool kAccumulates = true;
  static constexpr bool kMayShare = OwnHasTerm && OtherHasTerm && Epilogue::kExponential;

  float* results;
  bool shares_max;
  Values<Values<float, Width / 4>, R> sums{};

  template <class... Parameters>
  __device__ LossBackward(const PairParams& params, float* stats, const i64* ids, float* results,
                          Parameters... parameters)
      : Base(params, stats, ids, parameters...),
        results(results),
        shares_max(kMayShare && this->stats->shared_max != 0) {}

  template <class Where>
  __device__ void absorb(Scores& scores, const Where& where) {
    this->mask(scores, where.data, where);
    if constexpr (kMayShare) {
      if (shares_max) {
        const float shared = rows[0].coefficients().constant(0);
        return accumulate(scores, where, [&](const auto& row) { return row.with_max(shared); });
      }
    }
    accumulate(scores, where, [](const auto& row) { return row; });
  }

  __device__ void finish() const {
#pragma unroll
    for (int r = 0; r < R; ++r) {
      if (!this->has_row(r)) break;
      float* const target = results + (blockIdx.y * params.of_rows.stride + layout.row(r)) * Width;
#pragma unroll
      for (int c = 0; c < Width / 4; c += 2) {
        float* const items = target + Layout::column(c);
        Values<float, 2> two{sums[r][c], sums[r][c + 1]};
        if (!params.fresh) two = two + bit_cast<Values<float, 2>>(Pack<float, 2>::load(items));
        Pack<float, 2>::rounded(two).store(items);
      }
    }
  }

 private:
  // `adjusted` gives a BackwardRow as the dlogits are to see it.
  template <class Where, class Adjusted>
  __device__ void accumulate(const Scores& scores, const Where& where, const Adjusted& adjusted) {
#pragma unroll
    for (int k = 0; k < N / 4; ++k) {
      Values<Fragment, R / 2> dlogits{};
      // Where no product stands between the steps, ptxas starts all at once, and with labels it then spills.
      // Skipping the steps past the end keeps them apart.
      const bool skips = Epilogue::kLabelled && Where::kDefersProducts && where.first + 16 * k >= where.end;
#pragma unroll
      for (int half = 0; half < 2 && !skips; ++half) {
        const int c = 4 * k + 2 * half;
        const auto left = adjusted(this->other(where.data, c));
        const auto right = adjusted(this->other(where.data, c + 1));
#pragma unroll
        for (int r = 0; r < R; ++r) {
          const auto dlogit = [&](const auto& other, int c) {
            const auto logit = this->logit(where.data, r, c, scores[r][c], other.row_scale());
            return pair_dlogit(this->epilogue, adjusted(rows[r]), other, logit) * other.row_scale();
          };
          dlogits[r / 2][2 * half + r % 2] = T::pair(dlogit(left, c), dlogit(right, c + 1));
        }
      }
      where.accumulate(sums, k, dlogits);
    }
  }
};

// For wide rows, and on cuBLAS. It stores a block of dlogits in the products' type T, for cuBLAS to multiply.
// With `Scaled` they are multiplied by both row scales, so that one matrix serves the gradients of the
// block's rows and of its columns. Else the other operand has the scales (`level_rows` in pairs/blocks.cu).
template <class Layout, class Epilogue, class Mask, class T, bool Mutual, bool Scaled>
struct LossDlogits : BackwardConsumer<Layout, Epilogue, Mask, true, Mutual> {
  using Base = BackwardConsumer<Layout, Epilogue, Mask, true, Mutual>;
  using Base::layout, Base::params, Base::rows, Base::N, Base::R;
  using typename Base::C, typename Base::ColumnData, typename Base::Scores;

  T* block;

  template <class... Parameters>
  __device__ LossDlogits(const PairParams& params, C* stats, const i64* ids, T* block,
                         Parameters... parameters)
      : Base(params, stats, ids, parameters...), block(block) {}

  __device__ void absorb(Scores& scores, const Where<ColumnData>& where) const {
    this->mask(scores, where.data, where);
#pragma unroll
    for (int c = 0; c < N; c += 4) {
      typename Base::Other columns[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) columns[i] = this->other(where.data, c + i);
#pragma unroll
      for (int r = 0; r < R; ++r) {
        Values<C, 4> dlogits;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto logit = this->logit(where.data, r, c + i, scores[r][c + i], columns[i].row_scale());
          dlogits[i] = pair_dlogit(this->epilogue, rows[r], columns[i], logit);
          if constexpr (Scaled) dlogits[i] = dlogits[i] * rows[r].row_scale() * columns[i].row_scale();
        }
        const int room = this->has_row(r) ? int(params.pitch) - where.first : 0;
        store_four<Layout>(block + layout.row(r) * params.pitch + where.first, c, dlogits, room);
      }
    }
  }

  __device__ void finish() const {}
};

}  // namespace cupyops
