"""Searching a corpus, and the losses that search their own batch.

With precision="high", float32 rows are rounded to float16 for the products that choose among the rows, and
results still come from the rows as given. "auto" does that under autocast, or where TF32 is allowed.
"""

from typing import Any

from torch import Tensor

from .._ops import neighbours, retrieval
from .._ops.arguments import Precision
from .._ops.neighbours import Distance, MinedReduction
from .._ops.retrieval import Match, Metric
from .._runtime.call import Real
from ._binder import Binding

_topk_similarity = Binding(retrieval.TOPK)
_positive_rank = Binding(retrieval.POSITIVE_RANK)
_batch_hard_triplet_loss = Binding(neighbours.BATCH_HARD)
_koleo_loss = Binding(neighbours.KOLEO)


def _detached(x: Any) -> Any:
    """A training step mines and scores with the embeddings that it is about to differentiate."""
    return x.detach() if isinstance(x, Tensor) and x.requires_grad else x


def topk_similarity(
    query: Tensor,
    corpus: Tensor,
    k: int = 10,
    *,
    metric: Metric = "cosine",
    query_ids: Tensor | None = None,
    corpus_ids: Tensor | None = None,
    match: Match = "all",
    largest: bool = True,
    precision: Precision = "highest",
) -> tuple[Tensor, Tensor]:
    """The (scores, indices) of each query's k best rows of the corpus, best first. They have no gradient.

    match="other" or "same" keeps the rows whose id differs from, or equals, the query's. Places left empty
    hold the index −1.
    """
    scores, indices = _topk_similarity.value_and_state(
        _detached(query), _detached(corpus), k, metric, query_ids, corpus_ids, match, largest, precision
    )
    return scores, indices


def positive_rank(
    query: Tensor,
    key: Tensor,
    *,
    targets: Tensor | None = None,
    metric: Metric = "cosine",
    precision: Precision = "highest",
) -> Tensor:
    """For each query i, how many keys score strictly above key[targets[i]], by default key[i]."""
    return _positive_rank(_detached(query), _detached(key), targets, metric, precision)


def batch_hard_triplet_loss(
    z: Tensor,
    labels: Tensor,
    *,
    margin: Real = 0.3,
    metric: Distance = "euclidean",
    soft: bool = False,
    reduction: MinedReduction = "mean",
    precision: Precision = "highest",
) -> Tensor:
    """relu(d(row, its farthest positive) − d(row, its nearest negative) + margin), or if `soft` a softplus.

    A row without a positive or without a negative has the term 0, and no mean counts it.
    """
    return _batch_hard_triplet_loss(z, labels, margin, metric, soft, reduction, precision)


def koleo_loss(z: Tensor, *, eps: Real = 1e-8, precision: Precision = "highest") -> Tensor:
    """−mean log(d + eps), where d is the distance from each normalised row to the nearest other."""
    return _koleo_loss(z, eps, precision)
