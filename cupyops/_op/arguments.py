"""What an annotation in a public `def` means: how the argument is checked, and how torch passes it."""

import inspect
import math
from collections.abc import Callable
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, get_args, get_origin

from .._runtime.blas import tf32_allowed
from .._runtime.call import Array, Call, Operand, Real
from .._runtime.dtypes import FLOATS, INTEGERS, NUMBERS_AND_BOOL, TypeSet

PRECISIONS = ("highest", "high", "auto")


class Rule(NamedTuple):
    """A "scalar" is a host float or a one-element array. A "count" may vary under torch.compile."""

    kind: Literal["array", "scalar", "float", "bool", "int", "count", "str"]
    check: Callable[[Call, str, Any], Any]  # gives the value in its plain form, or raises
    optional: bool = False
    # What a scalar does to the logits of a loss over all pairs: they are multiplied by a scale, divided by a
    # temperature, and then a bias is added.
    role: Literal["scale", "temperature", "bias"] = "scale"
    or_array: bool = False  # whether a "float" may be an array instead


def array_rule(types: TypeSet) -> Rule:
    return Rule("array", lambda call, name, value: call.array(name, value, types))


def _scalar(check: Callable[[Call, str, Any], float]) -> Rule:
    return Rule("scalar", lambda call, name, value: call.scalar(name, value, check))


def within(low: float, high: float = math.inf) -> Rule:
    """A finite host float."""
    return Rule("float", lambda call, name, value: call.finite(name, value, low, high))


def _positive(call: Call, name: str, value: Any) -> float:
    return call.positive(name, value)


def _integer(call: Call, name: str, value: Any) -> int:
    return call.integer(name, value)


def _choice(literal: Any) -> Rule:
    options = get_args(literal)
    return Rule("str", lambda call, name, value: call.choice(name, value, options))


def _precision(call: Call, name: str, value: Any) -> str:
    """The torch binder has decided "auto" before this, by torch's settings."""
    chosen: str = call.choice(name, value, PRECISIONS)
    return chosen if chosen != "auto" else "high" if tf32_allowed() else "highest"


Integers: TypeAlias = Annotated[Array, array_rule(INTEGERS)]
Numbers: TypeAlias = Annotated[Array, array_rule(NUMBERS_AND_BOOL)]
Scalar: TypeAlias = Annotated[Operand, _scalar(Call.real)]
Temperature: TypeAlias = Annotated[Operand, _scalar(_positive)._replace(role="temperature")]
Bias: TypeAlias = Annotated[Operand, _scalar(Call.real)._replace(role="bias")]
Finite: TypeAlias = Annotated[Real, within(-math.inf)]
NonNegative: TypeAlias = Annotated[Real, within(0)]
Positive: TypeAlias = Annotated[Real, Rule("float", _positive)]
Axis: TypeAlias = Annotated[int, Rule("int", _integer)]
Reduction: TypeAlias = Literal["mean", "sum", "none"]
Precision: TypeAlias = Annotated[Literal["highest", "high", "auto"], Rule("str", _precision)]

_PLAIN: dict[Any, Rule] = {
    Array: array_rule(FLOATS),
    Array | None: array_rule(FLOATS)._replace(optional=True),
    Operand: array_rule(FLOATS),  # only the elementwise functions on arrays take a host scalar for it
    Real: Rule("float", Call.real),
    bool: Rule("bool", Call.flag),
    int: Rule("count", _integer),
}


def rules_of(function: Callable[..., Any]) -> dict[str, Rule]:
    """One for each argument but `out`, in order."""
    parameters = inspect.signature(function).parameters
    return {name: _rule(each.annotation) for name, each in parameters.items() if name != "out"}


def _rule(annotation: Any) -> Rule:
    if annotation in _PLAIN:
        return _PLAIN[annotation]
    if get_origin(annotation) is Literal:
        return _choice(annotation)
    if get_origin(annotation) is Annotated:
        rule: Rule = annotation.__metadata__[0]
        return rule
    (required,) = set(get_args(annotation)) - {NoneType}
    return _rule(required)._replace(optional=True)
