"""The Row engine: ops that reduce each row to a few statistics and make its outputs from them."""

import math
from collections.abc import Sequence
from typing import Any

import cupy

from .call import Array, Call, Shape
from .dtypes import FLOATS, compute_type, promote
from .geometry import Layout
from .launch import hardware
from .loss import REDUCTIONS, Answer, Request
from .map import assign, empty, unaliased
from .reduce import reduce
from .row_plan import RowOp, plan_rows


def run_rows(
    op: RowOp,
    shape: Shape,
    axis: int,
    inputs: Sequence[cupy.ndarray],
    outputs: Sequence[cupy.ndarray | None],
    parameters: tuple[float, float],
    *,
    value: cupy.ndarray | None = None,
    grad: Any = 1.0,
    grad_factor: float = 1.0,
    label: cupy.ndarray | None = None,
) -> None:
    """Run `op` on the current device along `axis` of up to three inputs that broadcast to `shape`.

    `value`, `label` and `grad`, which may also be a float, have one element for each row.
    """
    if 0 in shape[:axis] + shape[axis + 1 :]:
        return
    if not isinstance(grad, cupy.ndarray):
        grad, grad_factor = None, grad * grad_factor
    arrays = (*(*inputs, None, None)[:3], *(*outputs, None, None)[:3], value, grad, label)
    plan = plan_rows(op, shape, axis, tuple([x if x is None else Layout.of(x) for x in arrays]), hardware())
    partials = empty((plan.partials,), plan.compute) if plan.partials else None
    for kernel, grid in plan.passes:
        kernel(grid, plan.threads, plan.walk, *arrays, partials, grad_factor, *parameters, shared=plan.shared)


def transform_rows(
    call: Call,
    op: RowOp,
    x: cupy.ndarray,
    axis: int,
    out: Array | None,
    parameter: float = 0.0,
    grad: Any = None,
) -> cupy.ndarray:
    """A public function whose result has x's shape and type. A `_backward` passes its checked `grad`."""
    axis = call.axis(axis, x.ndim)
    target = call.out(out, x.shape, x.dtype)
    with call:
        if isinstance(grad, float):
            grad = assign(empty((), compute_type(x.dtype)), grad)
        inputs = [x] if grad is None else [x, grad]
        if target is None:
            target = empty(x.shape, x.dtype)
        else:
            inputs = [unaliased(array, [target]) for array in inputs]
        run_rows(op, x.shape, axis, inputs, [target], (parameter, 0.0))
    return target


def embeddings(call: Call, **arguments: Array) -> dict[str, cupy.ndarray]:
    """Float arrays of one shape, whose last axis is the embedding."""
    arrays = {name: call.array(name, value, FLOATS) for name, value in arguments.items()}
    first_name, first = next(iter(arrays.items()))
    if first.ndim == 0:
        raise ValueError(call.message(first_name, "have an embedding axis", "a 0-d array"))
    for name, x in arrays.items():
        call.shape(name, x.shape, first.shape, like=first_name)
    return arrays


def row_loss(
    request: Request,
    call: Call,
    op: RowOp,
    inputs: dict[str, cupy.ndarray],
    parameters: tuple[float, float],
    reduction: str,
    label: cupy.ndarray | None = None,
) -> Answer:
    """A loss with one term for each row of its `embeddings`: value and gradients in one pass over them."""
    call.choice("reduction", reduction, REDUCTIONS)
    arrays = list(inputs.values())
    shape = arrays[0].shape
    grad = request.checked_grad(call, shape[:-1] if reduction == "none" else ())
    factor = 1 / max(math.prod(shape[:-1]), 1) if reduction == "mean" else 1.0
    with call:
        dtype = compute_type(promote(x.dtype for x in arrays))
        value = empty(shape[:-1], dtype) if request.value else None
        gradients = {name: empty(shape, inputs[name].dtype) for name in request.wrt}
        outputs = [gradients.get(name) for name in inputs]
        run_rows(
            op,
            shape,
            len(shape) - 1,
            arrays,
            outputs,
            parameters,
            value=value,
            grad=grad,
            grad_factor=factor,
            label=label,
        )
        if value is not None and reduction != "none" and value.ndim:
            value = reduce(reduction, value, tuple(range(value.ndim)), empty((), dtype))
    return Answer(value, tuple(gradients.values()))
