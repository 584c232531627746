// The sweep on tensor cores, whose scores exist only in registers. A block keeps its queries, and loops over
// the tiles of its split of the corpus. Four lanes share a query.
#include "pairs/mainloop.cuh"
#include "search/sweep.cuh"

namespace cupyops {

struct TileSweepParams {
  Sweep sweep;
  i64 width, query_stride, corpus_stride;  // all in whole packs
};

template <int Columns, bool Ids>
struct alignas(16) TileScales {
  RowScale<float> scales[Columns];
  i64 ids[Ids ? Columns : 2];
};

// As SharedRows::start_fill, from rows that lie `stride` apart and may be narrower than the tile.
template <int Rows, int Width, class T>
__device__ void start_strided_fill(SharedRows<Width> target, const T* source, i64 stride, int count,
                                   int width) {
  const int thread = fresh_thread_index(), row = thread / 8, pack = thread % 8;
  source += row * stride + pack * 8;
#pragma unroll
  for (int r = 0; r < Rows; r += kTileThreads / 8) {
#pragma unroll
    for (int p = 0; p < Width / 8; p += 8) {
      start_pack_copy(target.at(row, pack, r, p), source + r * stride + p * 8,
                      row < count - r && pack * 8 < width - p * 8);
    }
  }
}

template <class Selector, class T, int Width, int Slabs, int Columns>
using SweepLoop = Mainloop<T, Width, Slabs, Columns, TileScales<Columns, Selector::kIds>>;

template <class Selector, bool Shifted, class T, int Width, int Slabs, int Columns>
__global__ void __launch_bounds__(kTileThreads, kTileBlocksPerMultiprocessor)
    sweep_tiles(const __grid_constant__ TileSweepParams params, const T* queries,
                const RowScale<float>* query_scales, const i64* query_ids, const T* corpus,
                const RowScale<float>* scales, const i64* ids, typename Selector::State* states,
                typename Selector::Output* output) {
  using Loop = SweepLoop<Selector, T, Width, Slabs, Columns>;
  constexpr int R = Loop::kThreadRows, N = Loop::kThreadColumns, kLanes = 4;
  static_assert(kCorpusStep % Columns == 0);
  const Sweep& sweep = params.sweep;
  const Loop loop;
  const Selector selector{sweep, states, output};
  const bool leads = threadIdx.x % kLanes == 0;

  typename Selector::Running running[R];
  Values<float, R> factors{};
  Values<i64, R> own_ids{};
#pragma unroll
  for (int r = 0; r < R; ++r) {
    const int query = min(loop.offset(r), int(sweep.queries) - 1);
    running[r] = selector.start(query, loop.offset(r) < sweep.queries, leads);
    if constexpr (Shifted) factors[r] = query_scales[query].factor;
    if constexpr (Selector::kIds) own_ids[r] = query_ids[query];
  }

  const auto fill_own = [&](SharedRows<Width> target) {
    const int first = blockIdx.x * Loop::kRows;
    start_strided_fill<Loop::kRows>(target, queries + first * params.query_stride, params.query_stride,
                                    int(sweep.queries) - first, params.width);
  };
  const auto fill_tile = [&](typename Loop::Tile& tile, int first) {
    start_strided_fill<Columns>(loop.shared(tile.rows), corpus + first * params.corpus_stride,
                                params.corpus_stride, int(sweep.rows) - first, params.width);
    const int pair = 2 * fresh_thread_index();
    if (pair >= Columns) return;
    start_pack_copy(__cvta_generic_to_shared(tile.data.scales + pair), scales + first + pair, true);
    if constexpr (Selector::kIds) {
      start_pack_copy(__cvta_generic_to_shared(tile.data.ids + pair), ids + first + pair, true);
    }
  };
  const auto visit = [&](const typename Loop::Tile& tile, typename Loop::Products& products, int first) {
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const RowScale<float> scale = loop.of_column(tile.data.scales, c);
#pragma unroll
      for (int r = 0; r < R; ++r) products.at(r, c) = score_of<Shifted>(products.at(r, c), factors[r], scale);
    }
#pragma unroll
    for (int r = 0; r < R; ++r) {
      Values<float, N> scores;
#pragma unroll
      for (int c = 0; c < N; ++c) scores[c] = products.at(r, c);
      selector.template absorb<kLanes>(
          running[r], scores, [&](int c) { return int(sweep.first_row) + first + loop.column(c); },
          [&](int c) { return own_ids[r] == loop.of_column(tile.data.ids, c); });
    }
  };
  loop.template run<true>(sweep.begin(), sweep.end(), fill_own, fill_tile, visit);

#pragma unroll
  for (int r = 0; r < R; ++r) {
    selector.template finish<kLanes>(running[r], loop.offset(r), leads && loop.offset(r) < sweep.queries);
  }
}

}  // namespace cupyops
