"""A call with a group as one operator, `torch.ops.cupyops.<name>_over_ranks`, which holds its collectives.

How a call runs depends on what all ranks have brought, and a compiled graph cannot know that. So it is
settled inside the operator. Eager calls take the same one, so one rank may be compiled while another is not.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ..._op.declaration import Arguments, Op, Spec, Task
from ..._runtime.plan import HostFloat, View
from .._interop.bridge import TORCH_TYPES
from .._interop.call import TorchCall
from .._interop.cuda import on_stream
from .._interop.internals import forbid_recomputing, process_group, size_known_at_run_time
from .._interop.library import no_second_derivative, register
from .._interop.roll_call import refusing_together
from . import passes
from .schema import Inputs, Schema

_MAX_SAVED = 9  # tensors beyond the arguments


class GroupCall(NamedTuple):
    named: dict[str, Any]  # the op's arguments
    group: "dist.ProcessGroup"
    local: Sequence[str]  # those that stay on this rank, though the op could share them
    wrt: tuple[str, ...]

    @property
    def first(self) -> Tensor:
        tensor: Tensor = next(iter(self.named.values()))
        return tensor


def check_own_arguments(op: Op, values: Sequence[Any]) -> None:
    """All of the op's checks that need no other rank, so that they come before the first collective."""
    call = TorchCall(op.name)
    checked = op.checked(call, values)
    if not op.own_gradients:  # those check the rows of all ranks, and so agree
        described = {name: call.describe(x) for name, x in checked.items()}
        views = {name: View(described[name], 0) for name, x in checked.items() if isinstance(x, Tensor)}
        floats = {name: HostFloat(0) for name, x in described.items() if x is float}
        op.check_together(call, Arguments(**checked | views | floats))


def run_pass(op: Op, task: Task, named: Mapping[str, Any], *others: Any) -> list[Tensor]:
    """`others` follow the arguments as `passes` describes."""
    values = (*named.values(), *others)
    results: list[Tensor] = on_stream(values[0].get_device(), passes.run, op, task, values, True)
    return results


def rows_at_run_time(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A fake result with the other sizes of `like`."""
    return like.new_empty((size_known_at_run_time(), *like.shape[1:]), dtype=dtype)


class OverRanks:
    """For an op without gradients. A subclass has `forward`."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self._schema = Schema(op, (), with_gathered=False)
        self._arguments = f"str group, str local, int[] wrt, {self._schema.arguments}"
        self._forward = register(
            f"{op.name}_over_ranks",
            f"({self._arguments}) -> Tensor[]",
            self._run_forward,
            lambda *arguments: self.fake_forward(self._unpack(*arguments)),
            capturable=False,
            communicates=True,
            function=op.name,
        )
        # A rank that ran it again would wait for those that do not, and might read what was overwritten.
        forbid_recomputing(self._forward, lambda _: True)

    def __call__(
        self, values: Sequence[Any], group: "dist.ProcessGroup", local: Sequence[str], wrt: Sequence[str]
    ) -> list[Tensor]:
        positions = [self.op.differentiable.index(name) for name in wrt]
        arguments = self._schema.pack(Inputs(values, None, True))
        results: list[Tensor] = self._forward(group.group_name, " ".join(local), positions, *arguments)
        return results

    def takes_unknown_gradients(self) -> bool:
        """Whether it serves a graph that is traced before it is known which tensors will require grad."""
        return True

    def forward(self, call: GroupCall) -> list[Tensor]:
        """The value and the saved state. It begins with a roll call."""
        raise NotImplementedError

    def fake_forward(self, call: GroupCall) -> list[Tensor]:
        return self.empty_results(call)

    def empty_results(self, call: GroupCall) -> list[Tensor]:
        args = self.specs(call.named)
        return [self.empty(call, spec) for spec in (self.op.result(args), *self.op.state(args))]

    def specs(self, named: Mapping[str, Any]) -> Arguments:
        types = TorchCall(self.op.name).cupy_type
        specs = {
            name: Spec(tuple(x.shape), types(name, x)) for name, x in named.items() if isinstance(x, Tensor)
        }
        return Arguments(**{**named, **specs})

    def empty(self, call: GroupCall, spec: Spec) -> Tensor:
        return call.first.new_empty(spec.shape, dtype=TORCH_TYPES[spec.dtype])

    def _unpack(self, group: str, local: str, wrt: Sequence[int], *arguments: Any) -> GroupCall:
        named = dict(zip(self.op.rules, self._schema.unpack(arguments).values, strict=True))
        return GroupCall(
            named, process_group(group), local.split(), tuple(self.op.differentiable[i] for i in wrt)
        )

    def _run_forward(self, *arguments: Any) -> list[Tensor]:
        call = self._unpack(*arguments)
        with refusing_together(call.group, *call.named.values()):
            check_own_arguments(self.op, list(call.named.values()))
        return self.forward(call)


class LossOverRanks(OverRanks):
    """For a loss. A subclass has `backward` too.

    After the value, `forward` gives a stand-in for each of `replaced`, and then the rest of what is saved.
    """

    def __init__(self, op: Op) -> None:
        super().__init__(op)
        # No list of tensors, since torch could then not loop over a batch of incoming gradients.
        saved = ", ".join(f"Tensor? saved{i}" for i in range(_MAX_SAVED))
        results = ", ".join(["Tensor"] * len(op.differentiable))
        self._backward = register(
            f"{op.name}_over_ranks_backward",
            f"(Tensor grad, SymInt[] sizes, {saved}, {self._arguments}) -> ({results})",
            self._run_backward,
            self._fake_backward,
            capturable=False,
            communicates=True,
        )
        self._forward.register_autograd(self._differentiate, setup_context=self._save)
        self._backward.register_autograd(self._refuse)

    def replaced(self, call: GroupCall) -> list[str]:
        """The tensors that autograd does not save. The caller may write them between the passes."""
        return []

    def backward(self, call: GroupCall, grad: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of `wrt`, in their arguments' types."""
        raise NotImplementedError

    def _run_backward(self, grad: Tensor, _: Sequence[int], *arguments: Any) -> tuple[Tensor, ...]:
        saved = [x for x in arguments[:_MAX_SAVED] if x is not None]
        gradients = self.backward(self._unpack(*arguments[_MAX_SAVED:]), grad, saved)
        return self._padded([x.flatten() for x in gradients])

    def _fake_backward(self, grad: Tensor, sizes: Sequence[int], *arguments: Any) -> tuple[Tensor, ...]:
        call = self._unpack(*arguments[_MAX_SAVED:])
        return self._padded(
            [call.named[name].new_empty(size) for name, size in zip(call.wrt, sizes, strict=True)]
        )

    def _padded(self, gradients: list[Tensor]) -> tuple[Tensor, ...]:
        return *gradients, *(gradients[0].new_empty(0) for _ in self.op.differentiable[len(gradients) :])

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        call = self._unpack(*inputs)
        replaced = self.replaced(call)
        named = call.named | dict(zip(replaced, output[1:], strict=False))
        tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
        ctx.save_for_backward(*tensors.values(), *output[1 + len(replaced) :])
        ctx.set_materialize_grads(False)
        ctx.shapes = {name: call.named[name].shape for name in call.wrt}
        ctx.call = inputs[:3], named | dict.fromkeys(tensors), list(tensors)

    def _differentiate(self, ctx: Any, grad_outputs: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        grad, *of_saved = grad_outputs
        if any(x is not None for x in of_saved):
            raise no_second_derivative(self.op.name)
        (group, local, _), named, tensors = ctx.call
        names = ["group", "local", "wrt", *self._schema.names][: len(ctx.needs_input_grad)]
        needed = {
            name for name, is_needed in zip(names, ctx.needs_input_grad, strict=True) if is_needed is True
        }
        # The forward pass has saved what those of `ctx.shapes` need, in their order.
        wrt = list(ctx.shapes)
        gradients: dict[str, Tensor] = {}
        if grad is not None and needed:
            saved = ctx.saved_tensors
            values = (named | dict(zip(tensors, saved, strict=False))).values()
            arguments = self._schema.pack(Inputs(list(values), None, True))
            sizes = [shape.numel() for shape in ctx.shapes.values()]
            positions = [self.op.differentiable.index(name) for name in wrt]
            others = [*saved[len(tensors) :], *[None] * _MAX_SAVED][:_MAX_SAVED]
            flat = self._backward(grad, sizes, *others, group, local, positions, *arguments)
            gradients = {
                name: x.view(ctx.shapes[name]) for name, x in zip(wrt, flat, strict=False) if name in needed
            }
        return tuple(map(gradients.get, names))

    def _refuse(self, ctx: Any, *grad_outputs: object) -> NoReturn:
        raise no_second_derivative(self.op.name)
