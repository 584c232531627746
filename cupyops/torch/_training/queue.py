"""The ring of earlier keys. `enqueue` bumps its version."""

from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from ..._ops.training import queue as ring
from ..._runtime.dtypes import INTEGERS, NUMBERS_AND_BOOL
from .._interop import distributed
from .._interop.bridge import to_cupy
from .._interop.call import TorchCall, TracedCall
from .._interop.cuda import in_torchs_memory
from .._interop.internals import is_tracing
from .._interop.library import register
from .._interop.roll_call import check_group, refusing_together

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Position = TypeVar("Position", int, Tensor)


def _run(queue: Tensor, keys: Tensor, position: int) -> None:
    call = TorchCall("enqueue")
    arrays = to_cupy([call.array("queue", queue), call.array("keys", keys)])
    in_torchs_memory(queue.get_device(), lambda: ring.enqueue(arrays[0], arrays[1], position))


def _check(queue: Tensor, keys: Tensor, position: int | Tensor) -> None:
    call = TorchCall("enqueue")
    shapes = (call.array(name, x, NUMBERS_AND_BOOL).shape for name, x in (("queue", queue), ("keys", keys)))
    ring.check_rows(call, *shapes)
    if not isinstance(position, Tensor):
        call.integer("position", position, 0, len(queue) - 1)
    elif call.cupy_type("position", position) not in INTEGERS.dtypes or position.numel() != 1:
        got = f"shape {tuple(position.shape)} and {position.dtype}"
        raise TypeError(call.message("position", "be an integer, or a tensor of one integer", got))
    elif torch.iinfo(position.dtype).max < len(queue) - 1:
        needed = f"have a type that can count the queue's {len(queue)} rows"
        raise TypeError(call.message("position", needed, position.dtype))


def _run_at(queue: Tensor, keys: Tensor, position: Tensor) -> None:
    """torch's own indexing serves, since the host never learns the position."""
    _check(queue, keys, position)
    rows = position.to(queue.device, torch.int64).reshape(()) + torch.arange(len(keys), device=queue.device)
    queue.index_copy_(0, rows % len(queue), keys.to(queue.dtype, copy=True))  # keys may be part of the queue


_enqueue = register(
    "enqueue",
    "(Tensor(a!) queue, Tensor keys, SymInt position) -> ()",
    _run,
    lambda *_: None,
    mutates=("queue",),
    capturable=False,  # Inductor would record a CUDA graph for each position
)
_enqueue_at = register(
    "enqueue_at",
    "(Tensor(a!) queue, Tensor keys, Tensor position) -> ()",
    _run_at,
    lambda *_: None,
    mutates=("queue",),
    function="enqueue",
)


def enqueue(
    queue: Tensor, keys: Tensor, position: Position, *, group: "ProcessGroup | None" = None
) -> Position:
    """Write the rows of `keys` into the ring `queue` from `position` on, and return the next position.

    `position` is an integer, or a tensor of one, such as a buffer that is checkpointed. A tensor is taken
    modulo the queue's length, is left as it is, and costs no wait for the device. With `group`, every rank
    writes the keys of all ranks, in rank order. No gradient is recorded.
    """
    call = TracedCall("enqueue")
    if group is not None:
        check_group(call, group)
    with refusing_together(group, queue, keys), torch.no_grad():
        queue = call.array("queue", queue, NUMBERS_AND_BOOL)
        keys = call.array("keys", keys, NUMBERS_AND_BOOL)
        if not isinstance(position, Tensor):
            position = call.integer("position", position)
        if group is not None:
            if not is_tracing():  # before the first collective, so that a refusal reaches all ranks
                _check(queue, keys, position)
            (keys,), _ = distributed.gather(call, group, {"keys": keys}, 1)
        (_enqueue_at if isinstance(position, Tensor) else _enqueue)(queue, keys, position)
    if isinstance(position, Tensor):
        return ((position.long() + keys.shape[0]) % queue.shape[0]).to(position.dtype)
    return (position + keys.shape[0]) % queue.shape[0]
