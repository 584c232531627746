// Selects each query's best row alone. Most scores cost one maximum.
#pragma once
#include "search/sweep.cuh"

namespace cupyops {

template <class C>
struct Nearest {
  static constexpr bool kIds = false;
  using State = Candidate<C>;
  using Running = State;
  using Output = void;

  const Sweep& sweep;
  State* states;
  Output* none;

  // A GEMM may give equal rows scores that differ by this much. Those tie, and the lower index wins.
  __device__ static C slack(C score) { return fabs(score) * C(kSame<C, float> ? 0x1p-20 : 0x1p-49); }

  __device__ static State merge(const State& a, const State& b) {
    const bool ties = fabs(a.score - b.score) <= fmin(slack(a.score), slack(b.score));
    return (ties ? u32(a.index) < u32(b.index) : a.beats(b)) ? a : b;
  }

  __device__ Running start(int query, bool, bool) const {
    if (sweep.fresh) return {-kLargest<C>, -1};
    return states[sweep.slot(query)];
  }

  template <int Lanes, int N, class Index, class SameId>
  __device__ void absorb(Running& own, const Values<C, N>& scores, const Index& index, const SameId&) const {
    C best = scores[0];
#pragma unroll
    for (int c = 1; c < N; ++c) best = fmax(best, scores[c]);
    const C bar = best - slack(best);
    if (!(bar > own.score)) return;
    int first = 0;
#pragma unroll
    for (int c = N - 1; c >= 0; --c) first = scores[c] >= bar ? c : first;
    own = {best, index(first)};
  }

  template <int Lanes>
  __device__ void finish(const Running& own, int query, bool writes) const {
    const State best = lanes<Lanes>().reduce(own, merge);
    if (writes) states[sweep.slot(query)] = best;
  }
};

struct NearestParams {
  i64 queries, splits;
};

constexpr int kNearestThreads = 256;

// A thread merges a query's splits. One that is not finite has no nearest row.
template <class C>
__global__ void __launch_bounds__(kNearestThreads)
    finish_nearest(const __grid_constant__ NearestParams params, const Candidate<C>* states,
                   const RowScale<C>* scales, i64* indices) {
  const i64 query = i64(blockIdx.x) * kNearestThreads + threadIdx.x;
  if (query >= params.queries) return;
  states += query * params.splits;
  Candidate<C> best = states[0];
  for (int split = 1; split < params.splits; ++split) best = Nearest<C>::merge(best, states[split]);
  indices[query] = isnan(scales[query].factor) ? -1 : best.index;
}

}  // namespace cupyops
