// Ahead of the sweeps of search/rank.cuh: each query's positive, scored from the unrounded rows as a sweep
// would score it, and the start of its rank. A team takes a positive.
#include "search/stage.cuh"

namespace cupyops {

template <class X>
struct PositiveParams {
  RowTeam<X> rows;
  Matrix queries, keys, copies, targets;
  i64 per_query, first_query, metric;
  i64 key_rows;
  i64 are_given;  // whether `keys` is just the positives' rows, in order; they may be other ranks' keys
};

// Without `targets`, each query's is its own place. There is at least one key. It leaves each positive's
// fingerprint in `ids`, or with `Copies` its row in `copies`.
template <class X, class T, class Row, bool Copies, class C = Compute<X>>
__global__ void __launch_bounds__(kTeamThreads, 2)
    score_positives(const __grid_constant__ PositiveParams<X> params, void* queries, void* keys,
                    const void* targets, Candidate<C>* positives, i64* ranks, i64* ids, void* copies) {
  const RowTeam<X>& rows = params.rows;
  const i64 number = min(rows.number(), params.queries.rows * params.per_query - 1);
  const i64 row = number / params.per_query;
  const i64 target =
      targets ? params.targets.read_id(targets, row, number % params.per_query) : params.first_query + row;
  const bool exists = params.are_given || (target >= 0 && target < params.key_rows);
  const Row query{params.queries, queries, row};
  const Row key{params.keys, keys, params.are_given ? number : exists ? target : 0};

  const Scaling<X, T> of_query(rows.squares(query), params.metric), of_key(rows.squares(key), params.metric);
  const auto add = [&](auto& sum, C q, C c) { sum[0] = fma(q * of_query.power, c * of_key.power, sum[0]); };
  const C product = rows.template sums<1>(add, query, key)[0];
  const C factor = of_query.scale.factor;
  const C score = params.metric == kEuclidean ? score_of<true>(product, factor, of_key.scale)
                                              : score_of<false>(product, factor, of_key.scale);
  const i64 id = Copies ? 0 : fingerprint(rows, key);
  if (Copies && number == rows.number() && params.keys.items.type >= kInt8Code) {
    // The stream takes only dense rows.
    const i8* const source = static_cast<const i8*>(keys) + key.row * params.keys.row_stride;
    const i64 bytes = params.keys.items.type == kBitsCode ? rows.width / 8 : rows.width;
    for (i64 i = rows.team.member(); i < bytes; i += rows.team.size()) {
      static_cast<i8*>(copies)[number * params.copies.row_stride + i] = source[i];
    }
  } else if (Copies && number == rows.number()) {
    const auto copy = [&](i64 column, const auto& pack) {
      params.copies.template store<X>(copies, number, column, rows.width, pack);
    };
    rows.for_packs(copy, key);
  }

  if (!rows.leads() || number != rows.number()) return;
  const bool ranked = exists && !isnan(score) && !isnan(factor);
  // No score is above NaN, and no index below 0.
  positives[number] = {ranked ? score : not_a_number<C>(),
                       ranked ? int(min(max(target, 0ll), params.key_rows)) : 0};
  ranks[number] = ranked ? 0 : params.key_rows;
  if (!Copies) ids[number] = id;
}

}  // namespace cupyops
