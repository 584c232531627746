// Selects each query's best rows, in the manner of a reservoir.
//
// A query has a threshold in a register, which at least `kept` earlier rows reach, and an unsorted list of
// the rows that passed it. When the list is nearly full a warp prunes it, and so raises the threshold. Of n
// rows in random order about kept log(n / kept) pass, so the usual cost of a score is one comparison.
// Between launches, search/merge.cu gives each split the threshold of all the rows so far.
#pragma once
#include "search/sweep.cuh"

namespace cupyops {

template <class C>
struct alignas(2 * sizeof(C)) ListHead {
  C threshold;
  IntLike<C> count;
};

// Floats as unsigned integers in the same order.
template <class C>
struct Ordinal {
  using Bits = Choose<kSame<C, float>, u32, u64>;
  static constexpr Bits kSign = Bits(1) << (8 * sizeof(C) - 1);

  __device__ static Bits of(C x) {
    return bit_cast<Bits>(x) ^ (bit_cast<Bits>(x) & kSign ? ~Bits(0) : kSign);
  }
  __device__ static C value(Bits bits) { return bit_cast<C>(bits ^ (bits & kSign ? kSign : ~Bits(0))); }
};

// A list in global memory, on which a whole warp works.
template <class C>
struct List {
  Candidate<C>* items;
  ListHead<C> head;

  __device__ static int lane() { return threadIdx.x % kWarp; }

  // Appends the candidates of the lanes that `want` it.
  __device__ void append(const Candidate<C>& candidate, bool want) {
    const u32 wanting = __ballot_sync(kAllLanes, want);
    if (want) items[head.count + __popc(wanting & ((1u << lane()) - 1))] = candidate;
    head.count += __popc(wanting);
  }

  // Leaves the best candidates: at least `least` of them, and at most `most`, which the list now exceeds.
  // It also leaves the `least` earliest of the candidates that nearly equal the last of them.
  __device__ void prune(int least, int most) { head = pruned(items, head.count, least, most); }

  // Any count a little above `kept` will do until the end, and is found in a few steps.
  __device__ void make_room(int kept) { prune(kept, kept + kept / 4); }

 private:
  // It is long and seldom runs, so it stays out of line, where it leaves the instruction cache to the sweep's
  // loop. Its arguments are values, since a reference would put the list in local memory.
  __device__ __noinline__ static ListHead<C> pruned(Candidate<C>* items, int count, int least, int most) {
    __builtin_assume(__isGlobal(items));
    List list{items, {0, count}};
    list.keep_best(least, most);
    return list.head;
  }

  __device__ void keep_best(int least, int most) {
    __syncwarp();
    Values<C, 2> range{infinity<C>(), -infinity<C>()};
#pragma unroll 2
    for (int i = lane(); i < head.count; i += kWarp) {
      range = {fmin(range[0], items[i].score), fmax(range[1], items[i].score)};
    }
    range = lanes<kWarp>().reduce(
        range, [](const auto& a, const auto& b) { return Values<C, 2>{fmin(a[0], b[0]), fmax(a[1], b[1])}; });

    // The bar rises by its score, and then among equal scores by its index.
    int passing = head.count;
    const C score = Ordinal<C>::value(
        raise(Ordinal<C>::of(range[0]), Ordinal<C>::of(range[1]), passing, least, most,
              [](auto bits, const auto& item) { return item.score >= Ordinal<C>::value(bits); }));
    const auto is_best = [score](u32 bar, const auto& item) {
      return !Candidate<C>{score, int(~bar)}.beats(item);
    };
    const u32 best = raise(0u, ~0u, passing, least, most, is_best);

    const auto is_early = [score](u32 bar, const auto& item) {
      return nearly_equal(item.score, score) && ~u32(item.index) >= bar;
    };
    passing = count(0u, is_early);
    const u32 early = raise(0u, ~0u, passing, least, least, is_early);

    const int before = head.count;
    head = {score, 0};
#pragma unroll 1
    for (int first = 0; first < before; first += kWarp) {
      const Candidate<C> item = items[min(first + lane(), before - 1)];
      __syncwarp();
      append(item, first + lane() < before && (is_best(best, item) || is_early(early, item)));
    }
    __syncwarp();
  }

  // Bisects for a bar that at least `least` candidates pass, and if it can at most `most`. `passing` is the
  // number that pass `low`, and becomes the number that pass the result.
  template <class Bar, class Passes>
  __device__ Bar raise(Bar low, Bar high, int& passing, int least, int most, const Passes& passes) const {
    while (passing > most && low < high) {
      const Bar middle = high - (high - low) / 2;
      if (const int there = count(middle, passes); there >= least) {
        low = middle;
        passing = there;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  template <class Bar, class Passes>
  __device__ int count(Bar bar, const Passes& passes) const {
    int own = 0;
#pragma unroll 2
    for (int i = lane(); i < head.count; i += kWarp) own += passes(bar, items[i]);
    return lanes<kWarp>().sum(own);
  }
};

template <class C, bool Ids>
struct TopK {
  static constexpr bool kIds = Ids;
  using State = ListHead<C>;
  using Output = Candidate<C>;

  struct Running {
    ListHead<C> head;
    int slot;
  };

  const Sweep& sweep;
  State* heads;
  Output* lists;

  __device__ Running start(int query, bool inside, bool) const {
    const int slot = sweep.slot(query);
    if (!inside) return {{infinity<C>(), 0}, slot};
    if (sweep.fresh) return {{-infinity<C>(), 0}, slot};  // as a ?: inside the braces it crashes NVRTC 12.9
    return {heads[slot], slot};
  }

  // Whether any lane has a score that passes. One that equals the threshold loses its tie, since its row
  // comes later.
  template <int N>
  __device__ static bool may_take(const Running& own, const Values<C, N>& scores) {
    C best = scores[0];
#pragma unroll
    for (int c = 1; c < N; ++c) best = fmax(best, scores[c]);
    return __any_sync(kAllLanes, best > own.head.threshold);
  }

  template <int Lanes, int N, class Index, class SameId>
  __device__ void absorb(Running& own, const Values<C, N>& scores, const Index& index,
                         const SameId& same_id) const {
    if (!may_take(own, scores)) return;

    u32 passing = 0;
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const bool matches = !Ids || same_id(c) == (sweep.match != kOtherIds);
      passing |= u32((scores[c] > own.head.threshold) & matches) << c;
    }
    // Each turn appends one candidate from each lane that has any. One turn is the rule.
    const u32 lane = fresh_thread_index() % kWarp;
    const u32 own_lanes = kAllLanes >> (kWarp - Lanes) << lane / Lanes * Lanes;
#pragma unroll 1
    for (u32 wanting; (wanting = __ballot_sync(kAllLanes, passing)); passing &= passing - 1) {
      const int c = __ffs(passing) - 1;
      const u32 place = own.head.count + __popc(wanting & own_lanes & ((1u << lane) - 1));
      if (passing) list(own.slot)[place] = {pick(scores, c), index(c)};
      own.head.count += __popc(wanting & own_lanes);
    }

    const bool full = own.head.count > int(sweep.lists.capacity) - Lanes * N;
#pragma unroll 1
    for (u32 owners = __ballot_sync(kAllLanes, full && lane % Lanes == 0); owners; owners &= owners - 1) {
      const int owner = __ffs(owners) - 1;
      List<C> pruned{list(__shfl_sync(kAllLanes, own.slot, owner)),
                     {0, __shfl_sync(kAllLanes, own.head.count, owner)}};
      pruned.make_room(sweep.lists.kept);
      if (lane / Lanes == owner / Lanes) own.head = pruned.head;
    }
  }

  template <int Lanes>
  __device__ void finish(const Running& own, int, bool writes) const {
    if (writes) heads[own.slot] = own.head;
  }

  __device__ Candidate<C>* list(int slot) const { return lists + u32(slot) * u32(sweep.lists.capacity); }
};

}  // namespace cupyops
