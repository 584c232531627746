// The gradients of prelu with respect to x and to the slopes, for the incoming gradient y. The slopes are
// the weight, and the engine sums the second output over the axes along which they were broadcast.
#pragma once
#include "ops/activations.cuh"
#include "row/op.cuh"

namespace cupyops {

template <class C>
struct PreluBackward : RowOp<C> {
  struct Stats {};

  __device__ explicit PreluBackward(const Row<C>&) {}

  __device__ static auto finish(Stats) {
    return [](const Element<C>& e) {
      return Values<C, 3>{op::leaky_relu_backward(e.y, e.x, e.weight), e.y * minimum(e.x, C(0))};
    };
  }
};

}  // namespace cupyops
