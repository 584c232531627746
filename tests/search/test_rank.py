"""positive_rank against a count over float64 scores."""

import numpy as np
import pytest

import cupyops as ops
from tests.search.cases import (
    both_paths,
    cramped_paths,
    each_type_and_path,
    few_queries,
    in_float64,
    integers,
    normal,
    on,
    on_device,
    verify_ranks,
)
from tests.support import INTEGERS, host, laid_out
from tests.table.search import all_scores

pytestmark = pytest.mark.each_mainloop

each_metric = pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean"])


@each_metric
@each_type_and_path()
def test_ragged_sizes(dtype, path, metric):
    query, key = normal(37, 67, dtype), normal(1301, 67, dtype)
    with on(path):
        verify_ranks(query, key, metric=metric, targets=integers(37, 1301))


@cramped_paths
def test_each_chunk_of_queries_has_its_own_default_targets(dtype, path):
    with on(path, search_window_bytes=10_000):
        verify_ranks(normal(150, 67, dtype), normal(300, 67, dtype))


@each_metric
@each_type_and_path()
def test_a_copy_of_the_positive_never_counts(dtype, path, metric):
    key = normal(20, 67, dtype)
    key[:, 0] = 0
    key = key[integers(900, 20)]
    key[::2, 0] = -0.0
    with on(path):
        verify_ranks(normal(37, 67, dtype), key, metric=metric)


@few_queries
def test_rows_with_the_positives_items_in_another_order_or_sign_count(path):
    key = np.array([[1, 2, -3, -4], [2, 1, -3, -4], [1, 2, 3, 4], [1, 2, -4, -3]], np.float32)
    with on(path):
        assert verify_ranks(np.array([[2, 1, 1, 2]], np.float32), key, metric="dot").tolist() == [3]


@pytest.mark.parametrize("metric", ["dot", "euclidean"])
@both_paths
def test_a_tie_does_not_count(dtype, path, metric):
    query, key = ((integers(72 * n, 3).reshape(n, 72) - 1).astype(dtype) for n in (20, 300))
    with on(path):
        verify_ranks(query, key, metric=metric)


@each_metric
def test_high_precision_is_right_but_for_scores_within_its_rounding(metric):
    query, key = normal(37, 67) * np.float32(1e6), normal(600, 67) * np.float32(1e6)
    key[300:337] = key[:37]
    ranks = host(on_device(ops.positive_rank, query, key, metric=metric, precision="high"))
    scores = in_float64(all_scores, query, key, metric=metric)
    gaps = scores - scores.diagonal()[:, None]
    band = 1.5e-3 * scores.std(1, keepdims=True)
    assert ((gaps > band).sum(1) <= ranks).all() and (ranks <= ((gaps > -band) & (gaps != 0)).sum(1)).all()


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_a_bad_target_gives_the_number_of_keys(dtype):
    info = np.iinfo(dtype)
    targets = np.array([0, 49, 50, info.max, info.min or info.max - 1], dtype)
    assert verify_ranks(normal(5, 8), normal(50, 8), targets=targets)[2:].tolist() == [50] * 3


def test_strided_targets():
    query, key, targets = normal(9, 8), normal(50, 8), integers(9, 50)
    ranks = on_device(ops.positive_rank, query, key, targets=laid_out(targets, "strided"))
    np.testing.assert_array_equal(host(ranks), verify_ranks(query, key, targets=targets))


@each_metric
@both_paths
def test_nan(dtype, path, metric):
    query, key = normal(4, 72, dtype), normal(300, 72, dtype)
    query[1, 5] = key[2, 0] = key[100:, 71] = np.nan
    with on(path):
        ranks = verify_ranks(query, key, metric=metric)
    assert ranks[1] == ranks[2] == 300 and max(ranks[0], ranks[3]) < 99


def test_no_queries_no_keys_and_no_width():
    assert verify_ranks(normal(0, 8), normal(5, 8)).shape == (0,)
    assert verify_ranks(normal(2, 8), normal(0, 8), targets=np.array([0, 1])).tolist() == [0, 0]
    assert verify_ranks(normal(2, 0), normal(5, 0)).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"key": normal(2, 8)}, ValueError, "key must have at least the 3 rows of query, unless targets"),
        ({"targets": integers(4, 2)}, ValueError, r"targets must have shape \(3,\)"),
        ({"targets": np.zeros(3)}, TypeError, "targets must be an integer type"),
        ({"metric": None}, ValueError, "metric must be one of"),
    ],
)
def test_mistakes_are_named(changes, error, words):
    with pytest.raises(error, match=f"^positive_rank: {words}"):
        on_device(ops.positive_rank, **{"query": normal(3, 8), "key": normal(5, 8)} | changes)
