"""Cosine similarity, the losses with one term for each row, and those on the statistics of a batch.

With `group` the statistics are over the rows of all ranks, however many each has, so every rank gets the same
result. The ranks' average of the parameters' gradients is then that of one process on the whole batch.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._ops import barlow, cosine, sigreg, sinkhorn, triplet, vicreg
from .._ops.arguments import Precision, Reduction
from .._runtime.call import Real
from ._binder import Binding

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_cosine_similarity = Binding(cosine.SIMILARITY)
_cosine_embedding_loss = Binding(cosine.EMBEDDING)
_byol_loss = Binding(cosine.BYOL)
_triplet_margin_loss = Binding(triplet.TRIPLET)
_barlow_twins_loss = Binding(barlow.BARLOW_TWINS, added=("precision", "gathered_z1", "gathered_z2", "group"))
_vicreg_loss = Binding(vicreg.VICREG)
_sigreg_loss = Binding(sigreg.SIGREG)
_sinkhorn_center = Binding(sinkhorn.SINKHORN)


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
    z1: Tensor,
    z2: Tensor,
    *,
    lambda_param: Real = 5e-3,
    eps: Real = 1e-5,
    precision: Precision = "highest",
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """Σ (1 - Cᵢᵢ)² + lambda_param · Σᵢ≠ⱼ Cᵢⱼ², where C = cross_correlation(z1, z2, standardize=True)."""
    return _barlow_twins_loss(z1, z2, lambda_param, eps, precision, group=group)


def vicreg_loss(
    z1: Tensor,
    z2: Tensor,
    *,
    lambda_param: Real = 25.0,
    mu_param: Real = 25.0,
    nu_param: Real = 1.0,
    eps: Real = 1e-4,
    precision: Precision = "highest",
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """λ mean (z1 − z2)² + μ/2 Σ_views mean relu(1 − √(var + eps)) + ν Σ_views ‖offdiag cov‖² / width."""
    return _vicreg_loss(z1, z2, lambda_param, mu_param, nu_param, eps, precision, group=group)


def sigreg_loss(
    z: Tensor, directions: Tensor, *, knots: int = 17, t_max: Real = 3.0, group: "ProcessGroup | None" = None
) -> Tensor:
    """LeJEPA's distance of z @ directions from a standard normal, for (N, D) or (V, N, D), and (D, M).

    `directions` are used as given, and get no gradient. With `group` all ranks must pass the same ones.
    """
    return _sigreg_loss(z, directions, knots, t_max, group=group)


def sinkhorn_center(
    logits: Tensor,
    *,
    temperature: Tensor | Real = 0.05,
    iterations: int = 3,
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """The (K,) vector c, of mean 0, for which softmax((logits − c) / temperature) is SwAV's assignment.

    It is a constant to autograd, as in SwAV.
    """
    with torch.no_grad():
        return _sinkhorn_center(logits, temperature, iterations, group=group)
