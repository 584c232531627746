"""The first collective of every call with a group, in which the ranks compare their arguments.

Its message has one size for all calls. So a rank that has refused its arguments can still take part, and no
mistake leaves a rank waiting.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.distributed as dist

from ..._runtime.call import Call, type_name
from . import collectives

_NUMBERS = 48
_TEXT_BYTES = 512


class _Answered(threading.local):
    calls = 0


_answered = _Answered()


def check_group(call: Call, group: object) -> None:
    if not isinstance(group, dist.ProcessGroup):
        needed = "be None or a process group that this rank is in"
        raise TypeError(call.message("group", needed, type_name(group)))


def on_each_rank(by_rank: Sequence[object]) -> str:
    return ", ".join(f"{each} on rank {rank}" for rank, each in enumerate(by_rank))


def roll_call(
    call: Call, group: "dist.ProcessGroup", device: torch.device, own: Sequence[int]
) -> list[list[int]]:
    """Each of these numbers on every rank. If a rank has refused its arguments, that is a ValueError."""
    refused, *numbers = _exchange(group, device, [0, *own], 1 + _NUMBERS).T.tolist()
    if any(refused):
        rank = refused.index(1)
        text = bytes(_exchange(group, device, [], _TEXT_BYTES)[rank].tolist()).rstrip(b"\0")
        why = text.decode(errors="ignore").removeprefix(f"{call.name}: ")
        raise ValueError(f"{call.name}: rank {rank} refused its arguments: {why}")
    return numbers[: len(own)]


def refusing_together(group: "dist.ProcessGroup | None") -> AbstractContextManager[None]:
    """Tells the other ranks of an error that comes before the call's roll call."""
    return nullcontext() if group is None or torch.compiler.is_compiling() else _announcing_errors(group)


@contextmanager
def _announcing_errors(group: "dist.ProcessGroup") -> Iterator[None]:
    before = _answered.calls
    try:
        yield
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        if _answered.calls == before:
            device = torch.device("cuda")
            _exchange(group, device, [1], 1 + _NUMBERS)
            _exchange(group, device, list(str(error).encode()[:_TEXT_BYTES]), _TEXT_BYTES)
        raise


def _exchange(
    group: "dist.ProcessGroup", device: torch.device, own: Sequence[int], size: int
) -> torch.Tensor:
    _answered.calls += 1
    # Where the group can send host memory, the host need not wait for the device.
    on_host = "cpu:" in dist.get_backend_config(group)
    sent = torch.tensor([*own, *[0] * (size - len(own))], device="cpu" if on_host else device)
    every = sent.new_empty(group.size() * size)
    collectives.run("gather", every, sent, group)
    return every.view(-1, size).cpu()
