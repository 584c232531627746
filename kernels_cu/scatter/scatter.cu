// result[b, r] = the sum of grad[b, i] over the i with indices[b, i] = r, in a fixed order.
//
// Each batch's (row, position) keys are sorted, so that a row's positions form one range. Every aligned chunk
// of 64, 64², ... keys within one row is summed first, so that no thread adds a long range serially.
#include "common/indexing.cuh"
#include "common/pack.cuh"

namespace cupyops {

constexpr int kScatterThreads = 256;
constexpr int kChunkBits = 6;
constexpr int kLevels = 8;

struct Keys {
  i64 count;  // keys per batch
  u64 rows;   // the table's rows; an out-of-range index gets this row
  i64 position_bits;

  __device__ u64 key(u64 row, i64 position) const { return min(row, rows) << int(position_bits) | position; }
  __device__ u64 row(u64 key) const { return key >> int(position_bits); }
  __device__ i64 position(u64 key) const { return key & ((1ull << int(position_bits)) - 1); }
};

// One thread for each index. The first axis is the batch.
template <int Axes>
struct ThreadGrid {
  Shape<Axes> shape;

  __device__ Index<Axes> index() const {
    return shape.unravel(i64(blockIdx.x) * kScatterThreads + threadIdx.x);
  }
  __device__ bool contains(const Index<Axes>& index) const { return index[0] < shape.extents[0].size; }
};

struct KeyParams {
  ThreadGrid<2> threads;
  Keys keys;
};

struct SortParams {
  ThreadGrid<2> threads;
  Keys keys;
  Strides<2> indices;
  i64 run;
};

struct MergeParams {
  ThreadGrid<2> threads;
  Keys keys;
  i64 run, merged_run;
};

// How many of `count` ascending keys are less than `key`.
__device__ __forceinline__ i64 rank_among(const u64* sorted, i64 count, u64 key) {
  i64 low = 0;
  while (low < count) {
    const i64 middle = (low + count) / 2;
    sorted[middle] < key ? low = middle + 1 : count = middle;
  }
  return low;
}

// Sorts each run of `run` keys, a power of two. Keys are distinct, so a key's place is the number of smaller
// keys.
template <class Integer>
__global__ void __launch_bounds__(kScatterThreads)
    sort_runs(const __grid_constant__ SortParams params, const Integer* indices, u64* sorted) {
  const i64 run = params.run;
  const Index<2> index = params.threads.index();
  if (!params.threads.contains(index)) return;
  const auto key = [&](i64 i) { return params.keys.key(indices[params.indices.offset({index[0], i})], i); };
  const u64 own_key = key(index[1]);
  const i64 first = index[1] & -run;
  int rank = 0;
  for (i64 i = first; i < min(first + run, params.keys.count); ++i) rank += key(i) < own_key;
  sorted[index[0] * params.keys.count + first + rank] = own_key;
}

// Merges sorted runs of `run` keys into runs of `merged_run`, both powers of two. A thread places one key.
__global__ void __launch_bounds__(kScatterThreads)
    merge_runs(const __grid_constant__ MergeParams params, const u64* runs, u64* merged) {
  const i64 run = params.run;
  const i64 merged_run = params.merged_run;
  const Index<2> index = params.threads.index();
  if (!params.threads.contains(index)) return;
  runs += index[0] * params.keys.count;
  const u64 own_key = runs[index[1]];
  const i64 first = index[1] & -merged_run;
  const i64 end = min(first + merged_run, params.keys.count);
  i64 place = first + (index[1] & (run - 1));
  for (i64 other = first; other < end; other += run) {
    if (other != (index[1] & -run)) place += rank_among(runs + other, min(run, end - other), own_key);
  }
  merged[index[0] * params.keys.count + place] = own_key;
}

// starts[b, r] is where row r's range begins, for r up to and including the number of rows.
__global__ void __launch_bounds__(kScatterThreads)
    find_starts(const __grid_constant__ KeyParams params, const u64* sorted, i64* starts) {
  const Index<2> index = params.threads.index();
  if (!params.threads.contains(index)) return;
  starts[index[0] * (params.keys.rows + 1) + index[1]] =
      rank_among(sorted + index[0] * params.keys.count, params.keys.count, params.keys.key(index[1], 0));
}

struct RangeSumParams {
  ThreadGrid<3> threads;  // batch, range, lane
  Keys keys;
  Strides<3> grad;
  i64 width;
  i64 levels;                // how many levels of chunk sums are ready
  i64 level_first[kLevels];  // the first row of each level's sums within a batch's; level 0 has none
  i64 chunks;                // per batch, over all levels
};

// Sums grad over ranges of the sorted keys. With `starts`, a range is one table row's keys and `out` is the
// result. Without, a range is one chunk of the next level and `out` is `chunk_sums`. A thread takes U packs
// of columns of one range, strided by the number of lanes. With `Weighted`, each row of grad has a weight.
template <class T, class C, class Out, int N, int U, bool Weighted>
__global__ void __launch_bounds__(kScatterThreads)
    sum_ranges(const __grid_constant__ RangeSumParams params, const u64* sorted, const i64* starts,
               const T* grad, const Compute<T>* weights, const C* chunk_sums, Out* out) {
  const Index<3> index = params.threads.index();
  if (!params.threads.contains(index)) return;
  const i64 batch = index[0];
  const i64 range = index[1];
  sorted += batch * params.keys.count;

  i64 begin, end;
  if (starts) {
    starts += batch * (params.keys.rows + 1) + range;
    begin = starts[0];
    end = starts[1];
    out += (batch * params.keys.rows + range) * params.width;
  } else {
    const int bits = kChunkBits * (params.levels + 1);
    begin = range << bits;
    end = (range + 1) << bits;
    if (params.keys.row(sorted[begin]) != params.keys.row(sorted[end - 1])) return;
    out += (batch * params.chunks + params.level_first[params.levels + 1] + range) * params.width;
  }

  const auto column = [&](int u) { return (u * params.threads.shape.extents[2].size + index[2]) * N; };
  const auto span = [&](int u) { return Span<N>::of(column(u), params.width); };
  Values<C, N> totals[U] = {};
  const auto add = [&](auto pack, const auto* row, i64 stride, C weight) {
    decltype(pack) packs[U];
#pragma unroll
    for (int u = 0; u < U; ++u) packs[u] = pack.load(row + column(u) * stride, span(u), stride);
#pragma unroll
    for (int k = 0; k < U * N; ++k) totals[k / N][k % N] += weight * packs[k / N][k % N];
  };
  while (begin < end) {
    const auto chunk_fits = [&](i64 size) { return (begin & (size - 1)) == 0 && begin + size <= end; };
    int level = 0;
    while (level < params.levels && chunk_fits(1ll << kChunkBits * (level + 1))) ++level;
    if (level == 0) {
      const i64 position = params.keys.position(sorted[begin]);
      add(Pack<T, N>(), grad + params.grad.row({batch, position}), params.grad.last(),
          Weighted ? weights[position] : 1);
    } else {
      const i64 chunk = batch * params.chunks + params.level_first[level] + (begin >> kChunkBits * level);
      add(Pack<C, N>(), chunk_sums + chunk * params.width, 1, 1);
    }
    begin += 1ll << kChunkBits * level;
  }

#pragma unroll
  for (int u = 0; u < U; ++u) {
    Values<Compute<Out>, N> results;
#pragma unroll
    for (int i = 0; i < N; ++i) results[i] = totals[u][i];
    Pack<Out, N>::rounded(results).store(out + column(u), span(u));
  }
}

}  // namespace cupyops
