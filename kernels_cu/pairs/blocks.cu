// The cuBLAS path's two kernels. Each reads one block of products of stored rows, `own` by `other`.
#include "common/pack.cuh"
#include "common/team.cuh"
#include "pairs/scorers.cuh"

namespace cupyops {

constexpr int kBlockThreads = 256;

// With `Ids`, rows that share an id are left out, unless the scorer takes them for positives.
template <class Scorer, bool Ids>
struct Relation {
  bool same_id, masked;

  __device__ Relation(const Table& table, const i64* ids, int own, int other)
      : same_id(Ids && table.share_id(own, ids[own], other, ids[other])),
        masked(table.paired(table.partner(own), other) || (same_id && !Scorer::kLabelled)) {}
};

struct ScoreWalk {
  Table table;
  Range own, other;
  Team team;  // adjacent threads along the rows of the block, spaced ones down its columns
  i64 own_stride, other_stride;
  i64 per_piece;  // of the others; blockIdx.y is the piece
  i64 fresh;      // whether this is the first block of these rows
};

// A team adds the logits of one of its own rows to that row's Stats.
template <class Scorer, bool Ids, class C = typename Scorer::C>
__global__ void __launch_bounds__(kBlockThreads, sizeof(C) == 8 ? 1 : 0)  // left to guess, doubles spill
    score_block(const __grid_constant__ ScoreWalk walk, const C* __restrict__ products, Facts<C> facts,
                const i64* __restrict__ ids, typename Scorer::Stats* partials) {
  constexpr int N = 8;
  const Table& table = walk.table;
  const Team team = walk.team;
  const int number = blockIdx.x * team.per_block() + team.number(), index = min(number, walk.own.size() - 1);
  const int own = walk.own.first + index;
  const ScoredRow<C> row(table, facts, own);
  const int begin = blockIdx.y * walk.per_piece, end = min(begin + walk.per_piece, i64(walk.other.size()));
  products += index * walk.own_stride;

  auto stats = Scorer::empty();
  for (int first = begin + team.member(); first < end; first += N * team.size()) {
    Values<C, N> t;
    Values<bool, N> same;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int wanted = first + i * team.size(), at = min(wanted, end - 1), other = walk.other.first + at;
      const Relation<Scorer, Ids> relation(table, ids, own, other);
      const C value = products[at * int(walk.other_stride)] * facts.at(table, facts.kUnit, other) * row.sign;
      t[i] = relation.masked || wanted >= end ? -infinity<C>() : value;
      same[i] = relation.same_id;
    }
    Scorer::absorb(stats, t, row, [&](int i) { return same[i]; });
  }
  stats = team.reduce(stats, [](const auto& a, const auto& b) { return Scorer::merge(a, b); });
  if (number != index || team.member() != 0) return;
  auto& partial = partials[blockIdx.y * table.terms + table.term_of(own)];
  partial = walk.fresh ? stats : Scorer::merge(partial, stats);
}

struct WeighWalk {
  Table table;
  Range own, other;
  i64 pitch;  // of the block, in whole packs
  i64 blocks_across;
};

constexpr int kWeighColumns = 4, kWeighRows = 4;  // of a thread

// Turns the products into the loss's slopes by the logits, times both units, so that the same block serves
// the gradients of its rows and of its columns. `weights` may be `products`.
template <class Scorer, class T, bool Mutual, bool Ids, class C = Compute<T>>
__global__ void __launch_bounds__(kBlockThreads)
    weigh_block(const __grid_constant__ WeighWalk walk, const C* products, Facts<C> facts,
                const i64* __restrict__ ids, T* weights) {
  constexpr int N = kWeighColumns;
  const Table& table = walk.table;
  const int across = walk.blocks_across;
  const int left = (blockIdx.x % across * kWarp + threadIdx.x % kWarp) * N;
  const int top = (blockIdx.x / across * kBlockThreads + threadIdx.x) / kWarp * kWeighRows;
  const Span<N> span = Span<N>::of(left, walk.other.size());
  if (!span.any()) return;

  Pack<C, N> packs[kWeighRows];
#pragma unroll
  for (int r = 0; r < kWeighRows; ++r) {
    if (top + r < walk.own.size())
      packs[r] = Pack<C, N>::load(products + (top + r) * walk.pitch + left, span);
  }
  const auto other = [&](int i) { return int(walk.other.first) + left + min(i, span.end - 1); };
  WeighedRow<Scorer, Mutual> columns[N];
#pragma unroll
  for (int i = 0; i < N; ++i) columns[i] = columns[i].read(table, facts, other(i));
  const C gain = facts.gain();

#pragma unroll
  for (int r = 0; r < kWeighRows; ++r) {
    if (top + r >= walk.own.size()) break;
    const int own = walk.own.first + top + r;
    const auto row = WeighedRow<Scorer, true>::read(table, facts, own);
    Values<C, N> slopes;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Relation<Scorer, Ids> relation(table, ids, own, other(i));
      const C product = relation.masked ? left_out(gain) : packs[r][i];
      slopes[i] = row.unit() * pair_weight(row, columns[i], product, gain * row.unit(), relation.same_id);
    }
    Pack<T, N>::rounded(slopes).store(weights + (top + r) * walk.pitch + left);
  }
}

}  // namespace cupyops
