"""Elementwise activations and their gradients.

Each `f_backward(grad, ...)` takes the incoming gradient, which broadcasts to the input, and then f's own
arguments. At x = 0 a gradient takes the negative side's branch, as in torch.
"""

from typing import Literal, TypeAlias

import cupy

from ._core.call import Array, Call, Operand, Real
from ._core.dtypes import FLOATS, DType, Kind, compute_type
from ._core.family import Family, Gradient, checked_pair
from ._core.map import assign
from ._core.reduce import sum_to_shape

Approximation: TypeAlias = Literal["none", "tanh", "sigmoid"]
Pair: TypeAlias = tuple[cupy.ndarray, cupy.ndarray]


class _PreluGradient(Gradient):
    """Also gives each element's share of alpha's gradient, unrounded, for the Reduce engine to sum."""

    def result_types(self, common: DType, kinds: dict[str, Kind]) -> tuple[DType, ...]:
        return (*super().result_types(common, kinds), compute_type(common))


_HEADER = "activations.cuh"
_VALUE = Family(_HEADER, FLOATS, full=("x",))
_GRADIENT = Gradient(_HEADER, FLOATS, full=("x",))
_GRADIENT_FROM_OUTPUT = Gradient(_HEADER, FLOATS, full=("output",))
_PRELU_GRADIENT = _PreluGradient(_HEADER, FLOATS, full=("x",))
_GLU = Family(_HEADER, FLOATS, full=("gate", "up"))
_GLU_GRADIENT = Gradient(_HEADER, FLOATS, full=("gate", "up"))

_GELU_GATES = {"none": "Gelu", "tanh": "TanhGelu", "sigmoid": "SigmoidGelu"}


def _with_gelu(name: str, function: str, approximate: str) -> str:
    Call(name).choice("approximate", approximate, _GELU_GATES)
    return f"{function}<op::{_GELU_GATES[approximate]}>"


def relu(x: Operand, *, out: Array | None = None) -> cupy.ndarray:
    """max(x, 0), and NaN for NaN."""
    return _VALUE("relu", out, x=x)


def relu_backward(grad: Operand, x: Operand, *, out: Array | None = None) -> cupy.ndarray:
    """The gradient of `relu` by x."""
    return _GRADIENT("relu_backward", out, grad=grad, x=x)


def leaky_relu(x: Operand, negative_slope: Real = 0.01, *, out: Array | None = None) -> cupy.ndarray:
    """x if x > 0, else negative_slope * x."""
    slope = Call("leaky_relu").real("negative_slope", negative_slope)
    return _VALUE("leaky_relu", out, x=x, negative_slope=slope)


def leaky_relu_backward(
    grad: Operand, x: Operand, negative_slope: Real = 0.01, *, out: Array | None = None
) -> cupy.ndarray:
    """The gradient of `leaky_relu` by x."""
    slope = Call("leaky_relu_backward").real("negative_slope", negative_slope)
    return _GRADIENT("leaky_relu_backward", out, grad=grad, x=x, negative_slope=slope)


def prelu(x: Operand, alpha: Operand, *, out: Array | None = None) -> cupy.ndarray:
    """x if x > 0, else alpha * x, for an array alpha that broadcasts to x."""
    return _VALUE("prelu", out, "leaky_relu", x=x, alpha=alpha)


def prelu_backward(grad: Operand, x: Array, alpha: Array, *, out: tuple[Array, Array] | None = None) -> Pair:
    """The gradients of `prelu` by x and by alpha, summed over the axes that alpha is shared along."""
    call = Call("prelu_backward")
    inputs, slopes = call.array("x", x, FLOATS), call.array("alpha", alpha, FLOATS)
    results = [(inputs.shape, inputs.dtype), (slopes.shape, slopes.dtype)]
    x_out, alpha_out = (None, None) if out is None else checked_pair(call, out, results)
    by_x, shares = _PRELU_GRADIENT(call.name, None, grad=grad, x=inputs, alpha=slopes)
    with call:
        by_alpha = sum_to_shape(shares, slopes.shape, slopes.dtype, alpha_out)
        return by_x if x_out is None else assign(x_out, by_x), by_alpha


def elu(x: Operand, alpha: Real = 1.0, *, out: Array | None = None) -> cupy.ndarray:
    """x if x > 0, else alpha * (exp(x) - 1)."""
    return _VALUE("elu", out, "selu", x=x, alpha=Call("elu").real("alpha", alpha), scale=1.0)


def elu_backward(grad: Operand, x: Operand, alpha: Real = 1.0, *, out: Array | None = None) -> cupy.ndarray:
    """The gradient of `elu` by x."""
    alpha = Call("elu_backward").real("alpha", alpha)
    return _GRADIENT("elu_backward", out, "selu_backward", grad=grad, x=x, alpha=alpha, scale=1.0)


def selu(
    x: Operand,
    *,
    alpha: Real = 1.6732632423543772,
    scale: Real = 1.0507009873554805,
    out: Array | None = None,
) -> cupy.ndarray:
    """scale * elu(x, alpha)."""
    call = Call("selu")
    return _VALUE(call.name, out, x=x, alpha=call.real("alpha", alpha), scale=call.real("scale", scale))


def selu_backward(
    grad: Operand,
    x: Operand,
    *,
    alpha: Real = 1.6732632423543772,
    scale: Real = 1.0507009873554805,
    out: Array | None = None,
) -> cupy.ndarray:
    """The gradient of `selu` by x."""
    call = Call("selu_backward")
    return _GRADIENT(
        call.name, out, grad=grad, x=x, alpha=call.real("alpha", alpha), scale=call.real("scale", scale)
    )


def sigmoid(x: Operand, *, out: Array | None = None) -> cupy.ndarray:
    """1 / (1 + exp(-x))."""
    return _VALUE("sigmoid", out, x=x)


def sigmoid_backward(
    grad: Operand, x: Operand | None = None, *, output: Operand | None = None, out: Array | None = None
) -> cupy.ndarray:
    """The gradient of `sigmoid` by x, from either x or the forward result. Only x keeps the upper tail."""
    name = "sigmoid_backward"
    if (x is None) == (output is None):
        got = "neither" if x is None else "both"
        raise TypeError(Call(name).message("exactly one of x and output", "be given", got))
    if output is None:
        return _GRADIENT(name, out, grad=grad, x=x)
    return _GRADIENT_FROM_OUTPUT(name, out, "sigmoid_backward_from_output", grad=grad, output=output)


def silu(x: Operand, *, out: Array | None = None) -> cupy.ndarray:
    """x * sigmoid(x)."""
    return _VALUE("silu", out, "gated<op::Silu>", x=x)


def silu_backward(grad: Operand, x: Operand, *, out: Array | None = None) -> cupy.ndarray:
    """The gradient of `silu` by x."""
    return _GRADIENT("silu_backward", out, "gated_backward<op::Silu>", grad=grad, x=x)


def softplus(x: Operand, *, out: Array | None = None) -> cupy.ndarray:
    """log(1 + exp(x))."""
    return _VALUE("softplus", out, x=x)


def softplus_backward(grad: Operand, x: Operand, *, out: Array | None = None) -> cupy.ndarray:
    """The gradient of `softplus` by x."""
    return _GRADIENT("softplus_backward", out, grad=grad, x=x)


def gelu(x: Operand, *, approximate: Approximation = "none", out: Array | None = None) -> cupy.ndarray:
    """x * Φ(x). "tanh" is the cubic form with 0.044715, and "sigmoid" is x * sigmoid(1.702 x)."""
    return _VALUE("gelu", out, _with_gelu("gelu", "gated", approximate), x=x)


def gelu_backward(
    grad: Operand, x: Operand, *, approximate: Approximation = "none", out: Array | None = None
) -> cupy.ndarray:
    """The gradient of `gelu` by x."""
    name = "gelu_backward"
    return _GRADIENT(name, out, _with_gelu(name, "gated_backward", approximate), grad=grad, x=x)


def swiglu(gate: Operand, up: Operand, *, out: Array | None = None) -> cupy.ndarray:
    """silu(gate) * up, for equal shapes. The halves of one array are read in place."""
    return _GLU("swiglu", out, "glu<op::Silu>", gate=gate, up=up)


def swiglu_backward(
    grad: Operand, gate: Operand, up: Operand, *, out: tuple[Array, Array] | None = None
) -> Pair:
    """The gradients of `swiglu` by gate and by up. `out` may be the halves of one array."""
    return _GLU_GRADIENT("swiglu_backward", out, "glu_backward<op::Silu>", grad=grad, gate=gate, up=up)


def geglu(
    gate: Operand, up: Operand, *, approximate: Approximation = "none", out: Array | None = None
) -> cupy.ndarray:
    """gelu(gate) * up, for equal shapes. The halves of one array are read in place."""
    return _GLU("geglu", out, _with_gelu("geglu", "glu", approximate), gate=gate, up=up)


def geglu_backward(
    grad: Operand,
    gate: Operand,
    up: Operand,
    *,
    approximate: Approximation = "none",
    out: tuple[Array, Array] | None = None,
) -> Pair:
    """The gradients of `geglu` by gate and by up. `out` may be the halves of one array."""
    name = "geglu_backward"
    return _GLU_GRADIENT(
        name, out, _with_gelu(name, "glu_backward", approximate), grad=grad, gate=gate, up=up
    )
