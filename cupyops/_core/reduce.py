"""The Reduce engine: sums, means and extremes over any axes, on the current device."""

import math
from functools import cache

import cupy
import numpy as np

from .call import Shape
from .diagnosis import explained
from .dtypes import BOOL, FLOAT64, FLOATS, UINT64, DType, c_name, compute_type
from .geometry import Layout
from .launch import OPTIONS, hardware
from .map import assign, empty
from .overlap import overlap
from .reduce_plan import Reducer, plan_reduction
from .sources import source


def reduce(operation: str, x: cupy.ndarray, axes: tuple[int, ...], out: cupy.ndarray) -> cupy.ndarray:
    """Write the "sum", "mean", "max" or "min" of x over ascending `axes` to `out`, which may keep them."""
    if out.size == 0:
        return out
    if x.size == 0:
        return assign(out, math.nan if operation == "mean" else 0)
    if overlap(x, out):
        return assign(out, reduce(operation, x, axes, empty(out.shape, out.dtype)))

    reducer = _reducer(operation, x, out)
    keepdims = out.ndim == x.ndim
    plan = plan_reduction(
        reducer, Layout.of(x), _with_axes(Layout.of(out), () if keepdims else axes), hardware()
    )
    if plan is None:
        kernel = _reduction_kernel(reducer.name, reducer.total, x.dtype, out.dtype)
        with explained:
            kernel(x, np.int64(reducer.divisor), out, axis=axes, keepdims=keepdims)
    elif plan.second is None:
        plan.first(x, out)
    else:
        partials = empty((plan.partials,), reducer.total)
        plan.first(x, partials)
        plan.second(partials, out)
    return out


def sum_to_shape(
    x: cupy.ndarray, shape: Shape, dtype: DType, out: cupy.ndarray | None = None
) -> cupy.ndarray:
    """The gradient of an array of `shape` that was broadcast to x's shape, from the gradient x."""
    out = empty(shape, dtype) if out is None else out
    padded = out[(None,) * (x.ndim - out.ndim) + (...,)]
    reduce("sum", x, tuple(axis for axis in range(x.ndim) if padded.shape[axis] != x.shape[axis]), padded)
    return out


def _reducer(operation: str, x: cupy.ndarray, out: cupy.ndarray) -> Reducer:
    if operation in ("max", "min"):
        return Reducer(operation.title(), np.dtype(np.uint8) if x.dtype == BOOL else compute_type(x.dtype))
    total = compute_type(x.dtype) if x.dtype in FLOATS else FLOAT64 if operation == "mean" else UINT64
    return Reducer("Sum", total, x.size // out.size if operation == "mean" else 1)


def _with_axes(out: Layout, axes: tuple[int, ...]) -> Layout:
    shape, strides = list(out.shape), list(out.byte_strides)
    for axis in axes:
        shape.insert(axis, 1)
        strides.insert(axis, 0)
    return Layout(tuple(shape), tuple(strides), out.dtype)


@cache
def _reduction_kernel(name: str, total: DType, stored: DType, result: DType) -> cupy.ReductionKernel:
    # Its threads add long runs one by one, which only double keeps as accurate as a tree of floats.
    wide = c_name(FLOAT64 if name == "Sum" and total in FLOATS else total)
    operation = f"cupyops::{name}<{wide}>"
    return cupy.ReductionKernel(
        f"{stored} x, int64 divisor",
        f"{result} y",
        f"({c_name(compute_type(stored))})x",
        f"{operation}::merge(a, b)",
        f"y = {c_name(compute_type(result))}(divided(a, divisor))",
        f"{operation}::identity()",
        f"cupyops_{name.lower()}",
        reduce_type=wide,
        preamble=source("common/reducers.cuh"),
        options=OPTIONS,
    )
