"""The values of sentence-transformers' ranking and GIST losses, from the embeddings of a batch's columns.

One softmax may have candidates that need different calls of `info_nce_loss`: those of another anchor, with
another hardness, or from this rank alone. Each call then gives its terms, and those are joined.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._op.arguments import Precision, Reduction
from ._losses.contrastive import info_nce_loss
from ._losses.cosine import cosine_similarity
from .nn._shared import weighted_by_rows

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Column(NamedTuple):
    """One text of each sample."""

    rows: Tensor
    guide: Tensor | None = None  # another model's embeddings of them


class Scoring(NamedTuple):
    """What all the calls of one loss share."""

    temperature: float
    normalize: bool
    max_negative_gap: Tensor | float | None
    precision: Precision
    group: "ProcessGroup | None"

    def terms(
        self,
        anchors: Column,
        keys: Column,
        *,
        negatives: Sequence[Column] = (),
        unless_own: Sequence[Column] = (),
        in_batch_negatives: bool = True,
        hardness: float = 0.0,
        reduction: Reduction = "none",
    ) -> Tensor:
        """The columns in `unless_own` are negatives too, but for the rows of the anchor's own sample."""
        group = self.group
        key_ids = negative_ids = None
        if unless_own:
            rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
            key_ids = torch.arange(keys.rows.shape[0], device=keys.rows.device) * ranks + rank
            nobody = [key_ids.new_full(x.rows.shape[:1], -1) for x in negatives]
            negative_ids = torch.cat(nobody + [key_ids] * len(unless_own))
        others = [*negatives, *unless_own]
        return info_nce_loss(
            anchors.rows,
            keys.rows,
            temperature=self.temperature,
            negatives=_stacked([x.rows for x in others]),
            in_batch_negatives=in_batch_negatives,
            key_ids=key_ids,
            negative_ids=negative_ids,
            max_negative_gap=self.max_negative_gap,
            normalize=self.normalize,
            reduction=reduction,
            precision=self.precision,
            hardness=hardness,
            guide_query=anchors.guide,
            guide_key=keys.guide,
            guide_negatives=_stacked([x.guide for x in others if x.guide is not None]),
            group=group,
            gather_negatives=True,
        )

    def own_terms(
        self, anchors: Column, keys: Column, hard: Sequence[Column], hardness: float
    ) -> list[Tensor]:
        """For each of the `hard` columns, the terms against the one negative of the anchor's own sample."""
        positive = _paired(anchors.rows, keys.rows, self.normalize)
        found = []
        for column in hard:
            s = _paired(anchors.rows, column.rows, self.normalize)
            lead = (s - positive) / self.temperature + hardness * s.detach()
            term = -torch.nn.functional.logsigmoid(-lead)
            gap = self.max_negative_gap
            found.append(term if gap is None else term.masked_fill(s > positive + gap, 0))
        return found

    def mean(self, terms: Tensor) -> Tensor:
        return weighted_by_rows(terms.mean(), terms.shape[0], self.group)


def _stacked(columns: list[Tensor]) -> Tensor | None:
    return torch.cat(columns) if len(columns) > 1 else columns[0] if columns else None


def _paired(x: Tensor, y: Tensor, normalize: bool) -> Tensor:
    """Each row's similarity to the same row of y, in a loss's type."""
    dtype = torch.promote_types(torch.promote_types(x.dtype, y.dtype), torch.float32)
    x = x.to(dtype)
    y = y.to(dtype)
    return cosine_similarity(x, y) if normalize else (x * y).sum(1)


def _joined(first: Tensor, second: Tensor) -> Tensor:
    """The terms of one positive against the negatives of both: log(e^first + e^second − 1)."""
    high = torch.maximum(first, second)
    low = torch.minimum(first, second)
    return high + torch.log1p(-torch.exp(low - high) * torch.expm1(-low))


def ranking_loss(options: Any, scoring: Scoring, columns: Sequence[Column]) -> Tensor:
    """`options` has the attributes of a MultipleNegativesRankingLoss."""
    queries, positives, *hard = columns
    directions = options.directions
    other_queries = [queries] if "query_to_query" in directions else []
    other_docs = [positives, *hard] if "doc_to_doc" in directions else []
    doc_to_query = "doc_to_query" in directions

    # The hardness of a query's own hard negatives, and of all other documents. No other candidate has any.
    mode = options.hardness_mode
    of_own = options.hardness_strength if mode in ("hard_negatives", "all_negatives") else 0.0
    of_batch = options.hardness_strength if mode in ("in_batch_negatives", "all_negatives") else 0.0
    own_apart = hard if of_own != of_batch else []
    queries_apart = other_queries if of_batch else []

    to_docs = partial(
        scoring.terms,
        queries,
        positives,
        negatives=[] if own_apart else hard,
        unless_own=own_apart + ([] if queries_apart else other_queries),
        hardness=of_batch,
    )
    if not (own_apart or queries_apart or other_docs):
        if not doc_to_query:
            return to_docs(reduction="mean")
        if options.partition_mode == "per_direction":
            return (to_docs(reduction="mean") + scoring.terms(positives, queries, reduction="mean")) / 2

    parts = [to_docs()]
    if own_apart:
        parts += scoring.own_terms(queries, positives, own_apart, of_own)
    if queries_apart:
        parts.append(scoring.terms(queries, positives, unless_own=queries_apart, in_batch_negatives=False))
    terms = reduce(_joined, parts)
    if doc_to_query or other_docs:
        of_docs = scoring.terms(positives, queries, unless_own=other_docs, in_batch_negatives=doc_to_query)
        if not doc_to_query:
            terms = _joined(terms, of_docs)
        elif options.partition_mode == "per_direction":
            terms = (terms + of_docs) / 2
        else:  # this direction counts the positive pair a second time
            terms = torch.logaddexp(terms, of_docs)
    return scoring.mean(terms)


def gist_gap(options: Any, anchors: Tensor, positives: Tensor) -> Tensor | float:
    """The `max_negative_gap` for a GISTEmbedLoss's margin, from the guide's embeddings."""
    margin: float = options.margin
    if options.margin_strategy == "absolute":
        return -margin
    return -margin * _paired(anchors.detach(), positives.detach(), normalize=True).abs()


def gist_loss(options: Any, scoring: Scoring, columns: Sequence[Column]) -> Tensor:
    """`options` has the attributes of a GISTEmbedLoss."""
    anchors, positives, *hard = columns
    other_anchors = [anchors] if options.contrast_anchors else []
    # The peer gathers every column but the anchors.
    anchors_apart = [] if scoring.group is None else other_anchors
    to_docs = partial(
        scoring.terms, anchors, positives, negatives=hard, unless_own=[] if anchors_apart else other_anchors
    )
    if not (anchors_apart or options.contrast_positives):
        return to_docs(reduction="mean")

    parts = [to_docs()]
    if anchors_apart:
        alone = scoring._replace(group=None)
        parts.append(alone.terms(anchors, positives, unless_own=anchors_apart, in_batch_negatives=False))
    if options.contrast_positives:
        parts.append(scoring.terms(positives, anchors, unless_own=[positives], in_batch_negatives=False))
    return scoring.mean(reduce(_joined, parts))
