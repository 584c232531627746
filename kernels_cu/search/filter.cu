// Prepares what the sweeps of search/filter.cuh read.
#include "search/filter.cuh"
#include "search/stage.cuh"

namespace cupyops {

template <class X>
struct BoundsParams {
  RowTeam<X> rows;
  Matrix queries;
  Vector least, most;
  i64 metric, largest;
};

// A team takes a query. A bound that has no array is the number beside it.
template <class X, class T, class Row, class C = Compute<X>>
__global__ void __launch_bounds__(kTeamThreads, 2)
    find_bounds(const __grid_constant__ BoundsParams<X> params, void* queries, C least, void* all_least,
                C most, void* all_most, Bounds<C>* bounds) {
  const RowTeam<X>& rows = params.rows;
  const i64 number = min(rows.number(), params.queries.rows - 1);
  const C squares = rows.squares(Row{params.queries, queries, number});
  if (!rows.leads() || number != rows.number()) return;
  if (all_least) least = params.least.template read<C>(all_least, number);
  if (all_most) most = params.most.template read<C>(all_most, number);

  const i64 metric = params.metric;
  const C factor = Scaling<X, T>(squares, metric).scale.factor;
  const auto as_swept = [&](C score) {
    if (metric == kHamming) return 2 * score + squares;
    return metric == kEuclidean ? (squares + score * fabs(score)) / 2 : score / factor;
  };
  // Relative to the product of the two norms.
  const C rounding =
      !kSame<X, T> ? 0x1.1p-10 : (kSame<C, float> ? 0x1p-20 : 0x1p-49) * (1 + rows.width / C(512));
  const C error = metric == kCosine ? 1 / factor : metric == kEuclidean ? squares / 2 : 0;
  const C row_error = metric == kDot ? sqrt(2 * squares) / factor : metric == kEuclidean;
  const C floor = params.largest ? as_swept(least) : -as_swept(most);
  const C ceiling = params.largest ? as_swept(most) : -as_swept(least);
  bounds[number] = {least, most, fmax(floor, -kLargest<C>), ceiling, rounding * error, rounding * row_error};
}

struct ExcludedParams {
  Matrix indices;
  i64 count, corpus_rows;
};

// A block sorts one query's list, by counting. An index out of range becomes the corpus's length.
__global__ void __launch_bounds__(kTeamThreads)
    sort_excluded(const __grid_constant__ ExcludedParams params, const void* indices, int* sorted) {
  __shared__ int list[kMaxPerQuery];
  const int count = params.count;
  for (int i = threadIdx.x; i < count; i += kTeamThreads) {
    list[i] = min(u64(params.indices.read_id(indices, blockIdx.x, i)), u64(params.corpus_rows));
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += kTeamThreads) {
    int place = 0;
    for (int j = 0; j < count; ++j) place += list[j] < list[i] || (list[j] == list[i] && j < i);
    sorted[i64(blockIdx.x) * count + place] = list[i];
  }
}

struct RangeParams {
  i64 rows;
};

// A warp takes kCorpusStep rows.
__global__ void __launch_bounds__(kTeamThreads)
    find_id_ranges(const __grid_constant__ RangeParams params, const i64* ids, IdRange* ranges) {
  const i64 step = lanes<kWarp>().number_in_grid();
  const i64 first = step * kCorpusStep;
  if (first >= params.rows) return;
  const IdRange range = IdRange::of(ids + first, min(params.rows - first, i64(kCorpusStep)));
  if (threadIdx.x % kWarp == 0) ranges[step] = range;
}

}  // namespace cupyops
