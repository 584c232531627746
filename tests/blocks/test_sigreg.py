"""sigreg_loss, against the integral of its definition in float64."""

import math

import cupy
import numpy as np
import pytest
import torch

import cupyops as ops
import cupysim
from cupyops._runtime import tuning
from tests import passes
from tests.support import bfloat16, device, float16, float32, float64, host, rounded, widened
from tests.table.batch_statistics import check_sigreg_gradient, check_sigreg_loss, sigreg

each_type = pytest.mark.parametrize(
    "dtype",
    [bfloat16, float32, *(pytest.param(x, marks=pytest.mark.full) for x in (float16, float64))],
    ids=str,
)
with_gradient = ops.value_and_grad(ops.sigreg_loss)


def inputs(*shape, count=40):
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(shape[-1], count))
    return rng.normal(size=shape), directions / np.linalg.norm(directions, axis=0)


def verify(z, directions, dtype, grad=64.0, slack=1.0, directions_type=None, **options):
    z, directions = rounded(z, dtype), rounded(directions, directions_type or dtype)
    leaf = torch.tensor(widened(z), requires_grad=True)
    expected = sigreg(leaf, torch.tensor(widened(directions)), **options)
    both = ops.value_and_grad(ops.sigreg_loss, grad=grad)
    value, (gradient,) = both(cupy.asarray(z), cupy.asarray(directions), **options)
    assert gradient.dtype == dtype
    check_sigreg_loss(host(value), expected.item(), slack=slack)
    check_sigreg_gradient(host(gradient), torch.autograd.grad(grad * expected, leaf)[0].numpy(), slack=slack)


def test_a_value_worked_by_hand():
    """With the knots 0 and 1, only the last counts, and its weight is φ."""
    normal = math.exp(-0.5)
    expected = (
        2 * normal * (((math.cos(1) + math.cos(2)) / 2 - normal) ** 2 + (math.sin(1) + math.sin(2)) ** 2 / 4)
    )
    value = ops.sigreg_loss(device([[0.5], [1]]), device([[2]]), knots=2, t_max=1)
    assert host(value) == pytest.approx(expected, rel=1e-6)


@each_type
@pytest.mark.parametrize("spread", [0.01, 1, 5])
def test_rows_narrower_and_wider_than_a_standard_normal(dtype, spread):
    z, directions = inputs(2, 100, 24)
    verify(spread * z, directions, dtype, slack=max(spread / 2, 1))


@each_type
def test_a_mean_of_1e4_with_a_spread_of_1(dtype):
    """The angles are many turns. 16 bits get the largest mean that leaves several values in a column."""
    z, directions = inputs(2, 100, 24)
    verify(
        z + {float16: 1e3, bfloat16: 100}.get(dtype, 1e4),
        directions,
        dtype,
        slack=1e3 if dtype == float64 else 1,
    )


@each_type
def test_a_collapsed_batch(dtype):
    z, directions = inputs(100, 24)
    verify(np.broadcast_to(z[0], z.shape), directions, dtype)
    value, (gradient,) = with_gradient(device(0 * z, dtype), device(directions, dtype))
    assert host(value) == pytest.approx(40.2, abs=0.05)
    assert not host(gradient).any()


def test_a_large_batch_from_a_standard_normal():
    """Each mean of cosines then differs from φ by only 1 / √N."""
    verify(*inputs(20000, 8, count=8), float32, slack=10)


@pytest.mark.parametrize("knots", [2, 16, 17, 18, 33, 34, 65])
def test_any_number_of_knots(knots):
    verify(*inputs(2, 30, 9), float32, knots=knots, t_max=4.0)


@pytest.mark.parametrize(
    ("shape", "count"), [((1, 1), 1), ((3, 1, 5), 2), ((257, 3), 33), ((2, 7, 261), 259)], ids=str
)
def test_ragged_sizes(shape, count):
    verify(*inputs(*shape, count=count), float32)


def test_rows_split_over_blocks():
    with tuning.override(columns_min_rows_per_thread=1):
        verify(*inputs(2, 100, 24), float32, knots=20)


def test_directions_are_used_as_given_in_a_type_of_their_own():
    z, directions = inputs(50, 24)
    verify(z, directions * np.linspace(0, 2, 40), bfloat16, directions_type=float32)


@pytest.mark.parametrize(("shape", "count"), [((0, 4), 3), ((0, 5, 4), 3), ((5, 4), 0)], ids=str)
def test_a_mean_of_nothing_is_nan(shape, count):
    value, (gradient,) = with_gradient(*map(device, inputs(*shape, count=count)))
    assert np.isnan(host(value))
    assert gradient.shape == shape and not host(gradient).any()


def test_rows_of_no_width_project_to_zero():
    empty, zero = (ops.sigreg_loss(device(np.zeros((5, n))), device(np.ones((n, 3)))) for n in (0, 2))
    assert host(empty) == host(zero)


@pytest.mark.parametrize("row", [0, 3])
def test_an_infinite_element_is_no_plausible_value(row):
    z, directions = inputs(10, 4)
    z[row, 1] = np.inf
    assert np.isnan(host(ops.sigreg_loss(device(z), device(directions))))


def test_every_way_to_ask_gives_the_same_bits():
    named = dict(zip(("z", "directions"), map(device, inputs(2, 30, 9)), strict=True))
    value, saved = passes.forward(ops.sigreg_loss, named)
    assert host(value) == host(ops.sigreg_loss(**named))
    for _ in range(2):  # a backward pass leaves what was saved as it is
        (gradient,) = passes.backward(ops.sigreg_loss, named, saved, 3.0, ("z",))
        assert host(gradient).tobytes() == host(ops.sigreg_loss_backward(device(3), **named)).tobytes()


@pytest.mark.sim
@pytest.mark.parametrize("knots", [17, 65])
def test_no_array_has_an_axis_of_rows_and_one_of_knots(knots):
    views, rows, width, count = 8, 4096, 512, 1024
    z, directions = cupy.ndarray((views, rows, width), float32), cupy.ndarray((width, count), float32)
    with cupysim.trace(execute=False) as trace:
        with_gradient(z, directions, knots=knots)
    # The projections, their gradient and z's; then the sums for each knot.
    held = 2 * views * rows * count * 4 + z.nbytes
    assert trace.peak_bytes <= held + views * 2 * knots * count * 4 + (1 << 20)
    assert sum(launch.flops for launch in trace.launches) == 2 * (2 * views * rows * width * count)
    assert trace.syncs == 0


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        ([(4,), (4, 2)], {}, ValueError, r"z must have shape \(rows, width\) or \(views, rows, width\)"),
        ([(3, 4), (2, 4)], {}, ValueError, r"directions must have shape \(4, count\), got \(2, 4\)"),
        ([(3, 4), (4,)], {}, ValueError, r"directions must have shape \(4, count\)"),
        ([(65536, 1, 1), (1, 2)], {}, ValueError, "z must have at most 65535 views"),
        ([(3, 4), (4, 2)], {"knots": 1}, ValueError, r"knots must be in \[2, "),
        ([(3, 4), (4, 2)], {"knots": 17.0}, TypeError, "knots must be an integer"),
        ([(3, 4), (4, 2)], {"t_max": 0}, ValueError, "t_max must be positive and finite"),
    ],
)
def test_bad_input(shapes, options, error, message):
    with pytest.raises(error, match=f"^sigreg_loss: {message}"):
        ops.sigreg_loss(*(cupy.ndarray(shape, float32) for shape in shapes), **options)
