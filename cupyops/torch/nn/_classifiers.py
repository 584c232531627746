"""pytorch-metric-learning's losses that learn a weight vector for each class."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..._op.arguments import Precision, Reduction
from ..._runtime.call import Call
from .._losses.margin_softmax import margin_softmax_loss
from ._labelled import LabelledLoss, Regularizer
from ._shared import follow


class _MarginSoftmaxLoss(LabelledLoss):
    _margin_argument: str  # of margin_softmax_loss
    margin: float

    def _add_classes(
        self,
        num_classes: int,
        embedding_size: int,
        scale: float,
        weight_init_func: Callable[[Tensor], object] | None,
        weight_regularizer: Regularizer | None,
        weight_reg_weight: float,
    ) -> None:
        call = Call(type(self).__name__)
        self.num_classes = call.integer("num_classes", num_classes, 1)
        self.scale = call.positive("scale", scale)
        self.weight_regularizer = weight_regularizer
        self.weight_reg_weight = weight_reg_weight
        width = call.integer("embedding_size", embedding_size, 1)
        self.W = torch.nn.Parameter(torch.empty(width, self.num_classes))
        (torch.nn.init.normal_ if weight_init_func is None else weight_init_func)(self.W)

    def get_logits(self, embeddings: Tensor) -> Tensor:
        """The (N, classes) matrix of scale · cos θ, with no margin, for prediction."""
        follow(self, self.W, embeddings)
        dtype = torch.promote_types(embeddings.dtype, self.W.dtype)
        return self.scale * normalize(embeddings.to(dtype), dim=1) @ normalize(self.W.to(dtype), dim=0)

    def _loss(self, embeddings: Tensor, labels: Tensor, reduction: Reduction) -> Tensor:
        follow(self, self.W, embeddings)
        margins: dict[str, Any] = {"arc_margin": 0.0, self._margin_argument: self.margin}
        return margin_softmax_loss(
            embeddings,
            self.W.t(),
            labels,
            scale=self.scale,
            **margins,
            reduction=reduction,
            precision=self.precision,
        )

    def _penalties(self, embeddings: Tensor) -> dict[str, Tensor]:
        penalties = super()._penalties(embeddings)
        if self.weight_regularizer is not None:
            penalties["weight_reg_loss"] = self.weight_reg_weight * self.weight_regularizer(self.W.t())
        return penalties


class ArcFaceLoss(_MarginSoftmaxLoss):
    """ArcFace. It replaces `pytorch_metric_learning.losses.ArcFaceLoss`.

    The mean cross-entropy of scale · cos θ, where θ is a row's angle to each column of the parameter `W`
    (D, classes). The label's cos θ becomes cos(θ + m), or cos θ − m sin m where θ > π − m.

    Args:
        num_classes, embedding_size: the sizes of `W`. Give the module's parameters to an optimiser.
        margin: m, in degrees. The attribute `margin` holds it in radians.
        scale: the logits' multiplier.
        weight_init_func: fills `W` in place. By default it is standard normal.
        weight_regularizer, weight_reg_weight: adds the weight times regularizer(Wᵀ).
        distance: None, or the peer's `CosineSimilarity`.
        reducer: one of the peer's reducers. It gets the (N,) terms, in place of the mean.
        embedding_regularizer, embedding_reg_weight: adds the weight times regularizer(embeddings).
        collect_stats: None or False.
        precision: "high" rounds float32 rows for their products; "auto" does so under autocast or TF32.

    Call:
        embeddings, labels: (N, D), and (N,) integers in [0, classes) on any device.
        indices_tuple, ref_emb, ref_labels: must be None.

    Returns:
        A scalar: float32, or float64 for float64 input. With a `reducer`, what that returns.

    Example:
        >>> loss = ArcFaceLoss(2, 2, margin=60, scale=2, weight_init_func=torch.nn.init.eye_).to(device)
        >>> round(loss(torch.eye(2, device=device), torch.tensor([0, 1])).item(), 4)  # log(1 + exp(−1))
        0.3133

    Deng et al., "ArcFace: Additive Angular Margin Loss for Deep Face Recognition", 2019.
    """

    _margin_argument = "arc_margin"

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        margin: float = 28.6,
        scale: float = 64,
        *,
        weight_init_func: Callable[[Tensor], object] | None = None,
        weight_regularizer: Regularizer | None = None,
        weight_reg_weight: float = 1,
        distance: object = None,
        reducer: torch.nn.Module | None = None,
        embedding_regularizer: Regularizer | None = None,
        embedding_reg_weight: float = 1,
        collect_stats: bool | None = None,
        precision: Precision = "auto",
    ) -> None:
        super().__init__(
            distance, reducer, embedding_regularizer, embedding_reg_weight, collect_stats, precision
        )
        self.margin = math.radians(Call(type(self).__name__).finite("margin", margin, 0, 180))
        self._add_classes(
            num_classes, embedding_size, scale, weight_init_func, weight_regularizer, weight_reg_weight
        )


class CosFaceLoss(_MarginSoftmaxLoss):
    """CosFace. It replaces `pytorch_metric_learning.losses.CosFaceLoss`.

    The mean cross-entropy of scale · cos θ, where θ is a row's angle to each column of the parameter `W`
    (D, classes). The label's cos θ becomes cos θ − margin.

    Args:
        num_classes, embedding_size: the sizes of `W`. Give the module's parameters to an optimiser.
        margin: taken from the label's cosine.
        scale: the logits' multiplier.
        weight_init_func: fills `W` in place. By default it is standard normal.
        weight_regularizer, weight_reg_weight: adds the weight times regularizer(Wᵀ).
        distance: None, or the peer's `CosineSimilarity`.
        reducer: one of the peer's reducers. It gets the (N,) terms, in place of the mean.
        embedding_regularizer, embedding_reg_weight: adds the weight times regularizer(embeddings).
        collect_stats: None or False.
        precision: "high" rounds float32 rows for their products; "auto" does so under autocast or TF32.

    Call:
        embeddings, labels: (N, D), and (N,) integers in [0, classes) on any device.
        indices_tuple, ref_emb, ref_labels: must be None.

    Returns:
        A scalar: float32, or float64 for float64 input. With a `reducer`, what that returns.

    Example:
        >>> loss = CosFaceLoss(2, 2, margin=0.5, scale=2, weight_init_func=torch.nn.init.eye_).to(device)
        >>> round(loss(torch.eye(2, device=device), torch.tensor([0, 1])).item(), 4)  # log(1 + exp(−1))
        0.3133

    Wang et al., "CosFace: Large Margin Cosine Loss for Deep Face Recognition", 2018.
    """

    _margin_argument = "cos_margin"

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        *,
        margin: float = 0.35,
        scale: float = 64,
        weight_init_func: Callable[[Tensor], object] | None = None,
        weight_regularizer: Regularizer | None = None,
        weight_reg_weight: float = 1,
        distance: object = None,
        reducer: torch.nn.Module | None = None,
        embedding_regularizer: Regularizer | None = None,
        embedding_reg_weight: float = 1,
        collect_stats: bool | None = None,
        precision: Precision = "auto",
    ) -> None:
        super().__init__(
            distance, reducer, embedding_regularizer, embedding_reg_weight, collect_stats, precision
        )
        self.margin = Call(type(self).__name__).finite("margin", margin)
        self._add_classes(
            num_classes, embedding_size, scale, weight_init_func, weight_regularizer, weight_reg_weight
        )
