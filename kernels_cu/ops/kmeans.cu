// k-means, apart from its search and its sums. In each kernel a team takes a row.
#include "search/rows.cuh"

namespace cupyops {

// Place i of a permutation of `count` indices that the seed chooses: a Feistel network on the next power of
// four, applied again until the result is in range.
__device__ inline u32 permuted(u32 i, u32 count, u64 seed) {
  constexpr u64 kOdd = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio
  const int bits = (33 - __clz(count)) / 2;
  const u32 half = (1u << bits) - 1;
  do {
    for (int round = 1; round <= 8; ++round) {
      u64 mixed = (seed * kOdd + round) * kOdd + (i & half);
      mixed = (mixed ^ mixed >> 32) * kOdd;
      mixed = (mixed ^ mixed >> 29) * kOdd;
      i = (i & half) << bits | ((i >> bits ^ mixed >> 40) & half);
    }
  } while (i >= count);
  return i;
}

template <class C>
struct CentroidParams {
  RowTeam<C> rows;
  Matrix source, centroids;
  i64 unit;  // whether the centroids are normalised
  i64 draws, seed;
  i64 first_row, all_rows;  // of the source among those of all ranks
};

template <class C>
__device__ void store_divided(const CentroidParams<C>& params, void* centroids, const MatrixRow& row,
                              C divisor) {
  const RowTeam<C>& rows = params.rows;
  rows.for_packs(
      [&](i64 column, auto pack) {
#pragma unroll
        for (int i = 0; i < rows.N; ++i) pack[i] /= divisor;
        params.centroids.template store<C>(centroids, rows.number(), column, rows.width, pack);
      },
      row);
}

// From the source's own rows, or with `draws` from rows that the seed picks. It skips those of other ranks.
template <class C>
__global__ void __launch_bounds__(kTeamThreads, 2)
    start_centroids(const __grid_constant__ CentroidParams<C> params, void* source, void* centroids) {
  const i64 number = min(params.rows.number(), params.centroids.rows - 1);
  const i64 chosen =
      (params.draws ? permuted(number, params.all_rows, params.seed) : number) - params.first_row;
  const bool own = u64(chosen) < u64(params.source.rows);
  const MatrixRow row{params.source, source, own ? chosen : 0};
  const C divisor = params.unit ? maximum(sqrt(params.rows.squares(row)), kNormEps<C>) : 1;
  if (own && number == params.rows.number()) store_divided(params, centroids, row, divisor);
}

// The source has each cluster's sum, and `starts` the running count of the points. A cluster without points,
// or without a direction, keeps its centroid.
template <class C>
__global__ void __launch_bounds__(kTeamThreads, 2)
    move_centroids(const __grid_constant__ CentroidParams<C> params, void* sums, const i64* starts,
                   void* centroids) {
  const RowTeam<C>& rows = params.rows;
  const i64 number = min(rows.number(), params.centroids.rows - 1);
  const MatrixRow sum{params.source, sums, number};
  const C divisor = params.unit ? sqrt(rows.squares(sum)) : starts[number + 1] - starts[number];
  if (number == rows.number() && divisor != 0) store_divided(params, centroids, sum, divisor);
}

constexpr int kOriginSamples = 15;

// A thread takes a column, and gives the median of the first few centroids there, or 0 if none is finite.
template <class C>
__global__ void __launch_bounds__(kTeamThreads, 2)
    find_origin(const __grid_constant__ CentroidParams<C> params, const C* centroids, C* origin) {
  const i64 column = i64(blockIdx.x) * kTeamThreads + threadIdx.x;
  if (column >= params.rows.width) return;
  const int count = min(params.centroids.rows, i64(kOriginSamples));
  const auto item = [&](int i) { return centroids[i * params.rows.width + column]; };
  C median = 0;
  for (int i = 0, best = count; i < count; ++i) {
    int balance = 0;
    for (int j = 0; j < count; ++j) balance += (item(j) < item(i)) - (item(j) > item(i));
    if (fabs(item(i)) <= kLargest<C> && abs(balance) < best) {
      best = abs(balance);
      median = item(i);
    }
  }
  origin[column] = median;
}

// A point's score x . c - |c|^2 / 2 cancels to noise far from 0. With d = c - origin, the score
// x . d - d . (origin + d / 2) has the same order over the centroids, and keeps its digits.
template <class C>
__global__ void __launch_bounds__(kTeamThreads, 2)
    centre_centroids(const __grid_constant__ CentroidParams<C> params, void* centroids, void* origin,
                     void* centred, C* shifts) {
  const RowTeam<C>& rows = params.rows;
  const i64 number = min(rows.number(), params.centroids.rows - 1);
  const MatrixRow centroid{params.centroids, centroids, number};
  const MatrixRow from{params.centroids, origin, 0};
  const auto add = [](auto& sum, C c, C o) { sum[0] = fma(o - c, fma(c - o, C(0.5), o), sum[0]); };
  const C shift = rows.template sums<1>(add, centroid, from)[0];
  if (number != rows.number()) return;
  if (rows.leads()) shifts[number] = shift;
  const auto store = [&](i64 column, auto pack, const auto& origins) {
#pragma unroll
    for (int i = 0; i < rows.N; ++i) pack[i] -= origins[i];
    params.centroids.template store<C>(centred, number, column, rows.width, pack);
  };
  rows.for_packs(store, centroid, from);
}

template <class X>
struct NormParams {
  RowTeam<X> rows;
  Matrix points;
};

template <class X, class C = Compute<X>>
__global__ void __launch_bounds__(kTeamThreads, 2)
    inverse_norms(const __grid_constant__ NormParams<X> params, void* points, C* inverses) {
  const i64 number = min(params.rows.number(), params.points.rows - 1);
  const C squares = params.rows.squares(MatrixRow{params.points, points, number});
  if (params.rows.leads() && number == params.rows.number()) {
    inverses[number] = InverseNorm<C>(squares, kNormEps<C>).value;
  }
}

}  // namespace cupyops
