// SPLADE's pooling: log(1 + relu(max_t hidden[b, t] . weight[v] + bias[v])).
//
// The bias and the activation keep the order of a word's products, so they come after the maximum. That is
// MaxSim's, with each word as a query of one token. A thread takes one word of one text.
#include "common/indexing.cuh"
#include "matmul/arrays.cuh"
#include "maxsim/winners.cuh"

namespace cupyops {

struct SpladeGrid {
  Shape<2> blocks;  // (texts, runs of words)
  i64 words;

  __device__ i64 text() const { return blocks.unravel(blockIdx.x)[0]; }
  __device__ i64 word() const { return blocks.unravel(blockIdx.x)[1] * kMaxSimThreads + threadIdx.x; }
};

// Whole warps must call it. The first token counts as a rule, so this is one load.
__device__ __forceinline__ bool has_token(const bool* mask, i64 text, i64 tokens) {
  if (!mask) return tokens > 0;
#pragma unroll 1
  for (i64 first = 0; first < tokens; first += kWarp) {
    const i64 token = first + threadIdx.x % kWarp;
    if (__ballot_sync(kAllLanes, token < tokens && mask[text * tokens + token])) return true;
  }
  return false;
}

struct SpladeActivateParams {
  SpladeGrid grid;
  i64 tokens;
  Vector bias;
};

// `maxima` may be `values` or `slopes`, either of which may be null. A slope is the value's derivative by the
// logit. A word that relu shuts loses its winner, so that the backward pass reads no row for it.
template <class C>
__global__ void __launch_bounds__(kMaxSimThreads)
    splade_activate(const __grid_constant__ SpladeActivateParams params, const C* maxima, void* bias,
                    const bool* mask, C* values, C* slopes, i32* winners) {
  const i64 text = params.grid.text();
  const i64 word = params.grid.word();
  const bool counts = has_token(mask, text, params.tokens);
  if (word >= params.grid.words) return;
  const i64 place = text * params.grid.words + word;
  const C logit = maxima[place] + (bias ? params.bias.read<C>(bias, word) : 0);
  const bool is_shut = !counts || logit <= 0;  // NaN is not
  if (values) values[place] = is_shut ? 0 : log1p(logit);
  if (!slopes) return;
  slopes[place] = is_shut ? 0 : 1 / (1 + logit);
  if (is_shut) winners[place] = kNoToken;
}

struct SpladeDlogitsParams {
  SpladeGrid grid;
  Matrix grad;
};

// A shut word gets 0, whatever its grad_output.
template <class C>
__global__ void __launch_bounds__(kMaxSimThreads)
    splade_dlogits(const __grid_constant__ SpladeDlogitsParams params, void* grad, const C* slopes,
                   C* dlogits) {
  const i64 text = params.grid.text();
  const i64 word = params.grid.word();
  if (word >= params.grid.words) return;
  const i64 place = text * params.grid.words + word;
  const i64 offset = text * params.grad.row_stride + word * params.grad.items.stride;
  const C grad_output = params.grad.items.as_float(grad, [&](auto* items) { return C(items[offset]); });
  const C slope = slopes[place];
  dlogits[place] = slope == 0 ? 0 : slope * grad_output;
}

}  // namespace cupyops
