// How Hopper's warps hand each other stages of shared memory, the tensor cores, and registers.
#pragma once
#include "common/team.cuh"

namespace cupyops {

__device__ __forceinline__ u32 shared_address(const void* memory) { return __cvta_generic_to_shared(memory); }

// True in one lane of the warp. The compiler knows that, and keeps what follows in uniform registers.
__device__ __forceinline__ bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// A phase ends once it has all its arrivals, and all the bytes that it was told to expect.
struct Mbarrier {
  u64 state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Keeps the phase open until the thread's cp.async copies have landed.
  __device__ void expect_own_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // For the latest phase of that parity. A new barrier counts as having ended an odd one.
  __device__ void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred ended; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra "
        "AGAIN; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Shows new mbarriers to the copy engine.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A thread's place in a ring of stages. The parity flips with each lap.
template <int Stages>
struct PipelineState {
  u32 stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage < Stages) return;
    stage = 0;
    parity ^= 1;
  }
};

// A ring of stages that producers fill and consumer warps use.
template <class Stage, int Stages>
struct Pipeline {
  using State = PipelineState<Stages>;

  Stage stages[Stages];
  Mbarrier full[Stages], empty[Stages];

  __device__ void init(int producer_threads, int consumer_warps) {
#pragma unroll
    for (int i = 0; i < Stages; ++i) {
      full[i].init(producer_threads);
      empty[i].init(consumer_warps);
    }
  }

  __device__ void wait_until_empty(State at) { empty[at.stage].wait(at.parity ^ 1); }
  __device__ void wait_until_full(State at) { full[at.stage].wait(at.parity); }
  __device__ void release(State at) {
    if (elect_one()) empty[at.stage].arrive();
  }
};

// The warpgroups start their products in a fixed order. So each one's products run by themselves and end
// early, and its exponentials then run beside the products of the next.
template <int Groups>
struct Turns {
  int group;

  __device__ void begin() const {
    if (group == Groups - 1) pass();
  }
  __device__ void take() const {
    if constexpr (Groups > 1) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
  }
  __device__ void pass() const {
    if constexpr (Groups > 1) asm volatile("bar.arrive %0, 256;" ::"r"(1 + (group + 1) % Groups) : "memory");
  }
  // No barrier may be left half full.
  __device__ void end() const {
    if (group == 0) take();
  }
};

// A whole warpgroup gives up the registers above `Count`, or waits for as many.
template <int Count>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace cupyops
