"""The triplet margin loss."""

import cupy

from .._engines.row import RowOp
from .._runtime.call import Array, Operand
from .arguments import Finite, NonNegative, Reduction
from .rowwise import RowLoss

TRIPLET = RowLoss(
    lambda args: RowOp("triplet.cuh", "Triplet", (args.swap,), (args.eps, args.margin)),
    gradients=("anchor", "positive", "negative"),
)


@TRIPLET.declares
def triplet_margin_loss(
    anchor: Array,
    positive: Array,
    negative: Array,
    *,
    margin: Finite = 1.0,
    eps: NonNegative = 1e-6,
    swap: bool = False,
    reduction: Reduction = "mean",
) -> cupy.ndarray:
    """max(0, d(anchor, positive) - d(anchor, negative) + margin), with d(u, v) = sqrt(‖u - v‖² + eps).

    With `swap`, d(positive, negative) stands in for d(anchor, negative) where it is smaller.
    """
    return TRIPLET.forward(anchor, positive, negative, margin, eps, swap, reduction)


def triplet_margin_loss_backward(
    grad: Operand,
    anchor: Array,
    positive: Array,
    negative: Array,
    *,
    margin: Finite = 1.0,
    eps: NonNegative = 1e-6,
    swap: bool = False,
    reduction: Reduction = "mean",
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `triplet_margin_loss` with respect to anchor, positive and negative."""
    return TRIPLET.backward(grad, anchor, positive, negative, margin, eps, swap, reduction)
