"""Every use of torch's private names, so that a new release of torch is checked against one file."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._functorch.config
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _dispatch_keys, _dispatch_tls_local_include_set
from torch._C._functorch import TransformType, get_interpreter_stack, get_unwrapped, maybe_get_level
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._library.fake_impl import allocate_size
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy


def _all_keys_but(*names: str) -> int:
    keys = DispatchKeySet(DispatchKey.BackendSelect)
    for name in names:
        keys = keys.add(getattr(DispatchKey, name))
    return ~keys.raw_repr()


# The dispatch keys that a plain tensor never has in eager mode.
_UNUSUAL_KEYS = _all_keys_but(
    "ADInplaceOrView", *(role + device for role in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA"))
)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_tracing() -> bool:
    """Whether torch must see each op: under torch.compile, export, a mode, a transform or forward mode."""
    return (
        torch.compiler.is_compiling()
        or forward_ad._current_level >= 0
        or _dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS != 0
    )


@torch.compiler.assume_constant_result  # else torch 2.11's compiler replaces the call with True
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


def requires_grad_is_known() -> bool:
    """Whether the tensors that require grad now are all that will need a gradient from this call.

    vmap hides the flag, and a graph from export, make_fx or jit.trace runs later on any tensors.
    torch.compile guards on the flag, and a mode such as FlopCounterMode only watches.
    """
    if is_exporting() or torch._C._are_functorch_transforms_active():
        return False
    return torch.compiler.is_dynamo_compiling() or not (get_proxy_mode() or torch.jit.is_tracing())


def is_in_backward_pass() -> bool:
    """Whether autograd's engine made this call, as when activation checkpointing repeats a forward pass."""
    return torch._C._current_graph_task_id() != -1


def has_tangent(x: Tensor) -> bool:
    """Whether forward mode tracks it, under the innermost transform or under one around that."""
    if forward_ad._current_level < 0:
        return False
    if not torch._C._are_functorch_transforms_active():
        return forward_ad.unpack_dual(x).tangent is not None
    if torch.compiler.is_dynamo_compiling():  # which cannot look beneath a transform
        return _has_outer_jvp() or forward_ad.unpack_dual(x).tangent is not None
    transform = retrieve_current_functorch_interpreter()
    if maybe_get_level(x) == transform.level():
        if transform.key() == TransformType.Jvp and forward_ad.unpack_dual(x).tangent is not None:
            return True
        x = get_unwrapped(x)
    with transform.lower():
        return has_tangent(x)


@torch.compiler.assume_constant_result
def _has_outer_jvp() -> bool:
    return any(each.key() == TransformType.Jvp for each in get_interpreter_stack()[:-1])


@torch.compiler.assume_constant_result
def recomputes_everything() -> bool:
    """Whether a compiled graph saves only its inputs, whatever `forbid_recomputing` says."""
    return bool(torch._functorch.config.activation_memory_budget == 0)


def forbid_recomputing(definition: torch.library.CustomOpDef, when: Callable[[Sequence[Any]], bool]) -> None:
    """Makes torch.compile save the operator's results, `when` it has such arguments.

    Under a memory budget it may otherwise run the operator again in the backward pass.
    """

    def trace(mode: Any, overload: Any, types: Any, arguments: Sequence[Any], keywords: Any) -> Any:
        results = mode.__torch_dispatch__(overload, types, arguments, keywords)
        if when(arguments):
            node = next(each for each in reversed(mode.tracer.graph.nodes) if each.target is overload)
            for each in (node, *(user for user in node.users if user.target is operator.getitem)):
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return results

    definition.register_torch_dispatch(ProxyTorchDispatchMode, trace)


def needs_dispatcher(x: object) -> bool:
    """Whether it is a tensor of a subclass, or one whose memory does not simply hold its values."""
    if not isinstance(x, Tensor):
        return False
    return type(x) not in _PLAIN_TYPES or x.is_nested or _dispatch_keys(x).raw_repr() & _UNUSUAL_KEYS != 0


def size_known_at_run_time() -> int:
    """A size for a fake result. The public `new_dynamic_size` would break a graph that is no `fullgraph`."""
    size: int = allocate_size(torch.library.get_ctx()._shape_env)
    return size


def apply_without_transforms(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the host time that it spends on functorch's transforms."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def current_stream_handle(device: int) -> int:
    """The raw handle, as Triton takes it: torch.cuda.current_stream builds an object for every call."""
    return torch._C._cuda_getCurrentRawStream(device)


def process_group(name: str) -> "dist.ProcessGroup":
    """The group of this name. An operator's arguments can hold only the name, as in torch's collectives."""
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """`copy_` for each pair, in few launches."""
    torch._foreach_copy_(list(targets), list(sources))


def is_averaged_by_ddp(parameter: Tensor) -> bool:
    """Whether the running forward pass is that of a DistributedDataParallel which has this parameter."""
    ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return ddp is not None and any(each is parameter for each in ddp._module_parameters)
