"""The margin softmax over sharded classes. The rows of all ranks come to each rank's classes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._op.declaration import Task
from ..._op.over_ranks import ShardedLoss
from ..._op.pairwise import PairsLoss
from .._binder.group import Group
from .._binder.over_ranks import GroupCall, LossOverRanks, rows_at_run_time, run_pass
from .._interop.call import TorchCall
from .._interop.distributed import joined, own_share
from .._interop.roll_call import agree


class ShardedClasses(LossOverRanks):
    """It saves each rank's number of rows, and then the rows, the labels and the terms of all ranks."""

    op: PairsLoss

    def __init__(self, op: PairsLoss) -> None:
        super().__init__(op)
        self._sharded = ShardedLoss(op)

    def forward(self, call: GroupCall) -> list[Tensor]:
        named = call.named
        z = named["z"]
        weight = named["weight"]
        same = {"the width": z.shape[1], "the type of z": z.dtype, "the type of weight": weight.dtype}
        same |= {name: named[name] for name in ("scale", "arc_margin", "cos_margin")}
        same |= {f"whether {name} requires grad": name in call.wrt for name in self.op.differentiable}
        rows, classes = agree(TorchCall(self.op.name), call.group, z.device, same, [len(z), len(weight)])
        rank = call.group.rank()
        all_z = joined(z, rows, call.group)
        labels = joined(named["labels"].long(), rows, call.group) - sum(classes[:rank])
        terms, state = self._run(call, Task(save=True), all_z, labels, None, None)
        own = terms.split(rows)[rank]
        value = own.clone() if named["reduction"] == "none" else own.sum() * self._share(call, rows)
        return [value, torch.tensor(rows, device="cpu"), all_z, labels, state]

    def fake_forward(self, call: GroupCall) -> list[Tensor]:
        value, state = self.empty_results(call)
        rows = value.new_empty(call.group.size(), dtype=torch.int64, device="cpu")
        z, labels = call.named["z"], call.named["labels"]
        return [
            value,
            rows,
            rows_at_run_time(z),
            rows_at_run_time(labels, torch.int64),
            rows_at_run_time(state),
        ]

    def backward(self, call: GroupCall, grad: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        header, all_z, labels, state = saved
        rows = header.tolist()
        z = call.named["z"]
        grads = joined((grad * self._share(call, rows)).expand(len(z)), rows, call.group)
        gradients = self._run(call, Task(False, call.wrt, resumed=True), all_z, labels, grads, None, state)
        if "z" in call.wrt:
            gradients[0] = own_share(gradients[0], call.group.group_name, header, len(z)).to(z.dtype)
        return gradients

    def _share(self, call: GroupCall, rows: Sequence[int]) -> float:
        return len(rows) / max(sum(rows), 1) if call.named["reduction"] == "mean" else 1.0

    def _run(self, call: GroupCall, task: Task, z: Tensor, labels: Tensor, *others: Any) -> list[Tensor]:
        named = call.named | {"z": z, "labels": labels, "reduction": "none"}
        return run_pass(self._sharded, task._replace(ranks=Group.with_rows(call.group, {})), named, *others)
