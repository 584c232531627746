"""topk_similarity against a stable sort of float64 scores."""

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests.search.cases import (
    both_paths,
    cramped_paths,
    each_type_and_path,
    few_queries,
    integers,
    normal,
    on,
    on_device,
    verify_topk,
)
from tests.support import INTEGERS, LAYOUTS, bfloat16, float16, float32, float64, host, laid_out, rounded

pytestmark = pytest.mark.each_mainloop

each_metric = pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean"])


@each_metric
@each_type_and_path()
def test_ragged_sizes(dtype, path, metric):
    query, corpus = normal(37, 67, dtype), normal(1301, 67, dtype)
    with on(path):
        verify_topk(query, corpus, metric=metric)
        verify_topk(query, corpus, k=1, metric=metric, largest=False)


@pytest.mark.parametrize(
    "width", [1, 8, 64, *(pytest.param(n, marks=pytest.mark.full) for n in (136, 256)), 300]
)
def test_any_width(width):
    with on("tiles"):
        verify_topk(normal(5, width, bfloat16), normal(300, width, bfloat16), metric="dot")


@cramped_paths
def test_many_queries_take_turns(dtype, path):
    with on(path):
        verify_topk(normal(150, 72, dtype), normal(700, 72, dtype), k=3)


@pytest.mark.parametrize("k", [200, 1024])
@both_paths
def test_large_k(dtype, path, k):
    with on(path):
        verify_topk(normal(2, 72, dtype), normal(5 * k, 72, dtype), k=k)


@both_paths
def test_few_queries_split_the_corpus(dtype, path):
    query, corpus = normal(2, 72, dtype), normal(6000, 72, dtype)
    corpus[[300, 2900, 5999]] = corpus[4100] = query[0]
    with on(path, search_split_cost_in_lists=1, search_list_room=0):
        _, indices = verify_topk(query, corpus, k=20)
    assert indices[0, :4].tolist() == [300, 2900, 4100, 5999]


@pytest.mark.parametrize("largest", [True, False])
@cramped_paths
def test_a_sorted_corpus_in_which_every_row_passes_or_none(dtype, path, largest):
    query, corpus = normal(1, 72, dtype), normal(1500, 72, dtype)
    corpus = corpus[np.argsort(rounded(corpus, float64) @ rounded(query[0], float64))]
    with on(path):
        verify_topk(query, corpus, metric="dot", largest=largest)


@pytest.mark.parametrize("metric", ["dot", "euclidean"])
@each_type_and_path()
def test_ties_go_to_the_lower_index(dtype, path, metric):
    """Small integers, whose scores are exact and take few values."""
    query, corpus = (np.zeros((n, 67), dtype) for n in (5, 2100))
    query[:, :3], corpus[:, :3] = (integers(3 * n, 3).reshape(n, 3) - 1 for n in (5, 2100))
    with on(path):
        verify_topk(query, corpus, k=30, metric=metric)
        verify_topk(query, corpus, k=30, metric=metric, largest=False)


@each_type_and_path()
def test_copies_come_in_order(dtype, path):
    """Though a GEMM may give them different products."""
    query, corpus = normal(9, 67, dtype), normal(40, 67, dtype)
    with on(path):
        verify_topk(query, corpus[integers(1203, 40)], k=5)
        verify_topk(query, corpus[integers(2403, 4)], k=50, metric="euclidean")
        verify_topk(query, corpus[:1].repeat(700, 0), k=5, metric="dot")


@cramped_paths
def test_a_list_has_room_for_the_best_and_the_earliest_of_near_ties(dtype, path):
    """The scores rise by one ulp every 600 rows, so a pruning keeps two sets of k rows."""
    query, corpus = np.zeros((1, 72), dtype), np.zeros((2400, 72), dtype)
    query[0, :2], corpus[:, 0], corpus[:, 1] = 1, 1, np.arange(2400) // 600 * 2.0**-23
    with on(path, search_split_cost_in_lists=1000):
        _, indices = on_device(ops.topk_similarity, query, corpus, k=400, metric="dot")
    assert host(indices)[0].tolist() == list(range(1800, 2200))


@pytest.mark.parametrize("given", [["query_ids"], ["corpus_ids"], ["query_ids", "corpus_ids"]], ids=str)
def test_ids_without_match_are_ignored_with_a_warning(given):
    rows = normal(6, 8)
    with on("blocks"), pytest.warns(UserWarning, match="topk_similarity: the ids are ignored"):
        _, indices = on_device(ops.topk_similarity, rows, rows, k=1, **dict.fromkeys(given, np.arange(6)))
    assert host(indices).ravel().tolist() == list(range(6))


@pytest.mark.parametrize("match", ["other", "same"])
@cramped_paths
def test_ids(dtype, path, match):
    ids = {"query_ids": integers(37, 4), "corpus_ids": integers(900, 3) + (integers(900, 2, seed=1) << 32)}
    with on(path):
        _, indices = verify_topk(normal(37, 72, dtype), normal(900, 72, dtype), match=match, **ids)
    assert (indices == -1).any() == (match == "same")  # no row has the id 3


@few_queries
def test_ids_of_any_integer_type_and_stride(path):
    query, corpus, ids = normal(6, 8), normal(50, 8), integers(50, 3)
    _, expected = verify_topk(query, corpus, match="same", query_ids=ids[:6], corpus_ids=ids)
    for dtype in INTEGERS:
        given = {"query_ids": ids[:6], "corpus_ids": laid_out(ids.astype(dtype), "reversed")}
        with on(path):
            _, indices = on_device(ops.topk_similarity, query, corpus, match="same", **given)
        np.testing.assert_array_equal(host(indices), expected)


@pytest.mark.parametrize("largest", [True, False])
@both_paths
def test_places_that_nothing_fills(dtype, path, largest):
    with on(path):
        for queries, rows in ((3, 4), (3, 0), (0, 4), (0, 0)):
            query, corpus = normal(queries, 72, dtype), normal(rows, 72, dtype, seed=1)
            scores, indices = verify_topk(query, corpus, k=7, largest=largest)
            assert (indices[:, rows:] == -1).all()
            assert (scores[:, rows:] == (-np.inf if largest else np.inf)).all()


def test_rows_of_no_width_all_tie():
    scores, indices = verify_topk(normal(2, 0), normal(5, 0), k=3)
    assert (scores.tolist(), indices.tolist()) == ([[0, 0, 0]] * 2, [[0, 1, 2]] * 2)


@each_metric
@both_paths
def test_nan_is_never_chosen(dtype, path, metric):
    query, corpus = normal(4, 72, dtype), normal(300, 72, dtype)
    query[1, 5] = corpus[3:290, 70] = np.nan
    query[2] = corpus[1] = 0
    with on(path):
        _, indices = verify_topk(query, corpus, k=15, metric=metric)
    assert (indices >= 0).sum(1).tolist() == [13, 0, 13, 13]


@each_metric
@pytest.mark.parametrize("precision", ["highest", "high"])
@few_queries
def test_a_row_whose_squared_norm_overflows_counts_as_nan(path, precision, metric):
    query, corpus = normal(3, 72), normal(30, 72)
    query[0, 0], corpus[2:12, 3], corpus[12:, 4] = 1e20, 1e20, np.inf
    with on(path):
        _, indices = on_device(ops.topk_similarity, query, corpus, 3, metric=metric, precision=precision)
    assert np.sort(host(indices)).tolist() == [[-1, -1, -1], [-1, 0, 1], [-1, 0, 1]]


def test_distances_come_from_differences():
    """Squared norms of 7e5 round by more than these squared distances."""
    corpus = normal(200, 72) + 100
    query = corpus[:8] + normal(8, 72) * np.float32(1e-3)
    query[0] = corpus[0]
    scores, indices = map(host, on_device(ops.topk_similarity, query, corpus, 1, metric="euclidean"))
    assert indices[:, 0].tolist() == list(range(8))
    np.testing.assert_allclose(-scores[:, 0], np.linalg.norm(query - corpus[:8], axis=1), rtol=1e-6)


@each_metric
@pytest.mark.parametrize("path", ["cramped_tiles", pytest.param("cramped_blocks", marks=pytest.mark.full)])
def test_high_precision_gives_the_results_of_the_unrounded_rows(path, metric):
    query, corpus = normal(37, 67), normal(1301, 67)
    corpus[1::2] = corpus[:-1:2] + normal(650, 67) * np.float32(1e-4)  # float16 cannot tell these apart
    with on(path):
        verify_topk(query, corpus, k=5, metric=metric, precision="high")


@pytest.mark.parametrize("size", [1e-12, 1e12])
@pytest.mark.parametrize("metric", ["dot", "euclidean"])
def test_high_precision_takes_rows_beyond_the_range_of_float16(metric, size):
    query, corpus = normal(5, 72) * np.float32(size), normal(300, 72) * np.float32(size)
    with on("tiles"):
        found = [
            host(on_device(ops.topk_similarity, query, corpus, metric=metric, precision=precision)[1])
            for precision in ("highest", "high")
        ]
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize(
    ("first", "second", "precision"),
    [
        (float32, bfloat16, "highest"),
        (float16, float32, "high"),
        pytest.param(float16, bfloat16, "highest", marks=pytest.mark.full),
        pytest.param(float64, float16, "high", marks=pytest.mark.full),
    ],
    ids=str,
)
def test_mixed_types(first, second, precision):
    with on("tiles"):
        scores, _ = verify_topk(normal(5, 72, first), normal(300, 72, second), precision=precision)
    assert scores.dtype == (float64 if first == float64 else float32)


@cramped_paths
def test_every_layout_and_a_broadcast_corpus(dtype, path):
    query, corpus = normal(5, 72, dtype), normal(700, 72, dtype)
    with on(path):
        expected = verify_topk(query, corpus)
        for layout in LAYOUTS:
            found = ops.topk_similarity(laid_out(query, layout), laid_out(corpus, layout))
            np.testing.assert_array_equal([*map(host, found)], expected)
        repeated = cupy.broadcast_to(cupy.asarray(corpus[:1]), corpus.shape)
        assert (host(on_device(ops.topk_similarity, query, repeated)[1]) == np.arange(10)).all()


@pytest.mark.sim
@cramped_paths
def test_block_order_does_not_change_a_bit(dtype, path):
    query, corpus, seen = normal(37, 72, dtype), normal(1301, 72, dtype), set()
    for order in ("forward", "reverse"):
        with cupysim.block_order(order), on(path, separate_temporaries=False):
            seen.add(tuple(x.tobytes() for x in verify_topk(query, corpus)))
    assert len(seen) == 1


@pytest.mark.sim
@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"k": 0}, ValueError, r"k must be in \[1, 1024\], got 0"),
        ({"k": 1025}, ValueError, r"k must be in \[1, 1024\], got 1025"),
        ({"k": 2.0}, TypeError, "k must be an integer"),
        ({"metric": "l2"}, ValueError, "metric must be one of 'cosine', 'dot', 'euclidean'"),
        ({"match": "other"}, ValueError, "query_ids must be given if match is 'other'"),
        ({"match": "same", "query_ids": integers(3, 2)}, ValueError, "corpus_ids must be given"),
        ({"corpus_ids": integers(3, 2)}, ValueError, r"corpus_ids must have shape \(5,\)"),
        ({"query_ids": np.zeros(3)}, TypeError, "query_ids must be an integer type"),
        ({"query": np.zeros(8)}, ValueError, "query must have two axes"),
        ({"corpus": normal(5, 9)}, ValueError, "corpus must have width 8 like query, got 9"),
        ({"largest": 1}, TypeError, "largest must be True or False"),
    ],
)
def test_mistakes_are_named_before_any_launch(changes, error, words):
    arguments = on_device(dict, **{"query": normal(3, 8), "corpus": normal(5, 8)} | changes)
    with cupysim.trace() as trace, pytest.raises(error, match=f"^topk_similarity: {words}"):
        ops.topk_similarity(**arguments)
    assert not trace.launches


def test_k_may_be_a_numpy_integer():
    assert verify_topk(normal(3, 8), normal(5, 8), k=np.int32(2))[0].shape == (3, 2)
