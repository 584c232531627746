"""The two functions that write to their arguments. Each bumps the version of what it writes."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from .._ops import ema
from .._ops.queue import enqueue as enqueue_arrays
from .._runtime.call import Real
from . import _distributed
from ._bridge import CUPY_TYPES, to_cupy
from ._call import TorchCall, TracedCall
from ._cuda import in_torchs_memory
from ._library import register

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Model: TypeAlias = Tensor | Iterable[Tensor] | torch.nn.Module


def _run_ema(target: list[Tensor], online: list[Tensor], host_momentum: Tensor) -> None:
    call = TorchCall("ema_update")
    momentum = call.finite("momentum", host_momentum.item(), 0, 1)

    def update() -> None:
        if len(target) == len(online) and _update_by_address(target + online, momentum):
            return
        for argument, tensors in (("target", target), ("online", online)):
            for i, x in enumerate(tensors):
                call.array(f"{argument}[{i}]", x)
        ema.ema_update(target=to_cupy(target), online=to_cupy(online), momentum=momentum)

    in_torchs_memory(call.array("target[0]", target[0]).get_device(), update)


def _update_by_address(tensors: list[Tensor], momentum: float) -> bool:
    """False if the tensors need the general path. A DLPack view of each would cost far more than this."""
    strided, cupy_type = torch.strided, CUPY_TYPES.get
    described: tuple[Any, ...] = tuple(
        [
            (x.get_device(), cupy_type(x.dtype), x.shape, None if x.is_contiguous() else x.stride())
            for x in tensors
            if x.layout is strided
        ]
    )
    return len(described) == len(tensors) and ema.update_by_address(
        described, [x.data_ptr() for x in tensors], momentum
    )


def _run_enqueue(queue: Tensor, keys: Tensor, position: int) -> None:
    call = TorchCall("enqueue")
    ring, rows = to_cupy([call.array("queue", queue), call.array("keys", keys)])
    in_torchs_memory(queue.get_device(), lambda: enqueue_arrays(ring, rows, position))


_ema_update = register(
    "ema_update",
    "(Tensor(a!)[] target, Tensor[] online, Tensor momentum) -> ()",
    _run_ema,
    lambda *_: None,
    mutates=("target",),
    capturable=False,  # a CUDA graph would freeze the momentum
)
_enqueue = register(
    "enqueue",
    "(Tensor(a!) queue, Tensor keys, SymInt position) -> ()",
    _run_enqueue,
    lambda *_: None,
    mutates=("queue",),
    capturable=False,  # Inductor would record a CUDA graph for each position
)


def _tensors(call: TorchCall, argument: str, model: Model) -> list[Tensor]:
    if isinstance(model, torch.nn.Module):
        return list(model.parameters())
    if isinstance(model, Mapping):
        raise TypeError(call.message(argument, "be a module, a tensor or a list of tensors", "a mapping"))
    tensors = ema.listed(call, argument, model)
    for i, x in enumerate(tensors):
        if not isinstance(x, Tensor):
            call.tensor(argument if x is model else f"{argument}[{i}]", x)
    return tensors


def ema_update(*, target: Model, online: Model, momentum: Real) -> None:
    """In place, target = momentum · target + (1 - momentum) · online. No gradient is recorded.

    Takes two tensors, two equally long iterables of them, or two modules, whose `parameters()` it pairs and
    whose buffers it leaves alone. Keep the targets in float32: a 16-bit average stalls, and warns.
    """
    call = TorchCall("ema_update")
    targets, onlines = _tensors(call, "target", target), _tensors(call, "online", online)
    if not targets:
        raise ValueError(call.message("target", "hold a tensor", "none (was it a generator, used up?)"))
    # torch.compile would make a graph for each value of an op's float, and momentum follows a schedule.
    host_momentum = torch.ones((), dtype=torch.float64, device="cpu") * call.real("momentum", momentum)
    with torch.no_grad():
        _ema_update(targets, onlines, host_momentum)


def enqueue(queue: Tensor, keys: Tensor, position: int, *, group: "ProcessGroup | None" = None) -> int:
    """Write the rows of `keys` into the ring `queue` from `position` on, and return the next position.

    With `group`, every rank writes the keys of all ranks, in rank order. No gradient is recorded. Call it
    after the backward pass of a loss that had the queue as its `negatives`.
    """
    call = TracedCall("enqueue")
    queue, keys = call.array("queue", queue), call.array("keys", keys)
    position = call.integer("position", position)
    with torch.no_grad():
        if group is not None:
            (keys,) = _distributed.gather(call, group, {"keys": keys}, {})
        _enqueue(queue, keys, position)
    return (position + keys.shape[0]) % queue.shape[0]
