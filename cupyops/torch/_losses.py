"""Cosine similarity, the losses with one term for each row, and Barlow Twins."""

from torch import Tensor

from .._ops import barlow, cosine, triplet
from .._ops.arguments import Precision, Reduction
from .._runtime.call import Real
from ._binder import Binding

_cosine_similarity = Binding(cosine.SIMILARITY)
_cosine_embedding_loss = Binding(cosine.EMBEDDING)
_byol_loss = Binding(cosine.BYOL)
_triplet_margin_loss = Binding(triplet.TRIPLET)
_barlow_twins_loss = Binding(barlow.BARLOW_TWINS, added=("precision",))


def cosine_similarity(x1: Tensor, x2: Tensor, *, dim: int = -1, eps: Real = 1e-8) -> Tensor:
    """The cosine along `dim`, in the inputs' type. They broadcast, so one query can meet a bank."""
    return _cosine_similarity(x1, x2, dim, eps)


def cosine_embedding_loss(
    x1: Tensor,
    x2: Tensor,
    target: Tensor,
    *,
    margin: Real = 0.0,
    eps: Real = 1e-8,
    reduction: Reduction = "mean",
) -> Tensor:
    """1 - cos for the rows whose target is positive, and max(0, cos - margin) for the others."""
    return _cosine_embedding_loss(x1, x2, target, margin, eps, reduction)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    margin: Real = 1.0,
    eps: Real = 1e-6,
    swap: bool = False,
    reduction: Reduction = "mean",
) -> Tensor:
    """max(0, d(anchor, positive) - d(anchor, negative) + margin), with d(u, v) = sqrt(‖u - v‖² + eps).

    With `swap`, d(positive, negative) stands in for d(anchor, negative) where it is smaller.
    """
    return _triplet_margin_loss(anchor, positive, negative, margin, eps, swap, reduction)


def byol_loss(
    prediction: Tensor, target: Tensor, *, eps: Real = 1e-8, reduction: Reduction = "mean"
) -> Tensor:
    """2 - 2 cos, the squared distance of the unit rows. The target gets no gradient."""
    return _byol_loss(prediction, target, eps, reduction)


def barlow_twins_loss(
    z1: Tensor, z2: Tensor, *, lambda_param: Real = 5e-3, eps: Real = 1e-5, precision: Precision = "highest"
) -> Tensor:
    """Σ (1 - Cᵢᵢ)² + lambda_param · Σᵢ≠ⱼ Cᵢⱼ², where C = cross_correlation(z1, z2, standardize=True)."""
    return _barlow_twins_loss(z1, z2, lambda_param, eps, precision)
