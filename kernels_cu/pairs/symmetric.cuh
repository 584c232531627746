// The forward pass over a symmetric square of cosines, as NT-Xent's, from half of its products.
//
// No logit is above the scale. Unless that is large, it serves as every row's shift, and then one exponential
// counts for the logit's row and for its column. The rows form a ring of n tiles. Each takes its own tile and
// the next n / 2 as columns, so that all blocks have equal work and each pair of tiles meets once.
//
// The scale may be learnt, so the choice is made here. For a large one, each tile takes the whole ring.
#pragma once
#include "pairs/exponentials.cuh"
#include "pairs/scores.cuh"

namespace cupyops {

// Logits to base 2 then lie within 80 of the shift, where their powers and the sums' reciprocals are safe.
constexpr float kMaxSharedShift = 40;

// A table of `rows` rows, as a ring of tiles of `tile` rows.
struct Ring {
  int tile, tiles;

  __device__ Ring(const Table& table, int tile) : tile(tile), tiles((int(table.rows) + tile - 1) / tile) {}

  __device__ static bool is_halved(RowStats<float> stats) {
    return fabs(stats->scale_log2) <= kMaxSharedShift;
  }
  __device__ int length() const { return tiles * tile; }
  // How far a column lies after the first row of a tile.
  __device__ int offset(int first_row, int column) const {
    return column - first_row + (column < first_row) * length();
  }
  // The offsets that count for their columns too. Two opposite tiles each meet the other for their rows
  // alone.
  __device__ int mutual_length() const { return (tiles - 1) / 2 * tile; }
  __device__ bool is_mutual(int offset) const { return u32(offset - tile) < u32(mutual_length()); }
};

// The slices of one split of a tile's part of the ring.
template <int Columns>
struct RingCursor : Slice {
  int length, left;

  __device__ bool done() const { return left <= 0; }
  __device__ void advance() {
    first = first + Columns < length ? first + Columns : 0;
    --left;
  }
};

// Σ 2^(logit - shift), and for the scale's gradient Σ cosine 2^(logit - shift).
template <class Partial>
using ColumnSums = Values<float, 1 + Partial::kMoments>;

// `column_sums` gets, for each tile of this launch, the sums of its mutual columns over its rows.
template <class Layout, class Epilogue, class Mask>
struct LossSymmetric : MaskedConsumer<Layout, Epilogue, Mask, true, false> {
  using Base = MaskedConsumer<Layout, Epilogue, Mask, true, false>;
  using Base::layout, Base::params, Base::stats, Base::N, Base::R, Base::kColumns, typename Base::Scores;
  using Partial = typename Epilogue::Partial;
  using Sums = ColumnSums<Partial>;
  static constexpr int kSums = sizeof(Sums) / sizeof(float);
  static constexpr bool kMergesColumns = true;
  static_assert(Layout::kBlockRows % kColumns == 0 && N % Layout::kRowStep == 0 && !Mask::kIds);

  struct ColumnData : Base::ColumnData {
    float of_warps[Layout::kWarps][kSums][kColumns];
  };

  Partial* partials;
  float* column_sums;
  bool halved;
  ForwardRow<float> rows[R];
  Partial of_rows[R];

  template <class... Parameters>
  __device__ LossSymmetric(const PairParams& params, float* stats, const i64* ids, Partial* partials,
                           float* column_sums, Parameters... parameters)
      : Base(params, stats, ids, parameters...),
        partials(partials),
        column_sums(column_sums),
        halved(Ring::is_halved(this->stats)) {}

  __device__ Ring ring() const { return {params.table, Layout::kBlockRows}; }
  __device__ int first_row() const { return int(params.own.first) + blockIdx.x * Layout::kBlockRows; }

  __device__ RingCursor<kColumns> slices(const MatmulShape& shape) const {
    const int count = (halved ? ring().tiles / 2 + 1 : ring().tiles) * (Layout::kBlockRows / kColumns);
    const int per_split = (count + gridDim.y - 1) / gridDim.y;
    const int before = blockIdx.y * per_split;
    const int first = (first_row() + i64(before) * kColumns) % ring().length();
    return {{first, int(shape.columns)}, ring().length(), min(per_split, count - before)};
  }

  __device__ void start() {
#pragma unroll
    for (int r = 0; r < R; ++r) {
      rows[r] = {params.table, stats, this->own(r)};
      of_rows[r] = Epilogue::empty();
      // A row past the end has no power, so it adds nothing to a column.
      if (halved) of_rows[r].shift = this->has_row(r) ? fabs(stats->scale_log2) : infinity<float>();
    }
  }

  __device__ void absorb(Scores& scores, const Where<ColumnData>& where) {
    this->mask(scores, where.data, where);
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const float factor = this->other(where.data, c).row_scale() * rows[0].to_t;
#pragma unroll
      for (int r = 0; r < R; ++r) scores[r][c] *= factor;
    }
    if (halved) return absorb_both_ways(scores, where);
#pragma unroll
    for (int r = 0; r < R; ++r) of_rows[r].absorb(scores[r], rows[r].scale_log2);
  }

  __device__ void merge_column(const ColumnData& data, int column, Slice slice) const {
    const int offset = ring().offset(first_row(), slice.first);
    if (!halved || !ring().is_mutual(offset)) return;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < Layout::kWarps; ++warp) sum += data.of_warps[warp][i][column];
      column_sums[(i64(blockIdx.x) * kSums + i) * ring().mutual_length() + (offset - ring().tile + column)] =
          sum;
    }
  }

  __device__ void finish() const {
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const Partial whole = merged<Epilogue>(Team{2}, of_rows[r]);
      if (!layout.leads_row() || !this->has_row(r)) continue;
      partials[params.of_rows.start + blockIdx.y * params.of_rows.stride + layout.row(r)] = whole;
    }
  }

 private:
  __device__ void absorb_both_ways(const Scores& t, const Where<ColumnData>& where) {
    Values<Values<float, kSums>, R> of_slice{};  // apart, so that a long row's sum takes fewer roundings
    const auto of_column = [&](int c) {
      Sums sums;
#pragma unroll
      for (int r = 0; r < R; ++r) {
        const float power = fast_exp2(fma(t[r][c], rows[r].scale_log2, -of_rows[r].shift));
        sums[0] = r ? sums[0] + power : power;
        of_slice[r][0] = c ? of_slice[r][0] + power : power;
        if constexpr (Partial::kMoments) {
          const float moment = power * op::above_minus_infinity(t[r][c]);
          sums[1] = fma(moment, rows[r].to_cosine, r ? sums[1] : 0);
          of_slice[r][1] += moment;
        }
      }
      return sums;
    };
#pragma unroll
    for (int c = 0; c < N; c += Layout::kRowStep) {
      const Sums sums = reduce_scatter<Layout::kRowStep>(c, of_column, [](auto a, auto b) { return a + b; });
      const int column = Layout::column(c + threadIdx.x % kWarp / 4);
#pragma unroll
      for (int i = 0; i < kSums; ++i) where.data.of_warps[layout.warp][i][column] = sums[i];
    }
#pragma unroll
    for (int r = 0; r < R; ++r) {
      of_rows[r].sum += of_slice[r][0];
      if constexpr (Partial::kMoments) of_rows[r].moment += of_slice[r][1];
    }
  }
};

// A block of threads takes 32 columns, and each of its warps an eighth of the tiles.
constexpr int kRingThreads = 256;

struct RingParams {
  Table table;
  Range own;  // the rows of the launch that left the sums
  i64 tile;
  i64 fresh;
};

// Adds the `column_sums` of one launch to `totals`, which are one more split of the rows' Partials.
template <class Epilogue, class Partial = typename Epilogue::Partial>
__global__ void __launch_bounds__(kRingThreads)
    add_column_sums(const __grid_constant__ RingParams params, RowStats<float> stats,
                    const float* __restrict__ column_sums, Partial* totals) {
  using Sums = ColumnSums<Partial>;
  constexpr int kSums = sizeof(Sums) / sizeof(float);
  const Ring ring(params.table, params.tile);
  const Team team{3, 5};
  const int column = min(team.number_in_grid(), params.table.rows - 1);
  const int tiles = Ring::is_halved(stats) ? (params.own.size() + ring.tile - 1) / ring.tile : 0;
  Sums sums{};
#pragma unroll 4
  for (int tile = team.member(); tile < tiles; tile += team.size()) {
    const int offset = ring.offset(int(params.own.first) + tile * ring.tile, column);
#pragma unroll
    for (int i = 0; ring.is_mutual(offset) && i < kSums; ++i) {
      sums[i] += column_sums[(i64(tile) * kSums + i) * ring.mutual_length() + (offset - ring.tile)];
    }
  }
  sums = team.sum(sums);
  if (team.member() != 0 || column != team.number_in_grid()) return;
  Partial partial = Epilogue::empty();
  if (tiles) {
    partial = {fabs(stats->scale_log2), sums[0], 0};
    if constexpr (Partial::kMoments)
      partial.moment = sums[1] / ForwardRow<float>(params.table, stats, column).to_cosine;
  }
  totals[column] = params.fresh ? partial : Epilogue::merge(totals[column], partial);
}

}  // namespace cupyops
