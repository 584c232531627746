"""Subclasses of sentence-transformers' ranking losses that make no matrix of similarities.

The model's passes, the gradient cache and the model card stay the peer's, so they serve its Trainer and
`MatryoshkaLoss` as the originals do.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._op.arguments import Precision, Reduction
from ._losses.contrastive import info_nce_loss
from .nn._shared import call_of, checked_precision, weighted_by_rows, world

try:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses
    from sentence_transformers.util import cos_sim, dot_score
except ModuleNotFoundError as error:
    raise ImportError(
        "cupyops.torch.sentence_transformers needs sentence-transformers 6. Install it with\n"
        '    pip install "sentence-transformers[train]==6.*"'
    ) from error

from ._search.colbert import colbert_kd_scores, colbert_scores
from ._search.splade_head import fuse_splade_head

__all__ = [
    "CachedMultipleNegativesRankingLoss",
    "MultipleNegativesRankingLoss",
    "colbert_kd_scores",
    "colbert_scores",
    "fuse_splade_head",
]


def _check(loss: Any) -> None:
    """Checks the peer's options. Each call does too, since they are attributes that a program may set."""
    call = call_of(loss)
    if loss.similarity_fct is not cos_sim and loss.similarity_fct is not dot_score:
        needed = "be sentence_transformers.util's cos_sim or dot_score"
        got = getattr(loss.similarity_fct, "__name__", type(loss.similarity_fct).__name__)
        raise ValueError(call.message("similarity_fct", needed, got))
    if loss.hardness_mode is not None and loss.hardness_strength > 0:
        needed = "be None, since negatives cannot be weighted"
        raise ValueError(call.message("hardness_mode", needed, repr(loss.hardness_mode)))


def _ranking_loss(loss: Any, columns: list[Tensor]) -> Tensor:
    """The loss, from the embeddings of the queries, their positives, and any columns of hard negatives."""
    _check(loss)
    if len(columns) < 2:
        raise ValueError(call_of(loss).message("embeddings", "have at least two columns", len(columns)))
    (queries, positives, *hard) = columns
    directions = loss.directions
    group = world(loss.gather_across_devices)

    def terms(
        anchors: Tensor,
        keys: Tensor,
        reduction: Reduction,
        negatives: list[Tensor],
        unless_own: list[Tensor],
        in_batch_negatives: bool = True,
    ) -> Tensor:
        """The columns in `unless_own` are negatives too, but for the rows of the anchor's own sample."""
        key_ids = negative_ids = None
        if unless_own:
            rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
            key_ids = torch.arange(keys.shape[0], device=keys.device) * ranks + rank
            nobody = [key_ids.new_full(x.shape[:1], -1) for x in negatives]
            negative_ids = torch.cat(nobody + [key_ids] * len(unless_own))
        others = negatives + unless_own
        return info_nce_loss(
            anchors,
            keys,
            temperature=1 / loss.scale,
            negatives=torch.cat(others) if len(others) > 1 else others[0] if others else None,
            in_batch_negatives=in_batch_negatives,
            key_ids=key_ids,
            negative_ids=negative_ids,
            normalize=loss.similarity_fct is cos_sim,
            reduction=reduction,
            precision=loss.precision,
            group=group,
            gather_negatives=True,
        )

    other_queries = [queries] if "query_to_query" in directions else []
    other_docs = [positives, *hard] if "doc_to_doc" in directions else []
    doc_to_query = "doc_to_query" in directions
    if not (doc_to_query or other_docs):
        return terms(queries, positives, "mean", hard, other_queries)
    if loss.partition_mode == "per_direction":
        return (terms(queries, positives, "mean", hard, []) + terms(positives, queries, "mean", [], [])) / 2

    # One softmax over both anchors' candidates. The exponential of a term is its side's sum over that of the
    # positive pair, so the two sides' exponentials add.
    of_queries = terms(queries, positives, "none", hard, other_queries)
    of_docs = terms(positives, queries, "none", [], other_docs, in_batch_negatives=doc_to_query)
    if doc_to_query:
        joint = torch.logaddexp(of_queries, of_docs)
    else:  # only "doc_to_query" counts the positive pair a second time: log(e^high + e^low − 1)
        high = torch.maximum(of_queries, of_docs)
        low = torch.minimum(of_queries, of_docs)
        joint = high + torch.log1p(-torch.exp(low - high) * torch.expm1(-low))
    return weighted_by_rows(joint.mean(), joint.shape[0], group)


class MultipleNegativesRankingLoss(losses.MultipleNegativesRankingLoss):
    """InfoNCE over a dataset's columns: (query, positive), and any number of hard negatives after them.

    The mean of −log(exp(scale · s₊) / Σ exp(scale · s)), where s₊ is a query's similarity to its positive,
    and the sum is over the positives and hard negatives of the whole batch.

    Args:
        model: the SentenceTransformer to train.
        scale: one over the temperature.
        similarity_fct: s, which is `cos_sim` or `dot_score` of `sentence_transformers.util`.
        gather_across_devices: the batch is that of all ranks, hard negatives included.
        directions: "query_to_doc", and any of "query_to_query", "doc_to_query" and "doc_to_doc", which add
            those similarities to the sum.
        partition_mode: "joint" has one sum, and "per_direction" averages a loss for each direction.
        hardness_mode, hardness_strength: refused unless the mode is None or the strength 0.
        precision: "high" rounds float32 rows for their products; "auto" does so under autocast or TF32.

    Call:
        sentence_features: for each column, the model's inputs, which it makes into (N, D) embeddings.
        labels: not used.

    Returns:
        A scalar: float32, or float64 for float64 input.

    Example:
        >>> loss, rows = MultipleNegativesRankingLoss(model, scale=2.0), torch.eye(2, device=model.device)
        >>> round(loss.compute_loss_from_embeddings([rows, rows], None).item(), 4)  # log(1 + exp(−2))
        0.1269

    Henderson et al., "Efficient Natural Language Response Suggestion for Smart Reply", 2017.
    """

    def __init__(
        self,
        model: SentenceTransformer,
        scale: float = 20.0,
        similarity_fct: Callable[[Tensor, Tensor], Tensor] = cos_sim,
        gather_across_devices: bool = False,
        directions: tuple[str, ...] = ("query_to_doc",),
        partition_mode: str = "joint",
        hardness_mode: str | None = None,
        hardness_strength: float = 0.0,
        *,
        precision: Precision = "auto",
    ) -> None:
        super().__init__(
            model,
            scale=scale,
            similarity_fct=similarity_fct,
            gather_across_devices=gather_across_devices,
            directions=directions,
            partition_mode=partition_mode,
            hardness_mode=hardness_mode,
            hardness_strength=hardness_strength,
        )
        self.precision = checked_precision(call_of(self), precision)
        _check(self)

    def compute_loss_from_embeddings(self, embeddings: list[Tensor], labels: Tensor | None) -> Tensor:
        """The scalar loss of each column's (N, D) embeddings. `labels` are not used."""
        return _ranking_loss(self, embeddings)


class CachedMultipleNegativesRankingLoss(losses.CachedMultipleNegativesRankingLoss):
    """`MultipleNegativesRankingLoss` for batches whose activations do not fit: the model sees mini-batches.

    The model runs twice, first without gradients. The loss is one call on the whole batch's embeddings.

    Args:
        mini_batch_size: the rows in each of the model's passes.
        mini_batch_num_tokens: if given, it bounds each pass's tokens instead.
        show_progress_bar: show one for the model's passes.

    The other arguments, the call and the result are those of `MultipleNegativesRankingLoss`.

    Example:
        >>> loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=1)
        >>> columns = [model.preprocess(["a cat", "a cat"]), model.preprocess(["a pet", "a pet"])]
        >>> columns = [sentence_transformers.util.batch_to_device(each, model.device) for each in columns]
        >>> round(loss.eval()(columns, None).item(), 4)  # log 2, since the two positives are alike
        0.6931

    Gao et al., "Scaling Deep Contrastive Learning Batch Size under Memory Limited Setup", 2021.
    """

    def __init__(
        self,
        model: SentenceTransformer,
        scale: float = 20.0,
        similarity_fct: Callable[[Tensor, Tensor], Tensor] = cos_sim,
        mini_batch_size: int = 32,
        mini_batch_num_tokens: int | None = None,
        gather_across_devices: bool = False,
        directions: tuple[str, ...] = ("query_to_doc",),
        partition_mode: str = "joint",
        show_progress_bar: bool = False,
        hardness_mode: str | None = None,
        hardness_strength: float = 0.0,
        *,
        precision: Precision = "auto",
    ) -> None:
        super().__init__(
            model,
            scale=scale,
            similarity_fct=similarity_fct,
            mini_batch_size=mini_batch_size,
            mini_batch_num_tokens=mini_batch_num_tokens,
            gather_across_devices=gather_across_devices,
            directions=directions,
            partition_mode=partition_mode,
            show_progress_bar=show_progress_bar,
            hardness_mode=hardness_mode,
            hardness_strength=hardness_strength,
        )
        self.precision = checked_precision(call_of(self), precision)
        _check(self)

    def calculate_loss(
        self, reps: list[list[Tensor]], labels: Tensor | None = None, *, with_backward: bool = False
    ) -> Tensor:
        """The scalar loss of each column's mini-batches. `with_backward` also fills their `.grad`."""
        loss = _ranking_loss(self, [torch.cat(column) for column in reps])
        if with_backward:
            loss.backward()
            return loss.detach()
        return loss
