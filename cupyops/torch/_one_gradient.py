"""One of the two gradients of prelu, swiglu and geglu, for when autograd needs only that of `position`."""

import cupy

from .._activations import _GRADIENT, _HEADER, _with_gelu
from .._core.dtypes import FLOATS, DType, Kind, compute_type
from .._core.family import Family, Gradient
from .._core.reduce import sum_to_shape


class _Unrounded(Family):
    def result_types(self, common: DType, kinds: dict[str, Kind]) -> tuple[DType, ...]:
        return (compute_type(common),)


_SHARES = _Unrounded(_HEADER, FLOATS, full=("x",))
_GLU_GRADIENTS = [(Gradient(_HEADER, FLOATS, full=(x,)), f"glu_backward_{x}") for x in ("gate", "up")]


def of_prelu(
    position: int, grad: cupy.ndarray, x: cupy.ndarray, alpha: cupy.ndarray, out: cupy.ndarray
) -> None:
    if position == 0:
        _GRADIENT("prelu", out, "leaky_relu_backward", grad=grad, x=x, alpha=alpha)
    else:
        sum_to_shape(
            _SHARES("prelu", None, "prelu_backward_alpha", grad=grad, x=x), out.shape, out.dtype, out
        )


def of_swiglu(
    position: int, grad: cupy.ndarray, gate: cupy.ndarray, up: cupy.ndarray, out: cupy.ndarray
) -> None:
    family, function = _GLU_GRADIENTS[position]
    family("swiglu", out, f"{function}<op::Silu>", grad=grad, gate=gate, up=up)


def of_geglu(
    position: int,
    grad: cupy.ndarray,
    gate: cupy.ndarray,
    up: cupy.ndarray,
    approximate: str,
    out: cupy.ndarray,
) -> None:
    family, function = _GLU_GRADIENTS[position]
    family("geglu", out, _with_gelu("geglu", function, approximate), grad=grad, gate=gate, up=up)
