"""Reductions over any set of axes. Floats are accumulated in float32 or wider, in a fixed order."""

from collections.abc import Sequence
from typing import TypeAlias

import cupy

from ..._engines.map import copied
from ..._engines.reduce import reduce
from ..._runtime.call import Array, Call
from ..._runtime.dtypes import FLOAT64, FLOATS, INT64, NUMBERS_AND_BOOL, UINT64, DType
from ..._runtime.layout import Layout
from ..._runtime.memory import empty, overlap
from ..._runtime.plan import Plan
from ..._runtime.tuning import card_plan_cache

Axes: TypeAlias = int | Sequence[int] | None


def sum(x: Array, axis: Axes = None, *, keepdims: bool = False, out: Array | None = None) -> cupy.ndarray:
    """The sum over `axis`, by default all axes. Integers and bool give int64, unsigned integers uint64."""
    return _reduction("sum", x, axis, keepdims, out)


def mean(x: Array, axis: Axes = None, *, keepdims: bool = False, out: Array | None = None) -> cupy.ndarray:
    """The mean over `axis`, by default all axes; NaN if they are empty. Integers and bool give float64."""
    return _reduction("mean", x, axis, keepdims, out)


def max(x: Array, axis: Axes = None, *, keepdims: bool = False, out: Array | None = None) -> cupy.ndarray:
    """The largest element along `axis`, by default all axes; NaN if there is one."""
    return _reduction("max", x, axis, keepdims, out)


def min(x: Array, axis: Axes = None, *, keepdims: bool = False, out: Array | None = None) -> cupy.ndarray:
    """The smallest element along `axis`, by default all axes; NaN if there is one."""
    return _reduction("min", x, axis, keepdims, out)


def _reduction(name: str, x: Array, axis: Axes, keepdims: bool, out: Array | None) -> cupy.ndarray:
    call = Call(name)
    array = call.array("x", x, NUMBERS_AND_BOOL)
    axes = _checked_axes(call, axis, array.ndim)
    if name in ("max", "min") and any(array.shape[i] == 0 for i in axes):
        raise ValueError(call.message("x", f"have elements along the axes {axes}", f"shape {array.shape}"))
    keepdims = call.flag("keepdims", keepdims)
    shape = tuple(1 if i in axes else n for i, n in enumerate(array.shape) if keepdims or i not in axes)
    dtype = _result_type(name, array.dtype)
    target = call.out(out, shape, dtype)
    with call:
        if target is None:
            target = empty(shape, dtype)
        elif overlap(array, target):
            array = copied(array)
        plan = _plan(array.data.device_id, name, Layout.of(array), axes, Layout.of(target))
        plan.run_in_cupy([array.data.ptr, target.data.ptr])
    return target


@card_plan_cache
def _plan(device: int, name: str, x: Layout, axes: tuple[int, ...], out: Layout) -> Plan:
    plan = Plan(device)
    reduce(plan, name, plan.operand(x), axes, plan.operand(out))
    return plan.finish()


def _checked_axes(call: Call, axis: Axes, ndim: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(ndim))
    axes = sorted(call.axis(i, ndim) for i in (axis if isinstance(axis, Sequence) else [axis]))
    if len(set(axes)) < len(axes):
        raise ValueError(call.message("axis", "name each axis once", axis))
    return tuple(axes)


def _result_type(name: str, dtype: DType) -> DType:
    if dtype in FLOATS or name in ("max", "min"):
        return dtype
    return FLOAT64 if name == "mean" else UINT64 if dtype.kind == "u" else INT64
