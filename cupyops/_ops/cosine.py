"""Unit rows, cosine similarity and the losses made of one cosine.

cos(x, y) = x·y / (max(‖x‖, eps) max(‖y‖, eps)), kept within [-1, 1]. A row whose norm is at most eps gets
a zero gradient. A row whose squared norm overflows gives NaN.
"""

import itertools
import math

import cupy

from .._engines.row import RowOp, run_rows
from .._runtime.call import Array, Call, Operand
from .._runtime.dtypes import promote
from .._runtime.layout import Shape
from .._runtime.plan import Plan
from .arguments import Axis, Finite, NonNegative, Numbers, Reduction
from .declaration import Arguments, Op, Request, Spec
from .rowwise import RowLoss, RowTransform


class _Similarity(Op):
    is_loss = True

    def check(self, call: Call, args: Arguments) -> None:
        call.axis(args.axis, len(call.broadcast({"x1": args.x1.shape, "x2": args.x2.shape})))

    def _rows(self, args: Arguments) -> tuple[Shape, int]:
        """The shape to which both broadcast, and the axis counted from the front."""
        sizes = itertools.zip_longest(args.x1.shape[::-1], args.x2.shape[::-1], fillvalue=1)
        shape = tuple(m if n == 1 else n for n, m in sizes)[::-1]
        return shape, args.axis % max(len(shape), 1)

    def result(self, args: Arguments) -> Spec:
        shape, axis = self._rows(args)
        return Spec(shape[:axis] + shape[axis + 1 :], promote([args.x1.dtype, args.x2.dtype]))

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        shape, axis = self._rows(args)
        op, inputs = RowOp("cosine.cuh", "Cosine", ("Similarity",), (args.eps,)), [args.x1, args.x2]
        dx1, dx2 = outputs = [request.gradients.get(name) for name in self.gradients]
        # One pass can sum over one set of axes.
        if dx1 and dx2 and max(dx1.size, dx2.size) < math.prod(shape):
            run_rows(plan, op, shape, axis, inputs, [None, outputs.pop()], grad=request.grad)
        run_rows(plan, op, shape, axis, inputs, outputs, value=request.value, grad=request.grad)


NORMALIZE = RowTransform(
    lambda args: RowOp("cosine.cuh", "Normalize", (), (args.eps,)),
    lambda args: RowOp("cosine.cuh", "NormalizeBackward", (), (args.eps,)),
)
SIMILARITY = _Similarity(gradients=("x1", "x2"))
EMBEDDING = RowLoss(
    lambda args: RowOp("cosine.cuh", "Cosine", ("CosineEmbedding",), (args.eps, args.margin)),
    gradients=("x1", "x2"),
    label="target",
)
BYOL = RowLoss(lambda args: RowOp("cosine.cuh", "Cosine", ("Byol",), (args.eps,)), gradients=("prediction",))


@NORMALIZE.declares
def normalize(
    x: Array, *, axis: Axis = -1, eps: NonNegative = 1e-8, out: Array | None = None
) -> cupy.ndarray:
    """x / max(‖x‖, eps) along `axis`."""
    return NORMALIZE.forward(x, axis, eps, out=out)


def normalize_backward(
    grad: Operand, x: Array, *, axis: Axis = -1, eps: NonNegative = 1e-8, out: Array | None = None
) -> cupy.ndarray:
    """The gradient of `normalize` with respect to x."""
    return NORMALIZE.backward(grad, x, axis, eps, out=out)


@SIMILARITY.declares
def cosine_similarity(x1: Array, x2: Array, *, axis: Axis = -1, eps: NonNegative = 1e-8) -> cupy.ndarray:
    """The cosine along `axis`, in the inputs' type. They broadcast, so one query can meet a bank."""
    return SIMILARITY.forward(x1, x2, axis, eps)


def cosine_similarity_backward(
    grad: Operand, x1: Array, x2: Array, *, axis: Axis = -1, eps: NonNegative = 1e-8
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `cosine_similarity` with respect to x1 and x2, each summed over its broadcast axes."""
    return SIMILARITY.backward(grad, x1, x2, axis, eps)


@EMBEDDING.declares
def cosine_embedding_loss(
    x1: Array,
    x2: Array,
    target: Numbers,
    *,
    margin: Finite = 0.0,
    eps: NonNegative = 1e-8,
    reduction: Reduction = "mean",
) -> cupy.ndarray:
    """1 - cos for the rows whose target is positive, and max(0, cos - margin) for the others."""
    return EMBEDDING.forward(x1, x2, target, margin, eps, reduction)


def cosine_embedding_loss_backward(
    grad: Operand,
    x1: Array,
    x2: Array,
    target: Numbers,
    *,
    margin: Finite = 0.0,
    eps: NonNegative = 1e-8,
    reduction: Reduction = "mean",
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `cosine_embedding_loss` with respect to x1 and x2."""
    return EMBEDDING.backward(grad, x1, x2, target, margin, eps, reduction)


@BYOL.declares
def byol_loss(
    prediction: Array, target: Array, *, eps: NonNegative = 1e-8, reduction: Reduction = "mean"
) -> cupy.ndarray:
    """2 - 2 cos, the squared distance of the unit rows."""
    return BYOL.forward(prediction, target, eps, reduction)


def byol_loss_backward(
    grad: Operand, prediction: Array, target: Array, *, eps: NonNegative = 1e-8, reduction: Reduction = "mean"
) -> cupy.ndarray:
    """The gradient of `byol_loss` with respect to prediction. The target has none."""
    return BYOL.backward(grad, prediction, target, eps, reduction)
