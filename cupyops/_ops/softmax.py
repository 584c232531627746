"""Softmax along any axis."""

import cupy

from .._engines.row import RowOp
from .._runtime.call import Array, Call, Operand
from .arguments import Axis, Positive
from .declaration import Arguments
from .rowwise import RowTransform


class _OffDiagonalSoftmax(RowTransform):
    def check(self, call: Call, args: Arguments) -> None:
        shape = args.similarity.shape
        if len(shape) != 2 or not 2 <= shape[0] == shape[1]:
            raise ValueError(call.message("similarity", "be square and at least 2 × 2", f"shape {shape}"))


SOFTMAX = RowTransform(
    lambda _: RowOp("softmax.cuh", "Softmax", (False,)), lambda _: RowOp("softmax.cuh", "SoftmaxBackward")
)
NT_XENT_SOFTMAX = _OffDiagonalSoftmax(
    lambda args: RowOp("softmax.cuh", "Softmax", (True,), (args.temperature.then(lambda t: 1 / t),))
)


@SOFTMAX.declares
def softmax(x: Array, axis: Axis = -1, *, out: Array | None = None) -> cupy.ndarray:
    """exp(x) over its sum along `axis`. -inf gives 0, but a row of nothing else gives NaN, as in torch."""
    return SOFTMAX.forward(x, axis, out=out)


def softmax_backward(grad: Operand, x: Array, axis: Axis = -1, *, out: Array | None = None) -> cupy.ndarray:
    """The gradient of `softmax` with respect to x, which is the input and not the forward result."""
    return SOFTMAX.backward(grad, x, axis, out=out)


@NT_XENT_SOFTMAX.declares
def nt_xent_softmax(
    similarity: Array, *, temperature: Positive = 0.5, out: Array | None = None
) -> cupy.ndarray:
    """The row softmax of a square matrix over `temperature`. The diagonal is left out and comes out 0."""
    return NT_XENT_SOFTMAX.forward(similarity, temperature, out=out)
