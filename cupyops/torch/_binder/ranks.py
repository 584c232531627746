"""Gathering a call's arrays from all ranks, and returning their gradients to their owners."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._op.declaration import Op, Task
from ..._runtime.call import Call
from .._interop.distributed import gather, own_share
from .._interop.internals import process_group
from .group import Group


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
    sent = sent_names(op, named, local)
    joined, rows = gather(call, group, {name: named[name] for name in counted_names(op, sent)}, len(sent))
    gathered = dict(zip(sent, joined, strict=True))
    return [gathered.get(name) for name in op.gathered], Gathering(group.group_name, rows)


def sent_names(op: Op, named: Mapping[str, Any], local: Sequence[str]) -> list[str]:
    return [name for name in op.gathered or () if named[name] is not None and name not in local]


def counted_names(op: Op, sent: list[str]) -> list[str]:
    """The arguments whose sizes the ranks exchange. A mean needs the first's, gathered or not."""
    first = next(iter(op.rules))
    return sent if first in sent or not sent else [*sent, first]


def _gathered_names(op: Op, values: Sequence[Any]) -> list[str]:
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
    sent = _gathered_names(op, values)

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


def with_ranks(task: Task, op: Op, values: Sequence[Any], gathering: Gathering | None) -> Task:
    if gathering is None:
        return task
    members = process_group(gathering.group)
    names = counted_names(op, _gathered_names(op, values))
    if gathering.rank_rows is None:
        named = dict(zip(op.rules, values, strict=False))
        rows = [named[name].shape[:1] * members.size() for name in names]
    else:
        rows = gathering.rank_rows.tolist()
    return task._replace(ranks=Group.with_rows(members, dict(zip(names, rows, strict=True))))
