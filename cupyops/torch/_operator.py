"""Registers functions of tensors as the custom ops `torch.ops.cupyops.*`."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from ._bridge import device_of
from ._cuda import Scope

Operator: TypeAlias = Callable[..., Any]
# Takes the op's arguments, the incoming gradient, the saved results and the positions to differentiate by.
Backward: TypeAlias = Callable[[Sequence[Any], Tensor, list[Tensor], list[int]], list[Tensor]]


def register(
    name: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    mutates: tuple[str, ...] = (),
    capturable: bool = True,
) -> torch.library.CustomOpDef:
    """`fake` gives empty results like `run`'s. Inductor's CUDA graphs skip what is not `capturable`."""
    tags = [torch.Tag.needs_exact_strides, *([] if capturable else [torch.Tag.cudagraph_unsafe])]
    definition = torch.library.custom_op(
        f"cupyops::{name}", run, mutates_args=mutates, schema=schema, tags=tags
    )
    definition.register_fake(fake)
    return definition


def names_of(parameters: str) -> list[str]:
    return [parameter.split()[-1] for parameter in parameters.split(", ")]


def register_bridged(
    name: str,
    parameters: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    result: str = "Tensor",
    **traits: Any,
) -> torch.library.CustomOpDef:
    """An op whose tensors are checked, and which runs in the Scope of the first."""
    function, (first, *others) = name.removesuffix("_backward"), names_of(parameters)

    def run_in_scope(tensor: Tensor, *arguments: Any) -> Any:
        with Scope(device_of(function, first, tensor)):
            for argument, x in zip(others, arguments, strict=True):
                if isinstance(x, Tensor):
                    device_of(function, argument, x)
            return run(tensor, *arguments)

    return register(name, f"({parameters}) -> {result}", run_in_scope, fake, **traits)


def in_c_order(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def differentiable(
    name: str,
    parameters: str,
    forward: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Backward,
    *,
    saved: int = 0,
    empty_gradient: Callable[[Tensor], Tensor] = in_c_order,
    capturable: bool = True,
) -> Operator:
    """The op `name`, whose autograd formula is the op `name_backward`.

    In `parameters` the tensors come first. After its value, `forward` gives `saved` further tensors, which
    only `backward` needs. `backward` gives one tensor like `empty_gradient(input)` for each position asked.
    """
    tensors = parameters.count("Tensor")
    result = f"({', '.join(['Tensor'] * (1 + saved))})"
    value_op = register_bridged(name, parameters, forward, fake, result, capturable=capturable)
    gradient_op = register_bridged(
        f"{name}_backward",
        f"{parameters}, Tensor grad, Tensor[] saved, int[] wrt",
        lambda *arguments: backward(arguments[:-3], *arguments[-3:]),
        lambda *arguments: [empty_gradient(arguments[position]) for position in arguments[-1]],
        "Tensor[]",
        capturable=capturable,
    )

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        results = output[1:] if saved else ()
        ctx.save_for_backward(*inputs[:tensors], *results)
        ctx.options = inputs[tensors:]
        ctx.mark_non_differentiable(*results)
        ctx.set_materialize_grads(False)  # or autograd would fill a tensor of zeros for each saved result

    def differentiate(ctx: Any, grad: Tensor | None, *unused: object) -> tuple[Tensor | None, ...]:
        needed, kept = ctx.needs_input_grad, ctx.saved_tensors
        gradients = {}
        if grad is not None:
            wrt = [position for position in range(tensors) if needed[position]]
            results = gradient_op(*kept[:tensors], *ctx.options, grad, kept[tensors:], wrt)
            gradients = dict(zip(wrt, results, strict=True))
        return tuple(map(gradients.get, range(len(needed))))

    def refuse(ctx: Any, grads: object) -> NoReturn:
        raise NotImplementedError(f"{name}: cupyops has no second derivative; use torch's own op for one")

    value_op.register_autograd(differentiate, setup_context=save)
    gradient_op.register_autograd(refuse)
    return value_op
