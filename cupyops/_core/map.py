"""The Map engine: out[i] = f(inputs[i]) for a scalar function in kernels_cu/elementwise."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import cupy

from .call import Shape
from .diagnosis import explained
from .dtypes import FLOATS, DType, c_name, compute_type
from .geometry import Layout
from .launch import OPTIONS
from .map_plan import Formula, plan_launch
from .overlap import overlap, same_elements
from .sources import source
from .tuning import TUNING, plan_cache


class Map:
    """How a formula runs on operands of given layouts. A scalar input's layout is None."""

    def __init__(self, formula: Formula, inputs: Sequence[Layout | None], outputs: Sequence[Layout]) -> None:
        self._launch = plan_launch(formula, inputs, outputs)
        self._general = _elementwise_kernel(formula)
        self._second_absent = (None,) * (2 - len(outputs))
        self._size = outputs[0].size
        # ElementwiseKernel walks in C order, so large arrays are viewed in the order of the result's memory.
        strides = outputs[0].strides(outputs[0].shape)
        order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
        self._order = order if self._size >= TUNING.map_min_elements and order != sorted(order) else None

    def __call__(self, inputs: Sequence[Any], outputs: Sequence[cupy.ndarray]) -> None:
        if self._size == 0:
            return
        if self._launch:
            return self._launch(*outputs, *self._second_absent, *inputs)
        operands = (*inputs, *outputs)
        if self._order:
            shape = outputs[0].shape
            operands = tuple(
                cupy.broadcast_to(x, shape).transpose(self._order) if isinstance(x, cupy.ndarray) else x
                for x in operands
            )
        with explained:
            self._general(*operands)


@cache
def _elementwise_kernel(formula: Formula) -> cupy.ElementwiseKernel:
    # CuPy's 16-bit floats convert only to and from float.
    arguments = ", ".join(
        f"{cast}(({c_name(compute_type(dtype))})x{i})"
        for i, (dtype, cast) in enumerate(zip(formula.inputs, formula.casts, strict=True))
    )
    results = ["result"] if len(formula.results) == 1 else ["result[0]", "result[1]"]
    stores = "".join(
        f" y{i} = {c_name(compute_type(dtype))}({result});"
        for i, (dtype, result) in enumerate(zip(formula.results, results, strict=True))
    )
    return cupy.ElementwiseKernel(
        ", ".join(f"{dtype} x{i}" for i, dtype in enumerate(formula.inputs)),
        ", ".join(f"{dtype} y{i}" for i, dtype in enumerate(formula.results)),
        f"const auto result = op::{formula.function}({arguments});{stores}",
        "cupyops_" + formula.function.replace("<op::", "_").rstrip(">"),
        preamble=source(f"elementwise/{formula.header}"),
        options=OPTIONS,
    )


def empty(shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> cupy.ndarray:
    """A new array whose axes lie in memory in `order`, slowest first; by default in C order."""
    if order is None:
        return cupy.ndarray(shape, dtype)
    return cupy.ndarray([shape[axis] for axis in order], dtype).transpose(
        sorted(order, key=order.__getitem__)
    )


def assign(out: cupy.ndarray, value: Any) -> cupy.ndarray:
    """out[...] = value, on the current device, for a scalar or an array that broadcasts and is cast."""
    if isinstance(value, cupy.ndarray):
        value = unaliased(value, [out])
        plan = _plan_assignment(Layout.of(value), Layout.of(out))
    else:
        value = compute_type(out.dtype).type(value)
        plan = _plan_assignment(None, Layout.of(out))
    plan([value], [out])
    return out


@plan_cache
def _plan_assignment(value: Layout | None, out: Layout) -> Map:
    stored = (value or out).dtype
    compute = compute_type(stored)
    storage = stored if stored in FLOATS and out.dtype in FLOATS else None
    formula = Formula(
        "logic.cuh", "copy", (stored if value else compute,), (c_name(compute),), (out.dtype,), storage
    )
    return Map(formula, [value], [out])


def copied(x: cupy.ndarray, dtype: DType | None = None) -> cupy.ndarray:
    """A new array in C order, on the current device."""
    return assign(empty(x.shape, x.dtype if dtype is None else dtype), x)


def dense(x: cupy.ndarray, dtype: DType | None = None) -> cupy.ndarray:
    """`x` in C order, of this type and on a 16-byte boundary: itself if it is so already."""
    ready = x._c_contiguous and Layout.of(x).misalignment == 0 and (dtype is None or x.dtype == dtype)
    return x if ready else copied(x, dtype)


def unaliased(x: cupy.ndarray, outputs: Sequence[cupy.ndarray]) -> cupy.ndarray:
    """`x`, or a copy if writing one element of an output could change another element of it."""
    for out in outputs:
        if x is not out and overlap(x, out) and not same_elements(x, out):
            return copied(x)
    return x
