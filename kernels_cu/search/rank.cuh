// Counts the rows that score above a query's positive.
//
// Neither the positive nor a copy of it may count, however the products are rounded. With `Fingerprints`
// those are the ids, and a query has that of its positive. Without, the mainloop must give equal rows equal
// scores, and must have scored the positive itself, for RescorePositive. With `ByIndex`, an equal score
// counts if its index is lower, and so does such a copy.
#pragma once
#include "search/sweep.cuh"

namespace cupyops {

template <class C, bool Fingerprints, bool ByIndex>
struct Rank {
  static constexpr bool kIds = Fingerprints;
  using State = Candidate<C>;  // the positive, which all splits share
  using Output = u64;

  struct Running {
    State positive;
    int above;
  };

  const Sweep& sweep;
  State* positives;
  Output* ranks;

  __device__ Running start(int query, bool, bool) const { return {positives[query], 0}; }

  template <int Lanes, int N, class Index, class SameId>
  __device__ void absorb(Running& own, const Values<C, N>& scores, const Index& index,
                         const SameId& same_id) const {
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const bool copy = Fingerprints && same_id(c);
      const bool earlier = ByIndex && index(c) < own.positive.index;
      own.above +=
          earlier ? copy | (scores[c] >= own.positive.score) : !copy & (scores[c] > own.positive.score);
    }
  }

  // A sum of integers is the same in any order.
  template <int Lanes>
  __device__ void finish(const Running& own, int query, bool writes) const {
    const int above = lanes<Lanes>().sum(own.above);
    if (writes && above) atomicAdd(ranks + query, u64(above));
  }
};

// Sweeps the queries' own positives, in their order. One that has no score keeps its NaN.
template <class C>
struct RescorePositive {
  static constexpr bool kIds = false;
  using State = Candidate<C>;
  using Output = void;
  using Running = int;  // the query, or -1 if there is nothing to do

  const Sweep& sweep;
  State* positives;
  Output* none;

  __device__ Running start(int query, bool inside, bool) const {
    return inside && blockIdx.y == 0 && !isnan(positives[query].score) ? query : -1;
  }

  template <int Lanes, int N, class Index, class SameId>
  __device__ void absorb(Running query, const Values<C, N>& scores, const Index& index, const SameId&) const {
#pragma unroll
    for (int c = 0; c < N; ++c) {
      if (index(c) == query) positives[query].score = scores[c];
    }
  }

  template <int Lanes>
  __device__ void finish(Running, int, bool) const {}
};

}  // namespace cupyops
