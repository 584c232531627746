"""Products compiled from CuTe, whose descriptors, swizzles and barriers are known to work on cards."""

from importlib import metadata
from pathlib import Path

import cupy
import numpy as np
import pytest
from cuda.pathfinder import find_nvidia_header_directory
from cupy.cuda import driver
from cupy.cuda.compiler import compile_using_nvrtc

from tests.selection import ESSENTIAL
from tests.sim.kernels import tensor_map

pytestmark = [pytest.mark.sim, *ESSENTIAL]

M, N, K = 64, 128, 64
PRODUCTS = {
    f"one_product<{element}, {swizzle}, Major::{major}, {str(from_registers).lower()}>": dtype
    for major in ("K", "MN")
    for element, dtype, swizzle, from_registers in (
        *(("bfloat16_t", "bfloat16", swizzle, False) for swizzle in range(4)),
        ("half_t", "float16", 3, True),
    )
}
PIPELINES = {f"pipeline<{swizzle}>": swizzle for swizzle in (1, 2, 3)}


@pytest.fixture(scope="module")
def witness(tmp_path_factory):
    """Not through RawModule, which would put CuPy's own copy of CCCL in the way."""
    cccl = metadata.distribution("nvidia-cuda-cccl-cu12").locate_file("nvidia/cuda_cccl/include")
    cutlass = metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    beside = tmp_path_factory.mktemp("include")
    (beside / "cccl").symlink_to(cccl)  # where CUTLASS looks under CUDA 13
    folders = beside, cccl, cutlass, find_nvidia_header_directory("cudart")
    options = ("-arch=compute_90a", "--std=c++17", "-default-device", *(f"-I{each}" for each in folders))
    source = Path(__file__).with_name("cute_witness.cu").read_text()
    ptx, symbols = compile_using_nvrtc(source, options, name_expressions=[*PRODUCTS, *PIPELINES])
    module = cupy.cuda.Module()
    module.load(ptx)
    return lambda name: module.get_function(symbols[name])


def integers(*shape, seed):
    """Small enough for every sum to be exact."""
    return np.random.default_rng(seed).integers(-100, 100, shape)


@pytest.mark.parametrize("name", PRODUCTS)
def test_every_swizzle_in_both_majors(witness, name):
    a = integers(M, K, seed=0)
    b = integers(N, K, seed=1)
    c = cupy.empty((M, N), np.float32)
    operands = [cupy.asarray(x.astype(PRODUCTS[name])) for x in (a, b)]
    witness(name)((1,), (128,), (*operands, c), shared_mem=2 * (M + N) * K)
    np.testing.assert_array_equal(c.get(), a @ b.T)


@pytest.mark.parametrize("name", PIPELINES)
def test_a_producer_and_a_consumer(witness, name):
    """The operands end short of their tiles, so the copies fill in zeros."""
    swizzle = PIPELINES[name]
    step = 8 << swizzle
    a = integers(M - 3, 5 * step - 8, seed=0)
    b = integers(N - 5, 5 * step - 8, seed=1)
    addends = integers(2, N, seed=2)
    operands = [cupy.asarray(x.astype("bfloat16")) for x in (a, b)]
    maps = [tensor_map(x, (rows, step), swizzle) for x, rows in zip(operands, (M, N), strict=True)]
    c = cupy.empty((M, N), np.float32)
    kernel = witness(name)
    shared = 4 * (M + N) * step + 2048
    driver.funcSetAttribute(kernel.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
    kernel((1,), (256,), (*maps, *cupy.asarray(addends, np.float32), c, np.int32(5)), shared_mem=shared)
    np.testing.assert_array_equal(c.get(), np.pad(a @ b.T, ((0, 3), (0, 5))) + addends.sum(0))
