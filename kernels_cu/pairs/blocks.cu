// The cuBLAS path: mask and epilogue over one block of products of stored rows, which a GEMM has made.
#include "common/pack.cuh"
#include "pairs/epilogue.cuh"
#include "pairs/mask.cuh"

namespace cupyops {

// In either pass, a block of threads takes a square of this side.
constexpr int kSquare = 128, kBlockThreads = 256;

// Where the Partials of a block's rows, or of its columns, are: once for each split, `stride` apart.
struct Splits {
  i64 start, stride;
};

struct BlockParams {
  Table table;
  Range rows, columns;
  i64 pitch;  // of the block, in whole packs
  Splits of_rows, of_columns;
};

// One read gives the statistics of the square's rows and, if `Mutual`, of its columns. For 32 rows at a time,
// each thread loads and masks one column, and then four threads take each row back out of shared memory.
template <class Epilogue, class Mask, bool Mutual, class... Parameters>
__global__ void __launch_bounds__(kSquare, sizeof(typename Epilogue::C) == 8 ? 2 : 4)
    block_forward(const __grid_constant__ BlockParams params,
                  const typename Epilogue::C* __restrict__ products, RowStats<typename Epilogue::C> stats,
                  const i64* __restrict__ ids, typename Epilogue::Partial* partials,
                  Parameters... parameters) {
  using C = typename Epilogue::C;
  constexpr int kStep = 32, kRowThreads = kSquare / kStep, N = 8;
  __shared__ MaskRow<C> rows[kSquare], columns[kSquare];
  __shared__ C step[kStep][kSquare + kRowThreads];  // padded, so that a warp's eight rows share no bank
  const Epilogue epilogue{{}, parameters...};
  const Table& table = params.table;
  const int thread = threadIdx.x, left = blockIdx.x * kSquare, top = blockIdx.y * kSquare;
  const int width = params.columns.size() - left, height = min(params.rows.size() - top, kSquare);
  const int own_column = left + min(thread, width - 1), side = table.side(params.rows.first);

  const auto column = Mask::read(table, stats, ids, params.columns.first + own_column);
  columns[thread] = column;
  rows[thread] = Mask::read(table, stats, ids, params.rows.first + top + min(thread, height - 1));
  products += top * params.pitch + own_column;
  const C masked = masked_product(stats->scale);
  const auto pair = [](const auto& own, const auto& other) {
    return Pair{own.index, other.index, Epilogue::kLabelled && own.id == other.id};
  };

  const ForwardRow<C> down(stats, table.side(column.index), column.descale);
  auto of_column = Epilogue::empty();
  for (int first = 0; first < height; first += kStep) {
    Values<C, kStep> loaded;
#pragma unroll
    for (int r = 0; r < kStep; ++r) loaded[r] = first + r < height ? products[(first + r) * params.pitch] : 0;
    __syncthreads();
#pragma unroll
    for (int group = 0; group < kStep; group += N) {
      const MaskRow<C>* const others = rows + first + group;
      Values<C, N> t;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const bool outside = (first + group + i >= height) | (thread >= width);
        const bool left_out = outside | Mask::leaves_out(table, others[i], column, loaded[group + i]);
        const C product = step[group + i][thread] = left_out ? masked : loaded[group + i];
        t[i] = product * (others[i].descale * down.to_t);
      }
      if constexpr (Mutual)
        epilogue.absorb(of_column, t, down, [&](int i) { return pair(column, others[i]); });
    }
    __syncthreads();

    const int r = thread / kRowThreads;
    const MaskRow<C> row = rows[first + r];
    const ForwardRow<C> along(stats, side, row.descale);
    auto of_row = Epilogue::empty();
#pragma unroll 1
    for (int group = thread % kRowThreads; group < kSquare; group += N * kRowThreads) {
      const auto c = [&](int i) { return group + i * kRowThreads; };
      Values<C, N> t;
#pragma unroll
      for (int i = 0; i < N; ++i) t[i] = step[r][c(i)] * (columns[c(i)].descale * along.to_t);
      epilogue.absorb(of_row, t, along, [&](int i) { return pair(row, columns[c(i)]); });
    }
    of_row = merged<Epilogue>(Team{2}, of_row);
    if (thread % kRowThreads == 0 && first + r < height) {
      partials[params.of_rows.start + blockIdx.x * params.of_rows.stride + top + first + r] = of_row;
    }
  }
  if (Mutual && thread < width) {
    partials[params.of_columns.start + blockIdx.y * params.of_columns.stride + own_column] = of_column;
  }
}

struct MergeParams {
  struct Direction {
    Splits source;
    i64 splits, count;
    i64 target;  // where in `totals` its rows start
    i64 fresh;   // whether this is the first block of these rows
  };

  Team team;  // within a warp
  Direction directions[2];
};

// Where a row's logits lie in several blocks, a team adds those of one block to the row's total.
template <class Epilogue, class Partial = typename Epilogue::Partial>
__global__ void __launch_bounds__(kBlockThreads, 2)
    merge_block(const __grid_constant__ MergeParams params, const Partial* partials, Partial* totals) {
  const auto& [source, splits, count, target, fresh] = params.directions[blockIdx.y];
  const Team team = params.team;
  const i64 number = team.number_in_grid();
  const Partial partial =
      merged<Epilogue>(team, partials + source.start + number, number < count ? splits : 0, source.stride);
  if (number >= count || team.member() != 0) return;
  Partial& total = totals[target + number];
  total = fresh ? partial : Epilogue::merge(total, partial);
}

// Turns the products into dlogits. As a rule those are multiplied by both rows' descales, so that one matrix,
// `for_rows`, serves the gradients of the block's rows and of its columns; it may be `products`. Where
// descales differ widely, that would round a short row's gradient away. So with `Apart` each direction has a
// matrix of its own, with the other side's descales alone, and either may be null.
// A thread keeps the stats of four columns, and takes 16 rows, four at a time.
template <class Epilogue, class Mask, class T, bool Mutual, bool Apart, class... Parameters>
__global__ void __launch_bounds__(kBlockThreads, sizeof(T) == 8 ? 1 : 2)
    block_backward(const __grid_constant__ BlockParams params, const Compute<T>* products,
                   RowStats<Compute<T>> stats, const i64* __restrict__ ids, T* for_rows, T* for_columns,
                   Parameters... parameters) {
  using C = Compute<T>;
  constexpr int N = kSquare / kWarp, kWarpRows = kSquare * kWarp / kBlockThreads, kStep = 4;
  const Epilogue epilogue{{}, parameters...};
  const Table& table = params.table;
  const int left = blockIdx.x * kSquare + threadIdx.x % kWarp * N;
  const int top = blockIdx.y * kSquare + threadIdx.x / kWarp * kWarpRows;
  const int bottom = min(top + kWarpRows, params.rows.size());
  const Span<N> span = Span<N>::of(left, params.columns.size());
  if (!span.any() || top >= bottom) return;

  BackwardRow<Epilogue, Mutual> columns[N];
  MaskRow<C> others[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    others[i] = Mask::read(table, stats, ids, int(params.columns.first) + left + min(i, span.end - 1));
    columns[i] = columns[i].read(table, stats, others[i].index);
  }
  const C table_scale_log2 = stats->scale_log2;

#pragma unroll 1
  for (int first = top; first < bottom; first += kStep) {
    Pack<C, N> packs[kStep];
#pragma unroll
    for (int r = 0; r < kStep; ++r) {
      if (first + r < bottom) packs[r] = Pack<C, N>::load(products + (first + r) * params.pitch + left, span);
    }
#pragma unroll
    for (int r = 0; r < kStep; ++r) {
      if (first + r >= bottom) break;
      const auto anchor = Mask::read(table, stats, ids, int(params.rows.first) + first + r);
      const auto row = BackwardRow<Epilogue, true>::read(table, stats, anchor.index);
      const C scale_log2 = row_scale(table_scale_log2, row.descale());
      Values<C, N> to_rows, to_columns;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const bool left_out = Mask::leaves_out(table, anchor, others[i], packs[r][i]);
        const C product = left_out ? masked_product(scale_log2) : packs[r][i];
        const Pair pair{anchor.index, others[i].index, anchor.id == others[i].id};
        const C dlogit = pair_dlogit(epilogue, row, columns[i], product, scale_log2, pair);
        to_columns[i] = dlogit * row.descale();
        to_rows[i] = (Apart ? dlogit : to_columns[i]) * columns[i].descale();
      }
      const i64 offset = (first + r) * params.pitch + left;
      if (!Apart || for_rows) Pack<T, N>::rounded(to_rows).store(for_rows + offset);
      if (Apart && for_columns) Pack<T, N>::rounded(to_columns).store(for_columns + offset);
    }
  }
}

struct RescaleParams {
  Range written[4];  // in items, and whole packs
};

// Where each block's dlogits follow its logits at once, a later block may need a smaller boost. The sums that
// the earlier blocks have left then shrink with it. That is rare, and otherwise this does nothing.
template <class C>
__global__ void rescale_sums(const __grid_constant__ RescaleParams params, RowStats<C> stats, C* sums) {
  constexpr int N = kPackItems<C>;
  const C rescale = stats->rescale;
  if (rescale == 1) return;
  const Range& written = params.written[blockIdx.y];
  const i64 step = i64(gridDim.x) * kBlockThreads * N;
  for (i64 i = written.first + (blockIdx.x * kBlockThreads + threadIdx.x) * N; i < written.end; i += step) {
    auto values = bit_cast<Values<C, N>>(Pack<C>::load(sums + i));
#pragma unroll
    for (int k = 0; k < N; ++k) values[k] *= rescale;
    Pack<C>::rounded(values).store(sums + i);
  }
}

}  // namespace cupyops
