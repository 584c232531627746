// The tensor-core instructions of sm_90a. A warpgroup multiplies 64 rows, and goes on while that is at work.
#pragma once
#include "matmul/mma.cuh"

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#error "wgmma needs -arch=sm_90a"
#endif

namespace cupyops {

// An operand in shared memory, for 16 items of the sum. With `Transposed`, its rows are adjacent.
template <bool Transposed>
struct Descriptor {
  u64 bits;
};

// A thread's part of 64 rows of sums, as `Parts` parts side by side in the layout of matmul/consumer.cuh.
template <int Parts, int N>
using Accumulators = Values<Values<Values<float, N>, 2>, Parts>;

// The compiler moves no use of these registers across this point.
__device__ __forceinline__ void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
__device__ __forceinline__ void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }
template <class T, int N>
__device__ __forceinline__ void pin(Values<T, N>& values) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(values[i]);
}

// Orders the thread's own use of the registers before the products that follow.
template <class... Registers>
__device__ __forceinline__ void begin_products(Registers&... registers) {
  (pin(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest `InFlight` groups. Only then may the registers be used.
template <int InFlight, class... Registers>
__device__ __forceinline__ void await_products(Registers&... registers) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(InFlight) : "memory");
  (pin(registers), ...);
}

// An asm statement must name each of its registers. These list them, 32 for every 64 columns.
#define CUPYOPS_TEN(t) \
  "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define CUPYOPS_THIRTY(a, b, c) CUPYOPS_TEN(a) CUPYOPS_TEN(b) CUPYOPS_TEN(c)
#define CUPYOPS_NAMES_64 CUPYOPS_THIRTY(, 1, 2) "%30,%31"
#define CUPYOPS_NAMES_128 CUPYOPS_THIRTY(, 1, 2) CUPYOPS_THIRTY(3, 4, 5) "%60,%61,%62,%63"
#define CUPYOPS_NINETY CUPYOPS_THIRTY(, 1, 2) CUPYOPS_THIRTY(3, 4, 5) CUPYOPS_THIRTY(6, 7, 8)
#define CUPYOPS_NAMES_192 CUPYOPS_NINETY "%90,%91,%92,%93,%94,%95"
#define CUPYOPS_NAMES_256 CUPYOPS_NINETY CUPYOPS_THIRTY(9, 10, 11) "%120,%121,%122,%123,%124,%125,%126,%127"
#define CUPYOPS_SUMS_8(i) "+f"(at(i)), "+f"(at(i + 1)), "+f"(at(i + 2)), "+f"(at(i + 3))
#define CUPYOPS_SUMS_32(i) \
  CUPYOPS_SUMS_8(i), CUPYOPS_SUMS_8(i + 4), CUPYOPS_SUMS_8(i + 8), CUPYOPS_SUMS_8(i + 12)
#define CUPYOPS_SUMS_64 CUPYOPS_SUMS_32(0), CUPYOPS_SUMS_32(16)
#define CUPYOPS_SUMS_128 CUPYOPS_SUMS_64, CUPYOPS_SUMS_32(32), CUPYOPS_SUMS_32(48)
#define CUPYOPS_SUMS_192 CUPYOPS_SUMS_128, CUPYOPS_SUMS_32(64), CUPYOPS_SUMS_32(80)
#define CUPYOPS_SUMS_256 CUPYOPS_SUMS_192, CUPYOPS_SUMS_32(96), CUPYOPS_SUMS_32(112)

// The operand `adds` is 0 to overwrite the sums.
#define CUPYOPS_WGMMA_OF(type, n, adds, operands, ...)                                            \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
               "k16.f32." type "." type " {" CUPYOPS_NAMES_##n "}, " operands "; }"               \
               : CUPYOPS_SUMS_##n                                                                 \
               : __VA_ARGS__)
#define CUPYOPS_WGMMA(n, ...)                     \
  if constexpr (kColumns == n && kSame<T, f16>) { \
    CUPYOPS_WGMMA_OF("f16", n, __VA_ARGS__);      \
  } else if constexpr (kColumns == n) {           \
    CUPYOPS_WGMMA_OF("bf16", n, __VA_ARGS__);     \
  }

// sums = a bᵀ, or with `adds` sums += a bᵀ.
template <class T, int Parts, int N, bool TransposedA, bool TransposedB>
__device__ __forceinline__ void start_product(Accumulators<Parts, N>& sums, Descriptor<TransposedA> a,
                                              Descriptor<TransposedB> b, bool adds) {
  constexpr int kColumns = 4 * Parts * N;
  static_assert(kColumns == 64 || kColumns == 128 || kColumns == 256);
  const auto at = [&](int i) -> float& { return sums[i / (2 * N)][i / 2 % 2][i % (2 * N) / 4 * 2 + i % 2]; };
#define CUPYOPS_INPUTS "l"(a.bits), "l"(b.bits), "r"(int(adds)), "n"(int(TransposedA)), "n"(int(TransposedB))
  CUPYOPS_WGMMA(64, "%34", "%32, %33, p, 1, 1, %35, %36", CUPYOPS_INPUTS)
  CUPYOPS_WGMMA(128, "%66", "%64, %65, p, 1, 1, %67, %68", CUPYOPS_INPUTS)
  CUPYOPS_WGMMA(256, "%130", "%128, %129, p, 1, 1, %131, %132", CUPYOPS_INPUTS)
#undef CUPYOPS_INPUTS
}

// sums += a bᵀ, with each warp's 16 rows of a in registers.
template <class T, int N, bool TransposedB>
__device__ __forceinline__ void start_product(Values<Values<float, N>, 2>& sums, const Fragment& a,
                                              Descriptor<TransposedB> b) {
  constexpr int kColumns = 4 * N;
  static_assert(kColumns % 64 == 0 && kColumns <= 256);
  const auto at = [&](int i) -> float& { return sums[i / 2 % 2][i / 4 * 2 + i % 2]; };
#define CUPYOPS_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits), "n"(int(TransposedB))
  CUPYOPS_WGMMA(64, "1", "{%32, %33, %34, %35}, %36, p, 1, 1, %37", CUPYOPS_INPUTS)
  CUPYOPS_WGMMA(128, "1", "{%64, %65, %66, %67}, %68, p, 1, 1, %69", CUPYOPS_INPUTS)
  CUPYOPS_WGMMA(192, "1", "{%96, %97, %98, %99}, %100, p, 1, 1, %101", CUPYOPS_INPUTS)
  CUPYOPS_WGMMA(256, "1", "{%128, %129, %130, %131}, %132, p, 1, 1, %133", CUPYOPS_INPUTS)
#undef CUPYOPS_INPUTS
}

}  // namespace cupyops
