// The caller's own rows, unrounded, as a team within a warp reads them. All that a search returns comes from
// these. The products of all pairs only decide which rows to look at.
#pragma once
#include "common/math.cuh"
#include "common/team.cuh"
#include "matmul/codes.cuh"

namespace cupyops {

constexpr int kTeamThreads = 256;

enum Metric { kCosine, kDot, kEuclidean, kHamming };

// X is the inputs' common type.
template <class X>
struct RowTeam {
  using C = Compute<X>;
  static constexpr int N = kPackItems<X>;

  Team team;
  i64 width, pitch;  // a copy of a row is padded with zeros to the pitch

  // Which team of the grid this is.
  __device__ i64 number() const { return team.number_in_grid(); }
  __device__ bool leads() const { return team.member() == 0; }

  // Calls visit(column, packs...) with this member's packs of the rows, which are zero past the width.
  template <class Visit, class... Rows>
  __device__ void for_packs(const Visit& visit, const Rows&... rows) const {
#pragma unroll 1
    for (i64 column = team.member() * N; column < pitch; column += team.size() * N) {
      visit(column, rows.template load<X, N>(column, width)...);
    }
  }

  // K sums over the columns, to which add(sums, items...) adds one column. The whole warp calls it.
  template <int K, class Add, class... Rows>
  __device__ Values<C, K> sums(const Add& add, const Rows&... rows) const {
    Values<C, K> total{};
    for_packs(
        [&](i64, const auto&... packs) {
          Values<C, K> part{};
#pragma unroll
          for (int i = 0; i < N; ++i) add(part, packs[i]...);
          total = total + part;
        },
        rows...);
    return team.sum(total);
  }

  template <class Row>
  __device__ C squares(const Row& row) const {
    return sums<1>([](auto& sum, C x) { sum[0] = fma(x, x, sum[0]); }, row)[0];
  }
};

template <class X, class Row, class C = Compute<X>>
__device__ C similarity(const RowTeam<X>& rows, i64 metric, const Row& query, C query_squares,
                        const Row& row) {
  if (metric == kEuclidean) {
    const auto add = [](auto& sum, C q, C c) { sum[0] = fma(q - c, q - c, sum[0]); };
    return 0 - checked_sqrt(rows.template sums<1>(add, query, row)[0]);
  }
  const auto add = [](auto& sums, C q, C c) { sums = {fma(q, c, sums[0]), fma(c, c, sums[1])}; };
  const auto sums = rows.template sums<2>(add, query, row);
  if (metric == kHamming) return (sums[0] - query_squares) / 2;
  if (metric == kDot) return fma(C(0), query_squares, sums[0]);  // NaN if those overflow, as for a cosine
  const auto inverse = [](C squares) { return InverseNorm<C>(squares, kNormEps<C>).value; };
  return clamp(sums[0] * inverse(query_squares) * inverse(sums[1]), C(-1), C(1));
}

}  // namespace cupyops
