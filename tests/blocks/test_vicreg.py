"""vicreg_loss, against the paper's formula in float64."""

from functools import partial

import cupy
import numpy as np
import pytest
import torch

import cupyops as ops
import cupysim
from cupyops._runtime import tuning
from tests import accuracy, passes
from tests.blocks.test_barlow import TALL, WIDE, each_form, traced, views
from tests.support import bfloat16, device, float16, float32, float64, host, rounded, widened
from tests.table.batch_statistics import VICREG_LOSS, check_vicreg_gradient, vicreg

each_type = pytest.mark.parametrize(
    "dtype",
    [bfloat16, float32, *(pytest.param(x, marks=pytest.mark.full) for x in (float16, float64))],
    ids=str,
)
with_gradients = ops.value_and_grad(ops.vicreg_loss)
WEIGHTS = ("lambda_param", "mu_param", "nu_param")


def verify(z1, z2, dtype, grad=1.0, slack=1.0, precision="highest", **options):
    stored = [rounded(z, dtype) for z in (z1, z2)]
    tensors = [torch.tensor(widened(z), requires_grad=True) for z in stored]
    expected = vicreg(*tensors, **options)
    both = ops.value_and_grad(ops.vicreg_loss, grad=grad)
    value, gradients = both(*map(cupy.asarray, stored), **options, precision=precision)
    bounds = {"slack": slack, "held_to": float16 if precision == "high" else dtype}
    accuracy.loss_value(host(value), expected.item(), VICREG_LOSS, **bounds)
    for got, gradient in zip(gradients, torch.autograd.grad(grad * expected, tensors), strict=True):
        check_vicreg_gradient(host(got), gradient.numpy(), **bounds)


def test_a_value_worked_by_hand():
    """z1's variances are 1/4 and 1 and its covariance is 1/2. z2 is z1 + 2, so each squared gap is 4."""
    z1 = np.array([[0.5, 1], [0, 0], [-0.5, -1]])
    value = ops.vicreg_loss(device(z1), device(z1 + 2), lambda_param=3, mu_param=5, nu_param=7, eps=0)
    assert host(value) == pytest.approx(3 * 4 + 5 * 0.25 + 7 * 0.5, rel=2e-7)


@each_type
@each_form
@pytest.mark.parametrize("noise", [1, 0.01, 0])
def test_views_from_unrelated_to_equal(shape, dtype, noise):
    verify(*views(shape, noise), dtype, grad=64.0)


@each_type
@each_form
@pytest.mark.parametrize("term", WEIGHTS)
def test_each_term_alone(shape, dtype, term):
    verify(*views(shape, 0.01), dtype, grad=1024.0, **dict.fromkeys(WEIGHTS, 0) | {term: 3.0})


@each_type
@each_form
def test_a_mean_of_1e4_with_a_spread_of_1(shape, dtype):
    """16 bits cannot hold that, so they get the largest mean that leaves several values in a column."""
    mean = {float16: 1e3, bfloat16: 100}.get(dtype, 1e4)
    z1, z2 = views(shape, 0.3)
    verify(z1 + mean, z2 + mean, dtype, grad=64.0)


@each_type
@each_form
def test_a_collapsed_batch(shape, dtype):
    z1, z2 = views(shape, 0.1)
    verify(z1[:, :1] + 0.02 * z1, z2[:, :1] + 0.02 * z2, dtype, grad=64.0)  # to a line
    verify(z1[0] + 0.02 * z1, z1[0] + 0.02 * z2, dtype, grad=64.0)  # nearly to a point

    point = device(np.broadcast_to(z1[0], shape), dtype)
    value, gradients = with_gradients(point, point)
    assert host(value) == pytest.approx(25 * (1 - 0.01), rel=1e-6)
    assert not any(host(gradient).any() for gradient in gradients)


@each_type
@each_form
def test_constant_columns_and_columns_that_vary_less_than_eps(shape, dtype):
    z1, z2 = views(shape, 0.3)
    z1[:, 0], z2[:, 0], z1[:, 1], z2[:, 2] = 10.1, -7, 0, 0.3
    z1[:, 3:9] *= 1e-3
    verify(z1, z2, dtype, grad=64.0)


@each_type
def test_near_the_optimum(dtype):
    """Whitened columns and close views: the covariances are small differences."""
    z, noise = views(TALL)[0], np.random.default_rng(1).normal(size=TALL)
    whitened = np.linalg.qr(z - z.mean(0))[0] * np.sqrt(len(z))
    verify(whitened, whitened + 0.1 * noise, dtype, grad=1024.0)


@each_type
@each_form
def test_one_column_ten_times_the_others(shape, dtype):
    """The documented limit: the n × n form subtracts that column's squared variance, most of its sum."""
    z1, z2 = views(shape, 0.1)
    z1[:, 3], z2[:, 3] = 10 * z1[:, 3], 10 * z2[:, 3]
    verify(z1, z2, dtype, grad=64.0, slack=20.0 if dtype == float32 else 8.0)


@each_form
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_high_precision_holds_float16s_bound_at_any_scale_and_mean(shape, scale):
    z1, z2 = (scale * (z + 1e3) for z in views(shape, 0.1))
    verify(z1, z2, float32, precision="high")
    verify(z1, z2, float32, precision="high", lambda_param=0, mu_param=0)


@each_form
def test_high_precision_rounds_the_covariance_term_alone(shape):
    z1, z2 = map(device, views(shape, 0.01))
    for nu_param in (0, 1):
        (rough, (drough, _)), (exact, (dexact, _)) = (
            with_gradients(z1, z2, nu_param=nu_param, precision=p) for p in ("high", "highest")
        )
        assert (host(rough) == host(exact) and (host(drough) == host(dexact)).all()) == (nu_param == 0)


@pytest.mark.full
@each_form
def test_float16_whose_squares_overflow(shape):
    z1, z2 = views(shape, 0.1)
    verify(5000 * z1, 5000 * z2, float16, grad=2.0**-20)


@each_form
def test_an_overflow_is_no_plausible_value(shape):
    z1, z2 = views(shape)
    value, (gradient, _) = with_gradients(device(1e30 * z1, bfloat16), device(z2, bfloat16))
    assert np.isnan(host(value)) and np.isnan(widened(host(gradient))).all()


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
@pytest.mark.parametrize(
    "shape", [(2, 9), (3, 1), (39, 40), (40, 40), (257, 3), (261, 263), (7, 1025)], ids=str
)
def test_ragged_sizes(shape, dtype):
    verify(*views(shape), dtype)


@each_form
def test_rows_split_over_blocks(shape):
    with tuning.override(columns_min_rows_per_thread=1):
        verify(*views(shape, 0.1), float32)


def test_no_columns():
    value, gradients = with_gradients(*[cupy.ndarray((4, 0), float32)] * 2)
    assert np.isnan(host(value))
    assert [gradient.shape for gradient in gradients] == [(4, 0), (4, 0)]


@pytest.mark.full
@each_form
def test_views_of_different_types(shape):
    z1, z2 = (rounded(z, dtype) for z, dtype in zip(views(shape), (float16, float32), strict=True))
    tensors = [torch.tensor(widened(z), requires_grad=True) for z in (z1, z2)]
    got = ops.vicreg_loss_backward(device(2, float16), cupy.asarray(z1), cupy.asarray(z2))
    assert [gradient.dtype for gradient in got] == [float16, float32]
    for gradient, exact in zip(got, torch.autograd.grad(2 * vicreg(*tensors), tensors), strict=True):
        check_vicreg_gradient(host(gradient), exact.numpy(), held_to=float32)


@each_form
def test_every_way_to_ask_gives_the_same_bits(shape):
    named = dict(zip(("z1", "z2"), map(device, views(shape)), strict=True))
    expected = [host(x).tobytes() for x in ops.vicreg_loss_backward(3.0, **named)]
    value, saved = passes.forward(ops.vicreg_loss, named)
    assert host(value) == host(ops.vicreg_loss(**named))
    for view in (1, 0, 1):  # a backward pass leaves what was saved as it is
        (gradient,) = passes.backward(ops.vicreg_loss, named, saved, 3.0, (f"z{view + 1}",))
        assert host(gradient).tobytes() == expected[view]


@pytest.mark.sim
@each_form
def test_a_rank_multiplies_its_own_rows_alone(shape):
    whole = dict(zip(("z1", "z2"), map(device, views(shape)), strict=True))
    (rows, width), tensors = (
        shape,
        [torch.tensor(widened(host(z)), requires_grad=True) for z in whole.values()],
    )
    expected, _ = torch.autograd.grad(vicreg(*tensors), tensors)
    own, ranks = {name: z[rows // 2 :] for name, z in whole.items()}, {"gathered": whole, "rank": 1}
    with tuning.override(columns_min_rows_per_thread=1):
        _, saved = passes.forward(ops.vicreg_loss, own, **ranks)
        with cupysim.trace() as trace:
            (gradient,) = passes.backward(ops.vicreg_loss, own, saved, 1.0, ("z1",), **ranks)
    check_vicreg_gradient(host(gradient), expected[rows // 2 :].numpy())
    assert sum(launch.flops for launch in trace.launches) == rows * width * min(shape)


@pytest.mark.sim
@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
def test_a_wide_projector_needs_no_width_by_width_matrix(dtype):
    rows, width = 2048, 8192
    trace = traced((rows, width), dtype, with_gradients)
    assert sum(launch.flops for launch in trace.launches) == 8 * rows**2 * width
    # Two gradients, two centred views and one float32 product; two n × n matrices; the statistics.
    held = rows * width * (4 * dtype.itemsize + 4) + 2 * rows**2 * dtype.itemsize
    assert trace.peak_bytes <= held + (2 << 20)
    assert trace.syncs == 0
    assert traced((rows, width), dtype, ops.vicreg_loss).peak_bytes < 4 * width**2
    assert traced((rows, 10 * width), dtype, with_gradients).peak_bytes <= 10 * trace.peak_bytes


@pytest.mark.sim
@pytest.mark.parametrize("rows", [2, 1023, 1025, 20480])
def test_the_form_with_fewer_operations_is_chosen(rows):
    trace = traced((rows, 1024), bfloat16, with_gradients)
    assert sum(launch.flops for launch in trace.launches) == 8 * rows * 1024 * min(rows, 1024)


@pytest.mark.sim
@pytest.mark.parametrize("shape", [WIDE, TALL, (2048, 8192)], ids=str)
def test_high_precision_has_the_launches_and_gemms_of_float16(shape):
    both = partial(with_gradients, precision="high")
    rounded_first, stored = (traced(shape, dtype, both).launches for dtype in (float32, bfloat16))
    assert [(x.flops, x.bytes_read) for x in rounded_first] == [(x.flops, x.bytes_read) for x in stored]


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(1, 4), (1, 4)], {}, "z1 must have at least two rows"),
        ([(4,), (4,)], {}, r"z1 must have shape \(rows, width\)"),
        ([(4, 4), (4, 5)], {}, r"z2 must have shape \(4, 4\) like z1"),
        *(([(4, 4), (4, 4)], {name: -1}, f"{name} must be finite and in") for name in (*WEIGHTS, "eps")),
        ([(4, 4), (4, 4)], {"precision": "low"}, "precision must be one of 'highest', 'high', 'auto'"),
    ],
)
def test_bad_input(shapes, options, message):
    with pytest.raises(ValueError, match=f"^vicreg_loss: {message}"):
        ops.vicreg_loss(*(cupy.ndarray(shape, float32) for shape in shapes), **options)
