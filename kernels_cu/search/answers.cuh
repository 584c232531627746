// Counts the rows that score above each of a query's answers, in one sweep.
//
// The answers are sorted, best first. A row is counted once, at the first answer that it beats, and running
// sums then give the ranks. An answer or a copy of one is known by its fingerprint, and takes its exact
// score.
#pragma once
#include "search/sweep.cuh"

namespace cupyops {

// Place i of two orders of a query's answers. One that has no rank comes first, with an infinite score.
template <class C>
struct alignas(16) Answer {
  Candidate<C> by_score;
  i64 fingerprint;  // ascending
  C score;          // of that fingerprint; NaN if it has no rank
  int position;     // of `by_score` among the targets
};

template <class C>
struct Answers {
  static constexpr bool kIds = true;  // the fingerprints. A query has that of its last answer
  using State = Answer<C>;
  using Output = int;  // the counts

  struct Running {
    C last;
    int query;
  };

  const Sweep& sweep;
  State* all_answers;
  Output* counts;

  __device__ Running start(int query, bool inside, bool) const {
    const C last = all_answers[(query + 1ll) * sweep.per_query - 1].by_score.score;
    return {last, inside ? query : -1};
  }

  template <int Lanes, int N, class Index, class Ids>
  __device__ void absorb(const Running& own, const Values<C, N>& scores, const Index& index,
                         const Ids& ids) const {
    u32 passing = 0;
#pragma unroll
    for (int c = 0; c < N; ++c) passing |= u32((scores[c] >= own.last) | (ids(c) & !isnan(scores[c]))) << c;
    const int count = sweep.per_query;
    const Answer<C>* const answers = all_answers + i64(own.query) * count;
#pragma unroll 1
    for (passing = own.query < 0 ? 0 : passing; passing; passing &= passing - 1) {
      const int c = __ffs(passing) - 1;
      const i64 id = ids.at(c);
      const Answer<C>& copy =
          answers[first_where(count - 1, [&](int i) { return answers[i].fingerprint >= id; })];
      const bool is_copy = copy.fingerprint == id && !isnan(copy.score);
      // Where ties do not count, the row comes after every index.
      const Candidate<C> row{is_copy ? copy.score : pick(scores, c), sweep.ties_by_index ? index(c) : -1};
      const int beaten = first_where(count, [&](int i) { return row.beats(answers[i].by_score); });
      if (beaten < count) atomicAdd(counts + i64(own.query) * count + beaten, 1);  // the same in any order
    }
  }

  template <int Lanes>
  __device__ void finish(const Running&, int, bool) const {}
};

}  // namespace cupyops
