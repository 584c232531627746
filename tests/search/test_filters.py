"""topk_similarity's bounds, exclusions, mask, candidates and order of ids."""

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests.counting import is_fused
from tests.search.cases import in_float64, integers, normal, on, on_device, verify_topk
from tests.search.test_resources import MIB, MILLION, unexecuted
from tests.selection import full
from tests.support import bfloat16, float16, float32, float64, host, laid_out
from tests.table import search

pytestmark = pytest.mark.each_mainloop

WIDTH = 72
each_path = pytest.mark.parametrize(
    ("dtype", "path"),
    [
        (bfloat16, "cramped_tiles"),
        (bfloat16, "cramped_wide_tiles"),
        (float32, "cramped_blocks"),
        (float32, "cramped_stream"),
        full(float16, "tiles"),
        full(float64, "blocks"),
        full(bfloat16, "stream"),
    ],
    ids=str,
)
each_metric = pytest.mark.parametrize("metric", ["cosine", "dot", full("euclidean")])


def inputs(dtype, path, rows=900):
    return normal(13 if "stream" in path else 150, WIDTH, dtype), normal(rows, WIDTH, dtype, 1)


def between_places(query, corpus, metric, place):
    """For each query, a score in the widest gap near that place of its order, which no rounding reaches."""
    scores = -np.sort(-in_float64(search.all_scores, query, corpus, metric=metric))[:, place : place + 9]
    widest = np.argmin(np.diff(scores), axis=1)[:, None]
    return (np.take_along_axis(scores, widest, 1) + np.take_along_axis(scores, widest + 1, 1))[:, 0] / 2


@each_path
@each_metric
@pytest.mark.parametrize("largest", [True, False])
def test_bounds(dtype, path, metric, largest):
    query, corpus = inputs(dtype, path)
    most, least = (between_places(query, corpus, metric, place) for place in (100, 115))
    scores = np.sort(in_float64(search.all_scores, query, corpus, metric=metric), axis=None)[-500:-400]
    for_all = scores[np.argmax(np.diff(scores)) :][:2].mean()
    with on(path):
        verify_topk(query, corpus, k=5, metric=metric, largest=largest, max_score=most)
        _, indices = verify_topk(
            query, corpus, k=30, metric=metric, largest=largest, min_score=least, max_score=most
        )
        verify_topk(query, corpus, k=5, metric=metric, largest=largest, min_score=float(for_all))
    assert (indices[:, 0] >= 0).all() and (indices[:, -1] == -1).all()


@pytest.mark.parametrize(
    ("path", "precision"), [("tiles", "high"), ("blocks", "highest"), ("stream", "highest")]
)
@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean"])
def test_a_crowd_just_above_the_ceiling_leaves_no_query_short(path, precision, metric):
    """The products cannot tell the crowd from the ceiling, and the exact scores drop all of it."""
    query, corpus = (37 * x for x in inputs(float32, "stream"))
    crowd = query[0] + corpus[0]
    corpus[100:400] = crowd
    with on(path):
        options = {"metric": metric, "precision": precision}
        scores, _ = on_device(ops.topk_similarity, query[:1], crowd[None], k=1, **options)
        at = scores.get()[0, 0]
        below = np.nextafter(at, np.float32(-np.inf))
        scores, indices = map(host, on_device(ops.topk_similarity, query, corpus, max_score=below, **options))
        assert (indices >= 0).all() and (scores <= below).all()
        assert not (corpus[indices[0]] == crowd).all(1).any()
        # The ends are included.
        scores, indices = map(
            host, on_device(ops.topk_similarity, query, corpus, min_score=at, max_score=at, **options)
        )
    assert indices[0].tolist() == list(range(100, 110)) and (scores[0] == at).all()


@each_path
@pytest.mark.parametrize("count", [1, 37, 1024])
def test_exclusions(dtype, path, count):
    query, corpus = inputs(dtype, path)
    best = in_float64(search.topk, query, corpus, k=min(count, 300))[1]
    padding = np.resize([-1, 900, 2**40, -(2**32), int(best[0, 0])], (len(query), count - best.shape[1]))
    exclude = np.random.default_rng(0).permuted(np.hstack([best, padding]), axis=1)
    with on(path):
        verify_topk(query, corpus, exclude=exclude)


@each_path
@pytest.mark.parametrize("share", [0, 0.005, 0.5])
def test_a_mask(dtype, path, share):
    query, corpus = inputs(dtype, path)
    with on(path):
        verify_topk(query, corpus, corpus_mask=np.random.default_rng(0).random(len(corpus)) < share)


@each_path
@pytest.mark.parametrize("match", ["same", "earlier"])
@pytest.mark.parametrize("order", ["rising", "falling", "random"])
def test_ids_in_any_order(dtype, path, match, order):
    query, corpus = inputs(dtype, path, rows=1500)
    arranged = {"rising": np.sort, "falling": lambda ids: np.sort(ids)[::-1], "random": lambda ids: ids}[
        order
    ]
    query_ids, corpus_ids = (arranged(integers(len(x), 40) - 20) << 58 for x in (query, corpus))
    with on(path):
        verify_topk(query, corpus, query_ids=query_ids, corpus_ids=corpus_ids, match=match)


def test_unsigned_ids_are_ordered_as_signed_ones():
    rows = np.eye(2, dtype=float32)
    ids = np.array([2**63, 0], np.uint64)
    _, indices = on_device(ops.topk_similarity, rows, rows, 1, query_ids=ids, corpus_ids=ids, match="earlier")
    assert indices.tolist() == [[-1], [0]]


def test_the_nearest_earlier_row_de_duplicates():
    rows = normal(300, WIDTH, bfloat16)[integers(700, 300)]
    ids = np.arange(700)
    scores, _ = on_device(ops.topk_similarity, rows, rows, 1, query_ids=ids, corpus_ids=ids, match="earlier")
    first_of_each = np.unique(rows.astype(float32), axis=0, return_index=True)[1]
    assert np.flatnonzero(scores.get()[:, 0] < 0.999).tolist() == sorted(first_of_each)


@pytest.mark.extended
@pytest.mark.sim
@pytest.mark.parametrize("path", ["tiles", "wide_tiles"])
@pytest.mark.parametrize(("match", "most"), [("same", 1 / 8), ("earlier", 9 / 16)])
def test_tiles_whose_ids_cannot_match_are_skipped(path, match, most):
    rows = normal(2048, 64, bfloat16)
    ids = np.arange(2048) // (256 if match == "same" else 1)
    with on(path), cupysim.trace() as trace:
        on_device(ops.topk_similarity, rows, rows, 1, query_ids=ids, corpus_ids=ids, match=match)
    # sm80's K loop takes three steps at least.
    padding = 3 if any("KLoopI" in each.name for each in trace.launches) else 1
    assert (
        0 < sum(each.flops for each in filter(is_fused, trace.launches)) <= most * padding * 2 * 2048**2 * 64
    )


def all_filters(query, corpus):
    return {
        "query_ids": integers(len(query), 9),
        "corpus_ids": integers(len(corpus), 9),
        "max_score": between_places(query, corpus, "cosine", 20),
        "min_score": 0.1,
        "exclude": in_float64(search.topk, query, corpus, k=60)[1][:, ::2],
        "corpus_mask": integers(len(corpus), 4) > 0,
    }


@each_path
@pytest.mark.parametrize("match", ["other", "earlier"])
def test_all_filters_together_in_any_layout(dtype, path, match):
    query, corpus = inputs(dtype, path)
    filters = all_filters(query, corpus)
    with on(path):
        expected = verify_topk(query, corpus, match=match, **filters)
        narrow = {name: x.astype(np.int16) if name == "exclude" else x for name, x in filters.items()}
        views = {name: laid_out(x, "strided") if np.ndim(x) else np.float64(x) for name, x in narrow.items()}
        got = on_device(ops.topk_similarity, query, corpus, match=match, **views)
    assert all((host(x) == y).all() for x, y in zip(got, expected, strict=True))


@pytest.mark.parametrize("dtype", [float32, full(bfloat16), full(float16), full(float64)], ids=str)
@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean"])
@pytest.mark.parametrize(
    ("count", "k"), [(0, 3), (1, 1), (7, 16), (16, 16), (100, 10), (4500, 10), (2049, 1024)]
)
def test_candidates_with_padding_and_repeats(dtype, metric, count, k):
    query, corpus = normal(2, WIDTH, dtype), normal(1200, WIDTH, dtype, 1)
    corpus[50:60] = corpus[50]
    corpus[7] = np.nan
    candidates = np.random.default_rng(count).integers(-100, 1300, (2, count))
    verify_topk(query, corpus, k=k, metric=metric, largest=metric != "dot", candidates=candidates)


@pytest.mark.parametrize("match", ["other", "same", "earlier"])
def test_candidates_take_the_other_filters_too(match):
    query, corpus = inputs(float32, "stream")
    candidates = np.random.default_rng(0).integers(0, 900, (13, 500)).astype(np.uint16)
    verify_topk(query, corpus, match=match, candidates=candidates, **all_filters(query, corpus))


@pytest.mark.parametrize(
    "filters",
    [
        {"min_score": 2},
        {"max_score": -np.inf},
        {"min_score": 0.5, "max_score": 0.1},
        {"max_score": np.full(13, np.nan, float32)},
        {"exclude": np.tile(np.arange(20), (13, 1))},
        {"candidates": np.full((13, 4), -1)},
    ],
    ids=lambda filters: " ".join(filters),
)
def test_a_filter_that_leaves_nothing_gives_empty_places(filters):
    scores, indices = on_device(ops.topk_similarity, *inputs(float32, "stream", rows=20), k=25, **filters)
    assert (scores == -np.inf).all() and (indices == -1).all()


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("min_score", np.zeros(5, float32), ValueError),
        ("max_score", np.zeros((13, 1), float32), ValueError),
        ("max_score", np.zeros(13, int), TypeError),
        ("max_score", float("nan"), ValueError),
        ("min_score", "high", TypeError),
        ("exclude", np.zeros(13, int), ValueError),
        ("exclude", np.zeros((13, 1025), int), ValueError),
        ("exclude", np.zeros((13, 2), float32), TypeError),
        ("corpus_mask", np.ones(19, bool), ValueError),
        ("corpus_mask", np.ones(20, float32), TypeError),
        ("candidates", np.zeros((12, 3), int), ValueError),
    ],
)
def test_a_wrong_filter_is_named(name, value, error):
    with pytest.raises(error, match=f"topk_similarity: {name} must"):
        on_device(ops.topk_similarity, *inputs(float32, "stream", rows=20), **{name: value})


@pytest.mark.sim
@pytest.mark.parametrize("scale", [1, 10])
def test_memory(scale):
    queries = 4096 * scale
    shapes = (queries, 768), (MILLION * scale, 768)
    with cupysim.trace(execute=False):
        lists = cupy.ndarray((queries, 1024), np.int64)
        filters = {"exclude": lists, "max_score": 0.9, "corpus_mask": cupy.ndarray(MILLION * scale, bool)}
    assert unexecuted(ops.topk_similarity, bfloat16, *shapes, **filters)[0].peak_bytes < 400 * MIB
    trace, results = unexecuted(ops.topk_similarity, bfloat16, *shapes, candidates=lists, **filters)
    assert len(trace.launches) == 1 and trace.peak_bytes == sum(x.nbytes for x in results)
