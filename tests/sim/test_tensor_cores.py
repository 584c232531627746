"""mma, ldmatrix and cp.async, against the layouts that the PTX manual spells out."""

import cupy
import numpy as np
import pytest

from tests.sim.kernels import launcher

pytestmark = pytest.mark.sim

launch = launcher(r"""
#define i threadIdx.x
#define MMA(type) KERNEL mma_##type(const uint4* a, const uint2* b, float4* c) { \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32 " \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[i].x), "+f"(c[i].y), "+f"(c[i].z), "+f"(c[i].w) \
      : "r"(a[i].x), "r"(a[i].y), "r"(a[i].z), "r"(a[i].w), "r"(b[i].x), "r"(b[i].y)); }
MMA(f16)
MMA(bf16)

// The rows lie backwards in shared memory, so that only the lanes' addresses can find them.
#define LDMATRIX(name, form, results) KERNEL name(const uint4* rows, uint4* y) { \
  __shared__ uint4 tile[32]; \
  tile[31 - i] = rows[i]; \
  __syncwarp(); \
  asm volatile("ldmatrix.sync.aligned.m8n8." form ".shared.b16 " results ", [%4];" \
               : "+r"(y[i].x), "+r"(y[i].y), "+r"(y[i].z), "+r"(y[i].w) \
               : "r"((unsigned)__cvta_generic_to_shared(tile + 31 - i)) : "memory"); }
#define BOTH_FORMS(n, results) \
  LDMATRIX(plain_##n, "x" #n, results) LDMATRIX(trans_##n, "x" #n ".trans", results)
BOTH_FORMS(1, "{%0}")
BOTH_FORMS(2, "{%0, %1}")
BOTH_FORMS(4, "{%0, %1, %2, %3}")

KERNEL copy_prefix(const uint4* x, uint4* y) {
  __shared__ uint4 tile[17];
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.wait_all;"
               ::"r"((unsigned)__cvta_generic_to_shared(tile + i)), "l"(i ? x : nullptr), "r"(i) : "memory");
  y[i] = tile[i];
}
""")

# The manual's groupID and threadID_in_group, as columns: a fragment has a row for each lane.
GROUP, MEMBER = np.divmod(np.arange(32)[:, None], 4)


@pytest.mark.parametrize(("type", "dtype"), [("f16", "float16"), ("bf16", "bfloat16")])
def test_mma(type, dtype):
    random = np.random.default_rng(13)
    a, b, c = (random.integers(-100, 100, shape) for shape in ((16, 16), (16, 8), (16, 8)))
    i = np.arange(8)
    in_a = GROUP + 8 * np.isin(i, (2, 3, 6, 7)), 2 * MEMBER + i % 2 + 8 * (i >= 4)
    i = np.arange(4)
    in_b = 2 * MEMBER + i % 2 + 8 * (i >= 2), GROUP
    in_c = GROUP + 8 * (i >= 2), 2 * MEMBER + i % 2
    result = cupy.asarray(c[in_c].astype(np.float32))
    launch(f"mma_{type}", cupy.asarray(a[in_a].astype(dtype)), cupy.asarray(b[in_b].astype(dtype)), result)
    np.testing.assert_array_equal(result.get(), (a @ b + c)[in_c])


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("form", ["plain", "trans"])
def test_ldmatrix(form, count):
    matrices, y = np.arange(1, 257, dtype=np.uint16).reshape(4, 8, 8), cupy.zeros((32, 4, 2), np.uint16)
    launch(f"{form}_{count}", cupy.asarray(matrices), y)
    expected = (matrices.mT if form == "trans" else matrices)[:, GROUP, 2 * MEMBER + np.arange(2)]
    expected[count:] = 0
    np.testing.assert_array_equal(y.get().swapaxes(0, 1), expected)


def test_async_copy_fills_with_zeros_what_it_does_not_read():
    x, y = np.arange(1, 17, dtype=np.uint8), cupy.empty((17, 16), np.uint8)
    launch("copy_prefix", cupy.asarray(x), y, block=17)
    np.testing.assert_array_equal(y.get(), np.where(np.arange(16) < np.arange(17)[:, None], x, 0))
