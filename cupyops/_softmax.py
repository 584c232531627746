"""Softmax along any axis."""

import cupy

from ._core.call import Array, Call, Operand, Real
from ._core.dtypes import FLOATS
from ._core.row import transform_rows
from ._core.row_plan import RowOp

_SOFTMAX = RowOp("softmax.cuh", "Softmax", (False,))
_SOFTMAX_BACKWARD = RowOp("softmax.cuh", "SoftmaxBackward")
_CONTRASTIVE_SOFTMAX = RowOp("softmax.cuh", "Softmax", (True,))


def softmax(x: Array, axis: int = -1, *, out: Array | None = None) -> cupy.ndarray:
    """exp(x) over its sum along `axis`. -inf gives 0, but a row of nothing else gives NaN, as in torch."""
    call = Call("softmax")
    return transform_rows(call, _SOFTMAX, call.array("x", x, FLOATS), axis, out)


def softmax_backward(grad: Operand, x: Array, axis: int = -1, *, out: Array | None = None) -> cupy.ndarray:
    """The gradient of `softmax` by x, which is the input and not the forward result."""
    call = Call("softmax_backward")
    logits = call.array("x", x, FLOATS)
    return transform_rows(call, _SOFTMAX_BACKWARD, logits, axis, out, grad=call.grad(grad, logits.shape))


def nt_xent_softmax(similarity: Array, *, temperature: Real = 0.5, out: Array | None = None) -> cupy.ndarray:
    """The row softmax of a square matrix over `temperature`. The diagonal is left out and comes out 0."""
    call = Call("nt_xent_softmax")
    matrix = call.array("similarity", similarity, FLOATS)
    if matrix.ndim != 2 or not 2 <= matrix.shape[0] == matrix.shape[1]:
        raise ValueError(call.message("similarity", "be square and at least 2 × 2", f"shape {matrix.shape}"))
    return transform_rows(
        call, _CONTRASTIVE_SOFTMAX, matrix, 1, out, 1 / call.positive("temperature", temperature)
    )
