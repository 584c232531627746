// The kernel of the matmul engine: any consumer (matmul/consumer.cuh) on a mainloop whose warps are all
// alike.
#include "matmul/arrays.cuh"
#include "matmul/consumer.cuh"

namespace cupyops {

template <class Mainloop, class Consumer, class... Arguments>
__global__ void __launch_bounds__(Mainloop::kThreads, Mainloop::kBlocksPerMultiprocessor)
    matmul(const __grid_constant__ MatmulParams<Consumer> params, const typename Mainloop::Item* a,
           const typename Mainloop::Item* b, Arguments... arguments) {
  static_assert(kSame<decltype(Consumer::layout), typename Mainloop::Layout>);
  Consumer consumer(params.consumer, typed(arguments)...);
  consumer.start();
  Mainloop::run(params.shape, a, b, consumer);
  consumer.finish();
}

}  // namespace cupyops
