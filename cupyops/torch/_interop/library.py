"""Registers the operators `torch.ops.cupyops.*`."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._runtime.call import Call
from .internals import forbid_recomputing


def register(
    name: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    mutates: tuple[str, ...] = (),
    capturable: bool = True,
    communicates: bool = False,
    function: str = "",
) -> torch.library.CustomOpDef:
    """`fake` gives empty results like `run`'s. Inductor's CUDA graphs skip what is not `capturable`.

    `function` is the name in errors, if it is not the operator's.
    """
    tags = [torch.Tag.needs_exact_strides, *([] if capturable else [torch.Tag.cudagraph_unsafe])]
    definition = torch.library.custom_op(
        f"cupyops::{name}", run, mutates_args=mutates, schema=schema, tags=tags
    )
    if communicates:  # on a rank without rows its results are empty, and Inductor would drop it
        torch.fx.node.has_side_effect(getattr(torch.ops.cupyops, name).default)
    names = re.findall(r"(\w+)(?:=[^,]*)?(?:,|\) ->)", schema[: schema.index("->") + 2])

    def checked_fake(*arguments: Any) -> Any:
        _check_no_stray_meta(Call(function or name), names, arguments)
        return fake(*arguments)

    definition.register_fake(checked_fake)
    return definition


def _check_no_stray_meta(call: Call, names: Sequence[str], arguments: Sequence[Any]) -> None:
    """One meta tensor sends a call to the fake operator, whose results on a real device hold anything."""
    is_real = None  # the first argument with tensors decides
    for name, value in zip(names, arguments, strict=False):
        is_list = isinstance(value, list | tuple)
        tensors = [x for x in (value if is_list else [value]) if isinstance(x, torch.Tensor)]
        if is_real is None and tensors:
            is_real = not all(x.is_meta for x in tensors)
        for i, x in enumerate(tensors):
            if is_real and x.is_meta:
                argument = f"{name}[{i}]" if is_list else name
                needed = "have memory, as the other tensors do"
                raise TypeError(call.message(argument, needed, "a tensor on the meta device"))


def no_second_derivative(name: str) -> NotImplementedError:
    return NotImplementedError(f"{name}: cupyops has no second derivative; use torch's own op for one")


# Inductor drops a plain clone, and the backward pass then reads what has since been written to the original.
snapshot = register("snapshot", "(Tensor x) -> Tensor", lambda x: x.clone(), lambda x: torch.empty_like(x))
snapshot.register_autograd(lambda ctx, grad: grad)
forbid_recomputing(snapshot, lambda _: True)
