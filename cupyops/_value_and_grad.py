"""A loss and its gradients in one evaluation."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec

import cupy

from ._core.call import Call, Operand
from ._core.loss import LOSSES, Request

Arguments = ParamSpec("Arguments")


def value_and_grad(
    loss: Callable[Arguments, cupy.ndarray], wrt: str | Iterable[str] | None = None, *, grad: Operand = 1.0
) -> Callable[Arguments, tuple[cupy.ndarray, tuple[cupy.ndarray, ...]]]:
    """A function with the arguments of `loss` that gives (value, gradients) and does no forward work twice.

    `wrt` names the arguments to differentiate by; by default those that the loss's `_backward` covers.
    `gradients` is always a tuple, in that order. `grad` scales the gradients, not the value.
    """
    call = Call("value_and_grad")
    if not callable(loss) or loss not in LOSSES:
        names = ", ".join(known.__name__ for known in LOSSES)
        got = getattr(loss, "__name__", repr(loss))
        if str(getattr(loss, "__module__", "")).startswith("cupyops.torch"):
            got = f"cupyops.torch.{got}, whose gradients come from autograd"
        raise TypeError(call.message("loss", f"be one of {names}", got))
    evaluate, gradients, on_request = LOSSES[loss]
    if wrt is not None:
        gradients = tuple(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else (wrt,)
        for name in gradients:
            call.choice("wrt", name, LOSSES[loss].gradients + on_request)
        if len(set(gradients)) < len(gradients):
            raise ValueError(call.message("wrt", "name each argument once", gradients))
    request = Request(loss.__name__, value=True, wrt=gradients, grad=grad)
    signature = inspect.signature(loss)

    def loss_with_gradients(*args: Any, **kwargs: Any) -> tuple[cupy.ndarray, tuple[cupy.ndarray, ...]]:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{request.name}: {error}") from None
        bound.apply_defaults()
        value, results = evaluate(request, *bound.arguments.values())
        return value, results

    loss_with_gradients.__signature__ = signature.replace(return_annotation=signature.empty)  # type: ignore[attr-defined]
    return loss_with_gradients
