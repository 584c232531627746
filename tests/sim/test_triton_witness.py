"""A matrix product compiled by Triton, whose reading of the fragment layouts is known to work on cards.

A kernel and a simulator from one hand could misread the manual alike and still agree with each other.
"""

import cupy
import numpy as np
import pytest

import cupysim
from tests.sim.kernels import load_ptx

pytestmark = [pytest.mark.sim, pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")]

ROWS, COLUMNS, STEP, WARPS = 64, 64, 32, 4


def compile_product(element):
    triton = pytest.importorskip("triton")
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def product(a, b, c, depth, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr):
        rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, depth, STEP):
            k = start + tl.arange(0, STEP)
            left = tl.load(a + rows * depth + k[None, :], mask=k[None, :] < depth, other=0)
            right = tl.load(b + k[:, None] * COLUMNS + columns, mask=k[:, None] < depth, other=0)
            total = tl.dot(left, right, total)
        tl.store(c + rows * COLUMNS + columns, total)

    constants = {"ROWS": ROWS, "COLUMNS": COLUMNS, "STEP": STEP}
    signature = {"a": f"*{element}", "b": f"*{element}", "c": "*fp32", "depth": "i32"}
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(signature))}
    source = triton.compiler.ASTSource(
        product, signature | dict.fromkeys(constants, "constexpr"), constants, aligned
    )
    return triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": WARPS, "num_stages": 3})


@pytest.mark.parametrize(("element", "dtype"), [("fp16", "float16"), ("bf16", "bfloat16")])
def test_triton_product_matches_numpy(element, dtype):
    compiled = compile_product(element)
    text = compiled.asm["ptx"]
    for needed in ("mma.sync.aligned.m16n8k16", ".m8n8.x4.shared", ".m8n8.x4.trans.shared", "cp.async.cg"):
        assert needed in text

    # Small integers make every sum exact. The last step is half empty, so its copies fill with zeros.
    depth = 4 * STEP + 16
    random = np.random.default_rng(0)
    a, b = random.integers(-100, 100, (ROWS, depth)), random.integers(-100, 100, (depth, COLUMNS))
    c = cupy.empty((ROWS, COLUMNS), np.float32)
    scratch = [np.uint64(0)] * 2  # Triton appends pointers to work space that this kernel does not use
    arguments = (cupy.asarray(a.astype(dtype)), cupy.asarray(b.astype(dtype)), c, np.int32(depth), *scratch)
    with cupysim.trace() as trace:
        load_ptx(text, "product")((1,), (32 * WARPS,), arguments, shared_mem=compiled.metadata.shared)

    np.testing.assert_array_equal(c.get(), a @ b)
    (record,) = trace.launches
    assert record.flops == 2 * ROWS * COLUMNS * 5 * STEP
    assert record.bytes_read == 2 * (a.size + b.size)
    assert record.bank_conflicts == 0  # Triton swizzles its tiles to that end
