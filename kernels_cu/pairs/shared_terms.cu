// What the ranks must know of each other's terms. A thread takes a term.
#include "pairs/epilogue.cuh"

namespace cupyops {

constexpr int kSharedTermThreads = 256;

struct SharedTermParams {
  Table table;
};

__device__ i64 term_number() { return i64(blockIdx.x) * kSharedTermThreads + threadIdx.x; }

// Counts the terms that a mean counts, for an all-reduce.
template <class C, int Constants, int Weights>
__global__ void count_terms(const __grid_constant__ SharedTermParams params, RowStats<C> stats,
                            Term<C, Constants, Weights>* terms) {
  const i64 i = term_number();
  const u32 counted = __ballot_sync(kAllLanes, i < params.table.terms && terms[i].counted != 0);
  if (threadIdx.x % kWarp == 0 && counted) atomicAdd(&stats->counted, __popc(counted));
}

// Of sharded classes, only the rank with a row's positive has its term. The others add zeros to that.
template <class C, int Constants, int Weights>
__global__ void clear_foreign_terms(const __grid_constant__ SharedTermParams params, RowStats<C> stats,
                                    Term<C, Constants, Weights>* terms) {
  const i64 i = term_number();
  if (i >= params.table.terms || stats.partner(params.table, i) != kNoRow) return;
  terms[i] = {};
  terms[i].counted = terms[i].max_dlogit = 0;
}

// A term that no rank has is that of a label out of range.
template <class C, int Constants, int Weights>
__global__ void spoil_missing_terms(const __grid_constant__ SharedTermParams params, RowStats<C>,
                                    Term<C, Constants, Weights>* terms) {
  const i64 i = term_number();
  if (i < params.table.terms && terms[i].counted == 0)
    terms[i].value = terms[i].weight(0) = not_a_number<C>();
}

}  // namespace cupyops
