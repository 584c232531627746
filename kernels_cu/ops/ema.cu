// target = m target + (1 - m) online, for all the arrays in a table that arrives as the kernel's argument.
//
// The arrays are laid end to end on one axis, each starting on a new block, and a block finds its array by
// bisection. Packs are cut at the target's boundaries; the wider type moves 16 bytes at a time.
#include "common/math.cuh"
#include "common/pack.cuh"

namespace cupyops {

constexpr int kEmaThreads = 256;
constexpr int kEmaEntries = 168;  // what fits in 4 KiB of arguments

template <class T, class S>
struct EmaParams {
  struct Entry {
    T* target;
    const S* online;
    u64 end;  // on the common axis; unused entries repeat the last
  } entries[kEmaEntries];
};

// A step from the nearer end, so that equal values stay equal although m and 1 - m are rounded apart.
template <class C>
__device__ __forceinline__ C averaged(C target, C online, C momentum, C rest) {
  if (momentum == 0) return online;
  const C gap = online - target;
  if (!(abs(gap) <= kLargest<C>)) return momentum * target + rest * online;
  return rest < C(0.5) ? fma(rest, gap, target) : fma(-momentum, gap, online);
}

template <int N, int U, bool Ragged, class T, class S, class C>
__device__ __forceinline__ void average_packs(T* target, const S* online, i64 first, i64 size, C momentum,
                                              C rest) {
  Pack<T, N> targets[U];
  Pack<S, N> onlines[U];
#pragma unroll
  for (int u = 0; u < U; ++u) {
    const i64 i = first + (u * kEmaThreads + threadIdx.x) * N;
    targets[u] = Ragged ? Pack<T, N>::load(target + i, Span<N>::of(i, size)) : Pack<T, N>::load(target + i);
    onlines[u] = Ragged ? Pack<S, N>::load(online + i, Span<N>::of(i, size)) : Pack<S, N>::load(online + i);
  }
#pragma unroll
  for (int u = 0; u < U; ++u) {
    Values<Compute<T>, N> results;
#pragma unroll
    for (int k = 0; k < N; ++k) results[k] = averaged<C>(targets[u][k], onlines[u][k], momentum, rest);
    const auto pack = Pack<T, N>::rounded(results);
    const i64 i = first + (u * kEmaThreads + threadIdx.x) * N;
    Ragged ? pack.store(target + i, Span<N>::of(i, size)) : pack.store(target + i);
  }
}

template <class T, class S, class C, int N, int U>
__global__ void __launch_bounds__(kEmaThreads)
    ema_update(const __grid_constant__ EmaParams<T, S> params, C momentum, C rest) {
  constexpr u64 kBlockItems = kEmaThreads * U * N;
  const u64 place = blockIdx.x * kBlockItems;
  int index = 0;
#pragma unroll
  for (int step = 128; step > 0; step /= 2) {
    if (index + step < kEmaEntries && params.entries[index + step - 1].end <= place) index += step;
  }
  const auto [target, online, end] = params.entries[index];
  const u64 previous_end = index == 0 ? 0 : params.entries[index - 1].end;
  const u64 start = (previous_end + kBlockItems - 1) / kBlockItems * kBlockItems + Pack<T, N>::head(target);
  const i64 first = place - start, size = end - start;

  if (first >= 0 && place + kBlockItems <= end && Pack<S, N>::aligned(online + first)) {
    average_packs<N, U, false>(target, online, first, size, momentum, rest);
  } else {
    average_packs<N, U, true>(target, online, first, size, momentum, rest);
  }
}

}  // namespace cupyops
