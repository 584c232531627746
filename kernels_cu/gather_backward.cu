// result[b, r] = the sum of grad[b, i] over the i with indices[b, i] = r, in a fixed order.
//
// Each batch's (row, position) keys are sorted, so that a row's positions form one range. So that no thread
// adds a long range alone, every aligned chunk of 64, 64², ... keys of one row is summed beforehand.
#include "common/indexing.cuh"
#include "common/pack.cuh"

namespace cupyops {

constexpr int kScatterThreads = 256;
constexpr int kChunkBits = 6;
constexpr int kLevels = 8;

struct Keys {
  i64 count;  // in each batch
  u64 rows;   // of the table; also the row of an index that is out of range
  i64 position_bits;

  __device__ u64 key(u64 row, i64 position) const { return min(row, rows) << int(position_bits) | position; }
  __device__ u64 row(u64 key) const { return key >> int(position_bits); }
  __device__ i64 position(u64 key) const { return key & ((1ull << int(position_bits)) - 1); }
};

template <int Axes>
struct KeyWalk {
  Shape<Axes> shape;  // one thread for each index; the first axis is the batch
  Keys keys;

  __device__ Index<Axes> own() const {
    return shape.unravel(i64(blockIdx.x) * kScatterThreads + threadIdx.x);
  }
  __device__ bool has(const Index<Axes>& index) const { return index[0] < shape.extents[0].size; }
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

// Sorts each run of `run` keys, a power of two. Keys are distinct, so a key's place is the number of lesser
// ones.
template <class Integer>
__global__ void __launch_bounds__(kScatterThreads)
    sort_runs(const __grid_constant__ KeyWalk<2> walk, const Integer* indices, i64 batch_stride, i64 stride,
              i64 run, u64* sorted) {
  const Index<2> own = walk.own();
  if (!walk.has(own)) return;
  const auto key = [&](i64 i) { return walk.keys.key(indices[own[0] * batch_stride + i * stride], i); };
  const u64 mine = key(own[1]);
  const i64 first = own[1] & -run;
  int rank = 0;
  for (i64 i = first; i < min(first + run, walk.keys.count); ++i) rank += key(i) < mine;
  sorted[own[0] * walk.keys.count + first + rank] = mine;
}

// Merges sorted runs of `run` keys into runs of `merged_run`, both powers of two. A thread places one key.
__global__ void __launch_bounds__(kScatterThreads)
    merge_runs(const __grid_constant__ KeyWalk<2> walk, const u64* runs, i64 run, i64 merged_run,
               u64* merged) {
  const Index<2> own = walk.own();
  if (!walk.has(own)) return;
  runs += own[0] * walk.keys.count;
  const u64 mine = runs[own[1]];
  const i64 first = own[1] & -merged_run, end = min(first + merged_run, walk.keys.count);
  i64 place = first + (own[1] & (run - 1));
  for (i64 other = first; other < end; other += run) {
    if (other != (own[1] & -run)) place += rank_among(runs + other, min(run, end - other), mine);
  }
  merged[own[0] * walk.keys.count + place] = mine;
}

// starts[b, r] is where row r's range begins, for r up to and including the number of rows.
__global__ void __launch_bounds__(kScatterThreads)
    find_starts(const __grid_constant__ KeyWalk<2> walk, const u64* sorted, i64* starts) {
  const Index<2> own = walk.own();
  if (!walk.has(own)) return;
  starts[own[0] * (walk.keys.rows + 1) + own[1]] =
      rank_among(sorted + own[0] * walk.keys.count, walk.keys.count, walk.keys.key(own[1], 0));
}

struct SumWalk : KeyWalk<3> {  // batch, range, lane
  Strides<3> grad;
  i64 width;
  i64 levels;                // of chunk sums that exist already
  i64 level_first[kLevels];  // the first row of each level's sums within a batch's; level 0 has none
  i64 chunks;                // in one batch, on all levels
};

// Sums ranges of the sorted keys: with `starts`, each table row's into `out`; without, each chunk of the next
// level into `out` = `chunk_sums`. A thread takes U packs of one range, a row of lanes apart.
template <class T, class C, class Out, int N, int U>
__global__ void __launch_bounds__(kScatterThreads)
    sum_ranges(const __grid_constant__ SumWalk walk, const u64* sorted, const i64* starts, const T* grad,
               const C* chunk_sums, Out* out) {
  const Index<3> own = walk.own();
  if (!walk.has(own)) return;
  const i64 batch = own[0], range = own[1];
  sorted += batch * walk.keys.count;

  i64 begin, end;
  if (starts) {
    starts += batch * (walk.keys.rows + 1) + range;
    begin = starts[0], end = starts[1];
    out += (batch * walk.keys.rows + range) * walk.width;
  } else {
    const int bits = kChunkBits * (walk.levels + 1);
    begin = range << bits, end = (range + 1) << bits;
    if (walk.keys.row(sorted[begin]) != walk.keys.row(sorted[end - 1])) return;
    out += (batch * walk.chunks + walk.level_first[walk.levels + 1] + range) * walk.width;
  }

  const auto column = [&](int u) { return (u * walk.shape.extents[2].size + own[2]) * N; };
  const auto span = [&](int u) { return Span<N>::of(column(u), walk.width); };
  Values<C, N> totals[U] = {};
  const auto add = [&](auto pack, const auto* row, i64 stride) {
    decltype(pack) packs[U];
#pragma unroll
    for (int u = 0; u < U; ++u) packs[u] = pack.load(row + column(u) * stride, span(u), stride);
#pragma unroll
    for (int k = 0; k < U * N; ++k) totals[k / N][k % N] += packs[k / N][k % N];
  };
  while (begin < end) {
    const auto chunk_fits = [&](i64 size) { return (begin & (size - 1)) == 0 && begin + size <= end; };
    int level = 0;
    while (level < walk.levels && chunk_fits(1ll << kChunkBits * (level + 1))) ++level;
    if (level == 0) {
      add(Pack<T, N>(), grad + walk.grad.row({batch, walk.keys.position(sorted[begin])}), walk.grad.last());
    } else {
      const i64 chunk = batch * walk.chunks + walk.level_first[level] + (begin >> kChunkBits * level);
      add(Pack<C, N>(), chunk_sums + chunk * walk.width, 1);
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
