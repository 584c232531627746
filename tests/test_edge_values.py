"""Inputs that have broken other libraries, with values worked out elsewhere."""

import functools

import cupy
import mpmath
import numpy as np
import pytest
from numpy import inf, nan

import cupyops as ops
from tests import accuracy
from tests.support import FLOATS, device, float16, float32, float64, host, tuned_paths, widened


def assert_values(got, expected, rtol=0.0):
    np.testing.assert_allclose(widened(host(got)), expected, rtol=rtol, atol=0)


def gelus(function):
    return [functools.partial(function, approximate=form) for form in ("none", "tanh", "sigmoid")]


@pytest.mark.parametrize(
    ("function", "backward"),
    [
        *zip(gelus(ops.gelu), gelus(ops.gelu_backward), strict=True),
        (ops.silu, ops.silu_backward),
        (ops.softplus, ops.softplus_backward),
    ],
)
def test_limits_at_infinity(function, backward):
    x = device([-inf, inf])
    assert_values(function(x), [0, inf])
    assert_values(backward(device([1, 1]), x), [0, 1])


def test_no_overflow_inside():
    assert_values(ops.softplus(device(95)), 95)
    assert_values(ops.softplus_backward(device(1), device(95)), 1)
    assert_values(ops.sigmoid(device(-80)), 1.8048514e-35, rtol=5e-5)


def test_no_cancellation_in_the_tails():
    assert_values(ops.softplus(device(-17)), 4.1399376e-8, rtol=5e-5)
    assert_values(ops.elu(device(-1e-8)), -1e-8, rtol=5e-5)
    assert_values(ops.gelu(device(-5), approximate="tanh"), -2.2917962e-7, rtol=5e-5)
    assert_values(ops.gelu_backward(1, device(-6)), -3.5468709e-8, rtol=5e-5)


def test_float64_gelu_matches_fifty_digits():
    points = [-12.0, -6.0, -2.0, -0.01, 0.3, 5.0]
    with mpmath.workdps(50):
        values = [float(x * mpmath.ncdf(x)) for x in points]
        gradients = [float(mpmath.diff(lambda t: t * mpmath.ncdf(t), x)) for x in points]
    assert_values(ops.gelu(device(points, float64)), values, rtol=1e-12)
    assert_values(ops.gelu_backward(1, device(points, float64)), gradients, rtol=1e-12)


def test_gradients_at_zero_take_the_negative_branch():
    zero = device([0])
    assert_values(ops.relu_backward(1, zero), [0])
    assert_values(ops.leaky_relu_backward(1, zero, 0.25), [0.25])
    assert_values(ops.elu_backward(1, zero, 0.5), [0.5])


def test_sigmoid_gradient_from_either_side():
    x = device([-3, 0, 2])
    expected = [0.04517666, 0.25, 0.10499359]
    assert_values(ops.sigmoid_backward(1, x), expected, rtol=5e-5)
    assert_values(ops.sigmoid_backward(1, output=ops.sigmoid(x)), expected, rtol=5e-5)
    for neither_or_both in ({}, {"x": x, "output": x}):
        with pytest.raises(TypeError, match="exactly one of x and output"):
            ops.sigmoid_backward(1, **neither_or_both)


def test_nan_is_not_swallowed():
    x = device([nan, -2, 3])
    assert_values(ops.relu(x), [nan, 0, 3])
    assert_values(ops.clamp(x, 0, 1), [nan, 0, 1])
    assert_values(ops.max(x), nan)
    with tuned_paths():
        assert_values(ops.max(x), nan)


def test_clamp_takes_either_bound_and_min_wins():
    x = device([-2, 0.5, 3])
    assert_values(ops.clamp(x, min=0), [0, 0.5, 3])
    assert_values(ops.clamp(x, max=1), [-2, 0.5, 1])
    assert_values(ops.clamp(x), [-2, 0.5, 3])
    assert_values(ops.clamp(x, 2, 1), [2, 2, 2])


def test_ties_round_to_even():
    got = host(ops.round(device([0.5, 1.5, 4.5, -0.5, -6.5])))
    assert got.tobytes() == np.float32([0, 2, 4, -0.0, -6]).tobytes()


@pytest.mark.parametrize("function", [ops.negative, ops.abs, ops.ceil, ops.sqrt, ops.sin, ops.copy])
def test_zeros_keep_their_sign(function):
    zeros = np.float32([0.0, -0.0])
    assert host(function(device(zeros))).tobytes() == getattr(np, function.__name__)(zeros).tobytes()


def test_remainders():
    assert_values(ops.fmod(device([2.5, -2.5, inf]), inf), [2.5, -2.5, nan])
    assert_values(ops.fmod(device(1e10), 3), 1)
    assert_values(ops.fmod(device([-7, 7], np.int32), device([2, 0], np.int32)), [-1, 0])


def test_a_scalar_is_not_rounded_to_float16():
    assert_values(ops.fmod(device(1000, float16), 0.1), np.float16(0.099985))
    assert_values(ops.scale(device(2.0**-10, float16), 2.0**20), 1024)


def test_float16_is_accumulated_in_a_wider_type():
    assert_values(ops.mean(device(np.full(70000, 2), float16)), 2)
    assert_values(ops.sum(device(np.ones(5000), float16)), 5000)


def test_float16_squares_do_not_overflow():
    cosine = ops.cosine_similarity(device([300, 400], float16), device([400, 300], float16))
    assert_values(cosine, np.float16(0.96))


def test_an_overflowing_norm_is_no_plausible_number():
    huge, plain = device([[3e30, 4e30], [3, 4]]), device([[3, 4], [3, 4]])
    assert_values(ops.normalize(huge), [[nan, nan], [0.6, 0.8]], rtol=1e-6)
    assert_values(ops.cosine_similarity(huge, plain), [nan, 1], rtol=1e-6)
    assert_values(ops.triplet_margin_loss(plain, plain, huge, reduction="none"), [nan, 1], rtol=1e-6)
    assert_values(ops.triplet_margin_loss(plain, plain, huge), nan)


@pytest.mark.parametrize("dtype", [float16, float32], ids=str)
def test_a_zero_row_has_cosine_and_gradient_zero(dtype):
    zero, other = device([0, 0], dtype), device([1, 2], dtype)
    assert_values(ops.cosine_similarity(zero, other), 0)
    for gradient in (*ops.cosine_similarity_backward(1, zero, other), ops.normalize_backward(other, zero)):
        assert_values(gradient, [0, 0])


def test_a_cosine_never_passes_one():
    x = device(np.random.default_rng(0).normal(size=(500, 37)))
    assert host(ops.cosine_similarity(x, x)).max() == 1
    assert host(ops.cosine_embedding_loss(x, x, device(np.ones(500)), reduction="none")).min() == 0


def test_triplet_at_zero_distance():
    anchor, negative = device([[1, 2]]), device([[1, 2.5]])
    assert_values(ops.triplet_margin_loss(anchor, anchor, negative), 0.500999, rtol=1e-6)
    gradients = ops.triplet_margin_loss_backward(1, anchor, anchor, negative)
    for got, expected in zip(gradients, ([0, 0.999998], [0, 0], [0, -0.999998]), strict=True):
        assert_values(got, [expected], rtol=1e-6)


def test_a_hinge_has_no_gradient_on_its_corner():
    anchor, positive, negative = device([[0, 0]]), device([[3, 0]]), device([[0, 4]])
    gradients = (
        *ops.triplet_margin_loss_backward(1, anchor, positive, negative, eps=0),
        *ops.cosine_embedding_loss_backward(1, positive, negative, device([-1])),
    )
    for gradient in gradients:
        assert_values(gradient, [[0, 0]])


def test_a_loss_scale_is_applied_before_rounding():
    x1, x2 = np.random.default_rng(0).normal(size=(2, 4096, 128)).astype(float16)
    got, _ = ops.cosine_embedding_loss_backward(65536, cupy.asarray(x1), cupy.asarray(x2), device([1]))
    (u, length), (v, _) = (
        (x / (norm := np.linalg.norm(x, axis=1, keepdims=True)), norm) for x in map(widened, (x1, x2))
    )
    accuracy.close(host(got), -65536 / 4096 * (v - u * np.sum(u * v, axis=1, keepdims=True)) / length)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_byol_range(dtype):
    ones, alternating = np.ones(256), np.resize([1, -1], 256)
    prediction, target = device([ones] * 3, dtype), device([ones, alternating, -ones], dtype)
    assert_values(ops.byol_loss(prediction, target, reduction="none"), [0, 2, 4])


def test_byol_matches_lightly():
    a = device([[1, 2, 0], [0, 1, 3], [2, -1, 1], [-1, 0, 2]], float64)
    b = device([[1, 1, 0], [1, 1, 2], [2, 0, -1], [0, -1, 2]], float64)
    assert_values(ops.byol_loss(a, b), 0.39994902, rtol=2e-8)


def test_strides_are_followed():
    x = device(np.arange(12).reshape(3, 4))
    assert_values(ops.multiply(x[:, ::2], 2), [[0, 4], [8, 12], [16, 20]])


def test_reductions_of_nothing():
    x = cupy.empty((0, 4), float32)
    assert_values(ops.sum(x, axis=0), np.zeros(4))
    assert_values(ops.mean(x), nan)
    assert ops.max(x, axis=1).shape == (0,)
    for extreme in (ops.max, ops.min):
        with pytest.raises(ValueError, match="must have elements"):
            extreme(x, axis=0)
