"""Subclasses of sentence-transformers' ranking and GIST losses that make no matrix of similarities.

The model's passes, the gradient cache and the model card stay the peer's, so they serve its Trainer and
`MatryoshkaLoss` as the originals do.
"""

from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, Literal

import torch
from torch import Tensor

from .._op.arguments import Precision
from .._runtime.call import Call
from ._ranking import Column, Scoring, gist_gap, gist_loss, ranking_loss
from .nn._shared import call_of, checked_precision, checked_temperature, world

try:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.losses.merged_forward import embed_columns
    from sentence_transformers.sentence_transformer import losses
    from sentence_transformers.util import batch_to_device, cos_sim, dot_score
except ModuleNotFoundError as error:
    raise ImportError(
        "cupyops.torch.sentence_transformers needs sentence-transformers 6. Install it with\n"
        '    pip install "sentence-transformers[train]==6.*"'
    ) from error

from ._search.colbert import colbert_kd_scores, colbert_scores
from ._search.splade_head import fuse_splade_head

__all__ = [
    "CachedGISTEmbedLoss",
    "CachedMultipleNegativesRankingLoss",
    "GISTEmbedLoss",
    "MultipleNegativesRankingLoss",
    "colbert_kd_scores",
    "colbert_scores",
    "fuse_splade_head",
]

_NORMALIZES = {"cosine": True, "dot": False, "dot_product": False}  # by a model's similarity_fn_name


def _normalizes(loss: Any) -> bool:
    """Whether its `similarity_fct` is the cosine, rather than the dot product."""
    function = loss.similarity_fct
    if function is cos_sim or function is dot_score:
        return function is cos_sim
    got = getattr(function, "__name__", type(function).__name__)
    if isinstance(function, MethodType) and function.__func__ is SentenceTransformer.similarity:
        model: Any = function.__self__
        if model.similarity_fn_name in _NORMALIZES:
            return _NORMALIZES[model.similarity_fn_name]
        got = f"a model's {model.similarity_fn_name} similarity"
    needed = (
        "be sentence_transformers.util's cos_sim or dot_score, or a model's similarity that is one of them"
    )
    raise ValueError(call_of(loss).message("similarity_fct", needed, got))


def _checked_gap(loss: Any, gap: float | None) -> float | None:
    return None if gap is None else Call(type(loss).__name__).finite("max_negative_gap", gap)


def _with_gap(loss: Any, config: dict[str, Any]) -> dict[str, Any]:
    """Without a gap, the model card is the peer's."""
    return config if loss.max_negative_gap is None else config | {"max_negative_gap": loss.max_negative_gap}


def _check_gist(loss: Any) -> None:
    call = Call(type(loss).__name__)
    call.finite("margin", loss.margin)
    checked_temperature(call, loss.temperature)


def _check_columns(loss: Any, count: int) -> None:
    if count < 2:
        raise ValueError(call_of(loss).message("embeddings", "have at least two columns", count))


def _ranking_loss(loss: Any, embeddings: list[Tensor]) -> Tensor:
    """Each call reads the options anew, since they are attributes that a program may set."""
    _check_columns(loss, len(embeddings))
    group = world(loss.gather_across_devices)
    scoring = Scoring(1 / loss.scale, _normalizes(loss), loss.max_negative_gap, loss.precision, group)
    return ranking_loss(loss, scoring, [Column(x) for x in embeddings])


def _gist_loss(loss: Any, embeddings: list[Tensor], guides: list[Tensor]) -> Tensor:
    call = call_of(loss)
    _check_columns(loss, len(embeddings))
    if len(guides) != len(embeddings):
        needed = f"have the model's {len(embeddings)} columns"
        raise ValueError(call.message("the guide's embeddings", needed, len(guides)))
    if not isinstance(loss.similarity_fct, torch.nn.CosineSimilarity):
        got = getattr(loss.similarity_fct, "__name__", type(loss.similarity_fct).__name__)
        raise ValueError(call.message("similarity_fct", "be a torch.nn.CosineSimilarity", got))
    call.choice("margin_strategy", loss.margin_strategy, ("absolute", "relative"))
    gap = gist_gap(loss, guides[0], guides[1])
    scoring = Scoring(loss.temperature, True, gap, loss.precision, world(loss.gather_across_devices))
    return gist_loss(loss, scoring, [Column(x, guide) for x, guide in zip(embeddings, guides, strict=True)])


def _whole(reps: list[list[Tensor]]) -> list[Tensor]:
    return [torch.cat(column) for column in reps]


def _perhaps_backward(loss: Tensor, with_backward: bool) -> Tensor:
    if not with_backward:
        return loss
    loss.backward()
    return loss.detach()


class MultipleNegativesRankingLoss(losses.MultipleNegativesRankingLoss):
    """InfoNCE over a dataset's columns: (query, positive), and any number of hard negatives after them.

    The mean of −log(exp(scale · s₊) / Σ exp(scale · s)), where s₊ is a query's similarity to its positive,
    and the sum is over the positives and hard negatives of the whole batch.

    Args:
        model: the SentenceTransformer to train.
        scale: one over the temperature.
        similarity_fct: s, which is `cos_sim` or `dot_score` of `sentence_transformers.util`, or a model's
            `similarity` that is one of them.
        gather_across_devices: the batch is that of all ranks, hard negatives included.
        directions: "query_to_doc", and any of "query_to_query", "doc_to_query" and "doc_to_doc", which add
            those similarities to the sum.
        partition_mode: "joint" has one sum, and "per_direction" averages a loss for each direction.
        hardness_mode: which documents' logits gain hardness_strength · s, without a gradient: the query's own
            "hard_negatives", the other samples' documents as "in_batch_negatives", or "all_negatives".
        hardness_strength: at least 0.
        max_negative_gap: leaves out of the sum each s that is above s₊ by more than this, in every direction.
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
        max_negative_gap: float | None = None,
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
        self.max_negative_gap = _checked_gap(self, max_negative_gap)
        _normalizes(self)

    def compute_loss_from_embeddings(self, embeddings: list[Tensor], labels: Tensor | None) -> Tensor:
        """The scalar loss of each column's (N, D) embeddings. `labels` are not used."""
        return _ranking_loss(self, embeddings)

    def get_config_dict(self) -> dict[str, Any]:
        """The options, for the model card."""
        return _with_gap(self, super().get_config_dict())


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
        max_negative_gap: float | None = None,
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
        self.max_negative_gap = _checked_gap(self, max_negative_gap)
        _normalizes(self)

    def calculate_loss(
        self, reps: list[list[Tensor]], labels: Tensor | None = None, *, with_backward: bool = False
    ) -> Tensor:
        """The scalar loss of each column's mini-batches. `with_backward` also fills their `.grad`."""
        return _perhaps_backward(_ranking_loss(self, _whole(reps)), with_backward)

    def get_config_dict(self) -> dict[str, Any]:
        """The options, for the model card."""
        return _with_gap(self, super().get_config_dict())


class GISTEmbedLoss(losses.GISTEmbedLoss):
    """InfoNCE over a dataset's columns, less the negatives that a guide model takes for false ones.

    The mean of −log(exp(s₊ / t) / Σ exp(s / t)) over cosines s. The sum leaves out each candidate whose
    cosine in the guide is above the guide's s₊, less the margin.

    Args:
        model: the SentenceTransformer to train.
        guide: a SentenceTransformer of any width. It gets no gradient.
        temperature: t.
        margin_strategy: "absolute" takes `margin` as it is, and "relative" times the guide's |s₊|.
        margin: a larger one leaves out more.
        contrast_anchors: the sum has each anchor's cosines with the other anchors too.
        contrast_positives: and its positive's with the other positives.
        gather_across_devices: the positives and the hard negatives are those of all ranks.
        precision: "high" rounds float32 rows for their products, the guide's too; "auto" does so under
            autocast or TF32.

    Call:
        sentence_features: the model's inputs for the anchors, the positives, and any hard negatives.
        labels: not used.

    Returns:
        A scalar: float32, or float64 for float64 input.

    Example:
        >>> loss = GISTEmbedLoss(model, guide=model, margin=0.1)
        >>> columns = [model.preprocess(["a cat", "a cat"]), model.preprocess(["a pet", "a pet"])]
        >>> columns = [sentence_transformers.util.batch_to_device(each, model.device) for each in columns]
        >>> loss.eval()(columns, None).item()  # the other sample is a copy, so nothing is left
        0.0

    Solatorio, "GISTEmbed: Guided In-sample Selection of Training Negatives for Text Embedding Fine-tuning",
    2024.
    """

    def __init__(
        self,
        model: SentenceTransformer,
        guide: SentenceTransformer,
        temperature: float = 0.01,
        margin_strategy: Literal["absolute", "relative"] = "absolute",
        margin: float = 0.0,
        contrast_anchors: bool = True,
        contrast_positives: bool = True,
        gather_across_devices: bool = False,
        *,
        precision: Precision = "auto",
    ) -> None:
        super().__init__(
            model,
            guide,
            temperature=temperature,
            margin_strategy=margin_strategy,
            margin=margin,
            contrast_anchors=contrast_anchors,
            contrast_positives=contrast_positives,
            gather_across_devices=gather_across_devices,
        )
        self.precision = checked_precision(call_of(self), precision)
        _check_gist(self)

    def forward(self, sentence_features: Iterable[dict[str, Any]], labels: Tensor | None) -> Tensor:
        """The scalar loss of each column's inputs. `labels` are not used."""
        features = list(sentence_features)
        for_guide = [self._for_guide(column) for column in features]
        embeddings = embed_columns(self.model, features)
        with torch.no_grad():
            guides = embed_columns(self.guide, for_guide)
        return _gist_loss(self, embeddings, guides)

    def _for_guide(self, column: dict[str, Any]) -> Any:
        """Always a new dict, since a model writes its results into the one that it is given."""
        if not self.must_retokenize:
            return dict(column)
        tokens = column["input_ids"]
        if (starts := column.get("cu_seq_lens_q")) is not None:  # the texts lie end to end, unpadded
            tokens = [text.tolist() for text in tokens[0].cpu().split(starts.diff().tolist())]
        texts = self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
        return batch_to_device(self.guide.preprocess(texts), self.guide.device)


class CachedGISTEmbedLoss(losses.CachedGISTEmbedLoss):
    """`GISTEmbedLoss` for batches whose activations do not fit: both models see mini-batches.

    The model runs twice, first without gradients. The loss takes the whole batch's embeddings at once.

    Args:
        mini_batch_size: the rows in each of the models' passes.
        mini_batch_num_tokens: if given, it bounds each pass's tokens instead.
        show_progress_bar: show one for the models' passes.

    The other arguments, the call and the result are those of `GISTEmbedLoss`.

    Example:
        >>> loss = CachedGISTEmbedLoss(model, guide=model, mini_batch_size=1, margin=0.1)
        >>> columns = [model.preprocess(["a cat", "a cat"]), model.preprocess(["a pet", "a pet"])]
        >>> columns = [sentence_transformers.util.batch_to_device(each, model.device) for each in columns]
        >>> loss.eval()(columns, None).item()  # the other sample is a copy, so nothing is left
        0.0

    Gao et al., "Scaling Deep Contrastive Learning Batch Size under Memory Limited Setup", 2021.
    """

    def __init__(
        self,
        model: SentenceTransformer,
        guide: SentenceTransformer,
        temperature: float = 0.01,
        mini_batch_size: int = 32,
        mini_batch_num_tokens: int | None = None,
        show_progress_bar: bool = False,
        margin_strategy: Literal["absolute", "relative"] = "absolute",
        margin: float = 0.0,
        contrast_anchors: bool = True,
        contrast_positives: bool = True,
        gather_across_devices: bool = False,
        *,
        precision: Precision = "auto",
    ) -> None:
        super().__init__(
            model,
            guide,
            temperature=temperature,
            mini_batch_size=mini_batch_size,
            mini_batch_num_tokens=mini_batch_num_tokens,
            show_progress_bar=show_progress_bar,
            margin_strategy=margin_strategy,
            margin=margin,
            contrast_anchors=contrast_anchors,
            contrast_positives=contrast_positives,
            gather_across_devices=gather_across_devices,
        )
        self.precision = checked_precision(call_of(self), precision)
        _check_gist(self)

    def calculate_loss(
        self, reps: list[list[Tensor]], reps_guided: list[list[Tensor]], *, with_backward: bool = False
    ) -> Tensor:
        """The scalar loss of each column's mini-batches. `with_backward` also fills the `.grad` of `reps`."""
        return _perhaps_backward(_gist_loss(self, _whole(reps), _whole(reps_guided)), with_backward)
