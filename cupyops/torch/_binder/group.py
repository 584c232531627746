"""A process group as a plan sees it: the ranks' sizes, and collectives that are steps."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import cupy
import torch
import torch.distributed as dist

from ..._runtime.call import Call
from ..._runtime.layout import Layout
from ..._runtime.memory import array_at
from ..._runtime.plan import Plan, View
from ..._runtime.ranks import Collective
from .._interop import collectives
from .._interop.cuda import named_device
from .._interop.internals import process_group
from .._interop.roll_call import agree

_OPERATIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}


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
