"""All-gather of rows and reduce-scatter of their gradients. A rank may have any number of rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ..._runtime.call import Call, type_name
from .bridge import CUPY_TYPES
from .call import TorchCall
from .internals import copy_each, process_group, size_known_at_run_time
from .library import no_second_derivative, register

_MAX_TENSORS = 7  # the most that one call compares between ranks
_TYPES = list(CUPY_TYPES)
# torch 2.13 renamed both, and warns of the names that 2.11 has.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def check_group(call: Call, group: object) -> None:
    if not isinstance(group, dist.ProcessGroup):
        needed = "be None or a process group that this rank is in"
        raise TypeError(call.message("group", needed, type_name(group)))


def gather(
    call: Call, group: "dist.ProcessGroup", tensors: dict[str, Tensor], joined: int
) -> tuple[list[Tensor], Tensor]:
    """The first `joined` tensors over all ranks, with no gradient, and on the host each one's rows by rank.

    Unless each of the tensors has one width and type on all ranks, every rank gets a ValueError.
    """
    check_group(call, group)
    detached = [x.detach() for x in tensors.values()]
    *gathered, rows = _gather(detached, joined, call.name, " ".join(tensors), group.group_name, group.size())
    return gathered, rows


def numbers_by_rank(own: Sequence[Any], group: "dist.ProcessGroup", device: torch.device) -> list[list[Any]]:
    """All ranks' values of each of these integers, or tuples of integers."""
    # Where the group can send host memory, the host need not wait for the device.
    sent = torch.tensor([own], device="cpu" if "cpu:" in dist.get_backend_config(group) else device)
    return _joined(sent, [1] * group.size(), group).transpose(0, 1).tolist()


def on_each_rank(by_rank: Sequence[object]) -> str:
    return ", ".join(f"{each} on rank {rank}" for rank, each in enumerate(by_rank))


class _Metadata(NamedTuple):
    """A tensor's description for the other ranks. It is all 0 for a tensor that was not given."""

    rows: int = 0
    given: int = 0
    width: int = 0
    dtype: int = 0

    def __str__(self) -> str:
        return f"{self.rows} rows of {self.width} {_TYPES[self.dtype]}" if self.given else "none"


def _rows_by_rank(call: Call, tensors: dict[str, Tensor], group: "dist.ProcessGroup") -> list[list[int]]:
    """Each tensor's rows on each rank. The message has a fixed size, so no mistake leaves a rank waiting."""
    own = [_Metadata(len(x), 1, math.prod(x.shape[1:]), _TYPES.index(x.dtype)) for x in tensors.values()]
    spare = _MAX_TENSORS - len(own)
    every = numbers_by_rank(own + [_Metadata()] * spare, group, next(iter(tensors.values())).device)
    for name, by_rank in zip([*tensors, *["the optional tensors"] * spare], every, strict=True):
        if any(each[1:] != by_rank[0][1:] for each in by_rank):
            got = on_each_rank([_Metadata(*each) for each in by_rank])
            raise ValueError(call.message(name, "have the same width and type on every rank", got))
    return [[rows for rows, *_ in by_rank] for by_rank in every[: len(own)]]


def _joined(x: Tensor, rows: Sequence[int], group: "dist.ProcessGroup") -> Tensor:
    """The rows of all ranks. A collective takes parts of one size, so each is padded to the longest."""
    parts = x.new_empty((len(rows) * max(rows), *x.shape[1:]))
    own = x.new_empty((max(rows), *x.shape[1:]))
    if parts.numel():
        own[: len(x)] = x
        # As bytes, since the backends lack some integer types.
        _all_gather(parts.view(-1).view(torch.uint8), own.view(-1).view(torch.uint8), group=group)
    return parts if min(rows) == max(rows) else torch.cat(_unpadded(parts, rows))


def _unpadded(parts: Tensor, rows: Sequence[int]) -> list[Tensor]:
    return [part[:count] for part, count in zip(parts.chunk(len(rows)), rows, strict=True)]


def _run_gather(
    tensors: list[Tensor], joined: int, function: str, arguments: str, group: str, ranks: int
) -> list[Tensor]:
    call = TorchCall(function)
    members = process_group(group)
    named = {
        name: torch.atleast_1d(call.array(name, x))
        for name, x in zip(arguments.split(), tensors, strict=True)
    }
    rows = _rows_by_rank(call, named, members)
    gathered = [_joined(x, each, members) for x, each in zip(named.values(), rows[:joined], strict=False)]
    return [*gathered, torch.tensor(rows, device="cpu")]


def _fake_gather(
    tensors: list[Tensor], joined: int, function: str, arguments: str, group: str, ranks: int
) -> list[Tensor]:
    gathered = [x.new_empty((size_known_at_run_time(), *x.shape[1:])) for x in tensors[:joined]]
    return [*gathered, tensors[0].new_empty((len(tensors), ranks), dtype=torch.int64, device="cpu")]


def _run_even_gather(tensors: list[Tensor], joined: int, function: str, *others: Any) -> list[Tensor]:
    *gathered, rows = _run_gather(tensors, joined, function, *others)
    if (rows != rows[:, :1]).any():
        needed = "have the same rows on every rank in this graph (export it again to lift that)"
        raise ValueError(Call(function).message("the tensors", needed, on_each_rank(rows.T.tolist())))
    return gathered


def _fake_even_gather(
    tensors: list[Tensor], joined: int, function: str, arguments: str, group: str, ranks: int
) -> list[Tensor]:
    return [x.new_empty((ranks * (*x.shape, 1)[0], *x.shape[1:])) for x in tensors[:joined]]


_GATHER = "(Tensor[] tensors, int joined, str function, str arguments, str group, int ranks) -> Tensor[]"
_gather = register("gather_and_count", _GATHER, _run_gather, _fake_gather, capturable=False)
# The first release's operator, which its exported graphs hold.
register("gather_ranks", _GATHER, _run_even_gather, _fake_even_gather, capturable=False)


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
    _reduce_scatter(share, parts, group=members)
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
)
own_share.register_autograd(_refuse)
