"""batch_hard_triplet_loss against torch's autograd through whole matrices of float64 distances."""

from functools import partial

import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests import accuracy
from tests.search.cases import both_paths, cramped_paths, integers, normal, on, on_device, verify_loss
from tests.support import float32, host

pytestmark = pytest.mark.each_mainloop

verify = partial(verify_loss, ops.batch_hard_triplet_loss)
each_metric = pytest.mark.parametrize("metric", ["euclidean", "cosine"])


def clustered(rows, width, classes, dtype=float32, spread=1.0, seed=1):
    """Some hinges are closed, and some classes have one row."""
    labels = integers(rows, classes)
    return (normal(classes, width, seed=seed)[labels] + spread * normal(rows, width)).astype(dtype), labels


@each_metric
@cramped_paths
def test_several_chunks_windows_and_splits(dtype, path, metric):
    with on(path, search_window_bytes=80_000):
        verify(*clustered(601, 67, 200, dtype, spread=1.4), metric=metric, margin=0.05)


@pytest.mark.parametrize("reduction", ["mean", "mean_nonzero", "sum", "none"])
def test_reductions_count_the_right_rows(reduction):
    z, labels = clustered(50, 24, 20)
    terms = host(on_device(ops.batch_hard_triplet_loss, z, labels, reduction="none"))
    alone = np.bincount(labels)[labels] == 1
    assert alone.any() and not terms[alone].any() and 0 < (terms > 0).sum() < (~alone).sum()
    verify(z, labels, reduction=reduction, grad=normal(1, 50)[0] if reduction == "none" else -2.5)


def test_soft_takes_no_margin():
    z, labels = clustered(50, 24, 20)
    assert verify(z, labels, soft=True, margin=9.0)[0] == verify(z, labels, soft=True)[0]


@pytest.mark.parametrize("reduction", ["mean", "mean_nonzero"])
@pytest.mark.parametrize("labels", [[], [3], [3, 3, 3], [1, 2, 3]], ids=str)
def test_a_mean_of_no_rows_is_zero(labels, reduction):
    value, gradient = verify(normal(len(labels), 8), np.array(labels, np.int64), reduction=reduction)
    assert value == 0 and not gradient.any()


@both_paths
def test_ties_go_to_the_lower_index(dtype, path):
    """Points of a small lattice, many of them equal or equally far apart."""
    z = np.zeros((300, 72), dtype)
    z[:, :4] = integers(1200, 4).reshape(300, 4)
    with on(path):
        verify(z, integers(300, 5))


@each_metric
@both_paths
def test_of_several_copies_the_first_gets_the_gradient(dtype, path, metric):
    """Though a GEMM may give them different products."""
    z, labels = clustered(23, 67, 4, dtype, spread=2)
    copies = integers(203, 23)
    with on(path):
        verify(z[copies], labels[copies], metric=metric)


@each_metric
def test_a_collapsed_batch_has_the_margin_and_no_gradient(metric):
    z = normal(1, 24).repeat(12, 0)
    value, (gradient,) = on_device(
        ops.value_and_grad(ops.batch_hard_triplet_loss), z, np.arange(12) % 3, metric=metric
    )
    assert host(value) == np.float32(0.3) and not host(gradient).any()


def test_one_row_that_every_other_picks():
    z = normal(300, 200)
    z[7] = 0
    _, gradient = verify(z, np.arange(300) // 2)
    assert np.linalg.norm(gradient, axis=1).argmax() == 7


def test_a_zero_row_has_the_cosine_0_and_no_gradient():
    z, labels = clustered(12, 24, 2, spread=0.3)
    z[5] = 0
    # A row that meets only the zero row has a gradient that cancels to rounding, so none is checked alone.
    _, gradient = verify(z, labels, metric="cosine", check=accuracy.normwise)
    assert not gradient[5].any()


def test_distances_do_not_cancel():
    """Neither about a large mean, nor between the long and nearly equal distances of wide rows."""
    z, labels = clustered(40, 24, 6, spread=2)
    verify(z + 50, labels)
    verify(normal(12, 8192), np.arange(12) % 3, reduction="none", grad=np.ones(12, float32))


@each_metric
def test_high_precision_picks_by_the_unrounded_rows(metric):
    """float16 cannot tell a row from its twin. The next pair's cosine is at least 1e-3 away, which it can."""
    z, labels = clustered(67, 67, 9, spread=2, seed=2)
    twins = z + normal(67, 67, seed=2) * np.float32(2e-3)
    verify(np.concatenate([z, twins]), np.concatenate([labels, labels]), metric=metric, precision="high")


@each_metric
@both_paths
def test_a_nan_row_reaches_every_term(dtype, path, metric):
    z, labels = normal(70, 72, dtype), np.minimum(np.arange(70), 68) // 2 + (np.arange(70) == 69)
    z[33, 5] = np.nan
    with on(path):
        terms = host(on_device(ops.batch_hard_triplet_loss, z, labels, metric=metric, reduction="none"))
        mean = host(
            on_device(ops.batch_hard_triplet_loss, z, labels, metric=metric, reduction="mean_nonzero")
        )
    assert np.isnan(terms[:68]).all() and not terms[68:].any() and np.isnan(mean)


@pytest.mark.sim
@cramped_paths
def test_block_order_does_not_change_a_bit(dtype, path):
    z, labels = clustered(520, 67, 30, dtype, spread=2)
    seen = set()
    for order in ("forward", "reverse"):
        with cupysim.block_order(order), on(path, separate_temporaries=False):
            seen.add(host(on_device(ops.batch_hard_triplet_loss_backward, 1.0, z, labels)).tobytes())
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"labels": integers(5, 2)}, ValueError, r"labels must have shape \(4,\)"),
        ({"labels": np.zeros(4)}, TypeError, "labels must be an integer type"),
        ({"z": np.zeros((4, 2, 8))}, ValueError, "z must have two axes"),
        ({"metric": "dot"}, ValueError, "metric must be one of 'euclidean', 'cosine'"),
        ({"margin": np.nan}, ValueError, "margin must be finite"),
    ],
)
def test_mistakes_are_named(changes, error, words):
    with pytest.raises(error, match=f"^batch_hard_triplet_loss: {words}"):
        on_device(ops.batch_hard_triplet_loss, **{"z": normal(4, 8), "labels": integers(4, 2)} | changes)
