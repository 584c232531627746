// From a query's lists to its k results. A block takes a query: its warps merge the splits' lists, its teams
// score the `kept` best candidates anew from the unrounded rows, and its threads put those in order.
// `kept` is a few more than k, so that the rounding of the products seldom decides what is returned.
#include "search/filter.cuh"
#include "search/merge.cuh"
#include "search/rows.cuh"

namespace cupyops {

template <class X>
struct TopKParams {
  RowTeam<X> rows;
  Matrix queries, corpus;
  ListShape lists;
  i64 splits;
  i64 group;  // of lists that search/merge.cu has merged into the first of them
  i64 k, metric, largest;
};

// Needs twice `kept` Candidates of dynamic shared memory. `bounds` may be null.
template <class X, class Row, class C = Compute<X>>
__global__ void __launch_bounds__(kTeamThreads, 2)
    finish_topk(const __grid_constant__ TopKParams<X> params, void* queries, void* corpus, ListHead<C>* heads,
                Candidate<C>* lists, const Bounds<C>* bounds, C* scores, i64* indices) {
  constexpr int kWarps = kTeamThreads / kWarp;
  const ListShape& shape = params.lists;
  const RowTeam<X>& rows = params.rows;
  const int warp = threadIdx.x / kWarp;
  const int splits = params.splits;
  const int group = params.group;
  const int k = params.k;
  heads += i64(blockIdx.x) * splits;
  lists += i64(blockIdx.x) * splits * shape.capacity;

  const auto leave = [&](const List<C>& list) {
    __syncwarp();
    if (list.lane() == 0) heads[warp * group] = list.head;
  };
  const int step = kWarps * group;
  if (warp * group + step < splits) leave(merged_list(shape, heads, lists, warp * group, step, splits));
  __syncthreads();
  if (warp == 0) {
    List<C> best = merged_list(shape, heads, lists, 0, group, min(splits, step));
    if (best.head.count > shape.kept) best.prune(shape.kept, shape.kept);
    leave(best);
  }
  __syncthreads();

  extern __shared__ uint4 candidate_memory[];
  Candidate<C>* const rescored = reinterpret_cast<Candidate<C>*>(candidate_memory);
  const int count = heads[0].count;
  const C sign = params.largest ? 1 : -1;
  const Row query{params.queries, queries, blockIdx.x};
  const C query_squares = rows.squares(query);
  for (int first = 0; first < count; first += rows.team.per_block()) {
    const int i = first + rows.team.number();
    const int index = lists[min(i, count - 1)].index;
    const C score = similarity(rows, params.metric, query, query_squares, Row{params.corpus, corpus, index});
    const bool admitted = !bounds || bounds[blockIdx.x].admit(score);
    if (i < count && rows.leads()) rescored[i] = {admitted ? sign * score : not_a_number<C>(), index};
  }
  __syncthreads();

  // A candidate's place is the number that beat it. One whose score is NaN has none.
  scores += i64(blockIdx.x) * k;
  indices += i64(blockIdx.x) * k;
  for (int i = threadIdx.x; i < max(count, k); i += kTeamThreads) {
    const Candidate<C> own = i < count ? rescored[i] : Candidate<C>{not_a_number<C>(), -1};
    int place = 0;
    int placed = 0;
    for (int j = 0; j < count; ++j) {
      const Candidate<C> other = rescored[j];
      place += other.beats(own);
      placed += !isnan(other.score);
    }
    if (!isnan(own.score) && place < k) {
      scores[place] = sign * own.score;
      indices[place] = own.index;
    }
    if (placed <= i && i < k) {
      scores[i] = -sign * infinity<C>();
      indices[i] = -1;
    }
  }
}

}  // namespace cupyops
