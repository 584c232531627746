// The kernel of the matmul engine for Hopper's mainloops, whose warps have roles (matmul/mainloop_sm90.cuh).
#include "matmul/arrays.cuh"
#include "matmul/mainloop_sm90.cuh"

namespace cupyops {

template <class Mainloop, class Consumer, class... Arguments>
__global__ void __launch_bounds__(Mainloop::kThreads, 1)
    matmul(const __grid_constant__ MatmulParams<Consumer> params, const __grid_constant__ TensorMap a,
           const __grid_constant__ TensorMap b, Arguments... arguments) {
  using Layout = typename Mainloop::Layout;
  using Memory = typename Mainloop::template Memory<typename Consumer::ColumnData>;
  static_assert(kSame<decltype(Consumer::layout), Layout>);
  // The producers pass on what they can spare of the 512 registers that a lane of all warpgroups has
  // together.
  constexpr int kGroups = Mainloop::kGroups;
  constexpr int kProducerRegisters = kGroups == 3 ? 32 : Consumer::kAccumulates ? 24 : 40;
  constexpr int kConsumerRegisters = (512 - kProducerRegisters) / kGroups / 8 * 8;

  extern __shared__ __align__(1024) char swizzled_memory[];
  Memory& memory = *reinterpret_cast<Memory*>(swizzled_memory);
  if (threadIdx.x == 0) {
    memory.init();
    fence_async_proxy();
  }
  __syncthreads();

  if (const int producer = Layout{}.warp - Layout::kWarps; producer >= 0) {
    if constexpr (kGroups > 1) shrink_registers<kProducerRegisters>();
    const Consumer consumer(params.consumer, typed(arguments)...);
    if (producer < kColumnThreads / kWarp) {
      Mainloop::serve_columns(memory.columns, params.shape, consumer);
    } else if (producer == kGroupWarps - 1 && elect_one()) {
      Mainloop::produce(memory, params.shape, a, b, consumer);
    }
  } else {
    if constexpr (kGroups > 1) grow_registers<kConsumerRegisters>();
    Consumer consumer(params.consumer, typed(arguments)...);
    consumer.start();
    Mainloop::consume(memory, params.shape, consumer);
    consumer.finish();
  }
}

}  // namespace cupyops
