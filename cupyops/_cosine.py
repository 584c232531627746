"""Unit rows, cosine similarity and the losses made of one cosine.

cos(x, y) = x·y / (max(‖x‖, eps) max(‖y‖, eps)), kept within [-1, 1]. A row whose norm is at most eps gets
a zero gradient. A row whose squared norm overflows gives NaN.
"""

import cupy

from ._core.call import Array, Call, Operand, Real, Shape
from ._core.dtypes import FLOATS, NUMBERS_AND_BOOL, compute_type, promote
from ._core.loss import Answer, Reduction, Request, differentiable
from ._core.map import empty
from ._core.reduce import sum_to_shape
from ._core.row import embeddings, row_loss, run_rows, transform_rows
from ._core.row_plan import RowOp

_NORMALIZE = RowOp("cosine.cuh", "Normalize")
_NORMALIZE_BACKWARD = RowOp("cosine.cuh", "NormalizeBackward")
_SIMILARITY = RowOp("cosine.cuh", "Cosine", ("Similarity",))
_EMBEDDING = RowOp("cosine.cuh", "Cosine", ("CosineEmbedding",))
_BYOL = RowOp("cosine.cuh", "Cosine", ("Byol",))


def normalize(x: Array, *, axis: int = -1, eps: Real = 1e-8, out: Array | None = None) -> cupy.ndarray:
    """x / max(‖x‖, eps) along `axis`."""
    call = Call("normalize")
    return transform_rows(call, _NORMALIZE, call.array("x", x, FLOATS), axis, out, call.finite("eps", eps, 0))


def normalize_backward(
    grad: Operand, x: Array, *, axis: int = -1, eps: Real = 1e-8, out: Array | None = None
) -> cupy.ndarray:
    """The gradient of `normalize` by x."""
    call = Call("normalize_backward")
    rows = call.array("x", x, FLOATS)
    eps = call.finite("eps", eps, 0)
    return transform_rows(call, _NORMALIZE_BACKWARD, rows, axis, out, eps, call.grad(grad, rows.shape))


def _similarity(request: Request, x1: Array, x2: Array, axis: int, eps: Real) -> Answer:
    call = Call(request.name)
    inputs = {"x1": call.array("x1", x1, FLOATS), "x2": call.array("x2", x2, FLOATS)}
    shape = call.broadcast({name: x.shape for name, x in inputs.items()})
    axis, parameters = call.axis(axis, len(shape)), (call.finite("eps", eps, 0), 0.0)
    value_shape: Shape = shape[:axis] + shape[axis + 1 :]
    grad = request.checked_grad(call, value_shape)
    dtype = promote(x.dtype for x in inputs.values())
    with call:
        value = empty(value_shape, dtype) if request.value else None
        # The gradient of a broadcast input stays unrounded until it is summed.
        shared = {name for name in request.wrt if inputs[name].shape != shape}
        full = {n: empty(shape, compute_type(dtype) if n in shared else inputs[n].dtype) for n in request.wrt}
        outputs = [full.get(name) for name in inputs]
        run_rows(_SIMILARITY, shape, axis, list(inputs.values()), outputs, parameters, value=value, grad=grad)
        for name in shared:
            full[name] = sum_to_shape(full[name], inputs[name].shape, inputs[name].dtype)
    return Answer(value, tuple(full.values()))


@differentiable(_similarity, ("x1", "x2"))
def cosine_similarity(x1: Array, x2: Array, *, axis: int = -1, eps: Real = 1e-8) -> cupy.ndarray:
    """The cosine along `axis`, in the inputs' type. They broadcast, so one query can meet a bank."""
    return _similarity(Request("cosine_similarity"), x1, x2, axis, eps).value


def cosine_similarity_backward(
    grad: Operand, x1: Array, x2: Array, *, axis: int = -1, eps: Real = 1e-8
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `cosine_similarity` by x1 and x2, each summed over its broadcast axes."""
    request = Request("cosine_similarity_backward", False, ("x1", "x2"), grad)
    return _similarity(request, x1, x2, axis, eps).gradients


def _embedding(
    request: Request, x1: Array, x2: Array, target: Array, margin: Real, eps: Real, reduction: str
) -> Answer:
    call = Call(request.name)
    inputs = embeddings(call, x1=x1, x2=x2)
    labels = call.array("target", target, NUMBERS_AND_BOOL)
    call.broadcasts_to("target", labels.shape, inputs["x1"].shape[:-1])
    parameters = (call.finite("eps", eps, 0), call.finite("margin", margin))
    return row_loss(request, call, _EMBEDDING, inputs, parameters, reduction, labels)


@differentiable(_embedding, ("x1", "x2"))
def cosine_embedding_loss(
    x1: Array,
    x2: Array,
    target: Array,
    *,
    margin: Real = 0.0,
    eps: Real = 1e-8,
    reduction: Reduction = "mean",
) -> cupy.ndarray:
    """1 - cos for the rows whose target is positive, and max(0, cos - margin) for the others."""
    return _embedding(Request("cosine_embedding_loss"), x1, x2, target, margin, eps, reduction).value


def cosine_embedding_loss_backward(
    grad: Operand,
    x1: Array,
    x2: Array,
    target: Array,
    *,
    margin: Real = 0.0,
    eps: Real = 1e-8,
    reduction: Reduction = "mean",
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `cosine_embedding_loss` by x1 and x2."""
    request = Request("cosine_embedding_loss_backward", False, ("x1", "x2"), grad)
    return _embedding(request, x1, x2, target, margin, eps, reduction).gradients


def _byol(request: Request, prediction: Array, target: Array, eps: Real, reduction: str) -> Answer:
    call = Call(request.name)
    inputs = embeddings(call, prediction=prediction, target=target)
    return row_loss(request, call, _BYOL, inputs, (call.finite("eps", eps, 0), 0.0), reduction)


@differentiable(_byol, ("prediction",))
def byol_loss(
    prediction: Array, target: Array, *, eps: Real = 1e-8, reduction: Reduction = "mean"
) -> cupy.ndarray:
    """2 - 2 cos, the squared distance of the unit rows."""
    return _byol(Request("byol_loss"), prediction, target, eps, reduction).value


def byol_loss_backward(
    grad: Operand, prediction: Array, target: Array, *, eps: Real = 1e-8, reduction: Reduction = "mean"
) -> cupy.ndarray:
    """The gradient of `byol_loss` by prediction. The target has none."""
    request = Request("byol_loss_backward", False, ("prediction",), grad)
    return _byol(request, prediction, target, eps, reduction).gradients[0]
