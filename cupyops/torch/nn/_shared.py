"""The modules' shared parts: their checks, the default process group, and following the inputs' device."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._op.arguments import PRECISIONS
from ..._runtime.call import Call
from .._interop.call import TracedCall
from .._interop.internals import recomputes_everything


def call_of(module: torch.nn.Module) -> TracedCall:
    """Checks whose errors name the module."""
    return TracedCall(type(module).__name__)


def checked_precision(call: Call, precision: Any) -> Any:
    return call.choice("precision", precision, PRECISIONS)


def checked_temperature(call: Call, temperature: Any) -> Any:
    """A tensor is kept as it is, so that it can be learnt."""
    return temperature if isinstance(temperature, Tensor) else call.positive("temperature", temperature)


def check_memory_budget(call: Call) -> None:
    """For a module that writes a state which its backward pass needs as it was."""
    if torch.compiler.is_compiling() and recomputes_everything():
        needed = "be above 0, or the backward pass would read the state that this call has written"
        raise ValueError(call.message("torch.compile's activation_memory_budget", needed, 0))


def world(wanted: bool = True) -> "dist.ProcessGroup | None":
    """The default group, if it has other ranks. Ask at each call: a module may be older than the group."""
    if wanted and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return dist.group.WORLD
    return None


def sum_over_ranks(x: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """The sum of x over the ranks, with no gradient."""
    total = x.detach().clone()
    dist.all_reduce(total, group=group)
    return total


def weighted_by_rows(mean: Tensor, rows: int, group: "dist.ProcessGroup | None") -> Tensor:
    """A mean over this rank's rows, scaled so that the ranks' average is the mean over all their rows."""
    if group is None:
        return mean
    own = mean.new_full((), rows)
    return (own * group.size() / sum_over_ranks(own, group)) * (mean if rows else mean.nan_to_num())


def follow(module: torch.nn.Module, state: Tensor, inputs: Tensor) -> None:
    """Moves a module whose state is still on the host. Programs for the peers often leave it there."""
    if state.is_cpu and not inputs.is_cpu:
        _move(module, inputs.device)


@torch.compiler.disable
def _move(module: torch.nn.Module, device: torch.device) -> None:
    # A first call may be a validation step, and what inference mode makes cannot be trained or written.
    with torch.inference_mode(False):
        module.to(device)
