"""A loss and its gradients in one evaluation."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec

import cupy

from .._runtime.call import Call, Operand
from .declaration import DECLARED, Task

Arguments = ParamSpec("Arguments")


def value_and_grad(
    loss: Callable[Arguments, cupy.ndarray], wrt: str | Iterable[str] | None = None, *, grad: Operand = 1.0
) -> Callable[Arguments, tuple[cupy.ndarray, tuple[cupy.ndarray, ...]]]:
    """A function with the arguments of `loss` that gives (value, gradients) and does no forward work twice.

    `wrt` names the arguments whose gradients are wanted; by default those that the loss's `_backward` covers.
    `gradients` is always a tuple, in that order. `grad` scales the gradients, not the value.
    """
    call = Call("value_and_grad")
    op = DECLARED.get(loss) if callable(loss) else None
    if op is None or not op.is_loss:
        names = ", ".join(known.name for known in DECLARED.values() if known.is_loss)
        got = getattr(loss, "__name__", repr(loss))
        if str(getattr(loss, "__module__", "")).startswith("cupyops.torch"):
            got = f"cupyops.torch.{got}, whose gradients come from autograd"
        raise TypeError(call.message("loss", f"be one of {names}", got))
    gradients = op.gradients
    if wrt is not None:
        gradients = tuple(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else (wrt,)
        for name in gradients:
            call.choice("wrt", name, op.differentiable)
        if len(set(gradients)) < len(gradients):
            raise ValueError(call.message("wrt", "name each argument once", gradients))
    task, signature = Task(wrt=gradients), inspect.signature(loss)

    def loss_with_gradients(*args: Any, **kwargs: Any) -> tuple[cupy.ndarray, tuple[cupy.ndarray, ...]]:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{op.name}: {error}") from None
        bound.apply_defaults()
        value, *results = op.on_arrays(op.name, tuple(bound.arguments.values()), task, grad)
        return value, tuple(results)

    loss_with_gradients.__signature__ = signature.replace(return_annotation=signature.empty)  # type: ignore[attr-defined]
    return loss_with_gradients
