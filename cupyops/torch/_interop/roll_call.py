"""The first collective of every call with a group, in which the ranks compare their arguments.

Its message has one size for all calls. So a rank that has refused its arguments can still take part, and no
mistake leaves a rank waiting.
"""

import math
import struct
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..._runtime.call import Call, type_name
from . import collectives
from .bridge import CUPY_TYPES

_NUMBERS = 48
_MAX_TENSORS = 7  # the most that one call compares
_TYPES = list(CUPY_TYPES)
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


def _roll_call(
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


def refusing_together(group: "dist.ProcessGroup | None", *arguments: object) -> AbstractContextManager[None]:
    """Tells the other ranks of an error that comes before the call's roll call."""
    is_silent = group is None or torch.compiler.is_compiling()
    return nullcontext() if is_silent else _announcing_errors(group, arguments)


@contextmanager
def _announcing_errors(group: Any, arguments: Iterable[object]) -> Iterator[None]:
    before = _answered.calls
    try:
        yield
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        if _answered.calls == before:
            # NCCL would start a new communicator on any device but the call's.
            devices = (x.device for x in arguments if isinstance(x, Tensor) and x.is_cuda)
            device = next(devices, group.bound_device_id or torch.device("cuda"))
            _exchange(group, device, [1], 1 + _NUMBERS)
            _exchange(group, device, list(str(error).encode()[:_TEXT_BYTES]), _TEXT_BYTES)
        raise


def _exchange(group: "dist.ProcessGroup", device: torch.device, own: Sequence[int], size: int) -> Tensor:
    _answered.calls += 1
    # Where the group can send host memory, the host need not wait for the device.
    on_host = "cpu:" in dist.get_backend_config(group)
    sent = torch.tensor([*own, *[0] * (size - len(own))], device="cpu" if on_host else device)
    every = sent.new_empty(group.size() * size)
    collectives.run("gather", every, sent, group)
    return every.view(-1, size).cpu()


def type_code(dtype: torch.dtype) -> int:
    return _TYPES.index(dtype)


def agree(
    call: Call,
    group: "dist.ProcessGroup",
    device: torch.device,
    same: Mapping[str, Any],
    own: Sequence[int] = (),
) -> list[list[int]]:
    """Raises on every rank unless they have the `same` values. Gives each of the numbers `own` by rank."""
    every = _roll_call(call, group, device, [*map(_as_number, same.values()), *own])
    for (name, value), by_rank in zip(same.items(), every, strict=False):
        if len(set(by_rank)) > 1:
            got = on_each_rank([_like(value, number) for number in by_rank])
            raise ValueError(call.message(name, "be the same on every rank", got))
    return every[len(same) :]


def float_bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value + 0.0))[0])


def _as_number(value: torch.dtype | str | float) -> int:
    if isinstance(value, str):
        return int(value, 36)  # an option is a short word
    if isinstance(value, torch.dtype):
        return type_code(value)
    return value if isinstance(value, int) else float_bits(value)


def _like(value: torch.dtype | str | float, number: int) -> object:
    """The inverse of `_as_number`, for a value of that type."""
    if isinstance(value, str):
        return repr(np.base_repr(number, 36).lower())
    if isinstance(value, torch.dtype):
        return _TYPES[number]
    return type(value)(number) if isinstance(value, int) else struct.unpack("d", struct.pack("q", number))[0]


class _Metadata(NamedTuple):
    """A tensor's description for the other ranks. It is all 0 for a tensor that was not given."""

    rows: int = 0
    axes: int = 0
    width: int = 0
    dtype: int = 0

    def __str__(self) -> str:
        axes = f" in {self.axes} axes" * (self.axes > 2)
        return f"{self.rows} rows of {self.width} {_TYPES[self.dtype]}{axes}" if self.axes else "none"


def compare(
    call: Call, group: "dist.ProcessGroup", tensors: dict[str, Tensor], conditions: Sequence[int] = ()
) -> tuple[list[list[int]], bool]:
    """Each tensor's rows on each rank, and whether all ranks have the same `conditions`, and any at all."""
    own = [_Metadata(len(x), x.ndim, math.prod(x.shape[1:]), type_code(x.dtype)) for x in tensors.values()]
    spare = _MAX_TENSORS - len(own)
    numbers = [number for each in own + [_Metadata()] * spare for number in each]
    device = next(iter(tensors.values())).device
    every = _roll_call(call, group, device, [*numbers, len(conditions), *conditions])
    rows = []
    for i, name in enumerate([*tensors, *["the optional tensors"] * spare]):
        by_rank = [_Metadata(*each) for each in zip(*every[4 * i : 4 * i + 4], strict=True)]
        if any(each[1:] != by_rank[0][1:] for each in by_rank):
            raise ValueError(
                call.message(name, "have the same width and type on every rank", on_each_rank(by_rank))
            )
        rows.append([each.rows for each in by_rank])
    return rows[: len(own)], bool(conditions) and all(len(set(each)) == 1 for each in every[len(numbers) :])
