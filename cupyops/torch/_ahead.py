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
from ._cuda import on_stream
from ._library import no_second_derivative
from ._passes import Pass
from ._ranks import Gathering, Owner


def keep(
    ctx: Any,
    op: Op,
    values: Sequence[Any],
    gathering: Gathering | None,
    wrt: Sequence[str],
    gradients: Sequence[Tensor],
) -> None:
    ctx.name, ctx.owners = op.name, {name: Owner.of(op, values, gathering, name) for name in wrt}
    ctx.save_for_backward(*gradients)
    ctx.set_materialize_grads(False)


def scaled(ctx: Any, grads: Sequence[Tensor | None]) -> dict[str, Tensor]:
    """By name, from the incoming gradients of the loss and of what was kept."""
    grad, *second = grads
    if any(x is not None for x in second):
        raise no_second_derivative(ctx.name)
    if grad is None:
        return {}
    kept = zip(ctx.owners.items(), ctx.saved_tensors, strict=True)
    return {name: owner.receive(gradient * grad) for (name, owner), gradient in kept}


class _Eager(torch.autograd.Function):
    """After the call come its differentiable arguments once more, where autograd sees them."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Op, Pass, list[Any], list[Any], Gathering | None], *_: Any
    ) -> tuple[Tensor, ...]:
        op, run, slots, values, gathering = call
        results = on_stream(run.device_index, run, slots)
        keep(ctx, op, values, gathering, run.task.wrt, results[1:])
        ctx.differentiable = op.differentiable
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *map(scaled(ctx, grads).get, ctx.differentiable)


apply = super(torch.autograd.Function, _Eager).apply  # as in _binder.py
