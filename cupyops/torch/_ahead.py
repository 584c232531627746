"""Gradients that the forward pass of a scalar loss makes ahead, so that the backward pass only scales them.

On the cuBLAS path that saves making the logits a second time, and on any path the backward pass then reads no
input. The gradients are further results of the forward pass, so a second derivative comes back to it, and is
refused there.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops.declaration import Op
from . import _distributed
from ._cuda import on_stream
from ._library import no_second_derivative
from ._passes import Pass


def keep(
    ctx: Any,
    op: Op,
    values: Sequence[Any],
    group: str | None,
    wrt: Sequence[str],
    gradients: Sequence[Tensor],
) -> None:
    named = dict(zip((*op.rules, *op.gathered_names), values, strict=True))
    ctx.name = op.name
    ctx.targets = [
        (name, named[name].dtype, None if named.get(f"gathered_{name}") is None else group) for name in wrt
    ]
    ctx.save_for_backward(*gradients)
    ctx.set_materialize_grads(False)


def scaled(ctx: Any, grads: Sequence[Tensor | None]) -> dict[str, Tensor]:
    """By name, from the incoming gradients of the loss and of what was kept."""
    grad, *second = grads
    if any(x is not None for x in second):
        raise no_second_derivative(ctx.name)
    gradients = {}
    for (name, dtype, group), kept in zip(ctx.targets, ctx.saved_tensors, strict=True):
        if grad is not None:
            gradient = kept * grad
            own = gradient if group is None else _distributed.own_share(gradient, group)
            gradients[name] = own.to(dtype)
    return gradients


class _Eager(torch.autograd.Function):
    """After the call come its differentiable arguments once more, where autograd sees them."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Op, Pass, list[Any], list[Any], str | None], *_: Any
    ) -> tuple[Tensor, ...]:
        op, run, slots, values, group = call
        results = on_stream(run.device_index, run, slots)
        keep(ctx, op, values, group, run.task.wrt, results[1:])
        ctx.differentiable = op.differentiable
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *map(scaled(ctx, grads).get, ctx.differentiable)


apply = super(torch.autograd.Function, _Eager).apply  # as in _binder.py
