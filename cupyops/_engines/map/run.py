"""Runs a scalar function or a copy over arrays, eagerly or as a step of a plan."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import cupy

from ..._runtime.diagnosis import explained
from ..._runtime.dtypes import FLOATS, DType, c_name, compute_type
from ..._runtime.launch import OPTIONS
from ..._runtime.layout import Layout
from ..._runtime.memory import empty, overlap, same_elements
from ..._runtime.plan import HostFloat, Plan, View
from ..._runtime.sources import source
from ..._runtime.tuning import TUNING, card_plan_cache
from .plan import Formula, plan_launch


class Map:
    """A formula's launch for operands of given layouts. A scalar input's layout is None."""

    def __init__(self, formula: Formula, inputs: Sequence[Layout | None], outputs: Sequence[Layout]) -> None:
        self._launch = plan_launch(formula, inputs, outputs)
        self._fallback = _elementwise_kernel(formula)
        self._second_absent = (0,) * (2 - len(outputs))
        self._input_types = formula.inputs
        self._size = outputs[0].size
        # ElementwiseKernel runs in C order, so large arrays are viewed in the order of the result's memory.
        order = outputs[0].order
        self._order = order if self._size >= TUNING.map_min_elements and order != sorted(order) else None

    def __call__(self, inputs: Sequence[Any], outputs: Sequence[cupy.ndarray]) -> None:
        """Launches on the current device. Scalars must already have the formula's input types."""
        if self._launch:
            self._launch(*outputs, *self._second_absent, *inputs)
        elif self._size:
            self._run_fallback(*inputs, *outputs)

    def record(self, plan: Plan, inputs: Sequence[View | HostFloat | float], outputs: Sequence[View]) -> None:
        typed = [
            x if isinstance(x, View) else x.then(dtype.type) if isinstance(x, HostFloat) else dtype.type(x)
            for x, dtype in zip(inputs, self._input_types, strict=True)
        ]
        if self._launch:
            plan.add(self._launch, *outputs, *self._second_absent, *typed)
        elif self._size:
            plan.call(self._run_fallback, *typed, *outputs)

    def _run_fallback(self, *operands: Any) -> None:
        if self._order:
            shape = operands[-1].shape
            operands = tuple(
                cupy.broadcast_to(x, shape).transpose(self._order) if isinstance(x, cupy.ndarray) else x
                for x in operands
            )
        explained(self._fallback, *operands)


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
        preamble=source(f"ops/{formula.header}"),
        options=OPTIONS,
    )


def assign(out: cupy.ndarray, value: Any) -> cupy.ndarray:
    """out[...] = value, on the current device, for a scalar or an array that broadcasts and is cast."""
    if isinstance(value, cupy.ndarray):
        value = unaliased(value, [out])
        copy = _plan_assignment(out.data.device_id, Layout.of(value), Layout.of(out))
    else:
        value = compute_type(out.dtype).type(value)
        copy = _plan_assignment(out.data.device_id, None, Layout.of(out))
    copy([value], [out])
    return out


def record_assign(plan: Plan, out: View, value: View | HostFloat | float) -> View:
    """`assign` as a step of a plan. `out` and `value` must not overlap."""
    _plan_assignment(plan.device, value.layout if isinstance(value, View) else None, out.layout).record(
        plan, [value], [out]
    )
    return out


def record_copy(plan: Plan, x: View, dtype: DType) -> View:
    """Records a copy of x into a temporary in C order."""
    return record_assign(plan, plan.empty(x.shape, dtype), x)


@card_plan_cache
def _plan_assignment(device: int, value: Layout | None, out: Layout) -> Map:
    stored = (value or out).dtype
    compute = compute_type(stored)
    storage = stored if stored in FLOATS and out.dtype in FLOATS else None
    formula = Formula(
        "logic.cuh", "copy", (stored if value else compute,), (c_name(compute),), (out.dtype,), storage
    )
    return Map(formula, [value], [out])


def copied(x: cupy.ndarray, dtype: DType | None = None) -> cupy.ndarray:
    """A copy of x in C order, on the current device."""
    return assign(empty(x.shape, x.dtype if dtype is None else dtype), x)


def unaliased(x: cupy.ndarray, outputs: Sequence[cupy.ndarray]) -> cupy.ndarray:
    """`x`, or a copy if writing one element of an output could change another element of it."""
    for out in outputs:
        if x is not out and overlap(x, out) and not same_elements(x, out):
            return copied(x)
    return x
