// The cuBLAS path's two kernels. Each reads one block of products of stored rows, `own` by `other`.
#include "common/pack.cuh"
#include "common/team.cuh"
#include "pairs/epilogue.cuh"

namespace cupyops {

constexpr int kBlockThreads = 256;

// With `Ids`, rows that share an id are left out, unless the epilogue takes them for positives.
template <class Epilogue, bool Ids>
struct Mask {
  bool same_id, masked;

  __device__ Mask(const Table& table, const i64* ids, int own, int other)
      : same_id(Ids && table.share_id(own, ids[own], other, ids[other])),
        masked(table.paired(table.partner(own), other) || (same_id && !Epilogue::kLabelled)) {}
};

struct BlockForwardParams {
  Table table;
  Range own, other;
  Team team;  // adjacent threads along the rows of the block, spaced ones down its columns
  i64 own_stride, other_stride;
  i64 per_split;  // of the others; blockIdx.y is the split
  i64 fresh;      // whether this is the first block of these rows
};

// A team adds the logits of one of its own rows to that row's Partial.
template <class Epilogue, bool Ids, class C = typename Epilogue::C>
__global__ void __launch_bounds__(kBlockThreads, sizeof(C) == 8 ? 1 : 0)  // left to guess, doubles spill
    block_forward(const __grid_constant__ BlockForwardParams params, const C* __restrict__ products,
                  RowStats<C> stats, const i64* __restrict__ ids, typename Epilogue::Partial* partials) {
  constexpr int N = 8;
  const Table& table = params.table;
  const Team team = params.team;
  const int number = blockIdx.x * team.per_block() + team.number(),
            index = min(number, params.own.size() - 1);
  const int own = params.own.first + index;
  const ForwardRow<C> row(table, stats, own);
  const int begin = blockIdx.y * params.per_split,
            end = min(begin + params.per_split, i64(params.other.size()));
  products += index * params.own_stride;

  auto partial = Epilogue::empty();
  for (int first = begin + team.member(); first < end; first += N * team.size()) {
    Values<C, N> t;
    Values<bool, N> same;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int wanted = first + i * team.size(), at = min(wanted, end - 1), other = params.other.first + at;
      const Mask<Epilogue, Ids> mask(table, ids, own, other);
      const C value =
          products[at * int(params.other_stride)] * stats.at(table, stats.kDescale, other) * row.sign;
      t[i] = mask.masked || wanted >= end ? -infinity<C>() : value;
      same[i] = mask.same_id;
    }
    Epilogue::absorb(partial, t, row, [&](int i) { return same[i]; });
  }
  partial = team.reduce(partial, [](const auto& a, const auto& b) { return Epilogue::merge(a, b); });
  if (number != index || team.member() != 0) return;
  auto& merged = partials[blockIdx.y * table.terms + table.term_of(own)];
  merged = params.fresh ? partial : Epilogue::merge(merged, partial);
}

struct BlockBackwardParams {
  Table table;
  Range own, other;
  i64 pitch;  // of the block, in whole packs
  i64 blocks_across;
};

constexpr int kThreadColumns = 4, kThreadRows = 4;

// Turns the products into dlogits. As a rule those are multiplied by both rows' descales, so that one matrix,
// `for_rows`, serves the gradients of the block's rows and of its columns; it may be `products`. Where
// descales differ widely, that would round a short row's gradient away. So with `Apart` each direction has a
// matrix of its own, with the other side's descales alone, and either may be null.
template <class Epilogue, class T, bool Mutual, bool Ids, bool Apart, class C = Compute<T>>
__global__ void __launch_bounds__(kBlockThreads)
    block_backward(const __grid_constant__ BlockBackwardParams params, const C* products, RowStats<C> stats,
                   const i64* __restrict__ ids, T* for_rows, T* for_columns) {
  constexpr int N = kThreadColumns;
  const Table& table = params.table;
  const int across = params.blocks_across;
  const int left = (blockIdx.x % across * kWarp + threadIdx.x % kWarp) * N;
  const int top = (blockIdx.x / across * kBlockThreads + threadIdx.x) / kWarp * kThreadRows;
  const Span<N> span = Span<N>::of(left, params.other.size());
  if (!span.any()) return;

  Pack<C, N> packs[kThreadRows];
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    if (top + r < params.own.size())
      packs[r] = Pack<C, N>::load(products + (top + r) * params.pitch + left, span);
  }
  const auto other = [&](int i) { return int(params.other.first) + left + min(i, span.end - 1); };
  BackwardRow<Epilogue, Mutual> columns[N];
#pragma unroll
  for (int i = 0; i < N; ++i) columns[i] = columns[i].read(table, stats, other(i));

#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    if (top + r >= params.own.size()) break;
    const int own = params.own.first + top + r;
    const auto row = BackwardRow<Epilogue, true>::read(table, stats, own);
    const C scale_log2 = stats.row_scale_log2(row.descale());
    Values<C, N> to_rows, to_columns;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Mask<Epilogue, Ids> mask(table, ids, own, other(i));
      const C product = mask.masked ? masked_product(scale_log2) : packs[r][i];
      const C dlogit = pair_dlogit(row, columns[i], product, scale_log2, mask.same_id);
      to_columns[i] = dlogit * row.descale();
      to_rows[i] = (Apart ? dlogit : to_columns[i]) * columns[i].descale();
    }
    const i64 offset = (top + r) * params.pitch + left;
    if (!Apart || for_rows) Pack<T, N>::rounded(to_rows).store(for_rows + offset);
    if (Apart && for_columns) Pack<T, N>::rounded(to_columns).store(for_columns + offset);
  }
}

}  // namespace cupyops
