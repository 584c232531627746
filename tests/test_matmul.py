"""What matmul asks of cuBLAS. Its values on arbitrary strides are in test_properties.py."""

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from cupyops._runtime import blas, tuning
from tests import accuracy
from tests.support import FLOATS, bfloat16, device, float16, float32, host, widened


def integers(*shape, dtype=float32):
    return device(np.random.default_rng(len(shape)).integers(-2, 3, shape), dtype)


def check(a, b, **options):
    """Gives the names of the launches, where they can be counted."""
    with cupysim.trace() as trace:
        got = ops.matmul(a, b, **options)
    left, right = (
        widened(host(x)).swapaxes(-1, -2) if options.get(flag) else widened(host(x))
        for x, flag in ((a, "transpose_a"), (b, "transpose_b"))
    )
    accuracy.exact(host(got), left @ right)
    return [launch.name for launch in trace.launches]


@pytest.mark.sim
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_what_cublas_can_address_is_one_call_and_no_copy(dtype):
    x = integers(4, 6, 8, 8, dtype=dtype)
    cases = [
        (x, x, {"transpose_a": True}),
        (x, x, {"transpose_b": True}),
        (x[..., 1:6], x[..., :5, 2:], {}),
        (x, x[0, 0], {}),
        (x[0, 0], x, {}),
        (x[::2, 0], x[0, :2], {}),
        (x[0, 0, 0], x, {}),
        (x, x[0, 0, :, 0], {}),
        (x[0], x[1], {"out": cupy.empty((6, 8, 8), dtype).swapaxes(1, 2)}),
    ]
    for a, b, options in cases:
        assert check(a, b, **options) == ["cublas_gemm"]


@pytest.mark.sim
def test_batches_that_do_not_merge_are_looped_or_copied():
    a, b = integers(3, 1, 4, 5), integers(1, 7, 5, 2)
    with tuning.override(matmul_max_calls=3):
        assert check(a, b) == ["cublas_gemm"] * 3
    with tuning.override(matmul_max_calls=2):
        assert check(a, b).count("cublas_gemm") == 1


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
@pytest.mark.parametrize(
    "sizes", [(9, 2, 3, 4), (2, 9, 3, 4), (2, 3, 13, 4), (2, 3, 4, 9), (6, 7, 11, 8)], ids=str
)
def test_sizes_beyond_cublas_ints_are_split(sizes, dtype, monkeypatch):
    monkeypatch.setattr(blas, "MAX_SIZE", 5)
    batch, rows, inner, columns = sizes
    a, b = integers(batch, rows, inner, dtype=dtype), integers(inner, columns, dtype=dtype)
    accuracy.exact(host(ops.matmul(a, b)), widened(host(a)) @ widened(host(b)))


@pytest.mark.sim
@pytest.mark.parametrize(("a", "b"), [((2**31 + 7, 2), (2, 2)), ((2, 2**31 + 7), (2**31 + 7, 1))], ids=str)
def test_cublas_accepts_the_calls_for_huge_sizes(a, b):
    with cupysim.trace(execute=False) as trace:
        ops.matmul(cupy.empty(a, float16), cupy.empty(b, float16))
    assert sum(launch.flops for launch in trace.launches) == 2 * a[0] * a[1] * b[1]


def test_float16_products_are_summed_in_float32():
    ones = device(np.ones(5000), float16)
    assert host(ops.matmul(ones, ones)) == 5000


def test_float16_with_bfloat16_gives_float32():
    got = ops.matmul(device([[1.0009765625]], float16), device([[2.0**20]], bfloat16))
    assert (got.dtype, host(got).item()) == (float32, 2**20 + 2**10)


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [((2, 3), (4, 2), "b must have 3 rows"), ((2, 1, 1), (3, 1, 1), "broadcast"), ((), (1,), "one axis")],
)
def test_shapes_that_do_not_multiply(a, b, words):
    with pytest.raises(ValueError, match=f"^matmul: .*{words}"):
        ops.matmul(integers(*a), integers(*b))
