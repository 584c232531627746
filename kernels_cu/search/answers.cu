// Before and after the sweeps of search/answers.cuh.
#include "search/answers.cuh"
#include "search/rows.cuh"

namespace cupyops {

struct AnswerParams {
  i64 queries, count;
};

// A block sorts one query's answers in both orders, by counting. It leaves the last one's fingerprint in
// `ids`.
template <class C>
__global__ void __launch_bounds__(kTeamThreads)
    sort_answers(const __grid_constant__ AnswerParams params, const Candidate<C>* positives,
                 const i64* fingerprints, Answer<C>* answers, int* counts, i64* ids) {
  __shared__ Candidate<C> scored[kMaxPerQuery];
  __shared__ i64 prints[kMaxPerQuery];
  const int count = params.count;
  const i64 first = i64(blockIdx.x) * count;
  for (int i = threadIdx.x; i < count; i += kTeamThreads) {
    const bool ranked = !isnan(positives[first + i].score);
    scored[i] = ranked ? positives[first + i] : Candidate<C>{infinity<C>(), 0};
    prints[i] = ranked ? fingerprints[first + i] : 0;
    counts[first + i] = 0;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += kTeamThreads) {
    int by_score = 0;
    int by_print = 0;
    for (int j = 0; j < count; ++j) {
      by_score += scored[j].beats(scored[i]) || (!scored[i].beats(scored[j]) && j < i);
      by_print += prints[j] < prints[i] || (prints[j] == prints[i] && j < i);
    }
    answers[first + by_score].by_score = scored[i];
    answers[first + by_score].position = i;
    answers[first + by_print].fingerprint = prints[i];
    answers[first + by_print].score = positives[first + i].score;
    if (by_score == count - 1) ids[blockIdx.x] = prints[i];
  }
}

// A thread takes a query. An answer that has no rank holds the number of keys already.
template <class C>
__global__ void __launch_bounds__(kTeamThreads)
    total_ranks(const __grid_constant__ AnswerParams params, const Answer<C>* answers, const int* counts,
                i64* ranks) {
  const i64 query = i64(blockIdx.x) * kTeamThreads + threadIdx.x;
  if (query >= params.queries) return;
  const i64 first = query * params.count;
  i64 above = 0;
  for (i64 i = first; i < first + params.count; ++i) {
    above += counts[i];
    i64& rank = ranks[first + answers[i].position];
    if (!rank) rank = above;
  }
}

}  // namespace cupyops
