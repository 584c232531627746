"""A declared op as a function of tensors, and the route that each call takes.

In eager mode a call goes through a plain autograd.Function. Where torch must see it, as under torch.compile,
it goes through the op's operators. Both routes end in the same passes, and so give the same bits.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from ..._op.declaration import Op, Task
from .._interop import sharded
from .._interop.call import TracedCall, is_host_scalar
from .._interop.cuda import on_stream
from .._interop.internals import (
    apply_without_transforms,
    is_tracing,
    needs_dispatcher,
    requires_grad_is_known,
)
from .._interop.library import snapshot
from .._interop.roll_call import check_group, refusing_together
from . import autograd, passes
from .operators import Operators
from .over_ranks import OverRanks, check_own_arguments
from .precision import allows_rounding
from .ranks import Gathering, gather_arguments, owners_of, with_ranks
from .schema import Inputs, Schema


class Binding:
    def __init__(
        self,
        op: Op,
        *,
        added: tuple[str, ...] = (),
        alias: str = "",
        over_ranks: Callable[[Any], OverRanks] | None = None,
    ) -> None:
        """`added` names the arguments that came after the operator was released.

        `alias` is a further name for the operators, which a graph that was exported earlier may hold.
        `over_ranks` makes the operator for calls with a group. Without it, their arrays are gathered first.
        """
        names = list(op.rules)
        schema = Schema(op, added)
        self.op = op
        takes_group = op.gathered is not None
        capturable = op.capturable and not takes_group
        self._any_call = self._ungrouped = Operators(
            op, schema, op.name, capturable, communicates=takes_group
        )
        # Collectives stay out of CUDA graphs, and Inductor's tag for that holds for a whole operator.
        if takes_group:
            self._ungrouped = Operators(op, schema, f"{op.name}_capturable", op.capturable)
        if alias:
            Operators(op, schema, alias, op.capturable)
        self._over_ranks = over_ranks(op) if over_ranks else None
        self._not_gathered = [None] * len(op.gathered_names)
        # The positions of some arguments among a call's values.
        self._differentiable = [names.index(name) for name in op.differentiable]
        self._scalars = [i for i, rule in enumerate(op.rules.values()) if rule.kind == "scalar"]
        self._precision = names.index("precision") if "precision" in names else None
        self._overwritable = [names.index(name) for name in op.overwritable]
        self.eager_names = ("the call", *op.differentiable)  # of _Eager's arguments

    def __call__(self, *arguments: Any, group: Any = None, local: tuple[str, ...] = ()) -> Tensor:
        """Takes the arguments of the op's `def` in order. `local` names those that are not gathered."""
        if group is None:
            return self._route(self._values(arguments), None, local)
        return self._with_group(arguments, group, local)[0]

    def _with_group(self, arguments: Sequence[Any], group: Any, local: tuple[str, ...]) -> list[Tensor]:
        check_group(TracedCall(self.op.name), group)
        with refusing_together(group, *arguments):
            return self._route_with_group(self._values(arguments), group, local)

    def _route_with_group(self, values: list[Any], group: Any, local: tuple[str, ...]) -> list[Tensor]:
        op = self.op
        over_ranks = self._over_ranks
        wrt_is_known = requires_grad_is_known()
        if over_ranks is None or not (wrt_is_known or over_ranks.takes_unknown_gradients()):
            return [self._route(values, group, local)]
        values, _ = self._checked_and_gathered(values, None, ())
        self._scalars_to_device(values)
        wrt = (
            self._requiring_grad([values[i] for i in self._differentiable])
            if wrt_is_known
            else op.differentiable
        )
        return over_ranks(values[: len(op.rules)], group, local, wrt)

    def _route(self, values: list[Any], group: Any, local: tuple[str, ...]) -> Tensor:
        op = self.op
        if is_tracing():
            return self._dispatch(values, group, local)
        gathering = None
        if group is not None or not op.differentiable:
            if any(map(needs_dispatcher, values)):  # decided here, so that the ranks communicate once
                return self._dispatch(values, group, local)
            values, gathering = self._checked_and_gathered(values, group, local)
        differentiable = [values[i] for i in self._differentiable]
        wrt = self._requiring_grad(differentiable)
        task = with_ranks(Task(True, wrt, bool(wrt)), op, values, gathering)

        forward, slots = passes.find(op, task, (*values, None, None))
        if forward is None:
            return self._dispatch(values, group, local)
        if not wrt:
            return on_stream(forward.device_index, forward, slots)[0]
        saves_state = forward.task.save
        if saves_state and any(values[i] is not None for i in self._overwritable):
            forward, slots = on_stream(forward.device_index, self._find_for_copies, forward.task, values)
            differentiable = [values[i] for i in self._differentiable]
        results = _apply_eager((self, forward, slots, values, gathering), *differentiable)
        value: Tensor = results if saves_state else results[0]
        return value

    def value_and_state(self, *arguments: Any, group: Any = None) -> list[Tensor]:
        """Op.value_and_state, on tensors."""
        if group is not None:
            return self._with_group(arguments, group, ())
        values, _ = self._checked_and_gathered(self._values(arguments), None, ())
        if not is_tracing():
            forward, slots = passes.find(self.op, Task(save=True), (*values, None, None))
            if forward is not None:
                return on_stream(forward.device_index, forward, slots)
        self._scalars_to_device(values)
        return self._ungrouped.value_and_state(Inputs(values, None, True))

    def operators(self, gathering: Gathering | None) -> Operators:
        return self._ungrouped if gathering is None else self._any_call

    def _values(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments and a None for each gathered array, with precision="auto" resolved."""
        values = [*arguments, *self._not_gathered]
        # The forward pass decides, since the backward pass runs outside autocast.
        if self._precision and isinstance(values[self._precision], str) and values[self._precision] == "auto":
            values[self._precision] = "high" if allows_rounding(values[0]) else "highest"
        return values

    def _dispatch(self, values: list[Any], group: Any, local: tuple[str, ...]) -> Tensor:
        """The route through the operators."""
        op = self.op
        if op.elementwise and sharded.is_any(values):
            return sharded.elementwise(TracedCall(op.name), self, dict(zip(op.rules, values, strict=True)))
        values, gathering = self._checked_and_gathered(values, group, local)
        self._scalars_to_device(values)
        operators = self.operators(gathering)

        wrt = self._requiring_grad([values[i] for i in self._differentiable])
        wrt_is_known = requires_grad_is_known()
        inputs = Inputs(values, gathering, bool(wrt))
        if wrt and wrt_is_known and passes.grads_in_forward(op, values):
            return operators.forward_with_gradients(inputs, wrt)
        if wrt or (torch.is_grad_enabled() and not wrt_is_known):
            self._copy_overwritable(values, snapshot)
        return operators.forward(inputs)

    def _scalars_to_device(self, values: list[Any]) -> None:
        """Those in 0-d host tensors, and floats on a schedule, which would be constants of a graph."""
        for i, x in enumerate(values):
            if is_host_scalar(x, values[0]):  # a product, since a copy would wait for the device
                values[i] = values[0].new_ones((), dtype=x.dtype) * x
        for i in self._scalars:
            if isinstance(values[i], float) and not has_static_value(values[i]):
                values[i] = values[0].new_ones((), dtype=torch.float64) * values[i]

    def _requiring_grad(self, differentiable: Sequence[Any]) -> tuple[str, ...]:
        if not torch.is_grad_enabled():
            return ()
        named = zip(self.op.differentiable, differentiable, strict=True)
        return tuple([name for name, x in named if isinstance(x, Tensor) and x.requires_grad])

    def _copy_overwritable(self, values: list[Any], copy: Callable[[Tensor], Tensor]) -> None:
        for i in self._overwritable:
            if values[i] is not None:
                values[i] = copy(values[i])

    def _find_for_copies(self, task: Task, values: list[Any]) -> tuple[passes.Pass | None, list[Any]]:
        self._copy_overwritable(values, torch.clone)
        return passes.find(self.op, task, (*values, None, None))

    def _checked_and_gathered(
        self, values: Sequence[Any], group: Any, local: tuple[str, ...]
    ) -> tuple[list[Any], Gathering | None]:
        """The values, detached where the op has no gradient for them."""
        op = self.op
        call = TracedCall(op.name)
        named = op.checked(call, values[: len(op.rules)])
        for name, x in list(named.items()):
            if isinstance(x, Tensor) and name not in op.differentiable and x.requires_grad:
                if not op.differentiable and torch.is_grad_enabled():
                    needed = "not require grad, since there is no gradient (detach it, or use torch.no_grad)"
                    raise TypeError(call.message(name, needed, "a tensor that does"))
                named[name] = x.detach()
        if group is None:
            return [*named.values(), *self._not_gathered], None
        if op.gathered and not (is_tracing() or any(map(needs_dispatcher, values))):
            check_own_arguments(op, list(named.values()))
        gathered, gathering = gather_arguments(call, op, group, named, local)
        return [*named.values(), *gathered], gathering


class _Eager(torch.autograd.Function):
    """The eager route. Its arguments are the call, and then the differentiable ones again, for autograd."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Binding, passes.Pass, list[Any], list[Any], Gathering | None], *_: Any
    ) -> Tensor | tuple[Tensor, ...]:
        binding, forward, slots, values, gathering = call
        op = binding.op
        ctx.names = binding.eager_names
        value, *saved = on_stream(forward.device_index, forward, slots)
        if forward.task.save:
            operator = binding.operators(gathering).backward
            autograd.save_state(ctx, op, values, gathering, saved, operator, forward)
            return value
        if gathering is None:
            autograd.save_gradients(ctx, op, forward.owners, saved, forward.device_index)
        else:  # gradients that return to other ranks are rounded only there
            autograd.save_gradients(ctx, op, owners_of(op, values, gathering, forward.task.wrt), saved)
        return value, *saved

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return autograd.backward(ctx, ctx.names, grad_outputs)


_apply_eager = apply_without_transforms(_Eager)  # under a transform, a call takes the operators
