"""Activations and gated linear units."""

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ..._ops.elementwise.activations import (
    ELU,
    GEGLU,
    GELU,
    LEAKY_RELU,
    PRELU,
    RELU,
    SELU,
    SIGMOID,
    SILU,
    SOFTPLUS,
    SWIGLU,
    Approximation,
)
from ..._runtime.call import Real
from ..._runtime.dtypes import FLOATS
from .._binder import Binding
from .._interop.call import TorchCall

_relu = Binding(RELU)
_leaky_relu = Binding(LEAKY_RELU)
_prelu = Binding(PRELU)
_elu = Binding(ELU)
_selu = Binding(SELU)
_sigmoid = Binding(SIGMOID)
_silu = Binding(SILU)
_softplus = Binding(SOFTPLUS)
_gelu = Binding(GELU)
_swiglu = Binding(SWIGLU)
_geglu = Binding(GEGLU)


def relu(x: Tensor) -> Tensor:
    """max(x, 0), and NaN for NaN."""
    return _relu(x)


def leaky_relu(x: Tensor, negative_slope: Real = 0.01) -> Tensor:
    """x if x > 0, else negative_slope * x."""
    return _leaky_relu(x, negative_slope)


def prelu(x: Tensor, alpha: Tensor) -> Tensor:
    """x if x > 0, else alpha * x. A 1-D alpha runs along axis 1, as in torch; any other broadcasts to x."""
    call = TorchCall("prelu")
    x = call.tensor("x", x)
    alpha = call.tensor("alpha", alpha)
    if alpha.ndim == 1:
        if x.is_nested:  # it has no shape to compare
            call.check_kind("x", x, FLOATS)
        channels = x.shape[1] if x.ndim > 1 else 1
        (slopes,) = alpha.shape
        if guard_or_false(slopes != channels) and slopes != 1:
            needed = f"have one element, or one for each of the {channels} channels along axis 1 of x"
            raise ValueError(call.message("alpha", needed, slopes))
        if x.ndim != 2:
            alpha = alpha.view(slopes, *[1] * (x.ndim - 2)) if x.ndim > 2 else alpha.view(())
    return _prelu(x, alpha)


def elu(x: Tensor, alpha: Real = 1.0) -> Tensor:
    """x if x > 0, else alpha * (exp(x) - 1)."""
    return _elu(x, alpha)


def selu(x: Tensor, *, alpha: Real = 1.6732632423543772, scale: Real = 1.0507009873554805) -> Tensor:
    """scale * elu(x, alpha)."""
    return _selu(x, alpha, scale)


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return _sigmoid(x)


def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return _silu(x)


def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x))."""
    return _softplus(x)


def gelu(x: Tensor, *, approximate: Approximation = "none") -> Tensor:
    """x * Φ(x). "tanh" is the cubic form with 0.044715, and "sigmoid" is x * sigmoid(1.702 x)."""
    return _gelu(x, approximate)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, for equal shapes. The halves of one tensor are read in place."""
    return _swiglu(gate, up)


def geglu(gate: Tensor, up: Tensor, *, approximate: Approximation = "none") -> Tensor:
    """gelu(gate) * up, for equal shapes. The halves of one tensor are read in place."""
    return _geglu(gate, up, approximate)
