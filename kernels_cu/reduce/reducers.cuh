// The operations of the Reduce engine. `Total` is the type in which each accumulates.
#pragma once
#include "common/math.cuh"

namespace cupyops {

template <class T>
__device__ T lowest() {
  if constexpr (kReal<T>) return -infinity<T>();
  return T(-1) < T(0) ? T(1ull << (8 * sizeof(T) - 1)) : T(0);
}

template <class T>
__device__ T highest() {
  if constexpr (kReal<T>) return infinity<T>();
  return T(~u64(lowest<T>()));
}

// Integer sums are u64, which wraps as i64 does but without undefined behaviour.
template <class T>
struct Sum {
  using Total = T;
  __device__ static T identity() { return 0; }
  __device__ static T merge(T a, T b) { return a + b; }
};

template <class T>
struct Max {
  using Total = T;
  __device__ static T identity() { return lowest<T>(); }
  __device__ static T merge(T a, T b) { return maximum(a, b); }
};

template <class T>
struct Min {
  using Total = T;
  __device__ static T identity() { return highest<T>(); }
  __device__ static T merge(T a, T b) { return minimum(a, b); }
};

// A mean is a sum with a divisor other than 1.
template <class T>
__device__ T divided(T total, i64 divisor) {
  if constexpr (kReal<T>) return divisor == 1 ? total : total / T(divisor);
  return total;
}

}  // namespace cupyops
