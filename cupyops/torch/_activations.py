"""Activations, softmax and normalize. Their results are written straight into tensors, through `out=`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _activations as arrays
from .. import _cosine, _softmax
from .._activations import Approximation
from .._core.call import Real
from . import _one_gradient
from ._bridge import all_to_cupy, promoted, to_cupy
from ._checks import TorchCall
from ._operator import Operator, differentiable, in_c_order, names_of


def _unary(
    function: Callable[..., Any],
    gradient: Callable[..., Any],
    *options: str,
    empty: Callable[[Tensor], Tensor] = torch.empty_like,
) -> Operator:
    """`options` are named like the keywords of `function`."""
    parameters = ", ".join(["Tensor x", *options])
    keywords = names_of(parameters)[1:]

    def forward(x: Tensor, *values: Any) -> Tensor:
        out = empty(x)
        function(to_cupy(x), **dict(zip(keywords, values, strict=True)), out=to_cupy(out))
        return out

    def backward(arguments: Sequence[Any], grad: Tensor, saved: object, wrt: object) -> list[Tensor]:
        x, *values = arguments
        out = empty(x)
        gradient(to_cupy(grad), to_cupy(x), **dict(zip(keywords, values, strict=True)), out=to_cupy(out))
        return [out]

    return differentiable(
        function.__name__, parameters, forward, lambda x, *_: empty(x), backward, empty_gradient=empty
    )


def _binary(
    function: Callable[..., Any],
    both: Callable[..., Any],
    either: Callable[..., Any],
    parameters: str,
) -> Operator:
    """`both` gives the two gradients, and `either` that of one position."""
    keywords = names_of(parameters)[2:]

    def empty(first: Tensor, second: Tensor, *_: object) -> Tensor:
        return torch.empty_like(first, dtype=promoted(first, second))

    def forward(first: Tensor, second: Tensor, *values: Any) -> Tensor:
        out = empty(first, second)
        options = dict(zip(keywords, values, strict=True))
        function(to_cupy(first), to_cupy(second), **options, out=to_cupy(out))
        return out

    def backward(arguments: Sequence[Any], grad: Tensor, saved: object, wrt: list[int]) -> list[Tensor]:
        gradients = [torch.empty_like(arguments[position]) for position in wrt]
        operands, outs = all_to_cupy([grad, *arguments[:2]]), all_to_cupy(gradients)
        options = dict(zip(keywords, arguments[2:], strict=True))
        if len(wrt) == 2:
            both(*operands, **options, out=tuple(outs))
        else:
            either(wrt[0], *operands, **options, out=outs[0])
        return gradients

    return differentiable(
        function.__name__, parameters, forward, empty, backward, empty_gradient=torch.empty_like
    )


_GLU = "Tensor gate, Tensor up"

_relu = _unary(arrays.relu, arrays.relu_backward)
_leaky_relu = _unary(arrays.leaky_relu, arrays.leaky_relu_backward, "float negative_slope")
_elu = _unary(arrays.elu, arrays.elu_backward, "float alpha")
_selu = _unary(arrays.selu, arrays.selu_backward, "float alpha", "float scale")
_sigmoid = _unary(arrays.sigmoid, arrays.sigmoid_backward)
_silu = _unary(arrays.silu, arrays.silu_backward)
_softplus = _unary(arrays.softplus, arrays.softplus_backward)
_gelu = _unary(arrays.gelu, arrays.gelu_backward, "str approximate")
_row_softmax = _unary(_softmax.softmax, _softmax.softmax_backward, "int axis", empty=in_c_order)
_normalize = _unary(_cosine.normalize, _cosine.normalize_backward, "int axis", "float eps", empty=in_c_order)
_prelu = _binary(arrays.prelu, arrays.prelu_backward, _one_gradient.of_prelu, "Tensor x, Tensor alpha")
_swiglu = _binary(arrays.swiglu, arrays.swiglu_backward, _one_gradient.of_swiglu, _GLU)
_geglu = _binary(arrays.geglu, arrays.geglu_backward, _one_gradient.of_geglu, f"{_GLU}, str approximate")


def relu(x: Tensor) -> Tensor:
    """max(x, 0), and NaN for NaN."""
    return _relu(TorchCall("relu").tensor("x", x))


def leaky_relu(x: Tensor, negative_slope: Real = 0.01) -> Tensor:
    """x if x > 0, else negative_slope * x."""
    call = TorchCall("leaky_relu")
    return _leaky_relu(call.tensor("x", x), call.real("negative_slope", negative_slope))


def prelu(x: Tensor, alpha: Tensor) -> Tensor:
    """x if x > 0, else alpha * x. A 1-D alpha runs along axis 1, as in torch; any other broadcasts to x."""
    call = TorchCall("prelu")
    x, alpha = call.tensor("x", x), call.tensor("alpha", alpha)
    if alpha.ndim == 1:
        channels = x.shape[1] if x.ndim > 1 else 1
        if len(alpha) != 1 and len(alpha) != channels:
            needed = f"have one element, or one for each of the {channels} channels along axis 1 of x"
            raise ValueError(call.message("alpha", needed, len(alpha)))
        if x.ndim != 2:
            alpha = alpha.view(len(alpha), *[1] * (x.ndim - 2)) if x.ndim > 2 else alpha.view(())
    return _prelu(x, alpha)


def elu(x: Tensor, alpha: Real = 1.0) -> Tensor:
    """x if x > 0, else alpha * (exp(x) - 1)."""
    call = TorchCall("elu")
    return _elu(call.tensor("x", x), call.real("alpha", alpha))


def selu(x: Tensor, *, alpha: Real = 1.6732632423543772, scale: Real = 1.0507009873554805) -> Tensor:
    """scale * elu(x, alpha)."""
    call = TorchCall("selu")
    return _selu(call.tensor("x", x), call.real("alpha", alpha), call.real("scale", scale))


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return _sigmoid(TorchCall("sigmoid").tensor("x", x))


def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return _silu(TorchCall("silu").tensor("x", x))


def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x))."""
    return _softplus(TorchCall("softplus").tensor("x", x))


def gelu(x: Tensor, *, approximate: Approximation = "none") -> Tensor:
    """x * Φ(x). "tanh" is the cubic form with 0.044715, and "sigmoid" is x * sigmoid(1.702 x)."""
    call = TorchCall("gelu")
    return _gelu(call.tensor("x", x), call.text("approximate", approximate))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, for equal shapes. The halves of one tensor are read in place."""
    call = TorchCall("swiglu")
    return _swiglu(call.tensor("gate", gate), call.tensor("up", up))


def geglu(gate: Tensor, up: Tensor, *, approximate: Approximation = "none") -> Tensor:
    """gelu(gate) * up, for equal shapes. The halves of one tensor are read in place."""
    call = TorchCall("geglu")
    return _geglu(call.tensor("gate", gate), call.tensor("up", up), call.text("approximate", approximate))


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """exp(x) over its sum along `dim`."""
    call = TorchCall("softmax")
    return _row_softmax(call.tensor("x", x), call.axis(dim, x.ndim, "dim"))


def normalize(x: Tensor, *, dim: int = -1, eps: Real = 1e-8) -> Tensor:
    """x / max(‖x‖, eps) along `dim`. A row whose norm is at most eps gets a zero gradient."""
    call = TorchCall("normalize")
    return _normalize(call.tensor("x", x), call.axis(dim, x.ndim, "dim"), call.real("eps", eps))
