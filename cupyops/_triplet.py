"""The triplet margin loss."""

import cupy

from ._core.call import Array, Call, Operand, Real
from ._core.loss import Answer, Reduction, Request, differentiable
from ._core.row import embeddings, row_loss
from ._core.row_plan import RowOp

_INPUTS = ("anchor", "positive", "negative")


def _triplet(
    request: Request,
    anchor: Array,
    positive: Array,
    negative: Array,
    margin: Real,
    eps: Real,
    swap: bool,
    reduction: str,
) -> Answer:
    call = Call(request.name)
    inputs = embeddings(call, anchor=anchor, positive=positive, negative=negative)
    op = RowOp("triplet.cuh", "Triplet", (call.flag("swap", swap),))
    return row_loss(
        request, call, op, inputs, (call.finite("eps", eps, 0), call.finite("margin", margin)), reduction
    )


@differentiable(_triplet, _INPUTS)
def triplet_margin_loss(
    anchor: Array,
    positive: Array,
    negative: Array,
    *,
    margin: Real = 1.0,
    eps: Real = 1e-6,
    swap: bool = False,
    reduction: Reduction = "mean",
) -> cupy.ndarray:
    """max(0, d(anchor, positive) - d(anchor, negative) + margin), with d(u, v) = sqrt(‖u - v‖² + eps).

    With `swap`, d(positive, negative) stands in for d(anchor, negative) where it is smaller.
    """
    return _triplet(
        Request("triplet_margin_loss"), anchor, positive, negative, margin, eps, swap, reduction
    ).value


def triplet_margin_loss_backward(
    grad: Operand,
    anchor: Array,
    positive: Array,
    negative: Array,
    *,
    margin: Real = 1.0,
    eps: Real = 1e-6,
    swap: bool = False,
    reduction: Reduction = "mean",
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `triplet_margin_loss` by anchor, positive and negative."""
    request = Request("triplet_margin_loss_backward", False, _INPUTS, grad)
    return _triplet(request, anchor, positive, negative, margin, eps, swap, reduction).gradients
