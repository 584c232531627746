"""What the losses share. Each is one private function that serves a Request.

The loss, its `_backward` and `value_and_grad` are three requests to that function, so they cannot disagree.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, get_args

import cupy

from .call import Call, Shape

Reduction: TypeAlias = Literal["mean", "sum", "none"]
REDUCTIONS = get_args(Reduction)

Function = TypeVar("Function", bound=Callable[..., cupy.ndarray])


class Request(NamedTuple):
    name: str  # of the public function, for errors
    value: bool = True
    wrt: tuple[str, ...] = ()
    grad: Any = 1.0

    def checked_grad(self, call: Call, shape: Shape) -> Any:
        return call.grad(self.grad, shape)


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
