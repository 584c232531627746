"""koleo_loss against torch's autograd through a whole matrix of float64 cosines."""

import math
from functools import partial

import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests import accuracy
from tests.search.cases import both_paths, cramped_paths, exact_loss, normal, on, on_device, verify_loss
from tests.support import float32, host

pytestmark = pytest.mark.each_mainloop

verify = partial(verify_loss, ops.koleo_loss)


@cramped_paths
def test_several_chunks_windows_and_splits(dtype, path):
    with on(path, search_window_bytes=80_000):
        verify(normal(601, 67, dtype), grad=-2.5)


def test_two_rows_and_a_large_eps():
    value, _ = verify(np.array([[2, 0], [0, 5]], float32), eps=0.5)
    assert value == pytest.approx(-math.log(math.sqrt(2) + 0.5))


def test_only_directions_matter():
    """eps is no part of the norm, however large."""
    verify(normal(40, 24) * np.logspace(-6, 6, 40, dtype=float32)[:, None], eps=0.1)


@both_paths
def test_identical_rows_have_the_term_of_eps_and_pull_nothing(dtype, path):
    z = normal(70, 67, dtype)
    z[[20, 69]] = z[3]
    with on(path):
        verify(z)
        value, gradient = verify(z[:1].repeat(70, 0))
    assert value == pytest.approx(-math.log(1e-8)) and not gradient.any()


def test_identical_rows_without_eps_are_infinite_with_no_gradient():
    value, (gradient,) = on_device(ops.value_and_grad(ops.koleo_loss), normal(1, 8).repeat(3, 0), eps=0)
    assert host(value) == np.inf and not host(gradient).any()


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_near_twins_are_not_rounded_together(precision):
    """1 − cos is 5e-9, which float32 loses. The rounding of unit rows leaves the distance 4 digits."""
    z = normal(40, 67)
    z = np.concatenate([z, z + normal(40, 67, seed=1) * np.float32(1e-4)])
    value, (gradient,) = on_device(ops.value_and_grad(ops.koleo_loss), z, precision=precision)
    exact_value, exact_gradient = exact_loss(ops.koleo_loss, z)
    assert host(value) == pytest.approx(exact_value, abs=1e-4)
    assert np.linalg.norm(host(gradient) - exact_gradient) < 1e-3 * np.linalg.norm(exact_gradient)


def test_a_copy_is_nearer_than_a_near_twin_that_comes_first():
    z = normal(20, 67)
    verify(np.concatenate([z, z]))
    twins = z + normal(20, 67, seed=1) * np.float32(1e-5)
    gradient = host(on_device(ops.koleo_loss_backward, 1.0, np.concatenate([twins, z, z])))
    assert gradient[:40].any(1).all() and not gradient[40:].any()


def test_zero_rows_have_the_cosine_0_and_no_gradient():
    z = normal(12, 24)
    z[[1, 5]] = 0
    _, gradient = verify(z, check=accuracy.normwise)
    assert not gradient[[1, 5]].any()


@both_paths
def test_a_nan_row_reaches_the_loss(dtype, path):
    z = normal(70, 72, dtype)
    z[33, 5] = np.nan
    with on(path):
        value, (gradient,) = on_device(ops.value_and_grad(ops.koleo_loss), z)
    assert np.isnan(host(value)) and np.isnan(host(gradient)).all()


@pytest.mark.sim
@cramped_paths
def test_block_order_does_not_change_a_bit(dtype, path):
    z, seen = normal(520, 67, dtype), set()
    for order in ("forward", "reverse"):
        with cupysim.block_order(order), on(path, separate_temporaries=False):
            value, (gradient,) = on_device(ops.value_and_grad(ops.koleo_loss), z)
            seen.add(host(value).tobytes() + host(gradient).tobytes())
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("z", "eps", "words"),
    [
        (normal(1, 8), 1e-8, r"z must have at least 2 rows, got shape \(1, 8\)"),
        (normal(0, 8), 1e-8, "z must have at least 2 rows"),
        (np.zeros(8), 1e-8, "z must have two axes"),
        (normal(4, 8), -1.0, "eps must be"),
    ],
)
def test_mistakes_are_named(z, eps, words):
    with pytest.raises(ValueError, match=f"^koleo_loss: {words}"):
        on_device(ops.koleo_loss, z, eps=eps)
