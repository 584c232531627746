"""The Row engine at every width, and what is particular to softmax and the cosine."""

from dataclasses import replace
from functools import partial

import cupy
import numpy as np
import pytest
import scipy.special

import cupyops as ops
from tests import accuracy
from tests.selection import ESSENTIAL
from tests.support import FLOATS, bfloat16, device, float32, float64, host, rounded, widened
from tests.table import each_op_and_type, rows
from tests.table.record import run_and_verify

# With 3 rows: part of a warp, a warp, a block, the widest resident row, a loop, and splits.
WIDTHS = (1, 3, 1023, 1024, 1025, 8192, 8193, 70001)


def along_last_axis(op):
    return op in rows.OPS and op.takes_empty and op.options.get("axis") != 0


@each_op_and_type(along_last_axis, lambda op, dtype: op.thorough and dtype == float32, ESSENTIAL)
def test_every_width(op, dtype):
    # The gradient of a unit row of width 1 is 0, against which no error is relative.
    for width in WIDTHS[bool(op.forward) :]:
        run_and_verify(op, op.inputs((3, width), dtype))


@each_op_and_type(lambda op: op in rows.OPS and op.options.get("axis") == 0, lambda op, t: t == float32)
def test_long_columns(op, dtype):
    for shape in [(130, 33), (1025, 5), (9001, 34)]:
        run_and_verify(op, op.inputs(shape, dtype))


@pytest.mark.parametrize("swap", [False, True])
def test_triplet_distances_that_are_long_and_nearly_equal(swap):
    """They are within 0.3 of 1,100, where float32's spacing is 1.2e-4."""
    rng = np.random.default_rng(0)
    corners = np.linalg.qr(rng.normal(size=(8, 70001, 3)))[0].transpose(2, 0, 1)  # orthonormal rows
    a, p, n = np.ascontiguousarray(corners * rng.uniform(777.7, 778, (3, 8, 1)), float32)
    ap, an, pn = (np.linalg.norm(widened(u) - widened(v), axis=1) for u, v in ((a, p), (a, n), (p, n)))
    expected = np.maximum(ap - (np.minimum(an, pn) if swap else an) + 1, 0)
    terms = ops.triplet_margin_loss(*map(cupy.asarray, (a, p, n)), eps=0, swap=swap, reduction="none")
    rows.check_difference(host(terms), expected)


def test_gradients_of_rows_of_one_vanish():
    x, y = device([[2], [-0.3]]), device([[-7], [5]])
    gradients = (
        ops.softmax_backward(y, x),
        ops.normalize_backward(y, x),
        *ops.cosine_similarity_backward(1, x, y),
    )
    for gradient in gradients:
        np.testing.assert_allclose(host(gradient), 0, atol=1e-5 * 5 / 0.3)  # of the terms that cancel


@pytest.mark.parametrize("width", [5, 1024, 70001])
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_masked_and_huge_logits(width, axis):
    x = np.zeros((4, width), float32)
    x[0, :-1] = -np.inf
    x[1] = np.linspace(-3e38, 3e38, width)
    x[2, ::2] = -np.inf
    x[3] = -np.inf
    with np.errstate(invalid="ignore"):
        expected = scipy.special.softmax(widened(x), 1)
    turned = (lambda a: a) if axis else (lambda a: np.ascontiguousarray(a.T))
    logits = cupy.asarray(turned(x))
    accuracy.activation(host(ops.softmax(logits, axis)), turned(expected))

    grad = rounded(np.random.default_rng(0).normal(size=x.shape), float32)
    dx = expected * (grad - np.sum(expected * grad, 1, keepdims=True))
    got = host(ops.softmax_backward(cupy.asarray(turned(grad)), logits, axis))
    accuracy.close(got, turned(dx), axis=axis)


def test_softmax_gradient_of_a_confident_row():
    """1 - p cancels at p = 1 - 2e-9; the value is p (1 - p) = sigmoid(20) sigmoid(-20)."""
    got = ops.softmax_backward(device([1, 0]), device([20, 0]))
    accuracy.activation(host(got), np.array([2.0611536e-9, -2.0611536e-9]))


@pytest.mark.parametrize("size", [2, 1025])
def test_nt_xent_softmax_ignores_the_diagonal_at_a_low_temperature(size):
    got = host(ops.nt_xent_softmax(device(np.eye(size)), temperature=0.005))
    accuracy.activation(got, (1 - np.eye(size)) / (size - 1))


@pytest.mark.parametrize("noise", [0.1, 0.03])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_cosine_gradient_of_trained_pairs(dtype, noise):
    op = next(op for op in rows.OPS if op.function is ops.byol_loss_backward)
    inputs = op.inputs((32, 128), dtype)
    inputs["target"] = rounded(widened(inputs["prediction"]) + noise * widened(inputs["target"]), dtype)
    inputs["grad"] = rounded(1024, dtype)
    # The gradient is a difference of two rows, so an element's error grows as their angle shrinks.
    check = partial(accuracy.close, element_slack=0.4 / noise)
    run_and_verify(replace(op, check=check), inputs)
    run_and_verify(op.forward, {name: inputs[name] for name in op.forward.arrays})


def test_losses_take_any_leading_axes():
    op = next(op for op in rows.OPS if op.id == "triplet_margin_loss-reduction=sum")
    for shape in [(7,), (2, 3, 7)]:
        run_and_verify(op, op.inputs(shape, float32), ["transposed", "dense"])


def test_cosine_of_all_pairs_by_broadcasting():
    op = next(op for op in rows.OPS if op.id == "cosine_similarity_backward")
    rng = np.random.default_rng(0)
    shapes = {"grad": (5, 6), "x1": (5, 1, 9), "x2": (6, 9)}
    run_and_verify(op, {name: rounded(rng.normal(size=shape), bfloat16) for name, shape in shapes.items()})


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(float32, 1e-25), (float32, 3e-20), pytest.param(float64, 1e-200, marks=pytest.mark.full)],
)
@pytest.mark.parametrize("eps", [0, 1e-5])
def test_rows_whose_squares_underflow(dtype, scale, eps):
    x, y, eps = device([3 * scale, 4 * scale], dtype), device([4, 3], dtype), eps * scale
    np.testing.assert_allclose(host(ops.normalize(x, eps=eps)), [0.6, 0.8], rtol=1e-6)
    np.testing.assert_allclose(host(ops.normalize(x, eps=10 * scale)), [0.3, 0.4], rtol=1e-6)
    gradient = np.array([1.12, -0.84]) / (5 * scale)
    np.testing.assert_allclose(host(ops.normalize_backward(y, x, eps=eps)), gradient, rtol=1e-5)
    cosine, (dy, dx) = ops.value_and_grad(ops.cosine_similarity)(y, x, eps=eps)
    np.testing.assert_allclose(host(cosine), 0.96, rtol=1e-6)
    np.testing.assert_allclose(host(dx), gradient / 5, rtol=1e-5)
    np.testing.assert_allclose(host(dy), [-0.0336, 0.0448], rtol=1e-5)
    assert host(ops.byol_loss(x, x, eps=eps)) <= 1e-6


def test_rows_in_which_only_some_threads_hold_tiny_values():
    """A thread's 16 squares add up to about 2^-80, below which it scales them."""
    x1, x2 = rounded(np.random.default_rng(0).normal(size=(2, 3, 9001)) * 2.0**-42, float32)
    u1, u2 = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in map(widened, (x1, x2)))
    accuracy.activation(host(ops.normalize(cupy.asarray(x1), eps=0)), u1)
    cosines = ops.cosine_similarity(cupy.asarray(x1), cupy.asarray(x2), eps=0)
    rows.check_cosine(host(cosines), np.sum(u1 * u2, 1))
