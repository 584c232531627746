// The best k of each query's own candidates, scored from the rows as given. A block takes a query. It scores
// a batch of candidates at a time, and sorts them in with the best so far.
#include "search/rows.cuh"
#include "search/sweep.cuh"

namespace cupyops {

template <class X>
struct CandidateParams {
  RowTeam<X> rows;
  Matrix queries, corpus, candidates, excluded;
  Vector least, most, mask, query_ids, corpus_ids;
  i64 count, excluded_count;  // for each query
  i64 places;                 // in shared memory: a power of two above k
  i64 k, metric, largest, match;
};

// A bitonic sort, best first.
template <class C>
__device__ void sort(Candidate<C>* items, int count) {
  for (int run = 2; run <= count; run *= 2) {
    for (int gap = run / 2; gap; gap /= 2) {
      __syncthreads();
      for (int pair = threadIdx.x; pair < count / 2; pair += kTeamThreads) {
        const int i = 2 * pair - pair % gap;
        const Candidate<C> first = items[i];
        const Candidate<C> second = items[i + gap];
        if (second.beats(first) != bool(i & run)) {
          items[i] = second;
          items[i + gap] = first;
        }
      }
    }
  }
  __syncthreads();
}

template <class X, class Row, class C = Compute<X>>
__global__ void __launch_bounds__(kTeamThreads, 2)
    score_candidates(const __grid_constant__ CandidateParams<X> params, void* queries, void* corpus,
                     const void* candidates, const void* excluded, C least, void* all_least, C most,
                     void* all_most, const bool* mask, const void* query_ids, const void* corpus_ids,
                     C* scores, i64* indices) {
  extern __shared__ uint4 candidate_memory[];
  Candidate<C>* const items = reinterpret_cast<Candidate<C>*>(candidate_memory);
  const RowTeam<X>& rows = params.rows;
  const Candidate<C> none{-infinity<C>(), -1};
  const int places = params.places;
  const int k = params.k;
  const C sign = params.largest ? 1 : -1;
  const Row query{params.queries, queries, blockIdx.x};
  const C query_squares = rows.squares(query);
  if (all_least) least = params.least.template read<C>(all_least, blockIdx.x);
  if (all_most) most = params.most.template read<C>(all_most, blockIdx.x);

  // Whole warps call it.
  const auto scored = [&](i64 position) {
    const i64 given =
        position < params.count ? params.candidates.read_id(candidates, blockIdx.x, position) : -1;
    const i64 index = u64(given) < u64(params.corpus.rows) ? given : 0;
    const C score = similarity(rows, params.metric, query, query_squares, Row{params.corpus, corpus, index});
    int listed = 0;
    for (int i = rows.team.member(); i < params.excluded_count; i += rows.team.size()) {
      listed |= params.excluded.read_id(excluded, blockIdx.x, i) == index;
    }
    bool wanted = !rows.team.sum(listed) && index == given && least <= score && score <= most;
    if (mask) wanted &= mask[index * params.mask.stride];
    if (query_ids) {
      const i64 own = params.query_ids.read_id(query_ids, blockIdx.x);
      const i64 id = params.corpus_ids.read_id(corpus_ids, index);
      wanted &= params.match == kEarlierIds ? id < own : (id == own) == (params.match == kSameIds);
    }
    return wanted ? Candidate<C>{sign * score, IntLike<C>(index)} : none;
  };

  for (i64 first = 0, held = 0; first < params.count; first += places - held, held = k) {
    for (int start = held; start < places; start += rows.team.per_block()) {
      const int i = start + rows.team.number();
      const Candidate<C> candidate = first + start - held < params.count ? scored(first + i - held) : none;
      if (i < places && rows.leads()) items[i] = candidate;
    }
    sort(items, places);
    // A row that is named twice now stands beside itself.
    u32 repeats = 0;
    for (int i = threadIdx.x; i < places; i += kTeamThreads) {
      repeats |= u32(i && items[i].index >= 0 && items[i].index == items[i - 1].index) << i / kTeamThreads;
    }
    if (!__syncthreads_or(repeats)) continue;
    for (; repeats; repeats &= repeats - 1) items[(__ffs(repeats) - 1) * kTeamThreads + threadIdx.x] = none;
    sort(items, places);
  }

  for (int i = threadIdx.x; i < k; i += kTeamThreads) {
    scores[i64(blockIdx.x) * k + i] = sign * items[i].score;
    indices[i64(blockIdx.x) * k + i] = items[i].index;
  }
}

}  // namespace cupyops
