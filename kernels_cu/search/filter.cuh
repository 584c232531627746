// A sweep that keeps some rows from its selector: by a ceiling on the score, by a list for each query, and by
// an order of the ids. On a fused mainloop it also skips the tiles whose ids cannot match.
//
// The floor needs nothing here. The rows below it are the last to be chosen, and are dropped at the end.
#pragma once
#include "search/sweep.cuh"

namespace cupyops {

// One query's bounds.
template <class C>
struct alignas(2 * sizeof(C)) Bounds {
  C least, most;     // as given
  C floor, ceiling;  // as a sweep's scores
  // How far such a score may be off: `error`, and `row_error` times the row's size.
  C error, row_error;

  __device__ bool admit(C score) const { return least <= score && score <= most; }
};

// The least and the greatest of some ids.
struct alignas(16) IdRange {
  i64 low = 0x7fffffffffffffff, high = ~low;

  // The whole warp calls it.
  __device__ static IdRange of(const i64* ids, int count) {
    IdRange range;
#pragma unroll 1
    for (int i = threadIdx.x % kWarp; i < count; i += kWarp) range = merge(range, {ids[i], ids[i]});
    return lanes<kWarp>().reduce(range, merge);
  }

  __device__ static IdRange merge(const IdRange& a, const IdRange& b) {
    return {min(a.low, b.low), max(a.high, b.high)};
  }
};

template <class Layout, class Selector, bool Shifted>
struct Filtered : Select<Layout, Selector, Shifted> {
  using Base = Select<Layout, Selector, Shifted>;
  using Base::layout, Base::selector, Base::N, Base::R, typename Base::C, typename Base::ColumnData;

  // Each may be null.
  const Bounds<C>* bounds;
  const int* excluded;    // ascending, `per_query` of them for each query
  const IdRange* ranges;  // of each kCorpusStep rows
  IdRange of_block;       // of the block's queries

  __device__ Filtered(const Sweep& sweep, const RowScale<C>* query_scales, const i64* query_ids,
                      const RowScale<C>* scales, const i64* ids, typename Selector::State* states,
                      typename Selector::Output* output, const Bounds<C>* bounds, const int* excluded,
                      const IdRange* ranges)
      : Base(sweep, query_scales, query_ids, scales, ids, states, output),
        bounds(bounds),
        excluded(excluded),
        ranges(Selector::kIds ? ranges : nullptr) {
    const int first = blockIdx.x * Layout::kBlockRows;
    if (this->ranges)
      of_block = IdRange::of(query_ids + first, min(Layout::kBlockRows, int(sweep.queries) - first));
  }

  struct Cursor : SliceCursor<Layout::kColumns, false> {
    using Plain = SliceCursor<Layout::kColumns, false>;
    const Filtered& filter;

    __device__ Cursor(const MatmulShape& shape, const Filtered& filter) : Plain(shape), filter(filter) {
      skip();
    }

    __device__ void advance() {
      Plain::advance();
      if (this->first % kCorpusStep == 0) skip();
    }

    __device__ void skip() {
#pragma unroll 1
      while (filter.ranges && !this->done() && !filter.may_match(this->first)) this->first += kCorpusStep;
    }
  };

  __device__ Cursor slices(const MatmulShape& shape) const { return {shape, *this}; }

  __device__ bool may_match(int first) const {
    const IdRange rows = ranges[first / kCorpusStep];
    if (selector.sweep.match == kEarlierIds) return rows.low < of_block.high;
    return rows.low <= of_block.high && of_block.low <= rows.high;
  }

  __device__ void absorb(typename Layout::Scores& scores, const Where<ColumnData>& where) {
    this->scale(scores, where.data);
    const int first = int(selector.sweep.first_row) + where.first;
#pragma unroll
    for (int r = 0; r < R; ++r) {
      auto& own = this->running[r];
      if (!Selector::may_take(own, scores[r])) continue;
      const int query = min(layout.row(r), int(selector.sweep.queries) - 1);
      if (bounds) apply_ceiling(scores[r], bounds[query], where.data);
      if (excluded) apply_exclusions(scores[r], own.head.threshold, query, first);
      const auto matches = [&](int c) {
        const i64 id = layout.of_column(where.data.ids, c);
        return selector.sweep.match == kEarlierIds ? id < this->own_ids[r] : id == this->own_ids[r];
      };
      selector.template absorb<Layout::kLanes>(
          own, scores[r], [&](int c) { return first + layout.column(c); }, matches);
    }
  }

 private:
  // A row within its rounding of the ceiling may lie on either side. It ranks at the floor, so that a crowd
  // of those takes only the places that no other row wants.
  __device__ static void apply_ceiling(Values<C, N>& scores, const Bounds<C>& bounds,
                                       const ColumnData& data) {
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const C half_square = fabs(Layout::of_column(data.scales, c).shift);
      const C size = Shifted ? half_square : half_square * rsqrt(fmax(half_square, C(0x1p-120)));
      const C error = fma(bounds.row_error, size, bounds.error);
      const C above = scores[c] - bounds.ceiling;
      if (above > -error) scores[c] = above > error ? -infinity<C>() : bounds.floor;
    }
  }

  __device__ void apply_exclusions(Values<C, N>& scores, C threshold, int query, int first) const {
    const int count = selector.sweep.per_query;
    const int* const list = excluded + i64(query) * count;
    u32 passing = 0;
#pragma unroll
    for (int c = 0; c < N; ++c) passing |= u32(scores[c] > threshold) << c;
    u32 listed = 0;
#pragma unroll 1
    for (; passing; passing &= passing - 1) {
      const int c = __ffs(passing) - 1;
      const int index = first + layout.column(c);
      listed |= u32(list[first_where(count - 1, [&](int i) { return list[i] >= index; })] == index) << c;
    }
#pragma unroll
    for (int c = 0; c < N; ++c) {
      if (listed >> c & 1) scores[c] = -infinity<C>();
    }
  }
};

}  // namespace cupyops
