// Products in which CuTe and CUTLASS choose every descriptor, fragment layout and barrier instruction.
#include <cute/tensor.hpp>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

using namespace cute;
using GMMA::Major;

constexpr int M = 64, N = 128, K = 64;

template <class T, int Swizzle, Major Order>
auto atom() {
  if constexpr (Order == Major::K) {
    return get<Swizzle>(make_tuple(GMMA::Layout_K_INTER_Atom<T>{}, GMMA::Layout_K_SW32_Atom<T>{},
                                   GMMA::Layout_K_SW64_Atom<T>{}, GMMA::Layout_K_SW128_Atom<T>{}));
  } else {
    return get<Swizzle>(make_tuple(GMMA::Layout_MN_INTER_Atom<T>{}, GMMA::Layout_MN_SW32_Atom<T>{},
                                   GMMA::Layout_MN_SW64_Atom<T>{}, GMMA::Layout_MN_SW128_Atom<T>{}));
  }
}

template <int Rows, int Columns, class T>
auto matrix(T* items) {
  return make_tensor(make_gmem_ptr(items), Shape<Int<Rows>, Int<Columns>>{}, LayoutRight{});
}

template <int Rows, int Depth, int Swizzle, Major Order, class T>
auto tile(T* items) {
  return make_tensor(make_smem_ptr(items), tile_to_shape(atom<T, Swizzle, Order>(), Shape<Int<Rows>, Int<Depth>>{}));
}

template <class Mma, class A, class B, class Sums>
void multiply(Mma mma, A& a, const B& b, Sums& sums) {
  warpgroup_fence_operand(sums);
  warpgroup_arrive();
  gemm(mma, a, b, sums);
  warpgroup_commit_batch();
  warpgroup_wait<0>();
  warpgroup_fence_operand(sums);
}

// c = a bᵀ. The threads fill the tiles themselves.
template <class T, int Swizzle, Major Order, bool FromRegisters>
__global__ void one_product(const T* a, const T* b, float* c) {
  extern __shared__ __align__(1024) char memory[];
  auto tile_a = tile<M, K, Swizzle, Order>(reinterpret_cast<T*>(memory));
  auto tile_b = tile<N, K, Swizzle, Order>(reinterpret_cast<T*>(memory) + M * K);
#pragma unroll 1
  for (int i = threadIdx.x; i < N * K; i += 128) {
    if (i < M * K) tile_a(i / K, i % K) = a[i];
    tile_b(i / K, i % K) = b[i];
  }
  cutlass::arch::fence_view_async_shared();
  __syncthreads();

  using Tile = Shape<Int<M>, Int<N>, Int<K>>;
  auto mma = [] {
    if constexpr (FromRegisters) {
      return make_tiled_mma(GMMA::rs_op_selector<T, T, float, Tile, Major::K, Order>());
    } else {
      return make_tiled_mma(GMMA::ss_op_selector<T, T, float, Tile, Order, Order>());
    }
  }();
  auto thread = mma.get_slice(threadIdx.x);
  auto result = thread.partition_C(matrix<M, N>(c));
  auto sums = thread.make_fragment_C(result);
  auto left = thread.make_fragment_A(thread.partition_A(tile_a));
  if constexpr (FromRegisters) {
#pragma unroll
    for (int i = 0; i < size(left); ++i) left(i) = thread.partition_A(matrix<M, K>(a))(i);
  }
  clear(sums);
  multiply(mma, left, thread.make_fragment_B(thread.partition_B(tile_b)), sums);
  copy(sums, result);
}

struct alignas(64) TensorMap {
  char opaque[128];
};

// c = a bᵀ + first[column] + second[column]. A producer warpgroup feeds two stages by tensor copies, and
// fetches `first` by a bulk copy and `second` by cp.async. A step is as deep as the swizzle is wide.
template <int Swizzle>
__global__ void __launch_bounds__(256, 2)
    pipeline(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const float* first,
             const float* second, float* c, int steps) {
  using T = bfloat16_t;
  using Full = cutlass::arch::ClusterTransactionBarrier;
  using Empty = cutlass::arch::ClusterBarrier;
  constexpr int kDepth = 8 << Swizzle;
  struct Memory {
    T a[2][M * kDepth], b[2][N * kDepth];
    float first[N], second[N], both[N];
    uint64_t full[2], empty[2], addends;
  };
  extern __shared__ __align__(1024) char memory[];
  Memory& m = *reinterpret_cast<Memory*>(memory);
  if (threadIdx.x == 0) {
    for (int i = 0; i < 2; ++i) {
      Full::init(m.full + i, 1);
      Empty::init(m.empty + i, 128);
    }
    Full::init(&m.addends, 129);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();

  const int i = threadIdx.x % 128;
  if (threadIdx.x >= 128) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    SM80_CP_ASYNC_CACHEALWAYS<float>::copy(second[i], m.second[i]);
    cutlass::arch::cpasync_barrier_arrive_noinc(&m.addends);
    if (i < 32 && elect_one_sync()) {
      prefetch_tma_descriptor(reinterpret_cast<const TmaDescriptor*>(&a));
      Full::arrive_and_expect_tx(&m.addends, sizeof m.first);
      SM90_BULK_COPY_G2S::copy(first, &m.addends, m.first, sizeof m.first);
      for (int step = 0; step < steps; ++step) {
        const int at = step % 2;
        const auto hint = uint64_t(TMA::CacheHintSm90::EVICT_NORMAL);
        Empty::wait(m.empty + at, step / 2 % 2 ^ 1);
        Full::arrive_and_expect_tx(m.full + at, sizeof m.a[0] + sizeof m.b[0]);
        SM90_TMA_LOAD_2D::copy(&a, m.full + at, hint, m.a[at], step * kDepth, 0);
        SM90_TMA_LOAD_2D::copy(&b, m.full + at, hint, m.b[at], step * kDepth, 0);
      }
    }
    Full::wait(&m.addends, 0);
    m.both[i] = m.first[N - 1 - i] + m.second[N - 1 - i];
    cutlass::arch::NamedBarrier::arrive(256, 0);
  } else {
    cutlass::arch::warpgroup_reg_alloc<216>();
    auto mma = make_tiled_mma(GMMA::ss_op_selector<T, T, float, Shape<Int<M>, Int<N>, Int<kDepth>>>());
    auto thread = mma.get_slice(i);
    auto result = thread.partition_C(matrix<M, N>(c));
    auto sums = thread.make_fragment_C(result);
    clear(sums);
    for (int step = 0; step < steps; ++step) {
      const int at = step % 2;
      auto left = thread.make_fragment_A(thread.partition_A(tile<M, kDepth, Swizzle, Major::K>(m.a[at])));
      auto right = thread.make_fragment_B(thread.partition_B(tile<N, kDepth, Swizzle, Major::K>(m.b[at])));
      Full::wait(m.full + at, step / 2 % 2);
      multiply(mma, left, right, sums);
      Empty::arrive(m.empty + at);
    }
    cutlass::arch::NamedBarrier::sync(256, 0);
    auto places = thread.partition_C(make_identity_tensor(Shape<Int<M>, Int<N>>{}));
#pragma unroll
    for (int j = 0; j < size(sums); ++j) result(j) = sums(j) + m.both[N - 1 - get<1>(places(j))];
  }
}
