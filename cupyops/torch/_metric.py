"""Metric learning over all pairs of rows. The functions on arrays have the formulas."""

from torch import Tensor

from .._ops.arguments import Precision, Reduction
from .._ops.margin_softmax import MARGIN_SOFTMAX
from .._ops.multi_similarity import MULTI_SIMILARITY
from .._runtime.call import Real
from ._binder import Binding

_margin_softmax_loss = Binding(MARGIN_SOFTMAX)
_multi_similarity_loss = Binding(MULTI_SIMILARITY)


def margin_softmax_loss(
    z: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    scale: Real = 64.0,
    arc_margin: Real = 0.5,
    cos_margin: Real = 0.0,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
) -> Tensor:
    """ArcFace and CosFace, of z (N, D) against `weight` (classes, D). `arc_margin` is in radians."""
    return _margin_softmax_loss(z, weight, labels, scale, arc_margin, cos_margin, reduction, precision)


def multi_similarity_loss(
    z: Tensor,
    labels: Tensor,
    *,
    alpha: Real = 2.0,
    beta: Real = 50.0,
    base: Real = 0.5,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
) -> Tensor:
    """The multi-similarity loss of z (N, D), whose rows are positives where their labels are equal."""
    return _multi_similarity_loss(z, labels, alpha, beta, base, reduction, precision)
