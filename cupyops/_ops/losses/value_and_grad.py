"""A loss and its gradients in one evaluation."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec

import cupy

from ..._op.declaration import DECLARED, Task
from ..._runtime.call import Call, Operand

Arguments = ParamSpec("Arguments")


def value_and_grad(
    loss: Callable[Arguments, cupy.ndarray], wrt: str | Iterable[str] | None = None, *, grad: Operand = 1.0
) -> Callable[Arguments, tuple[cupy.ndarray, tuple[cupy.ndarray, ...]]]:
    """Turns a loss into a function that returns its value and gradients, with one forward pass.

    Args:
        loss: a loss of `cupyops`, or `cosine_similarity`, `maxsim` or `splade_pool`. For tensors, use
            autograd instead.
        wrt: the name, or the names, of the arguments whose gradients are wanted. By default they are those
            of the loss's `_backward`. A loss over all pairs also has gradients for its `temperature`,
            `logit_scale`, `logit_bias` and `negatives`.
        grad: grad_output, a host float or an array that broadcasts to the value. It scales the
            gradients before they are rounded, and not the value, so it serves as float16's loss scale.

    Returns:
        A function with the arguments of `loss` that gives (value, gradients). `gradients` is always a tuple,
        in the order of `wrt`.

    Example:
        >>> prediction, target = cupy.asarray([[3, 4]], np.float32), cupy.asarray([[1, 0]], np.float32)
        >>> loss, (gradient,) = cupyops.value_and_grad(cupyops.byol_loss)(prediction, target)
        >>> round(float(loss), 4)  # 2 − 2 cos, with cos = 0.6
        0.8
        >>> [round(x, 4) for x in gradient[0].tolist()]  # −2 ((1, 0) − cos · (0.6, 0.8)) / 5
        [-0.256, 0.192]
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
    task = Task(wrt=gradients)
    signature = inspect.signature(loss)

    def loss_with_gradients(*args: Any, **kwargs: Any) -> tuple[cupy.ndarray, tuple[cupy.ndarray, ...]]:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{op.name}: {error}") from None
        bound.apply_defaults()
        named = bound.arguments
        given = task if wrt is not None else Task(wrt=tuple(x for x in gradients if named[x] is not None))
        value, *results = op.on_arrays(op.name, tuple(named.values()), given, grad)
        return value, tuple(results)

    loss_with_gradients.__signature__ = signature.replace(return_annotation=signature.empty)  # type: ignore[attr-defined]
    return loss_with_gradients
