// Counts the rows that score above a query's positive.
//
// The ids are fingerprints, and a query has that of its positive. So neither the positive nor a copy of it
// counts, however their products are rounded.
#pragma once
#include "search/sweep.cuh"

namespace cupyops {

template <class C>
struct Rank {
  static constexpr bool kIds = true;
  using State = C;  // the positive's score, which all splits share
  using Output = u64;

  struct Running {
    C positive;
    int above;
  };

  const Sweep& sweep;
  State* positives;
  Output* ranks;

  __device__ Running start(int query, bool, bool) const { return {positives[query], 0}; }

  template <int Lanes, int N, class Index, class SameId>
  __device__ void absorb(Running& own, const Values<C, N>& scores, const Index&,
                         const SameId& same_id) const {
#pragma unroll
    for (int c = 0; c < N; ++c) own.above += (scores[c] > own.positive) & !same_id(c);
  }

  // A sum of integers is the same in any order.
  template <int Lanes>
  __device__ void finish(const Running& own, int query, bool writes) const {
    const int above = lanes<Lanes>().sum(own.above);
    if (writes && above) atomicAdd(ranks + query, u64(above));
  }
};

}  // namespace cupyops
