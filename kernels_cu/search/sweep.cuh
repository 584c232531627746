// A sweep takes some queries past some rows of the corpus, and hands each pair's score to a selector.
//
// A score rises with the query's similarity to the row, and need not be that similarity: what is the same
// for all rows is left out. With p the product of the two rows as they are multiplied,
//
//   cosine, dot:  p factor[row]                               = q . c / |c|  or  q . c,  times a power of two
//   euclidean:    p factor[query] factor[row] + shift[row]    = q . c - |c|^2 / 2
//
// `Lanes` adjacent lanes share a query, and each gets N of its scores at a time. A lane's rows ascend, and so
// do the turns. A selector is a struct of `sweep`, `states` and `output`, with
//
//   kIds                                    whether it compares ids
//   start(query, inside, leads)             a lane's running state; a query that is not `inside` is padding
//   absorb<Lanes>(state, scores, index, same_id)    the last two are functions of a score's position, and
//                                           same_id.at gives the row's id
//   finish<Lanes>(state, query, writes)     leaves the state for the next sweep and for the results
//
// Whole warps call all three. Where the queries are few the corpus is cut into splits, of which blockIdx.y
// picks one, and each query has a State for each.
#pragma once
#include "common/math.cuh"
#include "matmul/consumer.cuh"

namespace cupyops {

// The corpus is cut only at multiples of this many rows, and its RowScales and ids are padded to one.
constexpr int kCorpusStep = 256;

constexpr int kMaxPerQuery = 1024;  // excluded rows, or answers

// The factor is NaN for padding, for a masked row, and for one whose squared norm is not finite. So then is
// the score. The shift is there for "dot" too, where it only says how large the row is.
template <class C>
struct alignas(2 * sizeof(C)) RowScale {
  C factor, shift;
};

template <bool Shifted, class C>
__device__ __forceinline__ C score_of(C product, C query_factor, const RowScale<C>& row) {
  return Shifted ? fma(product * query_factor, row.factor, row.shift) : product * row.factor;
}

// An int in the size of C. A struct of the two then has no padding, which a copy would read unwritten.
template <class C>
using IntLike = Choose<kSame<C, float>, int, i64>;

template <class C>
struct alignas(2 * sizeof(C)) Candidate {
  C score;
  IntLike<C> index;

  // Ties go to the lower index, and -1 comes after all others.
  __device__ bool beats(const Candidate& other) const {
    return score > other.score || (score == other.score && u32(index) < u32(other.index));
  }
};

// A GEMM may sum equal rows in different orders, so scores that are this close may be those of copies. The
// selectors keep the earliest of such rows as well as the best, and the exact scores decide.
template <class C>
__device__ __forceinline__ bool nearly_equal(C a, C b) {
  return fabs(a - b) <= fmin(fabs(a), fabs(b)) * C(kSame<C, float> ? 0x1p-14 : 0x1p-40);
}

// values[i] by a tree of selections. An index that is no constant would move the values to local memory.
template <class C, int N>
__device__ __forceinline__ C pick(const Values<C, N>& values, int i) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    Values<C, N / 2> half;
#pragma unroll
    for (int j = 0; j < N / 2; ++j) {
      const C low = values[j];
      const C high = values[j + N / 2];
      half[j] = i & N / 2 ? high : low;
    }
    return pick(half, i);
  }
}

// The first of `count` places where a condition holds that, once true, stays true. Else `count`.
template <class Condition>
__device__ __forceinline__ int first_where(int count, const Condition& holds) {
  int low = 0;
#pragma unroll 1
  while (low < count) {
    const int middle = (low + count) / 2;
    holds(middle) ? count = middle : low = middle + 1;
  }
  return low;
}

// The team of a query's lanes.
template <int Lanes>
__device__ __forceinline__ Team lanes() {
  static_assert(Lanes == 4 || Lanes == kWarp);
  return {Lanes == 4 ? 2 : 5};
}

struct ListShape {
  i64 kept, capacity;
};

// The rows that a query may get, by their ids and its own.
enum Match { kOtherIds, kSameIds, kEarlierIds };

struct Sweep {
  i64 queries, rows;           // in this launch
  i64 first_query, first_row;  // their places in the whole inputs
  i64 splits;
  i64 fresh;  // whether no launch has written these queries' states yet
  i64 match;
  i64 per_query;  // excluded rows, or answers
  i64 ties_by_index;
  ListShape lists;

  __device__ int slot(int query) const { return query * int(splits) + blockIdx.y; }
};

// The consumer (matmul/consumer.cuh) that turns products into scores, and hands each query's to a selector.
template <class Layout, class Selector, bool Shifted>
struct Select : Consumer<Layout> {
  using Base = Consumer<Layout>;
  using Base::layout, Base::N, Base::R, typename Base::C;
  using Params = Sweep;
  static_assert(kCorpusStep % Layout::kColumns == 0);

  struct alignas(16) ColumnData {
    RowScale<C> scales[Layout::kColumns];
    i64 ids[Selector::kIds ? Layout::kColumns : 2];
  };

  const Selector selector;
  const RowScale<C>*query_scales, *scales;
  const i64 *query_ids, *ids;

  typename Selector::Running running[R];
  Values<C, R> own_factors{};
  Values<i64, R> own_ids{};

  __device__ Select(const Sweep& sweep, const RowScale<C>* query_scales, const i64* query_ids,
                    const RowScale<C>* scales, const i64* ids, typename Selector::State* states,
                    typename Selector::Output* output)
      : selector{sweep, states, output},
        query_scales(query_scales),
        scales(scales),
        query_ids(query_ids),
        ids(ids) {}

  __device__ bool has_query(int r) const { return layout.row(r) < selector.sweep.queries; }

  __device__ void start() {
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const int query = min(layout.row(r), int(selector.sweep.queries) - 1);
      running[r] = selector.start(query, has_query(r), layout.leads_row());
      if constexpr (Shifted) own_factors[r] = query_scales[query].factor;
      if constexpr (Selector::kIds) own_ids[r] = query_ids[query];
    }
  }

  template <class Copy>
  __device__ void fetch(ColumnData& data, int i, Slice slice, Copy copy) const {
    copy(data.scales[i], scales[slice.first + i]);
    if constexpr (Selector::kIds) copy(data.ids[i], ids[slice.first + i]);
  }

  struct SameId {
    const i64* ids;
    i64 own;

    __device__ bool operator()(int c) const { return own == Layout::of_column(ids, c); }
    __device__ i64 at(int c) const { return ids[Layout::column(c)]; }
  };

  // From products to scores.
  __device__ void scale(typename Layout::Scores& scores, const ColumnData& data) const {
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const RowScale<C> row = layout.of_column(data.scales, c);
#pragma unroll
      for (int r = 0; r < R; ++r) scores[r][c] = score_of<Shifted>(scores[r][c], own_factors[r], row);
    }
  }

  __device__ void absorb(typename Layout::Scores& scores, const Where<ColumnData>& where) {
    scale(scores, where.data);
    const int first = int(selector.sweep.first_row) + where.first;
#pragma unroll
    for (int r = 0; r < R; ++r) {
      selector.template absorb<Layout::kLanes>(
          running[r], scores[r], [&](int c) { return first + layout.column(c); },
          SameId{where.data.ids, own_ids[r]});
    }
  }

  __device__ void finish() {
#pragma unroll
    for (int r = 0; r < R; ++r) {
      selector.template finish<Layout::kLanes>(running[r], layout.row(r), layout.leads_row() && has_query(r));
    }
  }
};

}  // namespace cupyops
