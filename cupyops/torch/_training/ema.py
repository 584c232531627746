"""The moving average of a model's weights. It bumps the version of what it writes."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from ..._engines.multi_tensor import listed
from ..._ops.training import ema
from ..._runtime.call import Real
from ..._runtime.dtypes import FLOATS
from .._interop import sharded
from .._interop.bridge import CUPY_TYPES, to_cupy
from .._interop.call import TorchCall
from .._interop.cuda import in_torchs_memory
from .._interop.library import register

Model: TypeAlias = Tensor | Iterable[Tensor] | torch.nn.Module


def _run_ema(target: list[Tensor], online: list[Tensor], host_momentum: Tensor) -> None:
    call = TorchCall("ema_update")
    momentum = call.finite("momentum", host_momentum.item(), 0, 1)

    def update() -> None:
        if len(target) == len(online) and _update_by_address(target + online, momentum):
            return
        for argument, tensors in (("target", target), ("online", online)):
            for i, x in enumerate(tensors):
                call.check_kind(f"{argument}[{i}]", x, FLOATS)
                if not call.array(f"{argument}[{i}]", x).is_floating_point():
                    needed = (
                        f"be {FLOATS.description} (for a module's counters, pass two modules and `buffers`)"
                    )
                    raise TypeError(call.message(f"{argument}[{i}]", needed, x.dtype))
        ema.ema_update(target=to_cupy(target), online=to_cupy(online), momentum=momentum)

    call.check_kind("target[0]", target[0], FLOATS)
    in_torchs_memory(call.array("target[0]", target[0]).get_device(), update)


def _update_by_address(tensors: list[Tensor], momentum: float) -> bool:
    """The update without a DLPack view of each tensor, which is slow. False if the tensors need those."""
    strided = torch.strided
    cupy_type = CUPY_TYPES.get
    described: tuple[Any, ...] = tuple(
        [
            (x.get_device(), cupy_type(x.dtype), x.shape, None if x.is_contiguous() else x.stride())
            for x in tensors
            if x.layout is strided and (not x.storage_offset() or x.untyped_storage().nbytes())  # not freed
        ]
    )
    return len(described) == len(tensors) and ema.update_by_address(
        described, [x.data_ptr() for x in tensors], momentum
    )


_ema_update = register(
    "ema_update",
    "(Tensor(a!)[] target, Tensor[] online, Tensor momentum) -> ()",
    _run_ema,
    lambda *_: None,
    mutates=("target",),
    capturable=False,  # a CUDA graph would freeze the momentum
)


def _tensors(call: TorchCall, argument: str, model: Model) -> list[Tensor]:
    if isinstance(model, torch.nn.Module):
        return list(sharded.parameters(model).values())
    if isinstance(model, Mapping):
        raise TypeError(call.message(argument, "be a module, a tensor or a list of tensors", "a mapping"))
    tensors = listed(call, argument, model)
    for i, x in enumerate(tensors):
        if not isinstance(x, Tensor):
            call.tensor(argument if x is model else f"{argument}[{i}]", x)
    return tensors


def _paired(target: dict[str, Any], online: dict[str, Any]) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors, paired by name if the names agree. Else, as beside a DDP wrapper, by position."""
    return [*target.values()], [
        online[name] for name in (target if target.keys() == online.keys() else online)
    ]


def _buffers(call: TorchCall, target: Model, online: Model) -> list[tuple[Tensor, Tensor]]:
    if not (isinstance(target, torch.nn.Module) and isinstance(online, torch.nn.Module)):
        raise ValueError(call.message("buffers", "be 'keep' unless target and online are modules", "another"))
    targets, onlines = _paired(dict(target.named_buffers()), dict(online.named_buffers()))
    if (needed := [x.shape for x in targets]) != (got := [x.shape for x in onlines]):
        raise ValueError(call.message("online", f"have buffers of the shapes {needed}, like target", got))
    return list(zip(targets, onlines, strict=True))


def ema_update(
    *, target: Model, online: Model, momentum: Real, buffers: Literal["keep", "average", "copy"] = "keep"
) -> None:
    """In place, target = momentum · target + (1 - momentum) · online. No gradient is recorded.

    Keep the targets in float32: a 16-bit average stalls, and warns.

    Args:
        target, online: two tensors, two equally long iterables of them, or two modules. The modules'
            parameters are paired by name if their names agree, and else by position. Under FSDP2 both must be
            sharded alike, and each rank updates its own shards.
        buffers: of two modules. "keep" leaves the target's alone and "copy" takes the online ones.
            "average" treats floats like parameters, and copies the others, such as BatchNorm's counter.
    """
    call = TorchCall("ema_update")
    call.choice("buffers", buffers, ("keep", "average", "copy"))
    if isinstance(target, torch.nn.Module) and isinstance(online, torch.nn.Module):
        targets, onlines = _paired(sharded.parameters(target), sharded.parameters(online))
    else:
        targets = _tensors(call, "target", target)
        onlines = _tensors(call, "online", online)
    if not targets:
        raise ValueError(call.message("target", "hold a tensor", "none (was it a generator, used up?)"))
    copied = []
    for own, other in [] if buffers == "keep" else _buffers(call, target, online):
        if buffers == "average" and own.is_floating_point():
            targets.append(own)
            onlines.append(other)
        else:
            copied.append((own, other))
    # torch.compile would make a graph for each value of an op's float, and momentum follows a schedule.
    host_momentum = torch.ones((), dtype=torch.float64, device="cpu") * call.real("momentum", momentum)
    with torch.no_grad():
        try:
            _ema_update(*sharded.local_pairs(call, targets, onlines), host_momentum)
        except NotImplementedError:  # as for a nested tensor; checking each beforehand would cost host time
            for argument, tensors in (("target", targets), ("online", onlines)):
                for i, x in enumerate(tensors):
                    call.check_kind(f"{argument}[{i}]", x, FLOATS)
            raise
        for own, other in copied:
            own.copy_(other)
