"""A call's process group: as its passes carry it, and as its plan sees it."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import cupy
import torch
import torch.distributed as dist
from torch import Tensor

from ..._op.declaration import Op, Task
from ..._runtime.call import Call
from ..._runtime.layout import Layout
from ..._runtime.memory import array_at
from ..._runtime.plan import Plan, View
from ..._runtime.ranks import Collective
from .._interop import collectives
from .._interop.cuda import named_device
from .._interop.distributed import agree, gather, own_share
from .._interop.internals import process_group

_OPERATIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}


class Gathering(NamedTuple):
    """The process group of a call, and the rows that each rank brought."""

    group: str
    # Each counted argument's rows on each rank: a host tensor, since a compiled graph must serve any rows.
    # It is None if nothing was gathered, and in a graph of the first release, whose ranks have equal rows.
    rank_rows: Tensor | None


def gather_arguments(
    call: Call, op: Op, group: "dist.ProcessGroup", named: dict[str, Any], local: Sequence[str]
) -> tuple[list[Tensor | None], Gathering]:
    """Each of the op's gathered arrays, or None if it is absent or `local`."""
    if not op.gathered:  # its plan does all its communication
        return [], Gathering(group.group_name, None)
    sent = [name for name in op.gathered if named[name] is not None and name not in local]
    joined, rows = gather(call, group, {name: named[name] for name in counted_names(op, sent)}, len(sent))
    gathered = dict(zip(sent, joined, strict=True))
    return [gathered.get(name) for name in op.gathered], Gathering(group.group_name, rows)


def counted_names(op: Op, sent: list[str]) -> list[str]:
    """The arguments whose sizes the ranks exchange. A mean needs the first's, gathered or not."""
    first = next(iter(op.rules))
    return sent if first in sent or not sent else [*sent, first]


def _sent(op: Op, values: Sequence[Any]) -> list[str]:
    gathered = zip(op.gathered or (), values[len(op.rules) :], strict=False)
    return [name for name, x in gathered if x is not None]


class Owner(NamedTuple):
    """The destination of an argument's gradient: its type, and its rank if the argument was gathered."""

    dtype: torch.dtype
    share: tuple[str, Tensor | None, int] | None  # the last arguments of own_share

    def receive(self, gradient: Tensor) -> Tensor:
        """The gradient is rounded only after the ranks' sum."""
        return (gradient if self.share is None else own_share(gradient, *self.share)).to(self.dtype)


def owners_of(
    op: Op, values: Sequence[Any], gathering: Gathering | None, wrt: Sequence[str]
) -> dict[str, Owner]:
    named = dict(zip(op.rules, values, strict=False))
    sent = _sent(op, values)

    def owner(name: str) -> Owner:
        x = named[name]
        if gathering is None or op.own_gradients or name not in sent:
            return Owner(x.dtype, None)
        group, rows = gathering
        return Owner(x.dtype, (group, None if rows is None else rows[sent.index(name)], x.shape[0]))

    return {name: owner(name) for name in wrt}


def return_to_owners(
    op: Op, values: Sequence[Any], gathering: Gathering | None, wrt: Sequence[str], gradients: list[Tensor]
) -> list[Tensor]:
    """The gradients of this rank's rows, from those of the gathered rows."""
    if gathering is None:
        return gradients
    owners = owners_of(op, values, gathering, wrt).values()
    return [owner.receive(x) for owner, x in zip(owners, gradients, strict=True)]


class _UnderWay(threading.local):
    def __init__(self) -> None:
        self.by_result: dict[int, Any] = {}


_under_way = _UnderWay()


@dataclass(frozen=True)
class _Start:
    """A step of a plan, which starts a collective behind the work on the current stream."""

    group: str
    collective: Collective
    layouts: tuple[Layout, Layout]
    device: int

    def __call__(self, *addresses: int) -> None:
        result, source = (
            torch.from_dlpack(array_at(address, layout, self.device))
            for address, layout in zip(addresses, self.layouts, strict=True)
        )
        work = collectives.run(self.collective, result, source, process_group(self.group), async_op=True)
        _under_way.by_result[addresses[0]] = work


def _wait(result: int, source: int) -> None:
    """With NCCL the stream waits, and the host does not. The source is named so that the plan keeps it."""
    _under_way.by_result.pop(result).wait()


def _flat(x: View) -> View:
    assert x.layout.is_dense
    return x.strided((x.size,), (x.dtype.itemsize,))


class Group(NamedTuple):
    """`Ranks`, for the process group of this name. A plan outlives a group, so each step looks it up."""

    name: str
    rank: int
    size: int
    counts: tuple[tuple[str, tuple[int, ...]], ...]

    @classmethod
    def with_rows(cls, group: "dist.ProcessGroup", rows: Mapping[str, Sequence[int]]) -> "Group":
        counts = tuple((name, tuple(each)) for name, each in rows.items())
        return cls(group.group_name, group.rank(), group.size(), counts)

    @classmethod
    def of(cls, op: Op, values: Sequence[Any], gathering: Gathering) -> "Group":
        members = process_group(gathering.group)
        names = counted_names(op, _sent(op, values))
        if gathering.rank_rows is None:
            named = dict(zip(op.rules, values, strict=False))
            rows = [named[name].shape[:1] * members.size() for name in names]
        else:
            rows = gathering.rank_rows.tolist()
        return cls.with_rows(members, dict(zip(names, rows, strict=True)))

    @property
    def rows(self) -> dict[str, tuple[int, ...]]:
        return dict(self.counts)

    def record_agreement(self, plan: Plan, function: str, sizes: dict[str, int]) -> None:
        plan.add(partial(self._agree, Call(function), sizes), plan.device)

    def record_all_reduce(self, plan: Plan, x: View, operation: Literal["sum", "max"]) -> None:
        plan.communicates = True
        plan.call(partial(self._all_reduce, operation), _flat(x))

    def record_start(self, plan: Plan, collective: Collective, result: View, source: View) -> None:
        plan.communicates = True
        layouts = _flat(result).layout, _flat(source).layout
        plan.add(_Start(self.name, collective, layouts, plan.device), result, source)

    def record_wait(self, plan: Plan, result: View, source: View) -> None:
        plan.add(_wait, result, source)

    def _agree(self, call: Call, sizes: dict[str, int], device: int) -> None:
        """An all-reduce of arrays that differ in size would hang, or end the process."""
        agree(call, process_group(self.name), named_device(device), sizes)

    def _all_reduce(self, operation: str, x: cupy.ndarray) -> None:
        """The current stream waits for it, so the next launch sees the result."""
        dist.all_reduce(torch.from_dlpack(x), _OPERATIONS[operation], process_group(self.name))


def with_ranks(task: Task, op: Op, values: Sequence[Any], gathering: Gathering | None) -> Task:
    return task if gathering is None else task._replace(ranks=Group.of(op, values, gathering))
