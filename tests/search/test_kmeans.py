"""kmeans against Lloyd's rounds in float64."""

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests import accuracy
from tests.search.cases import in_float64, normal, on, on_device
from tests.search.test_resources import MIB, MILLION, gemms_worth, unexecuted
from tests.selection import full
from tests.support import bfloat16, float16, float32, float64, host, rounded
from tests.table import search

pytestmark = pytest.mark.each_mainloop

each_way = pytest.mark.parametrize(
    ("dtype", "path", "precision"),
    [
        (float32, "cramped_blocks", "highest"),
        (float32, "cramped_tiles", "high"),
        (float32, "wide_tiles", "high"),
        full(bfloat16, "tiles", "high"),
        full(float16, "blocks", "highest"),
        full(float64, "blocks", "highest"),
    ],
    ids=str,
)


def clusters(rows, count, dtype=float32):
    """No point lies within float16's rounding of a border, once each cluster has a centroid."""
    centres = normal(count, 72, float64, 1)
    x = centres[np.arange(rows) % count] + 0.3 * normal(rows, 72, float64)
    return rounded(x * np.exp(normal(rows, 1, float64, 2) / 20), dtype)


def verify(x, init, **options):
    centroids, labels = map(host, on_device(ops.kmeans, x, len(init), init=init, **options))
    expected, expected_labels = in_float64(search.kmeans, x, init, **options)
    accuracy.exact(labels, expected_labels)
    accuracy.normwise(centroids, expected)
    return centroids, labels


@each_way
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_more_centroids_than_a_tile(dtype, path, precision, metric):
    x = clusters(900, 300, dtype)
    with on(path):
        verify(x, x[:300], iterations=1, metric=metric, precision=precision)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("iterations", [0, 1, 9])  # a plan holds nine as a loop
def test_every_round_is_made(metric, iterations):
    x = normal(600, 8)
    centroids, _ = verify(x, x[:7], iterations=iterations, metric=metric)
    assert not np.allclose(
        centroids, in_float64(search.kmeans, x, x[:7], iterations=iterations + 1, metric=metric)[0]
    )


@each_way
def test_equal_points_and_equal_centroids_go_to_the_lowest_index(dtype, path, precision):
    x = np.tile(normal(1, 72, dtype), (600, 1))
    with on(path):
        assert not on_device(ops.kmeans, x, 300, iterations=0, precision=precision)[1].any()
        centroids, labels = map(host, on_device(ops.kmeans, x, 300, iterations=1, precision=precision))
    # The first centroid is now a mean, which rounding may have moved off the points.
    assert set(labels) == {np.flatnonzero((centroids == x[0]).all(1))[0]}
    accuracy.normwise(centroids, x[:300].astype(float64))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_rows_that_are_not_finite_and_an_empty_cluster(metric):
    x = clusters(60, 3)
    x[10, 0], x[11, 1] = np.nan, np.inf
    init = np.vstack([x[:3], -50 * x[:3].sum(0)])
    centroids, labels = verify(x, init, iterations=2, metric=metric)
    assert labels[10:12].tolist() == [-1, -1] and 3 not in labels
    assert metric == "cosine" or (centroids[3] == init[3]).all()


@pytest.mark.parametrize(
    ("mean", "spread"), [((48.85, 2.35), 0.05), ((1000,) * 8, 1)], ids=["a city", "1000"]
)
def test_points_far_from_the_origin_and_a_far_centroid(mean, spread):
    x = rounded(np.array(mean) + spread * normal(400, len(mean), float64), float32)
    verify(x, np.vstack([-1e6 * x[0], x[:8]]), iterations=0)


@pytest.mark.parametrize("rows", [1, 2, 5, 64, 65, 300])
def test_the_seed_draws_different_rows(rows):
    x = np.arange(rows, dtype=float32)[:, None]
    drawn = [
        host(on_device(ops.kmeans, x, rows, iterations=0, seed=seed)[0])[:, 0] for seed in (0, 0, 2**63 - 1)
    ]
    assert all(sorted(each) == list(range(rows)) for each in drawn)
    assert (drawn[0] == drawn[1]).all() and (rows < 64 or (drawn[0] != drawn[2]).mean() > 0.9)


def test_the_draw_is_even():
    x = cupy.asarray(np.arange(10, dtype=float32)[:, None])
    drawn = np.concatenate([ops.kmeans(x, 3, iterations=0, seed=seed)[0].get()[:, 0] for seed in range(150)])
    assert np.abs(np.bincount(drawn.astype(int)) - 45).max() < 4 * np.sqrt(45 * 0.7)


@pytest.mark.sim
def test_the_bits_do_not_depend_on_the_order_of_blocks():
    x = normal(3000, 8)
    forward = on_device(ops.kmeans, x, 5, iterations=2)
    with cupysim.block_order("reverse"):
        backward = on_device(ops.kmeans, x, 5, iterations=2)
    assert all((a == b).all() for a, b in zip(forward, backward, strict=True))


def test_more_centroids_than_points_need_init():
    verify(normal(2, 8), normal(5, 8, seed=1), iterations=1)
    assert (
        on_device(ops.kmeans, normal(0, 8), 5, init=normal(5, 8))[0].get().tolist() == normal(5, 8).tolist()
    )
    with pytest.raises(ValueError, match="kmeans: k must be at most the 2 rows of x"):
        on_device(ops.kmeans, normal(2, 8), 5)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", np.zeros(9, float32), ValueError),
        ("x", np.zeros((9, 8), np.int8), TypeError),
        ("k", 0, ValueError),
        ("k", 2.0, TypeError),
        ("iterations", -1, ValueError),
        ("metric", "dot", ValueError),
        ("init", np.zeros((3, 8), float32), ValueError),
        ("init", np.zeros((2, 7), float32), ValueError),
        ("seed", -1, ValueError),
    ],
)
def test_a_wrong_argument_is_named(name, value, error):
    with pytest.raises(error, match=f"kmeans: {name} must"):
        on_device(ops.kmeans, **{"x": normal(9, 8), "k": 2, name: value})


@pytest.mark.sim
@pytest.mark.parametrize("rows", [MILLION, 10 * MILLION])
@pytest.mark.parametrize("precision", ["high", "highest"])
def test_memory_is_linear_and_a_round_takes_one_gemm(rows, precision):
    trace, _ = unexecuted(ops.kmeans, float32, (rows, 128), k=4096, iterations=2, precision=precision)
    assert trace.peak_bytes <= 160 * MIB + 36 * rows
    assert gemms_worth(trace, rows, 4096, 128) == (3 if precision == "highest" else 0)
