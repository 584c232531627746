"""CUDA C++ as kernels use it: warp-wide operations, atomics, calls, and structures as parameters."""

import cupy
import numpy as np
import pytest

from tests.sim.kernels import launcher

pytestmark = pytest.mark.sim

launch = launcher(r"""
#define i threadIdx.x
KERNEL shuffles(const int* x, int (*y)[32], int width) {
  y[0][i] = __shfl_sync(~0u, x[i], 5, width);
  y[1][i] = __shfl_up_sync(~0u, x[i], 3, width);
  y[2][i] = __shfl_down_sync(~0u, x[i], 3, width);
  y[3][i] = __shfl_xor_sync(~0u, x[i], 3, width);
}
// Groups of eight lanes, each with its own mask and its own number of turns.
KERNEL groups(const int* x, int (*y)[32]) {
  unsigned mask = 0xffu << (i & 24);
  int total = x[i];
  for (int turn = 0; turn < i / 8; turn++) total += __shfl_xor_sync(mask, total, 1 << turn);
  y[0][i] = total;
  y[1][i] = __ballot_sync(mask, x[i] % 2);
  y[2][i] = __all_sync(mask, x[i] > 0) + 2 * __any_sync(mask, x[i] == 0);
  y[3][i] = __reduce_add_sync(mask, x[i]);
  y[4][i] = __reduce_max_sync(mask, -x[i]);
  y[5][i] = __match_any_sync(mask, x[i] % 3);
  int same;
  y[6][i] = __match_all_sync(mask, x[i] == 0, &same);
  y[7][i] = same;
}
KERNEL barrier_votes(int (*y)[3]) {
  y[i][0] = __syncthreads_count(i % 3 == 0);
  y[i][1] = !!__syncthreads_and(i < 69) + 2 * !!__syncthreads_and(i < 70);
  y[i][2] = !!__syncthreads_or(i == 69) + 2 * !!__syncthreads_or(i == 70);
}
KERNEL atomics(const int* x, int* y, unsigned long long* wide) {
  __shared__ int sum;
  if (i == 0) sum = 0;
  __syncthreads();
  int value = x[blockIdx.x * blockDim.x + i];
  atomicAdd(&sum, value);
  __syncthreads();
  if (i == 0) atomicAdd(y, sum);
  atomicMin(y + 1, value);
  atomicMax(y + 2, value);
  atomicXor(y + 3, value);
  atomicInc((unsigned*)y + 4, 99);
  for (int seen = 0, old; (old = atomicCAS(y + 5, seen, seen + value)) != seen;) seen = old;
  atomicAdd(wide, 1ull << 31);
}

struct Table { short small[8]; long long large[500]; };
__noinline__ __device__ long long add_entry(const Table& table, int index, long long* total) {
  if (index % 2) return *total -= table.large[index];
  return *total += table.large[index];
}
KERNEL by_reference(const __grid_constant__ Table table, long long* y) {
  long long total = table.small[i % 8];
  add_entry(table, i, &total);
  y[i] = add_entry(table, 499 - i, &total);
}

__constant__ short weights[4] = {-3, 5, -7, 11};
__device__ int launches = 10;
KERNEL variables(int* y) { y[i] = weights[i % 4] * launches; __syncthreads(); if (i == 0) launches++; }

KERNEL jump_table(int* y) {
  asm("{ .reg .b32 k; rem.u32 k, %1, 3; table: .branchtargets zero, one, two; brx.idx k, table;\n"
      "two: mov.u32 %0, 30; bra done; one: mov.u32 %0, 20; bra done; zero: mov.u32 %0, 10; done: }"
      : "=r"(y[i]) : "r"(i));
}
KERNEL coordinates(int* y) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x, lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  y[block * blockDim.x * blockDim.y * blockDim.z + thread] = 100 * block + lane;
}
""")

X = np.random.default_rng(3).permutation(32).astype(np.int32)
LANE = np.arange(32)


@pytest.mark.parametrize("width", [4, 8, 32])
def test_shuffles(width):
    y = cupy.empty((4, 32), np.int32)
    launch("shuffles", cupy.asarray(X), y, width)
    within = LANE % width
    sources = [
        LANE - within + 5 % width,
        np.where(within >= 3, LANE - 3, LANE),
        np.where(within + 3 < width, LANE + 3, LANE),
        LANE ^ 3,
    ]
    np.testing.assert_array_equal(y.get(), X[sources])


def test_partial_masks_in_a_divergent_warp():
    y = cupy.empty((8, 32), np.int32)
    launch("groups", cupy.asarray(X), y)
    for lane, column in enumerate(y.get().T.tolist()):
        group, span = [m for m in range(32) if m // 8 == lane // 8], 1 << lane // 8
        has_zero = 0 in X[group]
        expected = [
            X[lane // span * span :][:span].sum(),
            sum(1 << m for m in group if X[m] % 2),
            2 if has_zero else 1,
            X[group].sum(),
            -X[group].min(),
            sum(1 << m for m in group if X[m] % 3 == X[lane] % 3),
            0 if has_zero else sum(1 << m for m in group),
            not has_zero,
        ]
        assert [value % 2**32 for value in column] == [int(value) % 2**32 for value in expected]


def test_barrier_votes_with_a_partial_warp():
    y = cupy.empty((70, 3), np.int32)
    launch("barrier_votes", y, block=70)
    assert y.tolist() == [[24, 2, 1]] * 70


def test_integer_atomics():
    x = np.random.default_rng(4).integers(-1000, 1000, 256, np.int32)
    y, wide = cupy.zeros(6, np.int32), cupy.zeros(1, np.uint64)
    launch("atomics", cupy.asarray(x), y, wide, grid=4, block=64)
    assert y.tolist() == [x.sum(), x.min(), x.max(), np.bitwise_xor.reduce(x), 256 % 100, x.sum()]
    assert wide.item() == 256 << 31


def test_large_structure_indexed_at_run_time_through_a_call():
    table = np.zeros(1, [("small", np.int16, 8), ("large", np.int64, 500)])
    small, large = np.arange(-4, 4), np.arange(500) ** 5
    table["small"], table["large"] = small, large
    y = cupy.empty(32, np.int64)
    launch("by_reference", table, y)
    signed = large * (-1) ** np.arange(500)
    np.testing.assert_array_equal(y.get(), small[LANE % 8] + signed[LANE] + signed[499 - LANE])


def test_module_variables_persist():
    y = cupy.empty(32, np.int32)
    for factor in (10, 11):
        launch("variables", y)
        assert y.tolist() == [weight * factor for weight in (-3, 5, -7, 11)] * 8
    assert cupy.ndarray((), np.int32, launch.module.get_global("launches")).item() == 12


def test_jump_table():
    y = cupy.empty(32, np.int32)
    launch("jump_table", y)
    np.testing.assert_array_equal(y.get(), 10 + 10 * (LANE % 3))


def test_three_dimensional_launch():
    y = cupy.empty((24, 60), np.int32)
    launch("coordinates", y, grid=(2, 3, 4), block=(5, 4, 3))
    np.testing.assert_array_equal(y.get(), 100 * np.arange(24)[:, None] + np.arange(60) % 32)


packed = launcher(r"""
#include <cuda_bf16.h>
#include <cuda_fp16.h>
template <class Pair> __device__ void pairs(const Pair* a, const Pair* b, Pair (*y)[32]) {
  Pair u = a[threadIdx.x], v = b[threadIdx.x];
  Pair results[] = {__hsub2(u, v), __hfma2_relu(u, v, u), __hmax2(u, v), __hneg2(__habs2(u)), __hlt2(u, v),
                    __lowhigh2highlow(u), __h2div(u, v), h2exp(u)};
  for (int n = 0; n < 8; n++) y[n][threadIdx.x] = results[n];
}
KERNEL float16(const __half2* a, const __half2* b, __half2 (*y)[32]) { pairs(a, b, y); }
KERNEL bfloat16(const __nv_bfloat162* a, const __nv_bfloat162* b, __nv_bfloat162 (*y)[32]) { pairs(a, b, y); }
""")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_packed_halves(dtype):
    inputs, y = np.random.default_rng(14).normal(size=(2, 64)).astype(dtype), cupy.empty((8, 64), dtype)
    packed(dtype, *map(cupy.asarray, inputs), y)
    u, v = inputs.astype(np.float64)
    swapped = u.reshape(32, 2)[:, ::-1].ravel()
    expected = [u - v, np.maximum(u * v + u, 0), np.maximum(u, v), -abs(u), u < v, swapped, u / v, np.exp(u)]
    np.testing.assert_array_equal(y.get().astype(float), np.array(expected).astype(dtype).astype(float))
