"""Promotion, host scalars, run-time parameters and the layout of results."""

import itertools
from fractions import Fraction

import cupy
import numpy as np
import pytest

import cupyops as ops
from cupyops._engines.map import run as map_engine
from cupyops._runtime import dtypes, launch
from tests import accuracy
from tests.support import (
    BOOL,
    INTEGERS,
    bfloat16,
    device,
    float16,
    float32,
    float64,
    host,
    rounded,
    tuned_paths,
    widened,
)

int8, int32, int64, uint8, uint64 = (np.dtype(name) for name in ("i1", "i4", "i8", "u1", "u8"))


def test_promotion_is_numpys():
    kinds = [BOOL, float16, float32, float64, *INTEGERS]
    for a, b in itertools.product(kinds, [*kinds, bool, int, float]):
        assert dtypes.promote([a, b]) == np.result_type(a, b() if isinstance(b, type) else b), (a, b)


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        (float16, bfloat16, float32),
        (bfloat16, float32, float32),
        (bfloat16, int8, bfloat16),
        (bfloat16, int32, float64),
        (float32, int64, float64),
        (int8, uint8, np.int16),
        (int64, uint64, float64),
    ],
    ids=str,
)
def test_mixed_types(first, second, common):
    x1, x2 = rounded([1.5, -100, 3], first), rounded([7, 120, 0], second)
    with tuned_paths():
        got = host(ops.multiply(cupy.asarray(x1), cupy.asarray(x2)))
    assert got.dtype == common
    accuracy.exact(got, x1.astype(float64) * x2.astype(float64))


@pytest.mark.parametrize(
    "scalar", [3, 3.0, np.float64(3), np.int64(3), bfloat16.type(3), Fraction(3)], ids=repr
)
@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
def test_host_scalars_are_weak(dtype, scalar):
    x = device([1, 6], dtype)
    for got, expected in ((ops.subtract(x, scalar), [-2, 3]), (ops.subtract(scalar, x), [2, -3])):
        assert got.dtype == dtype
        assert widened(host(got)).tolist() == expected


def test_scalars_beside_integers():
    x = device([100, -100], int8)
    assert host(ops.add(x, 100)).tolist() == [-56, 0]
    assert host(ops.add(x, 0.5)).tolist() == [100.5, -99.5]
    assert host(ops.less(x, 1000)).tolist() == [True, True]
    with pytest.raises(ValueError, match="add: x2 must fit int8, got 1000"):
        ops.add(x, 1000)


def test_signed_and_unsigned_64_bits_compare_exactly():
    signed, unsigned = np.array([-1, 2**62 + 1], int64), np.array([2**64 - 1, 2**62], uint64)
    assert host(ops.less(cupy.asarray(signed), cupy.asarray(unsigned))).tolist() == [True, False]
    assert not host(ops.equal(cupy.asarray(signed), cupy.asarray(unsigned))).any()


def test_a_float16_array_equals_the_scalar_that_filled_it():
    assert host(ops.equal(ops.fill(cupy.empty(2, float16), 0.1), 0.1)).all()


def test_scalars_alone_give_a_0d_array():
    got = ops.add(1, 2.5)
    assert (got.shape, got.dtype, float(host(got))) == ((), float64, 3.5)


def test_selection_takes_complex_numbers():
    x = np.array([1 + 2j, 3 - 4j], np.complex64)
    assert host(ops.where(device([1, 0], BOOL), cupy.asarray(x), 5j)).tolist() == [1 + 2j, 5j]
    assert host(ops.copy(cupy.asarray(x)[::-1])).tolist() == [3 - 4j, 1 + 2j]


@pytest.mark.parametrize("dtype", [uint64, float32], ids=str)
def test_fill_returns_its_array_and_keeps_what_lies_between(dtype):
    base = device(np.arange(6), dtype)
    view = base[::2]
    assert ops.fill(view, 9) is view
    assert host(base).tolist() == [9, 1, 9, 3, 9, 5]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: ops.scale(x, x), TypeError, "scale: factor must be a real number on the host"),
        (lambda x: ops.leaky_relu(x, "0.1"), TypeError, "negative_slope must be a real number"),
        (lambda x: ops.add(x, 1j), TypeError, "add: x2 must be .*got the scalar 1j"),
        (lambda x: ops.add(x, None), TypeError, "add: x2 must be a number or a CUDA array"),
        (lambda x: ops.gelu(x, approximate="Gelu>(x); //"), ValueError, "approximate must be one of"),
        (lambda x: ops.divide(x, x, rounding_mode="up"), ValueError, "rounding_mode must be one of"),
        (lambda x: ops.byol_loss(x, x, reduction="avg"), ValueError, "reduction must be one of"),
        (lambda x: ops.normalize(x, eps=-1), ValueError, "eps must be finite and in"),
        (lambda x: ops.softmax(x, 2), IndexError, "softmax: axis must name one of 2 axes, got 2"),
        (lambda x: ops.sum(x, (0, -2)), ValueError, "axis must name each axis once"),
        (lambda x: ops.sum(x, 0.0), TypeError, "axis must be an integer"),
        (lambda x: ops.swiglu(x, x[0]), ValueError, r"up must have shape \(2, 3\) like gate"),
        (lambda x: ops.prelu(x[0], x), ValueError, "alpha must broadcast to shape"),
        (lambda x: ops.byol_loss_backward(x, x, x), ValueError, r"grad must broadcast to shape \(\)"),
        (lambda x: ops.nt_xent_softmax(x), ValueError, "must be square and at least 2 × 2"),
        (lambda x: ops.nt_xent_softmax(x[:, :2], temperature=0), ValueError, "must be positive and finite"),
        (lambda x: ops.swiglu_backward(x, x, x, out=(x, x)), ValueError, r"must not overlap out\[0\]"),
        (lambda x: ops.fill(cupy.broadcast_to(x, (2, 2, 3)), 0), ValueError, "must not overlap itself"),
        (lambda x: ops.abs(cupy.ndarray(2, x.dtype, x.data + 1)), ValueError, "multiples of 4 bytes"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    x = device(np.ones((2, 3)))
    with pytest.raises(error, match=words):
        call(x)
    assert (host(x) == 1).all()


def test_new_parameters_and_sizes_compile_nothing():
    def work(rows, value):
        x = device(np.ones((rows, 64)))
        ops.leaky_relu(x, value)
        ops.divide(x, value)
        ops.triplet_margin_loss(x, x, x, margin=value, eps=value, reduction="none")
        return launch._compiled.cache_info().misses, map_engine._elementwise_kernel.cache_info().misses

    with tuned_paths():
        assert work(8, 0.1) == work(13, 0.2)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_result_layout_depends_on_neither_size_nor_path(order):
    x = device(np.ones((16, 24, 32))).transpose(order)
    c_order = device(np.ones(x.shape))

    def check():
        assert ops.add(x, x).strides == ops.add(x, x[:1, :1]).strides == ops.relu(x).strides == x.strides
        for result in (ops.add(x, c_order), ops.copy(x), ops.softmax(x)):
            assert result.strides == c_order.strides
        assert ops.relu(x[::2, ::2, ::2]).flags.c_contiguous
        assert ops.sum(x, 1).flags.c_contiguous

    check()
    with tuned_paths():
        check()
