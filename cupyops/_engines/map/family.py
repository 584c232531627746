"""Families of elementwise functions: the checks and type rules between a public `def` and the Map engine."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cupy
import numpy as np

from ..._runtime.call import Call
from ..._runtime.dtypes import (
    BOOL,
    BOOLS,
    FLOAT64,
    FLOATS,
    INTEGERS,
    DType,
    Kind,
    TypeSet,
    c_name,
    compute_type,
    promote,
)
from ..._runtime.layout import PACK_BYTES, Layout, Shape
from ..._runtime.memory import empty, overlap
from ..._runtime.plan import Plan, View
from ..._runtime.tuning import card_plan_cache, plan_cache
from .plan import Formula, result_order
from .run import Map, unaliased


class _Resolved(NamedTuple):
    """The result's shape and types and the kernel to run, which depend only on the operands' layouts."""

    shape: Shape
    order: tuple[int, ...] | None
    results: tuple[DType, ...]
    scalars: tuple[tuple[int, Callable[[Any], Any]], ...]  # each scalar's position and conversion
    run: Map


_PLAIN_TYPES = {cupy.ndarray, bool, int, float, type(None)}  # arguments that the checks pass on unchanged


@plan_cache
def _cache_slot(*key: Any) -> list[Any]:
    """A cache slot for this key. The first call fills it with its _Resolved and its device."""
    return []


class Family:
    """Functions of one header whose operands broadcast and promote, and whose result has the common type.

    `full` names the operands that must have the result's shape. Subclasses override the type rules.
    """

    def __init__(self, header: str, types: TypeSet, full: tuple[str, ...] = ()) -> None:
        self.header = header
        self.types = types
        self.full = full

    def __call__(self, name: str, out: Any, function: str = "", /, **operands: Any) -> Any:
        """Runs the public function `name`. The scalar `function` defaults to the same name."""
        return self.evaluate(name, out, function, operands)

    def evaluate(self, name: str, out: Any, function: str, operands: dict[str, Any]) -> Any:
        # The checks cost more than a small launch, so calls with the same key skip them after the first.
        values = [*operands.values()]
        key: list[Any] = [self, name, function]
        for x in (out, *values):
            if type(x) is cupy.ndarray:
                memory = x.data
                key += x.shape, x.strides, x.dtype, memory.ptr % PACK_BYTES, memory.device_id
            else:
                key.append(type(x))
        if checked := _cache_slot(*key):
            resolved, device = checked
            outputs = [] if out is None else [out]
        else:
            call = Call(name)
            resolved, values, outputs = self._check(call, function, operands, out)
            device = call.device
            if all(type(x) in _PLAIN_TYPES for x in (out, *operands.values())):
                checked[:] = resolved, device

        if device is not None and device != cupy.cuda.runtime.getDevice():
            with cupy.cuda.Device(device):
                return self.evaluate(name, out, function, operands)
        for position, convert in resolved.scalars:
            try:
                values[position] = convert(values[position])
            except OverflowError:
                argument = [*operands][position]
                operands[argument] = self.overflowed(
                    Call(name), argument, values[position], resolved.results[0]
                )
                return self.evaluate(name, out, function, operands)
        if out is None:
            for dtype in resolved.results:
                outputs.append(empty(resolved.shape, dtype, resolved.order))
        else:
            for argument, x in zip(operands, values, strict=True):
                if isinstance(x, cupy.ndarray) and (safe := unaliased(x, outputs)) is not x:
                    return self.evaluate(name, out, function, operands | {argument: safe})
        resolved.run(values, outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def record(
        self, plan: Plan, name: str, function: str, operands: dict[str, Any], outputs: list[View]
    ) -> None:
        """Records `evaluate` as a step of a plan. The operands are checked arrays and host floats."""
        signature = tuple(x.layout if isinstance(x, View) else float for x in operands.values())
        resolved = _resolve(
            plan.device, self, name, function, tuple(operands), signature, tuple(x.layout for x in outputs)
        )
        resolved.run.record(plan, list(operands.values()), outputs)

    def _check(
        self, call: Call, function: str, operands: dict[str, Any], out: Any
    ) -> tuple[_Resolved, list[Any], list[cupy.ndarray]]:
        """Returns the _Resolved, the operands as CuPy arrays or Python scalars, and the `out` arrays."""
        values = [call.operand(argument, x, self.accepts(argument)) for argument, x in operands.items()]
        signature = tuple([Layout.of(x) if isinstance(x, cupy.ndarray) else type(x) for x in values])
        request = (call.device or 0, self, call.name, function, tuple(operands), signature)
        resolved = _resolve(*request, None)
        if out is None:
            return resolved, values, []
        given = _checked_outs(call, out, resolved)
        return _resolve(*request, tuple(map(Layout.of, given))), values, given

    def accepts(self, argument: str) -> TypeSet:
        return self.types

    def promoted(self, argument: str) -> bool:
        """Whether this operand takes part in promotion."""
        return True

    def common_type(self, kinds: list[Kind]) -> DType:
        common = promote(kinds)
        return common if common in self.types else promote([common, float if self.types is FLOATS else int])

    def result_types(self, common: DType, kinds: dict[str, Kind]) -> tuple[DType, ...]:
        return (common,)

    def cast(self, common: DType, kinds: list[Kind]) -> str:
        """The C type in which the scalar function takes its promoted operands."""
        return c_name(compute_type(common))

    def scalar_conversion(self, common: DType) -> Callable[[Any], Any]:
        return compute_type(common).type

    def overflowed(self, call: Call, argument: str, value: int, dtype: DType) -> float:
        """The replacement for an integer scalar that overflows the common type. By default it raises."""
        raise ValueError(call.message(argument, f"fit {dtype}", value))


class TrueDivision(Family):
    def common_type(self, kinds: list[Kind]) -> DType:
        return promote([*kinds, float])


class Comparison(Family):
    def result_types(self, common: DType, kinds: dict[str, Kind]) -> tuple[DType, ...]:
        return (BOOL,)

    def cast(self, common: DType, kinds: list[Kind]) -> str:
        integers_only = all(kind in INTEGERS for kind in kinds)
        return "AnyInteger" if integers_only and common == FLOAT64 else super().cast(common, kinds)

    def scalar_conversion(self, common: DType) -> Callable[[Any], Any]:
        # As in NumPy, a float16 array that was filled with 0.1 equals 0.1.
        compute = compute_type(common).type
        return lambda value: compute(common.type(float(value) if common in FLOATS else value))

    def overflowed(self, call: Call, argument: str, value: int, dtype: DType) -> float:
        return math.inf if value > 0 else -math.inf


class Selection(Family):
    def accepts(self, argument: str) -> TypeSet:
        return self.types if self.promoted(argument) else BOOLS

    def promoted(self, argument: str) -> bool:
        return argument != "condition"


class Gradient(Family):
    """Gives one gradient for each of the `full` operands, in that operand's type."""

    def result_types(self, common: DType, kinds: dict[str, Kind]) -> tuple[DType, ...]:
        return tuple(kind if isinstance(kind := kinds[name], np.dtype) else common for name in self.full)


@card_plan_cache
def _resolve(
    device: int,
    family: Family,
    name: str,
    function: str,
    arguments: tuple[str, ...],
    operands: tuple[Layout | type, ...],
    outputs: tuple[Layout, ...] | None,
) -> _Resolved:
    """`operands` has each array's layout and each scalar's type. `outputs` is None for new arrays."""
    arrays = {a: x for a, x in zip(arguments, operands, strict=True) if isinstance(x, Layout)}
    shape = _result_shape(Call(name), family.full, {a: x.shape for a, x in arrays.items()})
    order = result_order(shape, list(arrays.values()))

    kinds = {a: x.dtype if isinstance(x, Layout) else x for a, x in zip(arguments, operands, strict=True)}
    promoted = [kind for a, kind in kinds.items() if family.promoted(a)]
    common = family.common_type(promoted)
    results = tuple(x.dtype for x in outputs) if outputs else family.result_types(common, kinds)
    scalar_types = {
        a: compute_type(common) if family.promoted(a) else BOOL for a in arguments if a not in arrays
    }
    single_float_type = common in FLOATS and all(
        x.dtype == common for a, x in arrays.items() if family.promoted(a)
    )
    formula = Formula(
        family.header,
        function or name,
        tuple(arrays[a].dtype if a in arrays else scalar_types[a] for a in arguments),
        tuple(family.cast(common, promoted) if family.promoted(a) else c_name(BOOL) for a in arguments),
        results,
        common if single_float_type else None,
    )
    scalars = tuple(
        (arguments.index(a), family.scalar_conversion(common) if family.promoted(a) else np.bool_)
        for a in scalar_types
    )
    outputs = outputs or tuple(Layout.fresh(shape, dtype, order) for dtype in results)
    return _Resolved(
        shape, order, results, scalars, Map(formula, [arrays.get(a) for a in arguments], outputs)
    )


def _result_shape(call: Call, full: tuple[str, ...], shapes: dict[str, Shape]) -> Shape:
    reference = next((argument for argument in full if argument in shapes), None)
    if reference is None:
        return call.broadcast(shapes)
    for argument, shape in shapes.items():
        if argument in full:
            call.shape(argument, shape, shapes[reference], like=reference)
        call.broadcasts_to(argument, shape, shapes[reference])
    return shapes[reference]


def _checked_outs(call: Call, out: Any, resolved: _Resolved) -> list[cupy.ndarray]:
    if len(resolved.results) == 1:
        return [call.out(out, resolved.shape, resolved.results[0])]
    return checked_pair(call, out, [(resolved.shape, dtype) for dtype in resolved.results])


def checked_pair(call: Call, out: Any, results: list[tuple[Shape, DType]]) -> list[cupy.ndarray]:
    """Checks the `out` of a function with two results."""
    if not isinstance(out, tuple | list) or len(out) != 2 or any(x is None for x in out):
        raise TypeError(call.message("out", "be a tuple of two arrays", type(out).__name__))
    pair = [call.out(out[i], *results[i], f"out[{i}]") for i in range(2)]
    if overlap(*pair):
        raise ValueError(call.message("out[1]", "not overlap out[0]", "an array that does"))
    return pair
