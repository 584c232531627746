"""The searches and k-means on sharded rows, against the references on all of them."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

import cupyops.torch as layer
from cupyops._runtime import tuning
from tests import accuracy
from tests.ranks import DEVICE, NCCL, on_ranks, prepared
from tests.search.cases import in_float64, integers, normal
from tests.selection import full
from tests.table import search

SPLITS = [((9, 0, 5), (40, 50, 0)), ((0, 20, 1), (0, 2, 88))]  # each rank's queries, and its rows


class Shares:
    def __init__(self, queries, rows):
        ranks, rank = dist.get_world_size(), dist.get_rank()
        end = None if rank == ranks - 1 else rank + 1  # the last rank also takes the shares of absent ones
        self.queries, self.rows = sum(queries), sum(rows)
        self.own_queries, self.own_rows = (slice(sum(x[:rank]), sum(x[:end])) for x in (queries, rows))

    def call(self, function, of_queries, of_rows, **options):
        """On this rank's part of each array."""
        arrays = {name: x[self.own_queries] for name, x in of_queries.items()}
        arrays |= {name: x[self.own_rows] for name, x in of_rows.items()}
        tensors = {name: torch.as_tensor(x, device=DEVICE) for name, x in arrays.items()}
        results = function(**tensors, **options, group=dist.group.WORLD)
        return [x.cpu().numpy() for x in (results if isinstance(results, tuple) else [results])]


def with_copies(shares):
    """Copies of a row lie on several ranks."""
    return normal(shares.queries, 72), normal(30, 72, seed=1)[integers(shares.rows, 30)]


def check_topk(shares, function, query, corpus, of_queries=None, of_rows=None, **options):
    of_queries, of_rows = of_queries or {}, of_rows or {}
    scores, indices = shares.call(
        function, {"query": query} | of_queries, {"corpus": corpus} | of_rows, **options
    )
    expected = in_float64(search.topk, query, corpus, **of_queries, **of_rows, **options)
    search.check_topk(scores, expected[0][shares.own_queries])
    accuracy.exact(indices, expected[1][shares.own_queries])


def top_k(shares, mode):
    query, corpus = with_copies(shares)
    function = prepared(layer.topk_similarity, mode)
    lists = integers(30 * shares.queries, shares.rows + 20).reshape(-1, 30) - 10
    filters = {
        "exclude": lists,
        "query_ids": integers(shares.queries, 5),
        "max_score": np.full(shares.queries, 0.125, "f"),
    }
    of_rows = {"corpus_ids": integers(shares.rows, 5), "corpus_mask": integers(shares.rows, 4, seed=1) > 0}
    check_topk(shares, function, query, corpus, filters, of_rows, match="other", min_score=0.0, k=20)
    if mode == "eager":
        check_topk(shares, function, query, corpus, k=100, largest=False)
        check_topk(shares, function, query, corpus, {"candidates": lists.astype(np.int16)})
        # Only one rank has a bound and a list, and the others' results are as without.
        more = {
            "max_score": 0.0,
            "exclude": torch.zeros_like(torch.as_tensor(lists[shares.own_queries], device=DEVICE)),
        }
        _, indices = shares.call(
            function, {"query": query}, {"corpus": corpus}, **more if dist.get_rank() == 1 else {}
        )
        same = {"max_score": 0.0, "exclude": np.zeros_like(lists)} if dist.get_rank() == 1 else {}
        accuracy.exact(indices, in_float64(search.topk, query, corpus, **same)[1][shares.own_queries])


def ranks_of_answers(shares, mode):
    query, key = with_copies(shares)
    key[3] = np.nan
    function = prepared(layer.positive_rank, mode)
    lists = integers(3 * shares.queries, shares.rows + 20).reshape(-1, 3) - 10
    lists[0] = 3
    for targets in (lists, lists[:, 0]) if mode == "eager" else (lists,):
        for ties in ("index", "best") if mode == "eager" else ("index",):
            (got,) = shares.call(function, {"query": query, "targets": targets}, {"key": key}, ties=ties)
            accuracy.exact(
                got, in_float64(search.rank, query, key, targets=targets, ties=ties)[shares.own_queries]
            )


def default_targets():
    shares = Shares((4, 2, 0), (6, 9, 3))
    query, key = with_copies(shares)
    (got,) = shares.call(layer.positive_rank, {"query": query}, {"key": key})
    accuracy.exact(
        got, in_float64(search.rank, query, key, targets=np.array([0, 1, 2, 3, 6, 7]))[shares.own_queries]
    )


def codes(shares):
    for metric, dtype in (("hamming", np.uint8), ("dot", np.int8)):
        query, key = ((40 * x[:, :16]).astype(int).astype(dtype) for x in with_copies(shares))
        check_topk(shares, layer.topk_similarity, query, key, metric=metric)
        options = {"metric": metric, "ties": "index"}
        targets = integers(shares.queries, shares.rows)
        (got,) = shares.call(
            layer.positive_rank, {"query": query, "targets": targets}, {"key": key}, **options
        )
        accuracy.exact(got, search.rank(query, key, targets, **options)[shares.own_queries])


def k_means(shares, mode):
    x = normal(shares.rows, 8)
    function = prepared(layer.kmeans, mode)
    for metric in ("euclidean", "cosine") if mode == "eager" else ("cosine",):
        options = {"k": 5, "metric": metric, "seed": 3}
        drawn = layer.kmeans(torch.as_tensor(x, device=DEVICE), iterations=0, **options)[0].cpu().numpy()
        expected = in_float64(search.kmeans, x, drawn, iterations=7, metric=metric)
        given = {"init": torch.as_tensor(drawn * (1 - 2 * dist.get_rank()), device=DEVICE)}
        for start in ({}, given):
            centroids, labels = shares.call(function, {}, {"x": x}, iterations=7, **options, **start)
            accuracy.normwise(centroids, expected[0])
            accuracy.exact(labels, expected[1][shares.own_rows])
    return centroids


def findings(rank, mode):
    with tuning.override(search_travel_bytes=20_000):
        for check in (top_k, ranks_of_answers, k_means):
            for split in SPLITS:
                check(Shares(*split), "eager")
            centroids = check(Shares(*SPLITS[0]), mode)
        default_targets()
        codes(Shares(*SPLITS[0]))
    with tuning.override(search_travel_bytes=1):
        ranks_of_answers(Shares(*SPLITS[0]), "eager")
    with tuning.override(search_window_bytes=1):  # a round's queries then take several chunks
        ranks_of_answers(Shares(*SPLITS[0]), "eager")
    return torch.as_tensor(centroids)


@pytest.mark.parametrize(
    ("ranks", "mode", "backend"),
    [
        (3, "eager", "gloo"),
        pytest.param(3, "aot_eager", "gloo", marks=pytest.mark.extended),
        full(2, "inductor", "gloo"),
        pytest.param(2, "aot_eager", "nccl", marks=NCCL.marks),
    ],
)
def test_each_rank_has_its_part_of_one_processs_results(ranks, mode, backend, tmp_path):
    first, *others = on_ranks(findings, ranks, tmp_path, mode, backend=backend)
    assert all(torch.equal(first, centroids) for centroids in others)
