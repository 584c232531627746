"""What the losses share. Each is one private function that serves a Request.

The loss, its `_backward` and `value_and_grad` are three requests to that function, so they cannot disagree.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import cupy

from .call import Call, Shape
from .dtypes import FLOATS

REDUCTIONS = ("mean", "sum", "none")

Function = TypeVar("Function", bound=Callable[..., cupy.ndarray])


class Request(NamedTuple):
    name: str  # of the public function, for errors
    value: bool = True
    wrt: tuple[str, ...] = ()
    grad: Any = 1.0

    def checked_grad(self, call: Call, shape: Shape) -> Any:
        """The incoming gradient of a result of this shape: a float, or an array that broadcasts to it."""
        grad = call.operand("grad", self.grad, FLOATS)
        if not isinstance(grad, cupy.ndarray):
            return call.real("grad", grad)
        call.broadcasts_to("grad", grad.shape, shape)
        return grad


class Answer(NamedTuple):
    value: cupy.ndarray  # None unless requested
    gradients: tuple[cupy.ndarray, ...]  # in the order of Request.wrt


class Loss(NamedTuple):
    evaluate: Callable[..., Answer]  # takes a Request, then the loss's arguments in order
    gradients: tuple[str, ...]  # what its _backward returns
    on_request: tuple[str, ...]  # what else `wrt` may name


LOSSES: dict[Callable[..., cupy.ndarray], Loss] = {}


def differentiable(
    evaluate: Callable[..., Answer], gradients: tuple[str, ...], on_request: tuple[str, ...] = ()
) -> Callable[[Function], Function]:
    """Makes a public loss known to `value_and_grad`, and leaves it as it is."""

    def register(loss: Function) -> Function:
        LOSSES[loss] = Loss(evaluate, gradients, on_request)
        return loss

    return register
