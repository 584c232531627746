// The consumer of a loss's forward pass, which adds each slice's logits to its rows' Partials.
#pragma once
#include "pairs/kept.cuh"
#include "pairs/scores.cuh"

namespace cupyops {

// With `Mutual` it also gives each column's Partial over this block's rows. Unless `Kept` is Absent, it
// stores in that type what the backward pass needs of each logit (pairs/kept.cuh).
template <class Layout, class Epilogue, class Mask, bool Mutual, class Kept>
struct LossForward : MaskedConsumer<Layout, Epilogue, Mask, true, false> {
  using Base = MaskedConsumer<Layout, Epilogue, Mask, true, false>;
  using Base::layout, Base::params, Base::stats, Base::epilogue, Base::N, Base::R, Base::kColumns;
  using typename Base::C, typename Base::Scores;
  using Partial = typename Epilogue::Partial;
  using Words = Values<C, sizeof(Partial) / sizeof(C)>;
  static constexpr bool kMergesColumns = Mutual;

  struct WithColumnPartials : Base::ColumnData {
    C of_warps[Layout::kWarps][sizeof(Partial) / sizeof(C)][kColumns];
  };
  using ColumnData = Choose<Mutual, WithColumnPartials, typename Base::ColumnData>;

  Partial* partials;
  Kept* kept;
  C* exponents;

  ForwardRow<C> rows[R];
  Partial of_rows[R];

  template <class... Parameters>
  __device__ LossForward(const PairParams& params, C* stats, const i64* ids, Partial* partials, Kept* kept,
                         C* exponents, Parameters... parameters)
      : Base(params, stats, ids, parameters...), partials(partials), kept(kept), exponents(exponents) {}

  __device__ void start() {
#pragma unroll
    for (int r = 0; r < R; ++r) {
      rows[r] = {params.table, stats, this->own(r)};
      of_rows[r] = Epilogue::empty();
    }
  }

  __device__ void absorb(Scores& scores, const Where<ColumnData>& where) {
    this->mask(scores, where.data, where);
    if constexpr (Mutual) absorb_columns(scores, where);
    Values<C, N> factors;
#pragma unroll
    for (int c = 0; c < N; ++c) factors[c] = this->other(where.data, c).row_scale() * rows[0].to_t;
#pragma unroll
    for (int r = 0; r < R; ++r) {
      Logits<C, N> logits{rows[r]};
#pragma unroll
      for (int c = 0; c < N; ++c) {
        logits.t[c] = scores[r][c] * factors[c];
        logits.same_id[c] = this->same_id(where.data, r, c);
      }
      if constexpr (kPresent<Kept>) {
        absorb_and_store(r, logits, where.first);
      } else {
        epilogue.absorb(of_rows[r], logits);
      }
    }
  }

  __device__ void merge_column(const ColumnData& data, int column, Slice slice) const {
    if (column >= slice.end - slice.first) return;
    Partial whole = Epilogue::empty();
#pragma unroll 2
    for (int warp = 0; warp < Layout::kWarps; ++warp) {
      Words words;
#pragma unroll
      for (int i = 0; i < sizeof(Words) / sizeof(C); ++i) words[i] = data.of_warps[warp][i][column];
      whole = Epilogue::merge(whole, bit_cast<Partial>(words));
    }
    partials[params.of_columns.start + blockIdx.x * params.of_columns.stride + slice.first + column] = whole;
  }

  __device__ void finish() const {
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const Partial whole = merged<Epilogue>(Team{2}, of_rows[r]);
      if (!layout.leads_row() || !this->has_row(r)) continue;
      Partial& result = partials[params.of_rows.start + blockIdx.y * params.of_rows.stride + layout.row(r)];
      result = params.fresh ? whole : Epilogue::merge(result, whole);
    }
  }

 private:
  __device__ void absorb_and_store(int r, const Logits<C, N>& logits, int first) {
    static_assert(kColumns == kKeptColumns);
    Values<C, N> values;
    const C exponent = epilogue.absorb_and_keep(of_rows[r], logits, values);
    const int row = layout.row(r);
    const int room = this->has_row(r) ? int(params.pitch) - first : 0;
    if (room > 0) exponents[exponents_at(row, first, params.own.size()) + threadIdx.x % 4] = exponent;
#pragma unroll
    for (int c = 0; c < N; c += 4) {
      Values<C, 4> four;
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] = values[c + i] * kKeptUnit<Kept>;
      store_four<Layout>(kept + row * params.pitch + first, c, four, room);
    }
  }

  // The Partials meet within each warp by shuffles, and then across the warps in merge_column.
  __device__ void absorb_columns(const Scores& scores, const Where<ColumnData>& where) const {
    const int side = params.table.side(params.other.first);
    // Rows past the end are masked. Their products are 0, and a masked one is infinite.
    Values<C, R> factors, floors;
#pragma unroll
    for (int r = 0; r < R; ++r) {
      factors[r] = this->own_rows[r].row_scale * ForwardRow<C>(stats, side, 1).to_t;
      floors[r] = this->has_row(r) ? -C(0) : -infinity<C>();
    }
    const auto of_column = [&](int c) {
      Logits<C, R> logits{{stats, side, this->other(where.data, c).row_scale()}};
#pragma unroll
      for (int r = 0; r < R; ++r) {
        logits.t[r] = fma(scores[r][c], factors[r], floors[r]);
        logits.same_id[r] = this->same_id(where.data, r, c);
      }
      Partial partial = Epilogue::empty();
      epilogue.absorb(partial, logits);
      return bit_cast<Words>(partial);
    };
    const auto merge = [](const Words& a, const Words& b) {
      return bit_cast<Words>(Epilogue::merge(bit_cast<Partial>(a), bit_cast<Partial>(b)));
    };
#pragma unroll
    for (int c = 0; c < N; c += Layout::kRowStep) {
      const Words words = reduce_scatter<Layout::kRowStep>(c, of_column, merge);
      const int column = Layout::column(c + threadIdx.x % kWarp / 4);
#pragma unroll
      for (int i = 0; i < sizeof(Words) / sizeof(C); ++i)
        where.data.of_warps[layout.warp][i][column] = words[i];
    }
  }
};

}  // namespace cupyops
