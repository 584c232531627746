"""barlow_twins_loss and cross_correlation, against the textbook formulas in float64."""

from functools import partial
from unittest import mock

import cupy
import numpy as np
import pytest
import torch

import cupyops as ops
import cupysim
from cupyops._ops.losses import barlow
from cupyops._runtime import tuning
from tests import accuracy, passes
from tests.selection import essential
from tests.support import FLOATS, bfloat16, device, float16, float32, float64, host, rounded, widened
from tests.table import blocks

WIDE, TALL = (40, 100), (100, 40)  # which take the n × n and the d × d form
each_form = pytest.mark.parametrize("shape", [WIDE, TALL], ids=["wide", "tall"])
each_type = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def views(shape, noise=1.0):
    z1, other = np.random.default_rng(0).normal(size=(2, *shape))
    return z1, z1 + noise * other


def verify(z1, z2, dtype, grad=1.0, element_slack=1.0, precision="highest", **options):
    stored = [rounded(z, dtype) for z in (z1, z2)]
    tensors = [torch.tensor(widened(z), requires_grad=True) for z in stored]
    expected = blocks.barlow_twins(*tensors, **options)
    both = ops.value_and_grad(ops.barlow_twins_loss, grad=grad)
    value, gradients = both(*map(cupy.asarray, stored), **options, precision=precision)
    held_to = float16 if precision == "high" else dtype
    # The value is float32 for 16-bit views too, but its bound is that of their type.
    accuracy.loss_value(host(value), expected.item(), accuracy.BARLOW_LOSS, held_to=held_to)
    for got, gradient in zip(gradients, torch.autograd.grad(grad * expected, tensors), strict=True):
        blocks.check_barlow_gradient(
            host(got), gradient.numpy(), element_slack=element_slack, held_to=held_to
        )


def traced(shape, dtype, function):
    z1, z2 = cupy.ndarray(shape, dtype), cupy.ndarray(shape, dtype)
    with cupysim.trace(execute=False) as trace:
        function(z1, z2)
    return trace


def test_the_value_that_other_libraries_give():
    a = device([[1, 2, 0], [0, 1, 3], [2, -1, 1], [-1, 0, 2]], float64)
    b = device([[1, 1, 0], [1, 1, 2], [2, 0, -1], [0, -1, 2]], float64)
    assert host(ops.barlow_twins_loss(a, b)) == pytest.approx(0.16631833, abs=1e-8)


@essential
@each_type
@each_form
@pytest.mark.parametrize("noise", [1, 0.1, 0.01, 0])
def test_views_from_unrelated_to_equal(shape, dtype, noise):
    verify(*views(shape, noise), dtype)


@each_type
def test_near_the_optimum(dtype):
    """Whitened columns and close views: every term of the gradient is a small difference."""
    z, noise = views(TALL)[0], np.random.default_rng(1).normal(size=TALL)
    whitened = np.linalg.qr(z - z.mean(0))[0] * np.sqrt(len(z))
    verify(whitened, whitened + 0.1 * noise, dtype, grad=1024.0, element_slack=3.0)


@each_type
@each_form
def test_collapsed_embeddings(shape, dtype):
    z1, z2 = views(shape, 0.1)
    verify(z1[:, :1] + 0.2 * z1, z2[:, :1] + 0.2 * z2, dtype)


@each_type
@each_form
def test_columns_with_a_large_mean(shape, dtype):
    mean = {float16: 300, bfloat16: 40, float32: 1e5, float64: 1e4}[dtype]
    z1, z2 = views(shape, 0.3)
    verify(z1 + mean, z2 - mean, dtype)


@each_type
@each_form
def test_constant_columns_and_columns_that_vary_less_than_eps(shape, dtype):
    z1, z2 = views(shape, 0.3)
    z1[:, 0], z2[:, 0], z1[:, 1], z2[:, 2] = 1000.1, -7, 0, 0.3
    z1[:, 3:9] *= 1e-3
    verify(z1, z2, dtype)
    constant = device(np.full(shape, 3.7), dtype)
    value, gradients = ops.value_and_grad(ops.barlow_twins_loss)(constant, constant)
    assert host(value) == shape[1]
    assert not any(host(gradient).any() for gradient in gradients)


@pytest.mark.parametrize("row", [0, 30000, -1])
def test_an_outlier_in_a_row_from_which_columns_are_measured(row):
    z1, z2 = views((60000, 8), 0.1)
    z1[row], z2[row] = z1[row] + 30, z2[row] + 30
    verify(z1, z2, float16, grad=1024.0)


@each_form
def test_float16_whose_squares_overflow_and_whose_gradients_need_a_scale(shape):
    z1, z2 = views(shape, 0.1)
    verify(5000 * z1, 5000 * z2, float16, grad=65536.0)


@each_form
@pytest.mark.parametrize("lambda_param", [0, 1])
def test_either_term_may_dominate(shape, lambda_param):
    verify(*views(shape, 0.1), bfloat16, lambda_param=lambda_param)
    verify(*views(shape, 0.1), float32, lambda_param=lambda_param, eps=0)


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
@pytest.mark.parametrize(
    "shape", [(3, 1), (3, 9), (29, 40), (30, 40), (257, 3), (263, 261), (7, 1025)], ids=str
)
def test_ragged_sizes(shape, dtype):
    verify(*views(shape), dtype)


@pytest.mark.parametrize("width", [1, 9])
def test_two_rows_standardise_to_signs_so_that_only_eps_gives_a_gradient(width):
    verify(*views((2, width)), float32, eps=0.1)


@each_form
@pytest.mark.parametrize("threshold", [0, 100])
def test_either_form_at_any_shape_and_rows_split_over_blocks(shape, threshold):
    with (
        mock.patch.object(barlow, "_GRAM_ROWS_PER_COLUMN", threshold),
        tuning.override(columns_min_rows_per_thread=1),
    ):
        verify(*views(shape, 0.1), float32)
        verify(*views(shape, 0.1), bfloat16)


@each_form
@pytest.mark.parametrize("noise", [1, 0.1, 0.01])
def test_high_precision_holds_float16s_bound_at_any_scale_and_mean(shape, noise):
    z1, z2 = views(shape, noise)
    scales = np.geomspace(1e-6, 1e9, shape[1])
    verify(z1, z2, float32, precision="high")
    verify((z1 + 1e3) * scales, z2 * scales, float32, precision="high", eps=0)


@each_form
def test_high_precision_leaves_the_diagonal_term_unrounded(shape):
    z1, z2 = map(device, views(shape, 0.01))
    both = ops.value_and_grad(ops.barlow_twins_loss)
    (rough, (drough, _)), (exact, (dexact, _)) = (
        both(z1, z2, lambda_param=0, precision=p) for p in ("high", "highest")
    )
    assert host(rough) == host(exact) and (host(drough) == host(dexact)).all()


@pytest.mark.sim
@pytest.mark.parametrize("shape", [WIDE, TALL, (2048, 8192)], ids=str)
def test_high_precision_has_the_launches_and_gemms_of_float16(shape):
    both = partial(ops.value_and_grad(ops.barlow_twins_loss), precision="high")
    rounded_first, stored = (traced(shape, dtype, both).launches for dtype in (float32, float16))
    assert [(x.flops, x.bytes_read) for x in rounded_first] == [(x.flops, x.bytes_read) for x in stored]


def test_no_columns():
    empty = cupy.ndarray((4, 0), float32)
    value, gradients = ops.value_and_grad(ops.barlow_twins_loss)(empty, empty)
    assert host(value) == 0
    assert [gradient.shape for gradient in gradients] == [(4, 0), (4, 0)]


@each_form
def test_an_overflow_is_no_plausible_value(shape):
    z1, z2 = views(shape)
    huge = device(1e30 * z1, bfloat16), device(z2, bfloat16)
    value, gradients = ops.value_and_grad(ops.barlow_twins_loss)(*huge)
    assert all(np.isnan(widened(host(x))).all() for x in (ops.barlow_twins_loss(*huge), value, *gradients))
    verify(1e30 * z1, z2, float32)


@each_form
def test_views_of_different_types(shape):
    z1, z2 = (rounded(z, dtype) for z, dtype in zip(views(shape), (float16, float32), strict=True))
    tensors = [torch.tensor(widened(z), requires_grad=True) for z in (z1, z2)]
    expected = torch.autograd.grad(2 * blocks.barlow_twins(*tensors), tensors)
    got = ops.barlow_twins_loss_backward(device(2, float16), cupy.asarray(z1), cupy.asarray(z2))
    assert [gradient.dtype for gradient in got] == [float16, float32]
    for gradient, exact in zip(got, expected, strict=True):
        blocks.check_barlow_gradient(host(gradient), exact.numpy(), held_to=float32)


@each_form
def test_every_way_to_ask_gives_the_same_bits(shape):
    z1, z2 = map(device, views(shape))
    expected = [host(x).tobytes() for x in ops.barlow_twins_loss_backward(3.0, z1, z2)]
    value, swapped = ops.value_and_grad(ops.barlow_twins_loss, ("z2", "z1"), grad=device(3))(z1, z2)
    assert host(value) == host(ops.barlow_twins_loss(z1, z2))
    assert [host(x).tobytes() for x in swapped[::-1]] == expected

    _, saved = passes.forward(ops.barlow_twins_loss, {"z1": z1, "z2": z2})
    assert [(x.shape, x.dtype) for x in saved] == {
        WIDE: [((8, 100), float64), ((3,), float64), ((2, 40, 100), float32), ((2, 40, 40), float32)],
        TALL: [((8, 40), float64), ((3,), float64), ((2, 100, 40), float32), ((1, 40, 40), float32)],
    }[shape]
    for view in (1, 0, 1):  # a backward pass leaves what was saved as it is
        (gradient,) = passes.backward(
            ops.barlow_twins_loss, {"z1": z1, "z2": z2}, saved, 3.0, (f"z{view + 1}",)
        )
        assert host(gradient).tobytes() == expected[view]


@pytest.mark.sim
@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
def test_a_wide_projector_needs_no_width_by_width_matrix(dtype):
    rows, width = 2048, 8192
    trace = traced((rows, width), dtype, ops.value_and_grad(ops.barlow_twins_loss))
    assert sum(launch.flops for launch in trace.launches) == 8 * rows**2 * width
    # Two gradients, two standardised views and one float32 product; two n × n matrices; the statistics.
    held = rows * width * (4 * dtype.itemsize + 4) + 2 * rows**2 * dtype.itemsize
    assert trace.peak_bytes <= held + (2 << 20)
    assert trace.syncs == 0
    wider = traced((rows, 10 * width), dtype, ops.value_and_grad(ops.barlow_twins_loss))
    assert wider.peak_bytes <= 10 * trace.peak_bytes


@pytest.mark.sim
@pytest.mark.parametrize("rows", [2, 767, 768, 769, 20480])
def test_the_form_with_fewer_operations_is_chosen(rows):
    trace = traced((rows, 1024), bfloat16, ops.value_and_grad(ops.barlow_twins_loss))
    assert sum(launch.flops for launch in trace.launches) == min(8 * rows**2 * 1024, 6 * rows * 1024**2)


@pytest.mark.sim
def test_only_the_gradients_asked_for_cost_a_product():
    for wrt, products in [((), 1), ("z2", 2), (None, 3)]:
        trace = traced(WIDE, float32, ops.value_and_grad(ops.barlow_twins_loss, wrt))
        assert sum(launch.name == "cublas_gemm" for launch in trace.launches) == products


@each_type
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("other_width", [13, 40])
def test_cross_correlation_of_any_two_widths(dtype, standardize, other_width):
    z1, z2 = (rounded(z + 30, dtype) for z in views(TALL, 0.3))
    z1[:, 0], z2 = 5, z2[:, :other_width]
    got = ops.cross_correlation(cupy.asarray(z1), cupy.asarray(z2), standardize=standardize)
    expected = blocks.cross_correlation(torch.tensor(widened(z1)), torch.tensor(widened(z2)), standardize)
    assert got.dtype == dtype
    (blocks.check_correlation if standardize else accuracy.close)(host(got), expected.numpy())


def test_cross_correlation_divides_before_it_rounds():
    z = device(np.full((500, 2), 200), float16)
    np.testing.assert_array_equal(host(ops.cross_correlation(z, z)), np.full((2, 2), 40000))


def test_cross_correlation_promotes():
    got = host(ops.cross_correlation(device([[1, 2], [3, 4]], float16), device([[1], [3]], bfloat16)))
    assert got.dtype == float32
    assert got.tolist() == [[5], [7]]


@pytest.mark.parametrize(
    ("function", "shapes", "options", "message"),
    [
        (ops.barlow_twins_loss, [(1, 4), (1, 4)], {}, "z1 must have at least two rows"),
        (ops.barlow_twins_loss, [(4,), (4,)], {}, r"z1 must have shape \(rows, width\)"),
        (ops.barlow_twins_loss, [(4, 4), (4, 5)], {}, r"z2 must have shape \(4, 4\) like z1"),
        (ops.barlow_twins_loss, [(4, 4), (4, 4)], {"lambda_param": -1}, "lambda_param must be finite and in"),
        (ops.barlow_twins_loss, [(4, 4), (4, 4)], {"eps": np.nan}, "eps must be finite"),
        (ops.cross_correlation, [(4, 4), (5, 4)], {}, "z2 must have 4 rows like z1"),
        (ops.cross_correlation, [(4, 4), (2, 4, 4)], {}, r"z2 must have shape \(rows, width\)"),
        (ops.cross_correlation, [(4, 4), (4, 4)], {"eps": -1}, "eps must be finite and in"),
    ],
)
def test_bad_input(function, shapes, options, message):
    with pytest.raises(ValueError, match=f"^{function.__name__}: {message}"):
        function(*(cupy.ndarray(shape, float32) for shape in shapes), **options)
