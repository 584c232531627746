// A guide: another model's table of the same rows, whose cosines choose the pairs that a loss leaves out.
//
// Its products become one bit for each pair of a block. A word has a thread's 16 columns of a slice of 64, in
// the order of the tensor cores' accumulators, so neither its writer nor its reader needs a shuffle.
#pragma once
#include "matmul/consumer.cuh"
#include "pairs/mask.cuh"

namespace cupyops {

constexpr int kMarkColumns = 64;  // of four words

// The four words of adjacent rows are adjacent, so that a warp reads whole sectors.
__device__ inline i64 marks_at(int row, int column, int rows) {
  return (i64(column / kMarkColumns) * rows + row) * 4;
}

struct MarkParams {
  Table table;       // the guide's
  Range own, other;  // the rows of it that A and B are
  Range block_rows;  // of which `own` is a part
};

// The consumer of the guide's products. It marks the pairs that are above their anchor's limit.
template <class Layout>
struct MarkPairs : Consumer<Layout> {
  using Base = Consumer<Layout>;
  using Base::layout, Base::N, Base::R, typename Base::C, typename Base::Scores;
  using Params = MarkParams;
  static constexpr int kByteColumns = kMarkColumns / 2;
  static_assert(Layout::kLanes == 4 && Layout::kColumns % kByteColumns == 0);

  struct alignas(16) ColumnData {
    C row_scales[Layout::kColumns];
  };

  const MarkParams& params;
  RowStats<C> stats;
  u16* marks;
  Values<C, R> row_scales, limits;

  __device__ MarkPairs(const MarkParams& params, C* stats, u16* marks)
      : params(params), stats{stats}, marks(marks) {}

  template <class Copy>
  __device__ void fetch(ColumnData& data, int i, Slice slice, Copy copy) const {
    const int row = int(params.other.first) + min(slice.first + i, slice.end - 1);
    copy(data.row_scales[i], stats.at(params.table, stats.kRowScale, row));
  }

  __device__ void start() {
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const int row = int(params.own.first) + min(layout.row(r), params.own.size() - 1);
      row_scales[r] = stats.at(params.table, stats.kRowScale, row);
      limits[r] = stats.at(params.table, stats.kLimit, row);
    }
  }

  // A slice may be only half a word wide. The first half clears the second, which the same thread stores
  // later, since splits are whole words.
  __device__ void absorb(const Scores& scores, const Where<ColumnData>& where) const {
#pragma unroll
    for (int first = 0; first < N; first += 8) {
      const int column = where.first + first * Layout::kLanes;
      if (column >= where.end) break;
      Values<u32, R> bytes{};
#pragma unroll
      for (int i = 0; i < 8 * R; ++i) {
        const int r = i % R;
        const int c = first + i / R;
        const C cosine = scores[r][c] * (row_scales[r] * Layout::of_column(where.data.row_scales, c));
        bytes[r] |= u32(cosine > limits[r]) << (c - first);
      }
#pragma unroll
      for (int r = 0; r < R; ++r) {
        if (layout.row(r) >= params.own.size()) break;
        const int row = int(params.own.first - params.block_rows.first) + layout.row(r);
        u16* const word = marks + marks_at(row, column, params.block_rows.size()) + threadIdx.x % 4;
        if (column % kMarkColumns == 0) {
          *word = bytes[r];
        } else {
          reinterpret_cast<u8*>(word)[1] = bytes[r];
        }
      }
    }
  }

  __device__ void finish() const {}
};

constexpr int kHideThreads = 256;

struct HideParams {
  i64 rows, columns, pitch;
};

// After cuBLAS, the loss's marked products are overwritten where they lie. A thread takes a word.
template <class C>
__global__ void hide_marked(const __grid_constant__ HideParams params, const u16* marks, RowStats<C> stats,
                            C* products) {
  using Slice = ScoreLayout<C, 1, 4, 1, kMarkColumns / 4>;
  const u32 word = blockIdx.x * kHideThreads + threadIdx.x;
  const u32 row = word / 4 % u32(params.rows);
  const i64 first = i64(word / 4 / u32(params.rows)) * kMarkColumns;
  if (first >= params.columns) return;
  const C masked = masked_product(stats->scale);
  for (u32 bits = marks[word]; bits; bits &= bits - 1) {
    const i64 column = first + Slice::column(__ffs(bits) - 1);
    if (column < params.columns) products[row * params.pitch + column] = masked;
  }
}

}  // namespace cupyops
