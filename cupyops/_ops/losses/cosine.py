"""Row normalisation, cosine similarity, and the losses of one cosine per row.

cos(x, y) = x·y / (max(‖x‖, eps) max(‖y‖, eps)), kept within [-1, 1]. A row whose norm is at most eps gets
a zero gradient. A row whose squared norm overflows gives NaN.
"""

import itertools
import math

import cupy

from ..._engines.row import RowOp, run_rows
from ..._op.arguments import Axis, Finite, NonNegative, Numbers, Reduction
from ..._op.declaration import Arguments, Op, Request, Spec
from ..._op.rowwise import RowLoss, RowTransform
from ..._op.sizes import broadcast
from ..._runtime.call import Array, Call, Operand
from ..._runtime.dtypes import promote
from ..._runtime.layout import Shape
from ..._runtime.plan import Plan


class _Similarity(Op):
    is_loss = True

    def check(self, call: Call, args: Arguments) -> None:
        call.axis(args.axis, len(call.broadcast({"x1": args.x1.shape, "x2": args.x2.shape})))

    def _rows(self, args: Arguments) -> tuple[Shape, int]:
        """The broadcast shape, and the axis as a non-negative index."""
        sizes = itertools.zip_longest(args.x1.shape[::-1], args.x2.shape[::-1], fillvalue=1)
        shape = tuple(broadcast(n, m) for n, m in sizes)[::-1]
        return shape, args.axis % max(len(shape), 1)

    def result(self, args: Arguments) -> Spec:
        shape, axis = self._rows(args)
        return Spec(shape[:axis] + shape[axis + 1 :], promote([args.x1.dtype, args.x2.dtype]))

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        shape, axis = self._rows(args)
        op = RowOp("cosine.cuh", "Cosine", ("Similarity",), (args.eps,))
        inputs = [args.x1, args.x2]
        outputs = [request.gradients.get(name) for name in self.gradients]
        dx1, dx2 = outputs
        # A pass sums over only one set of axes, so two broadcast inputs need a pass each.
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
    """The cosine x1 · x2 / (‖x1‖ ‖x2‖) along an axis, kept within [−1, 1].

    Args:
        x1, x2: shapes that broadcast, so one query (D,) can meet a bank (N, D).
        axis: the axis of the broadcast shape along which the rows run.
        eps: the least norm that a row is divided by. A row whose norm is at most this gets a zero gradient.

    Returns:
        The broadcast shape without that axis, in the inputs' common type.

    Example:
        >>> query, bank = cupy.asarray([3, 4], np.float32), cupy.asarray([[1, 0], [0, 1]], np.float32)
        >>> [round(cos, 4) for cos in cupyops.cosine_similarity(query, bank).tolist()]
        [0.6, 0.8]
    """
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
    """1 − cos for each pair of rows that is similar, and max(0, cos − margin) for each that is not.

    Args:
        x1, x2: one shape (..., D).
        target: numbers or bools that broadcast to (...). Above 0 means similar, and 0 or less dissimilar.
        margin: the cosine up to which a dissimilar pair costs nothing.
        eps: the least norm that a row is divided by. A row whose norm is at most this gets a zero gradient.
        reduction: "mean", "sum" or "none".

    Returns:
        A scalar, or (...) for "none": float32, or float64 if x1 or x2 is.

    Example:
        >>> x1, x2 = cupy.asarray([[3, 4], [3, 4]], np.float32), cupy.asarray([[1, 0], [0, 1]], np.float32)
        >>> loss = cupyops.cosine_embedding_loss(x1, x2, cupy.asarray([1, -1]), margin=0.5)
        >>> round(float(loss), 4)  # the mean of 1 − 0.6 and 0.8 − 0.5
        0.35
    """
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
    """2 − 2 cos for each pair of rows, which is the squared distance of the unit rows.

    Args:
        prediction: (..., D), from the online network.
        target: the same shape, from the target network. It has no gradient.
        eps: the least norm that a row is divided by. A row whose norm is at most this gets a zero gradient.
        reduction: "mean", "sum" or "none".

    Returns:
        A scalar, or (...) for "none": float32, or float64 for float64 input.

    Example:
        >>> prediction, target = cupy.asarray([[3, 4]], np.float32), cupy.asarray([[1, 0]], np.float32)
        >>> round(float(cupyops.byol_loss(prediction, target)), 4)  # 2 − 2 · 3/5
        0.8

    Grill et al., "Bootstrap Your Own Latent: A New Approach to Self-Supervised Learning", 2020.
    """
    return BYOL.forward(prediction, target, eps, reduction)


def byol_loss_backward(
    grad: Operand, prediction: Array, target: Array, *, eps: NonNegative = 1e-8, reduction: Reduction = "mean"
) -> cupy.ndarray:
    """The gradient of `byol_loss` with respect to prediction. The target has none."""
    return BYOL.backward(grad, prediction, target, eps, reduction)
