"""The splits of a top-k share thresholds from a sample: any order of rows, and how seldom a row passes."""

import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests.counting import is_fused, kernel_names
from tests.search.cases import card, integers, normal, on, on_device, planned, verify_topk
from tests.selection import full
from tests.support import bfloat16, float32, widened

pytestmark = pytest.mark.sim

MILLION, ROWS = 10**6, 3000
TILE = 8, 64  # the queries and the rows whose scores take the selector's branch together
each_path = pytest.mark.parametrize(
    ("dtype", "path"),
    [
        (bfloat16, "cramped_stream"),
        (bfloat16, "cramped_tiles"),
        full(float32, "cramped_stream"),
        full(bfloat16, "cramped_wide_tiles"),
    ],
    ids=str,
)


def verify_sampled(path, query, corpus, **options):
    """Some sweep must have started from merged lists."""
    with card(multiprocessors=3), on(path), cupysim.trace() as trace:
        results = verify_topk(query, corpus, **options)
    names = kernel_names(trace)
    assert any(name.endswith(("Select", "Filtered")) for name in names[names.index("merge_lists") :])
    return results


@pytest.mark.parametrize("order", ["rising", "falling", "sample_best", "sample_worst", "sample_nan"])
@each_path
def test_any_order_of_scores(dtype, path, order):
    query, corpus = normal(3, 72, dtype), normal(ROWS, 72, dtype)
    if order in ("rising", "falling"):
        corpus = corpus[np.argsort(widened(corpus) @ widened(query[0]) * (1 if order == "rising" else -1))]
    else:
        corpus[: ROWS // 2] *= dtype.type({"sample_best": 8, "sample_worst": 1 / 8}.get(order, np.nan))
    verify_sampled(path, query, corpus, metric="dot")


@each_path
def test_ties_between_the_sample_and_the_rest_go_to_the_lower_index(dtype, path):
    query, few = normal(3, 72, dtype), normal(400, 72, dtype)
    verify_sampled(path, query, few[integers(ROWS, 400)], k=30)
    _, indices = verify_sampled(path, query, few[:1].repeat(ROWS, 0))
    assert (indices == np.arange(10)).all()


@pytest.mark.parametrize("match", ["other", "same"])
@each_path
def test_rows_that_the_ids_leave_out_set_no_threshold(dtype, path, match):
    """The first half of the corpus has the best scores, and the id 0."""
    query, corpus = normal(4, 72, dtype), normal(ROWS, 72, dtype)
    corpus[: ROWS // 2] *= dtype.type(8)
    ids = np.where(np.arange(ROWS) < ROWS // 2, 0, 1 + integers(ROWS, 2))
    verify_sampled(path, query, corpus, metric="dot", query_ids=np.arange(4), corpus_ids=ids, match=match)


@each_path
def test_block_order_does_not_change_a_bit(dtype, path):
    query, corpus = normal(9, 72, dtype), normal(ROWS, 72, dtype)
    seen = set()
    for order in ("forward", "reverse"):
        with cupysim.block_order(order):
            seen.add(tuple(x.tobytes() for x in verify_sampled(path, query, corpus)))
    assert len(seen) == 1


def replayed_slow_tiles(launches, scores):
    """The tiles in which a score passes its threshold, if each pruning leaves the lowest bar that it may."""
    slow = 0
    seen = 0
    bars = lists = None
    for launch in launches:
        if "merge_lists" in launch.kernel.expression and launch.grid[1] == 1:  # of all the splits
            kept = int(launch.params["lists"]["kept"])
            bars[:] = -np.partition(-scores[:, :seen], kept)[:, kept]
            lists = [[np.empty(0)] * len(scores) for _ in bars]
        if "Select" not in launch.kernel.expression:
            continue
        sweep, per_split = launch.params["consumer"], int(launch.params["shape"]["per_split"])
        kept, capacity = sweep["lists"].tolist()
        most = kept + kept // 4
        if sweep["fresh"]:
            bars = np.full((launch.grid[1], len(scores)), -np.inf)
            lists = [[np.empty(0)] * len(scores) for _ in bars]
        first, seen = seen, seen + int(sweep["rows"])
        for split, (bar, own) in enumerate(zip(bars, lists, strict=True)):
            start = first + split * per_split
            for column in range(start, min(start + per_split, seen), TILE[1]):
                tile = scores[:, column : column + TILE[1]]
                (passing,) = np.nonzero(tile.max(1) > bar)
                slow += len(passing) > 0
                for q in passing:
                    own[q] = np.append(own[q], tile[q][tile[q] > bar[q]])
                    if len(own[q]) > capacity - TILE[1]:
                        bar[q], *best = np.sort(own[q])[-most - 1 :]
                        own[q] = np.array(best)
    assert seen == scores.shape[1]
    return slow


@pytest.mark.parametrize(
    ("dtype", "width", "multiprocessors"),
    [
        (bfloat16, 128, 132),
        (bfloat16, 768, 132),
        (float32, 768, 132),
        (bfloat16, 128, 108),
        full(bfloat16, 128, 128),
        full(bfloat16, 768, 108),
        full(bfloat16, 768, 170),
        full(bfloat16, 128, 170),
    ],
    ids=str,
)
def test_under_15_percent_of_the_tiles_take_the_slow_branch_in_a_replay(dtype, width, multiprocessors):
    """At the splits and the samples of the plan for 4096 queries."""
    with card(multiprocessors=multiprocessors), on("tiles"):
        launches = planned(ops.topk_similarity, dtype, (4096, width), (MILLION, width), precision="high")
    scores = np.random.default_rng(0).standard_normal((TILE[0], MILLION))
    share = replayed_slow_tiles(launches, scores) / (MILLION / TILE[1])
    assert share < 0.15


@pytest.mark.full
def test_under_15_percent_of_the_tiles_write_a_candidate():
    """The kernels themselves, on one tile's queries. Each slow branch writes at least 8 bytes."""

    def sweeps(queries):
        launches = planned(ops.topk_similarity, bfloat16, (queries, 64), (MILLION, 64))
        fused = (each for each in launches if "Select" in each.kernel.expression)
        return [(each.grid[1], int(each.params["consumer"]["rows"])) for each in fused]

    with card(), on("tiles"):
        real = sweeps(4096)
    corpus = np.random.default_rng(0).standard_normal((MILLION, 64), np.float32).astype(bfloat16)
    with card(multiprocessors=4), on("tiles"):
        assert sweeps(TILE[0]) == real
        with cupysim.trace() as trace:
            on_device(ops.topk_similarity, normal(TILE[0], 64, bfloat16), corpus)
    written = (launch.bytes_written for launch in filter(is_fused, trace.launches))
    slow = sum(min(rows / TILE[1], each / 8) for (_, rows), each in zip(real, written, strict=True))
    assert slow < 0.15 * MILLION / TILE[1]
