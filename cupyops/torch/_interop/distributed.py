"""All-gather of rows and reduce-scatter of their gradients. A rank may have any number of rows."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ..._runtime.call import Call
from . import collectives
from .call import TorchCall
from .internals import copy_each, forbid_recomputing, process_group, size_known_at_run_time
from .library import no_second_derivative, register
from .roll_call import check_group, compare, on_each_rank


def gather(
    call: Call, group: "dist.ProcessGroup", tensors: dict[str, Tensor], count: int
) -> tuple[list[Tensor], Tensor]:
    """The first `count` tensors over all ranks, with no gradient, and on the host each one's rows by rank.

    Unless each of the tensors has one width and type on all ranks, every rank gets a ValueError.
    """
    check_group(call, group)
    detached = [x.detach() for x in tensors.values()]
    *gathered, rows = _gather(detached, count, call.name, " ".join(tensors), group.group_name, group.size())
    return gathered, rows


def joined(x: Tensor, rows: Sequence[int], group: "dist.ProcessGroup") -> Tensor:
    """The rows of all ranks. A collective takes parts of one size, so each is padded to the longest."""
    parts = x.new_empty((len(rows) * max(rows), *x.shape[1:]))
    own = x.new_empty((max(rows), *x.shape[1:]))
    if parts.numel():
        own[: len(x)] = x
        # As bytes, since the backends lack some integer types.
        collectives.run("gather", parts.view(-1).view(torch.uint8), own.view(-1).view(torch.uint8), group)
    return parts if min(rows) == max(rows) else torch.cat(_unpadded(parts, rows))


def _unpadded(parts: Tensor, rows: Sequence[int]) -> list[Tensor]:
    return [part[:count] for part, count in zip(parts.chunk(len(rows)), rows, strict=True)]


def _run_gather(
    tensors: list[Tensor], count: int, function: str, arguments: str, group: str, ranks: int
) -> list[Tensor]:
    call = TorchCall(function)
    members = process_group(group)
    named = {
        name: torch.atleast_1d(call.array(name, x))
        for name, x in zip(arguments.split(), tensors, strict=True)
    }
    rows, _ = compare(call, members, named)
    gathered = [joined(x, each, members) for x, each in zip(named.values(), rows[:count], strict=False)]
    return [*gathered, torch.tensor(rows, device="cpu")]


def _fake_gather(
    tensors: list[Tensor], count: int, function: str, arguments: str, group: str, ranks: int
) -> list[Tensor]:
    gathered = [x.new_empty((size_known_at_run_time(), *x.shape[1:])) for x in tensors[:count]]
    return [*gathered, tensors[0].new_empty((len(tensors), ranks), dtype=torch.int64, device="cpu")]


def _run_even_gather(tensors: list[Tensor], count: int, function: str, *others: Any) -> list[Tensor]:
    *gathered, rows = _run_gather(tensors, count, function, *others)
    if (rows != rows[:, :1]).any():
        needed = "have the same rows on every rank in this graph (export it again to lift that)"
        raise ValueError(Call(function).message("the tensors", needed, on_each_rank(rows.T.tolist())))
    return gathered


def _fake_even_gather(
    tensors: list[Tensor], count: int, function: str, arguments: str, group: str, ranks: int
) -> list[Tensor]:
    return [x.new_empty((ranks * (*x.shape, 1)[0], *x.shape[1:])) for x in tensors[:count]]


_GATHER = "(Tensor[] tensors, int joined, str function, str arguments, str group, int ranks) -> Tensor[]"
_gather = register(
    "gather_and_count", _GATHER, _run_gather, _fake_gather, capturable=False, communicates=True
)
forbid_recomputing(_gather, lambda _: True)  # a rank that gathered again would wait for those that do not
# The first release's operator, which its exported graphs hold.
register("gather_ranks", _GATHER, _run_even_gather, _fake_even_gather, capturable=False, communicates=True)


def _own_share(gradient: Tensor, group: str, rank_rows: Tensor | None = None, own_rows: int = 0) -> Tensor:
    """This rank's rows of the ranks' sum of a gathered tensor's gradients. By default all have equal rows."""
    members = process_group(group)
    rows = [len(gradient) // members.size()] * members.size() if rank_rows is None else rank_rows.tolist()
    share = gradient.new_empty((max(rows), *gradient.shape[1:]))
    if min(rows) == max(rows):
        parts = gradient.contiguous()
    else:
        parts = gradient.new_zeros((len(rows) * max(rows), *gradient.shape[1:]))
        copy_each(_unpadded(parts, rows), gradient.split(rows))
    collectives.run("scatter", share, parts, members)
    return share[: rows[members.rank()]]


def _fake_share(gradient: Tensor, group: str, rank_rows: Tensor | None = None, own_rows: int = 0) -> Tensor:
    rows = gradient.shape[0] // process_group(group).size() if rank_rows is None else own_rows
    return gradient.new_empty((rows, *gradient.shape[1:]))


def _refuse(ctx: Any, grad: Tensor) -> NoReturn:
    raise no_second_derivative("a loss with group")


own_share = register(
    "own_share",
    "(Tensor gradient, str group, Tensor? rank_rows=None, SymInt own_rows=0) -> Tensor",
    _own_share,
    _fake_share,
    capturable=False,
    communicates=True,
)
own_share.register_autograd(_refuse)
