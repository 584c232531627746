// AdamW for all the arrays in a table, and the two kernels that compute the gradient clipping factor.
//
//   g = factor grad
//   m = β1 m + (1 - β1) g
//   v = β2 v + (1 - β2) g²
//   p = p - decay p - step_size m / (v_correction √v + eps)
#include "common/team.cuh"
#include "multi_tensor/multi_tensor.cuh"

namespace cupyops {

// Writes one sum of squared gradients per block.
template <class G, class C, int N, int U>
__global__ void __launch_bounds__(kMultiTensorThreads)
    adamw_squares(const __grid_constant__ ArrayTable<1> table, double* sums) {
  const EntryChunk<N, U> chunk(table);
  const G* const grad = chunk.template array<G>(0);
  Pack<G, N> grads[U];
  const auto load = [&](const auto& packs) {
#pragma unroll
    for (int u = 0; u < U; ++u) grads[u] = packs.load(grad, u);
  };
  chunk.visit(load, grad);

  const auto add_squares = [&](auto sum) {
#pragma unroll
    for (int i = 0; i < U * N; ++i) {
      const decltype(sum) x = grads[i / N][i % N];
      sum = fma(x, x, sum);
    }
    return sum;
  };
  // Clipping must work on exploding gradients, so a sum that overflows float is redone in double.
  const C fast_sum = add_squares(C(0));
  const double thread_sum = fast_sum <= kLargest<C> ? fast_sum : add_squares(0.0);
  const double total = Team{kMultiTensorThreadBits}.sum(thread_sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
}

struct ClipFactorParams {
  Team team;
  i64 count;
};

// factor = min(1, max_norm / (√Σ sums + 1e-6)), by one block.
__global__ void __launch_bounds__(1024)
    adamw_clip_factor(const __grid_constant__ ClipFactorParams params, const double* sums, double max_norm,
                      double* factor) {
  double thread_sum = 0;
#pragma unroll 8
  for (i64 i = threadIdx.x; i < params.count; i += blockDim.x) thread_sum += sums[i];
  const double total = params.team.sum(thread_sum);
  if (threadIdx.x == 0) *factor = minimum(max_norm / (sqrt(total) + 1e-6), 1.0);
}

// CuPy compiles with subnormals flushed to zero. A flushed v would leave m / eps as the step, so v and the
// step's divisor keep theirs.
namespace subnormal {

__device__ __forceinline__ float fma(float a, float b, float c) {
  asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(c) : "f"(a), "f"(b));
  return c;
}
__device__ __forceinline__ float sqrt(float x) {
  asm("sqrt.rn.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ float divide(float a, float b) {
  asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ __forceinline__ double fma(double a, double b, double c) { return ::fma(a, b, c); }
__device__ __forceinline__ double sqrt(double x) { return ::sqrt(x); }
__device__ __forceinline__ double divide(double a, double b) { return a / b; }

}  // namespace subnormal

// β v + (1 - β) g². The weight comes first, since g² may overflow where the result does not. Near β = 1 the
// change is added to v, since β itself keeps few digits of 1 - β.
template <class C>
__device__ C second_moment(C v, C g, C beta, C one_minus_beta) {
  const bool adds_change = one_minus_beta < C(0.5) && v <= kLargest<C>;
  const C weighted = subnormal::fma(adds_change ? -one_minus_beta : beta, v, C(0));
  return subnormal::fma(C(1), adds_change ? v : 0, subnormal::fma(one_minus_beta * g, g, weighted));
}

// `clip_factor` may be null.
template <class P, class M, class V, class G, class C, int N, int U>
__global__ void __launch_bounds__(kMultiTensorThreads, 2)  // left to guess, ptxas spills
    adamw_update(const __grid_constant__ ArrayTable<4> table, const double* clip_factor, C beta1,
                 C one_minus_beta1, C beta2, C one_minus_beta2, C step_size, C v_correction, C eps, C decay) {
  const EntryChunk<N, U> chunk(table);
  P* const param = chunk.template array<P>(0);
  M* const exp_avg = chunk.template array<M>(1);
  V* const exp_avg_sq = chunk.template array<V>(2);
  const G* const grad = chunk.template array<G>(3);
  const MovingAverage<C> first_moment{beta1, one_minus_beta1};
  const C factor = clip_factor ? *clip_factor : 1;

  const auto update = [&](const auto& packs) {
    Pack<P, N> ps[U];
    Pack<M, N> ms[U];
    Pack<V, N> vs[U];
    Pack<G, N> gs[U];
#pragma unroll
    for (int u = 0; u < U; ++u) {
      ps[u] = packs.load(param, u);
      ms[u] = packs.load(exp_avg, u);
      vs[u] = packs.load(exp_avg_sq, u);
      gs[u] = packs.load(grad, u);
    }
#pragma unroll
    for (int u = 0; u < U; ++u) {
      Values<Compute<P>, N> new_p;
      Values<Compute<M>, N> new_m;
      Values<Compute<V>, N> new_v;
#pragma unroll
      for (int k = 0; k < N; ++k) {
        const C p = ps[u][k];
        const C g = factor * gs[u][k];
        const C m = first_moment(ms[u][k], g);
        const C v = second_moment<C>(vs[u][k], g, beta2, one_minus_beta2);
        // Not p (1 - decay): in float that factor keeps few digits of the decay, and none below 3e-8.
        const C shrinkage = abs(p) <= kLargest<C> ? decay * p : 0;
        const C divisor = subnormal::fma(v_correction, subnormal::sqrt(v), eps);
        new_p[k] = p - fma(step_size, subnormal::divide(m, divisor), shrinkage);
        new_m[k] = m;
        new_v[k] = v;
      }
      packs.store(param, u, new_p);
      packs.store(exp_avg, u, new_m);
      packs.store(exp_avg_sq, u, new_v);
    }
  };
  chunk.visit(update, param, exp_avg, exp_avg_sq, grad);
}

}  // namespace cupyops
