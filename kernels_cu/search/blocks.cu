// The sweep over a block of products from cuBLAS, which it reads once. A warp takes a query and a split.
#include "common/pack.cuh"
#include "search/sweep.cuh"

namespace cupyops {

constexpr int kBlockSweepWarps = 8;

struct BlockSweepParams {
  Sweep sweep;
  i64 pitch;  // in whole packs
};

template <class Selector, bool Shifted, class C>
__global__ void __launch_bounds__(kBlockSweepWarps* kWarp, 2)
    sweep_block(const __grid_constant__ BlockSweepParams params, const C* products,
                const RowScale<C>* query_scales, const i64* query_ids, const RowScale<C>* scales,
                const i64* ids, typename Selector::State* states, typename Selector::Output* output) {
  constexpr int N = kCorpusStep / kWarp, kItems = kPackItems<C>;
  const Sweep& sweep = params.sweep;
  const int query = blockIdx.x * kBlockSweepWarps + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  if (query >= sweep.queries) return;
  const Selector selector{sweep, states, output};
  auto running = selector.start(query, true, lane == 0);
  const C factor = Shifted ? query_scales[query].factor : 0;
  const i64 own_id = Selector::kIds ? query_ids[query] : 0;
  products += query * params.pitch;

#pragma unroll 1
  for (int first = sweep.begin(); first < sweep.end(); first += kCorpusStep) {
    const auto row = [&](int c) { return first + (c / kItems * kWarp + lane) * kItems + c % kItems; };
    Pack<C> packs[N / kItems];
#pragma unroll
    for (int c = 0; c < N; c += kItems) {
      packs[c / kItems] = Pack<C>::load(products + row(c), Span<kItems>::of(row(c), sweep.rows));
    }
    Values<C, N> scores;
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const auto scale = Pack<RowScale<C>, kItems>::load(scales + row(c - c % kItems)).item(c % kItems);
      scores[c] = score_of<Shifted>(packs[c / kItems][c % kItems], factor, scale);
    }
    selector.template absorb<kWarp>(
        running, scores, [&](int c) { return int(sweep.first_row) + row(c); },
        [&](int c) { return own_id == Pack<i64, 2>::load(ids + row(c - c % 2)).item(c % 2); });
  }
  selector.template finish<kWarp>(running, query, lane == 0);
}

}  // namespace cupyops
