"""Searches and the losses built on them. References sort whole matrices of float64 scores."""

from dataclasses import replace

import numpy as np
import torch

import cupyops as ops
from tests import accuracy
from tests.table import rows
from tests.table.contrastive import few_ids, with_more_rows
from tests.table.record import Op, loss_type, normal, per_row


def all_scores(query, corpus, metric):
    if metric == "hamming":
        query, corpus = (np.unpackbits(x.astype(np.int64).astype(np.uint8), axis=1) for x in (query, corpus))
        return -(query[:, None] != corpus).sum(2).astype(np.float64)
    query, corpus = query.astype(np.float64), corpus.astype(np.float64)
    if metric == "euclidean":
        squares = np.array([((corpus - q) ** 2).sum(1) for q in query])
        return -np.sqrt(squares).reshape(len(query), len(corpus))
    if metric == "cosine":
        query, corpus = (
            x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-8) for x in (query, corpus)
        )
    # Not a GEMM, which may give equal rows different products.
    return np.array([(corpus * q).sum(1) for q in query]).reshape(len(query), len(corpus))


def is_listed(lists, rows):
    return (lists[:, :, None] == np.arange(rows)).any(1)


def topk(
    query,
    corpus,
    query_ids=None,
    corpus_ids=None,
    k=10,
    metric="cosine",
    match="all",
    largest=True,
    **filters,
):
    sign = 1 if largest else -1
    scores = all_scores(query, corpus, metric)
    least, most = (
        np.reshape(filters.get(*each), (-1, 1)) for each in (("min_score", -np.inf), ("max_score", np.inf))
    )
    wanted = (least <= scores) & (scores <= most) & filters.get("corpus_mask", True)
    if match != "all":
        compare = {"same": np.equal, "other": np.not_equal, "earlier": np.greater}[match]
        wanted &= compare(query_ids[:, None], corpus_ids)
    if "exclude" in filters:
        wanted &= ~is_listed(filters["exclude"], len(corpus))
    if "candidates" in filters:
        wanted &= is_listed(filters["candidates"], len(corpus))
    keys = np.where(wanted, sign * scores, np.nan)
    keys = np.pad(np.where(np.isnan(keys), -np.inf, keys), [(0, 0), (0, k)], constant_values=-np.inf)
    order = np.argsort(-keys, 1, kind="stable")[:, :k]
    best = np.take_along_axis(keys, order, 1)
    return sign * best, np.where(best == -np.inf, -1, order)


def rank(query, key, targets=None, metric="cosine", ties="best"):
    def of(scores, target):
        if not 0 <= target < len(key) or np.isnan(scores[target]):
            return len(key)
        return (scores > scores[target]).sum() + (ties == "index") * (scores[:target] == scores[target]).sum()

    targets = np.arange(len(query)) if targets is None else targets
    scores = all_scores(query, key, metric)
    ranks = [of(scores[place[0]], int(targets[place])) for place in np.ndindex(targets.shape)]
    return np.array(ranks, np.int64).reshape(targets.shape)


def kmeans(x, init, k=None, iterations=20, metric="euclidean"):
    def unit_rows(rows):
        return (
            rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-8)
            if metric == "cosine"
            else rows
        )

    def nearest(centroids):
        return np.where(np.isfinite(x).all(1), topk(x, centroids, k=1, metric=metric)[1][:, 0], -1)

    centroids = unit_rows(init).copy()
    for _ in range(iterations):
        labels = nearest(centroids)
        for label in np.unique(labels[labels >= 0]):
            centroids[label] = unit_rows(unit_rows(x[labels == label]).mean(0))
    return centroids, nearest(centroids)


def distances(u, v, metric):
    if metric == "cosine":
        return 1 - (unit(u) * unit(v)).sum(-1)
    return torch.linalg.vector_norm(u - v, dim=-1)


def unit(x):
    """A row no longer than eps has no gradient."""
    return rows.normalize(torch.where(x.norm(dim=-1, keepdim=True) <= 1e-8, x.detach(), x))


def extreme(z, allowed, metric, sign):
    """For each row, the first allowed row whose distance times `sign` is the greatest, or NaN."""
    with torch.no_grad():
        keys = torch.stack([sign * distances(row, z, metric) for row in z])
    return z[keys.masked_fill(~allowed, -torch.inf).argmax(1)]


def batch_hard(z, labels, margin=0.3, metric="euclidean", soft=False, reduction="mean"):
    if not len(z):
        return z.sum(1) if reduction == "none" else z.sum()
    negative = labels[:, None] != labels
    positive = ~negative & ~torch.eye(len(z), dtype=torch.bool)
    farthest, nearest = extreme(z, positive, metric, 1), extreme(z, negative, metric, -1)
    gaps = distances(z, farthest, metric) - distances(z, nearest, metric)
    counted = positive.any(1) & negative.any(1)
    terms = torch.where(
        counted, torch.logaddexp(gaps, 0 * gaps.detach()) if soft else (gaps + margin).relu(), 0
    )
    counts = {"sum": 1, "mean": counted.sum(), "mean_nonzero": (terms > 0).sum()}
    return terms if reduction == "none" else terms.sum() / max(counts[reduction], 1)


def koleo(z, eps=1e-8):
    nearest = extreme(z, ~torch.eye(len(z), dtype=torch.bool), "cosine", -1)
    return -(distances(unit(z), unit(nearest), "euclidean") + eps).log().mean()


def check_topk(got, expected):
    """A score is a sum whose terms are about as large as the row's best, or for a cosine as 1."""
    accuracy.elementwise(got, expected, np.maximum(accuracy.local_scale(expected), 1), accuracy.SUMS)


def topk_record(arrays, **options):
    return Op(
        ops.topk_similarity,
        arrays,
        topk,
        options,
        check=lambda got, expected: (accuracy.exact if got.dtype == np.int64 else check_topk)(got, expected),
        result_type=lambda dtype: (loss_type(dtype), np.int64),
    )


def rank_record(arrays, **options):
    return Op(ops.positive_rank, arrays, rank, options, result_type=lambda dtype: np.int64)


def classes(rng, shape):
    """Of about four rows each."""
    return rng.permutation(shape[0]) % max(shape[0] // 4, 2)


SEARCHED = {"query": normal, "corpus": with_more_rows(21)}
IDS = {"query_ids": few_ids, "corpus_ids": with_more_rows(21, few_ids)}
TARGETS = {"targets": per_row(lambda rng, shape: rng.integers(0, shape[0] + 21, shape))}
BATCH_HARD = (
    ops.batch_hard_triplet_loss,
    ops.batch_hard_triplet_loss_backward,
    batch_hard,
    {"z": normal, "labels": classes},
    1,
)
KOLEO = rows.loss(ops.koleo_loss, ops.koleo_loss_backward, koleo, {"z": normal}, 1)

OPS = [
    topk_record(SEARCHED),
    topk_record(SEARCHED | IDS, k=7, metric="euclidean", match="other"),
    rank_record({"query": normal, "key": with_more_rows(21), **TARGETS}),
    Op(
        ops.kmeans,
        {"x": normal, "init": lambda rng, shape: rng.normal(size=(3, *shape[1:]))},
        kmeans,
        {"k": 3, "iterations": 2},
        check=lambda got, expected: (accuracy.exact if got.dtype == np.int64 else accuracy.normwise)(
            got, expected
        ),
        result_type=lambda dtype: (loss_type(dtype), np.int64),
    ),
    *rows.loss(*BATCH_HARD),
    *rows.loss(*BATCH_HARD, metric="cosine", soft=True, reduction="none"),
    *(replace(op, takes_empty=False) for op in KOLEO),
]
