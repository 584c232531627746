"""Communication between the launches of one plan, for the ops that sum statistics over all ranks."""

from functools import partial
from typing import Literal, NamedTuple

import cupy
import torch
import torch.distributed as dist

from .._runtime.call import Call
from .._runtime.plan import Plan, View
from ._cuda import named_device
from ._distributed import numbers_by_rank, process_group

_OPERATIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}


class Group(NamedTuple):
    """`Ranks`, for the process group of this name. A plan outlives a group, so each step looks it up."""

    name: str

    def record_agreement(self, plan: Plan, function: str, sizes: dict[str, int]) -> None:
        plan.add(partial(self._agree, Call(function), sizes), plan.device)

    def record_all_reduce(self, plan: Plan, x: View, operation: Literal["sum", "max"]) -> None:
        assert x.layout.is_dense
        plan.call(partial(self._all_reduce, operation), x.strided((x.size,), (x.dtype.itemsize,)))

    def _agree(self, call: Call, sizes: dict[str, int], device: int) -> None:
        """An all-reduce of arrays that differ in size would hang, or end the process."""
        every = numbers_by_rank(list(sizes.values()), process_group(self.name), named_device(device))
        for name, by_rank in zip(sizes, every, strict=True):
            if len(set(by_rank)) > 1:
                got = ", ".join(f"{size} on rank {rank}" for rank, size in enumerate(by_rank))
                raise ValueError(call.message(name, "be the same on every rank", got))

    def _all_reduce(self, operation: str, x: cupy.ndarray) -> None:
        """The current stream waits for it, so the next launch sees the result."""
        dist.all_reduce(torch.from_dlpack(x), _OPERATIONS[operation], process_group(self.name))
