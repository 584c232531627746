"""Matrix products compiled by Triton, whose layouts, descriptors and waits are known to work on cards.

A kernel and a simulator from one hand could misread the manual alike and still agree with each other.
"""

import re

import cupy
import numpy as np
import pytest
from cupy.cuda import driver

import cupysim
from tests.sim.kernels import load_ptx, tensor_map

pytestmark = [pytest.mark.sim, pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")]

ROWS, COLUMNS, STEP, WARPS = 64, 64, 32, 4


SCRATCH = [np.uint64(0)] * 2  # Triton appends pointers to work space that these kernels do not use


def compiled_by_triton(function, signature, constants, architecture, warps=WARPS):
    import triton
    from triton.backends.compiler import GPUTarget

    aligned = {(i,): [["tt.divisibility", 16]] for i, x in enumerate(signature.values()) if "<" not in x}
    source = triton.compiler.ASTSource(
        function, signature | dict.fromkeys(constants, "constexpr"), constants, aligned
    )
    return triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": warps, "num_stages": 3})


def compile_product(element, architecture):
    triton = pytest.importorskip("triton")
    import triton.language as tl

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
    return compiled_by_triton(product, signature, constants, architecture)


INSTRUCTIONS = {
    80: ("mma.sync.aligned.m16n8k16", ".m8n8.x4.shared", ".m8n8.x4.trans.shared", "cp.async.cg"),
    90: ("wgmma.mma_async", "fence.proxy.async", "wgmma.wait_group.sync.aligned 1", "cp.async.cg"),
}


@pytest.mark.parametrize("architecture", INSTRUCTIONS)
@pytest.mark.parametrize(("element", "dtype"), [("fp16", "float16"), ("bf16", "bfloat16")])
def test_triton_product_matches_numpy(element, dtype, architecture):
    compiled = compile_product(element, architecture)
    text = compiled.asm["ptx"]
    for needed in INSTRUCTIONS[architecture]:
        assert needed in text

    # Small integers make every sum exact. The last step is half empty, so its copies fill with zeros.
    depth = 4 * STEP + 16
    random = np.random.default_rng(0)
    a, b = random.integers(-100, 100, (ROWS, depth)), random.integers(-100, 100, (depth, COLUMNS))
    c = cupy.empty((ROWS, COLUMNS), np.float32)
    arguments = (cupy.asarray(a.astype(dtype)), cupy.asarray(b.astype(dtype)), c, np.int32(depth), *SCRATCH)
    with cupysim.trace() as trace:
        load_ptx(text, "product")((1,), (32 * WARPS,), arguments, shared_mem=compiled.metadata.shared)

    np.testing.assert_array_equal(c.get(), a @ b)
    (record,) = trace.launches
    assert record.flops == 2 * ROWS * COLUMNS * 5 * STEP
    assert record.bytes_read == 2 * (a.size + b.size)
    assert record.bank_conflicts == 0  # Triton swizzles its tiles to that end


def compile_chain(rows, width, transposed):
    """out = (a bᵀ) b, as a loss's backward pass makes it. Transposed operands are stored as (width, rows)."""
    triton = pytest.importorskip("triton")
    import triton.language as tl

    @triton.jit
    def chain(a, b, out, count, ROWS: tl.constexpr, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr):
        own = a.load([0, 0]).T if TRANSPOSED else a.load([0, 0])
        total = tl.zeros((ROWS, WIDTH), tl.float32)
        for start in range(0, count, ROWS):
            others = b.load([0, start]).T if TRANSPOSED else b.load([start, 0])
            total = tl.dot(tl.dot(own, others.T).to(others.dtype), others, total)
        tl.store(out + tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], total)

    box = f"tensordesc<bf16[{width},{rows}]>" if transposed else f"tensordesc<bf16[{rows},{width}]>"
    signature = {"a": box, "b": box, "out": "*fp32", "count": "i32"}
    constants = {"ROWS": rows, "WIDTH": width, "TRANSPOSED": transposed}
    return compiled_by_triton(chain, signature, constants, 90, warps=rows // 16)


@pytest.mark.parametrize(
    ("rows", "width", "transposed"), [(64, 128, False), (128, 128, True), (64, 32, False), (64, 16, False)]
)
def test_triton_chained_products_on_tensor_copies(rows, width, transposed):
    compiled = compile_chain(rows, width, transposed)
    text = compiled.asm["ptx"]
    for needed in ("cp.async.bulk.tensor.2d", "mbarrier.try_wait.parity", "elect.sync"):
        assert needed in text
    assert re.search(r"wgmma.mma_async[^{]*\{[^}]*\}, \{", text), "A from registers"

    # The first products must be exact in bfloat16. There are more steps than stages, and both edges are
    # ragged.
    count = 4 * rows + 24
    random = np.random.default_rng(0)
    a = random.integers(-1, 2, (rows - 8, width))
    b = random.integers(-2, 3, (count, width))
    operands = [
        cupy.asarray(np.ascontiguousarray(x.T if transposed else x).astype("bfloat16")) for x in (a, b)
    ]
    arguments = []
    for x, facts in zip(operands, compiled.metadata.tensordesc_meta, strict=True):
        arguments += [tensor_map(x, facts["block_size"], facts["swizzle"]), *map(np.int32, x.shape)]
        arguments += [np.int64(x.shape[1]), np.int64(1)]
    out = cupy.empty((rows, width), np.float32)
    kernel = load_ptx(text, "chain")
    driver.funcSetAttribute(kernel.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 227 << 10)
    with cupysim.trace() as trace:
        kernel((1,), (2 * rows,), (*arguments, out, np.int32(count), *SCRATCH), compiled.metadata.shared)

    np.testing.assert_array_equal(out.get(), np.pad(a @ b.T @ b, ((0, 8), (0, 0))))
    (record,) = trace.launches
    assert record.flops == 2 * 2 * rows * 5 * rows * width
    assert record.bytes_read == 2 * (a.size + b.size)
