// MaxSim's gradients from the winners alone. With w = winners[b, a, s]:
//
//   dquery[a, s] = Σ_b grad[a, b] docs[b, w]
//   ddocs[b, t]  = Σ grad[a, b] query[a, s], over the (a, s) whose w is t
//
// Both gather, so they need no float atomics and add in a fixed order. A thread takes N columns of one result
// row. With `Own`, each query meets only its own documents, and the winners are (queries, documents, tokens).
#include "common/indexing.cuh"
#include "common/pack.cuh"
#include "maxsim/winners.cuh"

namespace cupyops {

constexpr int kLoadsInFlight = 4;

struct MaxSimGradientParams {
  Team team;
  Shape<3> teams;
  Extent query_tokens;
  i64 rows, docs, width;
  i64 docs_per_split;
  Strides<3> source;  // of the other input
  Strides<2> grad;
};

struct OwnGradientParams : MaxSimGradientParams {
  Extent docs_per_query;
  i64 first_doc;     // of this launch, among those of all queries
  i64 query_stride;  // of the other input
};

template <bool Own>
using GradientParams = Choose<Own, OwnGradientParams, MaxSimGradientParams>;

// sums += Σ weight * pack. A term with a null address is left out, whatever its weight.
template <class X, class C, int N>
__device__ __forceinline__ void add_weighted(Values<C, N>& sums, const X* const (&addresses)[kLoadsInFlight],
                                             const C (&weights)[kLoadsInFlight]) {
  Pack<X, N> packs[kLoadsInFlight] = {};
#pragma unroll
  for (int u = 0; u < kLoadsInFlight; ++u) {
    if (addresses[u]) packs[u] = Pack<X, N>::load(addresses[u]);
  }
#pragma unroll
  for (int u = 0; u < kLoadsInFlight; ++u) {
    const C weight = addresses[u] ? weights[u] : 0;
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = fma(weight, C(packs[u][i]), sums[i]);
  }
}

// The teams are (splits, rows, packs), and so is `out`. A team's members share the documents of its split.
// They are spaced, so that adjacent threads read adjacent packs of a winner.
template <class X, class C, class Out, int N, bool Own>
__global__ void __launch_bounds__(kMaxSimThreads)
    maxsim_query_gradient(const __grid_constant__ GradientParams<Own> params, const i32* winners,
                          const C* grad, const X* docs, Out* out) {
  const Team team = params.team;
  const Index<3> own = params.teams.unravel(team.number_in_grid());
  const i64 split = own[0];
  const i64 row = own[1];
  const i64 column = own[2] * N;
  const i64 begin = split * params.docs_per_split;
  const i64 end = min(begin + params.docs_per_split, params.docs);
  const i64 query = params.query_tokens.quotient(row);
  const i64 rows_per_doc = Own ? params.query_tokens.size : params.rows;
  if constexpr (Own) {
    winners += query * (params.docs - 1) * rows_per_doc;  // `row` adds the rest
    docs += query * params.query_stride;
  }

  Values<C, N> sums = {};
#pragma unroll 1
  for (i64 first = begin + team.member(); first < end; first += kLoadsInFlight * team.size()) {
    const X* addresses[kLoadsInFlight];
    C weights[kLoadsInFlight];
#pragma unroll
    for (int u = 0; u < kLoadsInFlight; ++u) {
      const i64 doc = first + u * team.size();
      const i32 token = doc < end ? winners[doc * rows_per_doc + row] : kNoToken;
      weights[u] = doc < end ? grad[params.grad.offset({query, doc})] : 0;
      addresses[u] = token == kNoToken ? nullptr : docs + params.source.offset({doc, token, column});
    }
    add_weighted(sums, addresses, weights);
  }
  sums = team.sum(sums);
  if (begin < end && team.member() == 0) {
    Pack<Out, N>::rounded(sums).store(out + (split * params.rows + row) * params.width + column);
  }
}

// The teams are warps: (documents, tokens, groups of 32 packs). A warp sums the rows that its token won,
// which lists.cu has listed. It does so in batches, to keep the rounding of a long sum small.
// Unbounded, the 16-bit variants take 56 registers on sm_90, and a fifth block would not fit. From sm_100 on,
// a bound for five would make some spill.
template <class X, class C, class Out, int N, bool Own>
__global__ void __launch_bounds__(kMaxSimThreads, sizeof(C) == 4 && __CUDA_ARCH__ < 1000 ? 5 : 4)
    maxsim_docs_gradient(const __grid_constant__ GradientParams<Own> params, const i32* lists,
                         const i32* ends, const C* grad, const X* queries, Out* out) {
  constexpr int kBatch = 256;
  const int lane = threadIdx.x % kWarp;
  const Index<3> own = params.teams.unravel(i64(blockIdx.x) * (kMaxSimThreads / kWarp) + threadIdx.x / kWarp);
  const i64 doc = own[0];
  const i64 column = (own[2] * kWarp + lane) * N;
  if (doc >= params.docs) return;
  const i64 token = doc * params.teams.extents[1].size + own[1];  // among those of all documents
  const int begin = own[1] ? ends[token - 1] : 0;
  const int end = ends[token];
  const bool has_columns = column < params.width;
  lists += doc * params.rows;
  if constexpr (Own) {  // the document's lists count the rows of its one query
    const i64 number = params.first_doc + doc;
    const i64 query = params.docs_per_query.quotient(number);
    grad += params.grad.offset({query, number - query * params.docs_per_query.size});
    queries += query * params.query_stride;
  } else {
    grad += doc * params.grad.last();
  }
  queries += column * params.source.last();
  out += token * params.width + column;

  Values<C, N> total = {};
  Values<C, N> sums = {};
#pragma unroll 1
  for (int first = begin; first < end; first += kWarp) {
    // Each lane looks up one row for the whole warp.
    const i64 row = lists[min(first + lane, end - 1)];
    const i64 query = Own ? 0 : params.query_tokens.quotient(row);
    const i64 offset = params.source.row({query, row - query * params.query_tokens.size});
    const C weight = grad[params.grad.row({query})];
    const int count = min(end - first, kWarp);
#pragma unroll 1
    for (int i = 0; i < count; i += kLoadsInFlight) {
      const X* addresses[kLoadsInFlight];
      C weights[kLoadsInFlight];
#pragma unroll
      for (int u = 0; u < kLoadsInFlight; ++u) {
        const X* address = queries + __shfl_sync(kAllLanes, offset, i + u);
        addresses[u] = i + u < count && has_columns ? address : nullptr;
        weights[u] = __shfl_sync(kAllLanes, weight, i + u);
      }
      add_weighted(sums, addresses, weights);
    }
    if (first % kBatch < kWarp) {
      total = total + sums;
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] = 0;  // NVRTC would load `= {}` from global memory
    }
  }
  if (has_columns) Pack<Out, N>::rounded(total + sums).store(out);
}

}  // namespace cupyops
