"""The Row engine's sums across rows: gradients of weights, of prelu's slopes and of a broadcast cosine."""

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from cupyops._runtime import plan, tuning
from cupyops._runtime.launch import Hardware
from tests import accuracy
from tests.support import FLOATS, bfloat16, float32, host, laid_out, rounded, widened
from tests.table import OPS
from tests.table.record import run_and_verify

LAYER_NORM, COSINE = (
    next(op for op in OPS if op.id == name) for name in ("layer_norm_backward", "cosine_similarity_backward")
)


def normal(shapes, dtype=float32):
    rng = np.random.default_rng(0)
    return {name: rounded(rng.normal(size=shape), dtype) for name, shape in shapes.items()}


@pytest.fixture
def small_card(monkeypatch):
    """With Turing's 64 KiB of shared memory, and so few multiprocessors that a team visits many rows."""
    monkeypatch.setattr(plan, "hardware", lambda device: Hardware(3, (7, 5), 64 << 10))
    with tuning.override(separate_temporaries=True):
        yield


# One row, one crew, several crews, teams that span warps, and rows of several chunks and of several splits.
SHAPES = [(1, 40), (7, 40), (1031, 24), (3, 67, 520), (131, 2056), (70, 8200), (2, 70000)]


@pytest.mark.parametrize(
    "dtype", [pytest.param(t, marks=() if t == float32 else pytest.mark.full) for t in FLOATS], ids=str
)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_gradients_of_weights(shape, dtype):
    with tuning.override(separate_temporaries=True):
        run_and_verify(LAYER_NORM, LAYER_NORM.inputs(shape, dtype))


@pytest.mark.usefixtures("small_card")
@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((67, 8200), bfloat16, "dense"),
        ((700, 101), float32, "ragged"),
        pytest.param((700, 101), float32, "transposed", marks=pytest.mark.full),
    ],
)
def test_gradients_of_weights_on_a_small_card(shape, dtype, layout):
    run_and_verify(LAYER_NORM, LAYER_NORM.inputs(shape, dtype), [layout])


@pytest.mark.sim
def test_block_order_does_not_change_a_bit():
    arrays = {name: cupy.asarray(x) for name, x in LAYER_NORM.inputs((300, 520), float32).items()}
    seen = set()
    for order in ("forward", "reverse"):
        with cupysim.block_order(order):
            seen.add(tuple(host(x).tobytes() for x in LAYER_NORM(arrays)))
    assert len(seen) == 1


@pytest.mark.usefixtures("small_card")
def test_a_long_sum_does_not_drift():
    """Without a limit on their steps, 12 teams would each add 342 of these tenths one by one."""
    x = cupy.broadcast_to(cupy.zeros(2048, float32), (4096, 2048))
    with tuning.override(row_max_steps=16):
        _, got = ops.layer_norm_backward(0.1, x, bias=x[0])
    exact = np.full(2048, 4096 * float(np.float32(0.1)))
    accuracy.summed(host(got), exact, exact)


@pytest.mark.parametrize(
    ("shape", "slopes", "order"),
    [
        ((5, 6, 7, 9), (6, 1, 1), "C"),  # each row has one slope, and starts off a pack's boundary
        ((5, 6, 7, 9), (6, 1, 1), "F"),
        ((70, 3, 40), (3, 40), "C"),
        ((9, 4, 33, 8), (4, 1, 8), "C"),
        ((9, 2100), (9, 1), "C"),
        ((300, 3, 600), (3, 1), "C"),
        ((3, 9000), (), "C"),
        ((3, 9000), (9000,), "C"),
        ((4, 5), (4, 5), "C"),
        ((), (), "C"),
        ((3, 0), (3, 1), "C"),
    ],
    ids=str,
)
def test_gradient_of_slopes_of_any_shape(shape, slopes, order):
    inputs = normal({"grad": shape, "x": shape, "alpha": slopes})
    with tuning.override(separate_temporaries=True):
        dx, dalpha = ops.prelu_backward(
            *(laid_out(x, "dense" if order == "C" else "transposed") for x in inputs.values())
        )
    grad, x, alpha = map(widened, inputs.values())
    accuracy.activation(host(dx), np.where(x > 0, grad, grad * alpha))
    padded = (1,) * (len(shape) - len(slopes)) + slopes
    axes = tuple(axis for axis, n in enumerate(padded) if n == 1)
    shares = grad * np.minimum(x, 0)
    accuracy.summed(host(dalpha), *(np.sum(y, axes).reshape(slopes) for y in (shares, np.abs(shares))))


@pytest.mark.parametrize(
    ("x1", "x2", "layout"),
    [
        ((40,), (900, 40), "dense"),
        ((300, 1, 40), (300, 3, 40), "dense"),
        ((1, 50, 40), (6, 50, 40), "transposed"),
        ((6, 1, 40), (6, 50, 40), "transposed"),
        ((3, 9000), (9000,), "dense"),
        pytest.param((4, 1, 9000), (3, 9000), "dense", marks=pytest.mark.full),
    ],
    ids=str,
)
def test_gradients_of_broadcast_cosines(x1, x2, layout):
    inputs = normal({"grad": np.broadcast_shapes(x1, x2)[:-1], "x1": x1, "x2": x2})
    with tuning.override(separate_temporaries=True):
        run_and_verify(COSINE, inputs, [layout])


def test_a_cosine_may_broadcast_along_its_own_axis():
    """A row of equal values has a gradient only through its sign, so its shares must cancel."""
    inputs = normal({"grad": (5,), "x1": (5, 1), "x2": (5, 37)})
    dx1, dx2 = map(host, COSINE({name: cupy.asarray(x) for name, x in inputs.items()}))
    accuracy.close(dx2, COSINE.expected(inputs)[1])
    np.testing.assert_allclose(dx1 * inputs["x1"], 0, atol=1e-6)
