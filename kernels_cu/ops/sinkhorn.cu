// Sinkhorn-Knopp on Q = exp(x / T), which is never formed. Scaling column k is subtracting cₖ from its
// logits, and scaling the rows is a softmax. So a round is
//   cₖ += T log Σᵢ softmax((xᵢ - c) / T)ₖ,
// and the first, which comes before any row is scaled, is cₖ = T log Σᵢ exp(xᵢₖ / T).
//
// c is stored as the column max plus a small offset. The max is subtracted first, which also removes a large
// mean. No exponential is then above 1, and no column's sum below 1 / width. Rows and columns that are all
// -inf are ignored, and so are those that a large negative number masks.
//
// columns/columns.cuh has the thread mapping of `sum_columns`.
#include "columns/columns.cuh"
#include "common/indexing.cuh"
#include "ops/temperature.cuh"

namespace cupyops {

constexpr int kRowsPerWarp = 8;  // in `sum_rows`, where they share the loads of c

template <int Axes>
struct LogitsParams {
  Columns columns;
  Shape<Axes> row_shape;
  Strides<Axes> row_strides;
  i64 column_stride;
  i64 columns_per_split;  // in `sum_rows`

  __device__ i64 row(i64 r) const { return row_strides.offset(row_shape.unravel(r)); }
};

struct VectorParams {
  Columns columns;
};

// Whether logits that lie this far below the others are a mask, such as -1e9. Scaling a masked column up
// would move the mean of c so far that the other columns' c round to one number.
template <class C>
__device__ bool is_mask(C gap, C inverse_temperature) {
  return gap > 8192 && gap * inverse_temperature > 1000;
}

template <class C>
__device__ bool is_active(C col_max) {
  return col_max != -infinity<C>();
}

// c for N columns.
template <class C, int N>
struct Centre {
  Values<C, N> col_max, offset;

  __device__ Centre(const C* col_maxes, const C* offsets, i64 column, Span<N> span) {
    const auto high = Pack<C, N>::load(col_maxes + column, span);
    const auto low = Pack<C, N>::load(offsets + column, span);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      col_max[i] = is_active(high[i]) ? high[i] : infinity<C>();  // so that an ignored column is all -inf
      offset[i] = low[i];
    }
  }
  __device__ C subtract_from(C x, int i) const { return (x - col_max[i]) - offset[i]; }
};

// Σ exp(v / T) over part of a row or a column, as `sum` · exp(max / T). The maximum starts finite, so that a
// part that is all -inf has the sum 0 and not NaN.
template <class C>
struct alignas(2 * sizeof(C)) ExpSum {
  C max = -kLargest<C>;
  C sum = 0;

  __device__ ExpSum merged(const ExpSum& other, C inverse_temperature) const {
    const ExpSum high = max < other.max ? other : *this;
    const ExpSum low = max < other.max ? *this : other;
    return {high.max, high.sum + low.sum * fast_exp((low.max - high.max) * inverse_temperature)};
  }
};

// The ExpSum of x - c for each row, over the split of the columns that blockIdx.y picks. A warp takes
// kRowsPerWarp rows, and its lanes take adjacent packs of each.
template <class T, class C, int N, int Axes>
__global__ void __launch_bounds__(kColumnThreads)
    sum_rows(const __grid_constant__ LogitsParams<Axes> params, const T* logits, const C* col_maxes,
             const C* offsets, C host_temperature, const C* device_temperature, ExpSum<C>* row_sums) {
  const Team warp{5, 0};
  const i64 rows = params.columns.rows;
  const i64 stride = params.column_stride;
  const i64 first = warp.number_in_grid() * kRowsPerWarp;
  if (first >= rows) return;
  const C inverse = 1 / temperature_of(host_temperature, device_temperature);
  const i64 begin = blockIdx.y * params.columns_per_split;
  const i64 end = min(begin + params.columns_per_split, params.columns.width);

  Values<const T*, kRowsPerWarp> starts;
#pragma unroll
  for (int r = 0; r < kRowsPerWarp; ++r) starts[r] = logits + params.row(min(first + r, rows - 1));
  Values<ExpSum<C>, kRowsPerWarp> sums;
  for (i64 column = begin + warp.member() * N; column < end; column += kWarp * N) {
    const auto span = Span<N>::of(column, end);
    Values<Pack<T, N>, kRowsPerWarp> packs;
#pragma unroll
    for (int r = 0; r < kRowsPerWarp; ++r) {
      packs[r] = Pack<T, N>::load(starts[r] + column * stride, span, stride, T(-infinity<C>()));
    }
    const Centre<C, N> centre(col_maxes, offsets, column, span);
#pragma unroll
    for (int r = 0; r < kRowsPerWarp; ++r) {
      ExpSum<C> next{sums[r].max};
#pragma unroll
      for (int i = 0; i < N; ++i) next.max = fmax(next.max, centre.subtract_from(packs[r][i], i));
#pragma unroll
      for (int i = 0; i < N; ++i) {
        next.sum += fast_exp((centre.subtract_from(packs[r][i], i) - next.max) * inverse);
      }
      sums[r] = {next.max, fma(sums[r].sum, fast_exp((sums[r].max - next.max) * inverse), next.sum)};
    }
  }
#pragma unroll
  for (int r = 0; r < kRowsPerWarp; ++r) {
    const auto total =
        warp.reduce(sums[r], [&](const auto& a, const auto& b) { return a.merged(b, inverse); });
    if (warp.member() == 0 && first + r < rows) row_sums[blockIdx.y * rows + first + r] = total;
  }
}

// Merges the splits of `sum_rows`. A thread takes a row.
template <class C>
__global__ void __launch_bounds__(kColumnThreads)
    merge_row_sums(const __grid_constant__ VectorParams params, const ExpSum<C>* parts, i64 splits,
                   C host_temperature, const C* device_temperature, ExpSum<C>* row_sums) {
  const i64 rows = params.columns.rows;
  const i64 row = i64(blockIdx.x) * kColumnThreads + threadIdx.x;
  if (row >= rows) return;
  const C inverse = 1 / temperature_of(host_temperature, device_temperature);
  ExpSum<C> total;
#pragma unroll 8
  for (i64 split = 0; split < splits; ++split) total = total.merged(parts[split * rows + row], inverse);
  row_sums[row] = total;
}

// The first round. One read gives this split's maximum of each column, and its sum relative to that.
template <class T, class C, int N, int Axes>
__global__ void __launch_bounds__(kColumnThreads, 2)  // left to guess, ptxas spills
    start_columns(const __grid_constant__ LogitsParams<Axes> params, const T* logits, C host_temperature,
                  const C* device_temperature, C* maxes, C* sums) {
  constexpr int kInFlight = 4;
  const Strip<N> strip(params.columns);
  const C inverse = 1 / temperature_of(host_temperature, device_temperature);
  Values<ExpSum<C>, N> columns;
  for (i64 first = strip.begin; first < strip.end; first += kInFlight * strip.step) {
    Pack<T, N> packs[kInFlight];
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      const i64 row = first + r * strip.step;
      packs[r] = strip.load(logits + params.row(row < strip.end ? row : first), params.column_stride);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      ExpSum<C> next{columns[i].max};
#pragma unroll
      for (int r = 0; r < kInFlight; ++r) next.max = fmax(next.max, C(packs[r][i]));
#pragma unroll
      for (int r = 0; r < kInFlight; ++r) {
        if (first + r * strip.step < strip.end) next.sum += fast_exp((packs[r][i] - next.max) * inverse);
      }
      columns[i] = {next.max, fma(columns[i].sum, fast_exp((columns[i].max - next.max) * inverse), next.sum)};
    }
  }
  columns = strip.team.reduce(columns, [&](auto a, const auto& b) {
#pragma unroll
    for (int i = 0; i < N; ++i) a[i] = a[i].merged(b[i], inverse);
    return a;
  });
  if (strip.team.member() != 0) return;
  const i64 split = blockIdx.y * strip.width;
  strip.store(maxes + split, [&](int i) { return columns[i].sum == 0 ? -infinity<C>() : columns[i].max; });
  strip.store(sums + split, [&](int i) { return columns[i].sum; });
}

// Adds up the splits of `start_columns`, relative to the maximum of all. A masked column's maximum becomes
// -inf. `top` is the largest logit. A thread takes a column.
template <class C>
__global__ void __launch_bounds__(kColumnThreads, 2)  // left to guess, ptxas spills
    merge_columns(const __grid_constant__ VectorParams params, const C* maxes, const C* sums, i64 splits,
                  C* col_maxes, const C* top, C host_temperature, const C* device_temperature,
                  C* column_sums) {
  const i64 column = own_column();
  if (column >= params.columns.width) return;
  const C inverse = 1 / temperature_of(host_temperature, device_temperature);
  if (*top <= kLargest<C> && is_mask(*top - col_maxes[column], inverse)) {
    col_maxes[column] = -infinity<C>();
    column_sums[column] = 0;
    return;
  }
  const C col_max = maximum(col_maxes[column], -kLargest<C>);
  double total = 0;  // a narrow matrix has a thousand splits
#pragma unroll 8
  for (i64 at = column; at < splits * params.columns.width; at += params.columns.width) {
    total += sums[at] * fast_exp((maxes[at] - col_max) * inverse);
  }
  column_sums[column] = total;
}

// This split's column sums of exp((x - c) / T), with each row normalised.
template <class T, class C, int N, int Axes>
__global__ void __launch_bounds__(kColumnThreads)
    sum_columns(const __grid_constant__ LogitsParams<Axes> params, const T* logits, const C* col_maxes,
                const C* offsets, C host_temperature, const C* device_temperature, const ExpSum<C>* row_sums,
                C* column_sums) {
  const Strip<N> strip(params.columns);
  const Centre<C, N> centre(col_maxes, offsets, strip.column, strip.span);
  const C inverse = 1 / temperature_of(host_temperature, device_temperature);
  Values<C, N> sums = {};
  const auto fetch = [&](i64 r) {
    return Pair{strip.load(logits + params.row(r), params.column_stride), row_sums[r]};
  };
  strip.template each_row<4>(fetch, [&](i64, const auto& row) {
    const bool ignored = row.second.sum == 0 || is_mask(-row.second.max, inverse);
    const C row_scale = ignored ? 0 : fast_reciprocal(row.second.sum);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sums[i] += row_scale * fast_exp((centre.subtract_from(row.first[i], i) - row.second.max) * inverse);
    }
  });
  strip.store_sums(column_sums + blockIdx.y * strip.width, sums);
}

// Writes the new offsets, and each block's sum and count of the active cₖ. A thread takes a column. A factor
// common to all sums has no effect, so it is divided out to keep the offsets from growing each round.
template <class C>
__global__ void __launch_bounds__(kColumnThreads)
    update_centre(const __grid_constant__ VectorParams params, const C* column_sums, const C* col_maxes,
                  const C* old_offsets, C host_temperature, const C* device_temperature, C* offsets,
                  Values<double, 2>* partials) {
  const i64 column = own_column();
  Values<double, 2> partial = {};
  if (column < params.columns.width) {
    const C sum = column_sums[column];
    const C common = column_sums[0] == 0 ? 1 : column_sums[0];
    C offset = old_offsets ? old_offsets[column] : 0;
    if (sum != 0) offset += temperature_of(host_temperature, device_temperature) * log(sum / common);
    offsets[column] = offset;
    if (is_active(col_maxes[column])) partial = {double(col_maxes[column]) + offset, 1};
  }
  partial = block_sum(partial);
  if (threadIdx.x == 0) partials[blockIdx.x] = partial;
}

// Writes c minus its mean. `total` is the sum and count from `update_centre`. A thread takes a column.
template <class C>
__global__ void __launch_bounds__(kColumnThreads)
    finish_centre(const __grid_constant__ VectorParams params, const C* col_maxes, const C* offsets,
                  const double* total, C* out) {
  const i64 column = own_column();
  if (column >= params.columns.width) return;
  out[column] =
      is_active(col_maxes[column]) ? C((col_maxes[column] - total[0] / total[1]) + offsets[column]) : 0;
}

}  // namespace cupyops
