"""All communication: rows go to every rank, and their gradients return to their owners."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .._runtime.call import Call, type_name
from ._bridge import CUPY_TYPES
from ._call import TorchCall
from ._library import no_second_derivative, register

_MOST_TENSORS = 5  # that one call compares
_TYPES = list(CUPY_TYPES)


def gather(
    call: Call, group: "dist.ProcessGroup", tensors: dict[str, Tensor], compared: dict[str, Tensor]
) -> list[Tensor]:
    """Each of `tensors` joined over the ranks, with no gradient.

    Unless those and the `compared` ones have one shape and type on all ranks, every rank gets a ValueError.
    """
    _check_group(call, group)
    every = {**tensors, **compared}
    detached = [x.detach() for x in every.values()]
    return _gather(detached, len(tensors), call.name, " ".join(every), group.group_name, group.size())


def _check_group(call: Call, group: object) -> None:
    if not isinstance(group, dist.ProcessGroup):
        needed = "be None or a process group that this rank is in"
        raise TypeError(call.message("group", needed, type_name(group)))


def gather_arguments(
    call: Call, group: "dist.ProcessGroup", named: dict[str, Any], names: Sequence[str], local: Sequence[str]
) -> list[Tensor | None]:
    """Each of `names` over all ranks, or None if absent or `local`. The first argument is compared too."""
    if not names:  # the op's plan does all its communication
        _check_group(call, group)
        return []
    sent = {name: named[name] for name in names if named[name] is not None and name not in local}
    first = next(iter(named))
    joined = gather(call, group, sent, {} if first in sent else {first: named[first]})
    gathered = dict(zip(sent, joined, strict=True))
    return [gathered.get(name) for name in names]


def process_group(name: str) -> "dist.ProcessGroup":
    """An op's arguments cannot hold a group, so it goes by its name, as in torch's own traced collectives."""
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def _empty_share(gradient: Tensor, group: str) -> Tensor:
    return gradient.new_empty((gradient.shape[0] // process_group(group).size(), *gradient.shape[1:]))


def _own_share(gradient: Tensor, group: str) -> Tensor:
    """This rank's rows of the ranks' sum of a gathered tensor's gradients."""
    share, members = _empty_share(gradient, group), process_group(group)
    dist.reduce_scatter(share, list(gradient.contiguous().view(members.size(), *share.shape)), group=members)
    return share


def _refuse(ctx: Any, grad: Tensor) -> NoReturn:
    raise no_second_derivative("a loss with group")


own_share = register(
    "own_share", "(Tensor gradient, str group) -> Tensor", _own_share, _empty_share, capturable=False
)
own_share.register_autograd(_refuse)


class _Metadata(NamedTuple):
    """What the ranks compare of a tensor. All 0 is one that was not given."""

    given: int = 0
    rows: int = 0
    elements: int = 0
    dtype: int = 0

    def __str__(self) -> str:
        row = self.elements // max(self.rows, 1)
        return f"{self.rows} rows of {row} {_TYPES[self.dtype]}" if self.given else "none"


def _compare(call: Call, tensors: dict[str, Tensor], group: "dist.ProcessGroup") -> None:
    """The message has one size whatever the arguments are, so no mistake in them leaves a rank waiting."""
    metadata = [
        _Metadata(1, len(x) if x.ndim else 0, x.numel(), _TYPES.index(x.dtype)) for x in tensors.values()
    ]
    own = metadata + [_Metadata()] * (_MOST_TENSORS - len(metadata))
    names = [*tensors, *["the optional tensors"] * (_MOST_TENSORS - len(metadata))]
    every = numbers_by_rank(own, group, next(iter(tensors.values())).device)
    for name, by_rank in zip(names, every, strict=True):
        if any(each != by_rank[0] for each in by_rank):
            got = ", ".join(f"{_Metadata(*each)} on rank {rank}" for rank, each in enumerate(by_rank))
            raise ValueError(call.message(name, "have the same rows, width and type on every rank", got))


def numbers_by_rank(own: Sequence[Any], group: "dist.ProcessGroup", device: torch.device) -> list[list[Any]]:
    """For each of these integers, or tuples of them, those of all ranks."""
    # Where the group can send host memory, the host need not wait for the device.
    sent = torch.tensor([own], device="cpu" if "cpu:" in dist.get_backend_config(group) else device)
    return _joined(sent, group).transpose(0, 1).tolist()


def _empty_joined(x: Tensor, ranks: int) -> Tensor:
    return x.new_empty((ranks * x.shape[0], *x.shape[1:]) if x.ndim else (ranks,))


def _joined(x: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Sent as bytes, since the backends lack some integer types."""
    joined = _empty_joined(x, group.size())
    if joined.numel():
        own = x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        dist.all_gather(list(joined.view(-1).view(torch.uint8).chunk(group.size())), own, group=group)
    return joined


def _compare_and_join(
    tensors: list[Tensor], joined: int, function: str, arguments: str, group: str, ranks: int
) -> list[Tensor]:
    named, members = dict(zip(arguments.split(), tensors, strict=True)), process_group(group)
    call = TorchCall(function)
    for argument, x in named.items():
        call.array(argument, x)
    _compare(call, named, members)
    return [_joined(x, members) for x in tensors[:joined]]


_gather = register(
    "gather_ranks",
    "(Tensor[] tensors, int joined, str function, str arguments, str group, int ranks) -> Tensor[]",
    _compare_and_join,
    lambda tensors, joined, function, arguments, group, ranks: [
        _empty_joined(x, ranks) for x in tensors[:joined]
    ],
    capturable=False,
)
