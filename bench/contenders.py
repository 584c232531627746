"""A work's inputs, and each contender as a function without arguments that gives a list of results."""

from functools import partial

import cupy
import numpy as np
import torch

import cupyops as ops
import cupyops.torch
import cupysim
from bench import plain_cupy, plain_torch
from bench.names import COMPILED, CUPY, EAGER, OURS, OURS_BY_CUBLAS, OURS_BY_TORCH, PEERS

DEVICE = "cpu" if cupysim.installed() else "cuda"  # on the simulator CPU tensors stand in for CUDA's


def each(function, arrays):
    """The same structure of dicts and lists, with `function` applied to each array."""
    if isinstance(arrays, dict):
        return {name: each(function, x) for name, x in arrays.items()}
    return [function(x) for x in arrays] if isinstance(arrays, list) else function(arrays)


def flat(arrays):
    if isinstance(arrays, dict | list | tuple):
        return [x for part in (arrays.values() if isinstance(arrays, dict) else arrays) for x in flat(part)]
    return [arrays]


def inputs(work, dtype, size, device=DEVICE):
    """Random tensors, the same for every contender. On the device "meta" they have no contents."""
    torch.manual_seed(0)
    torch.set_default_dtype(getattr(torch, dtype))
    try:
        with torch.device(device):
            return work.arrays(*size)
    finally:
        torch.set_default_dtype(torch.float32)


def contenders(work, dtype):
    names = [OURS, *PEERS, *work.more_peers]
    if work.tensor_cores and dtype == "bfloat16":
        names.append(OURS_BY_CUBLAS)
    if hasattr(cupyops.torch, work.function):
        names.append(OURS_BY_TORCH)
    return names


def prepare(work, contender, tensors):
    """The call to time. An update in place gives its `target` as its results."""
    if contender in (OURS, OURS_BY_CUBLAS, CUPY):
        arrays = each(cupy.from_dlpack, tensors)
        function = getattr(plain_cupy if contender == CUPY else ops, work.function)
        if work.wrt and contender != CUPY:
            function = ops.value_and_grad(function, work.wrt)
    else:
        arrays = tensors | {name: tensors[name].detach().requires_grad_() for name in work.wrt}
        function = work.more_peers.get(contender) or _with_autograd(_on_tensors(work, contender), work.wrt)
    call = partial(function, **arrays, **work.options)
    return lambda: arrays["target"] if (results := call()) is None else results


def _on_tensors(work, contender):
    if contender == OURS_BY_TORCH:
        return getattr(cupyops.torch, work.function)
    function = getattr(plain_torch, work.function)
    if contender == EAGER:
        return function
    assert contender == COMPILED
    torch.compiler.reset()
    backend = "aot_eager" if cupysim.installed() else "inductor"  # which traces alike, but builds no code
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)


def _with_autograd(loss, wrt):
    def with_gradients(**arguments):
        value = loss(**arguments)
        return value, *torch.autograd.grad(value, [arguments[name] for name in wrt])

    return with_gradients if wrt else loss


def expected(work, tensors):
    """The results of torch eager on float32 copies of the inputs."""
    copies = each(lambda x: x.to(torch.float32, copy=True) if x.is_floating_point() else x, tensors)
    return [x.detach() for x in flat(prepare(work, EAGER, copies)())]


def _as_float_tensor(x):
    return x.detach().float() if isinstance(x, torch.Tensor) else torch.from_dlpack(x.astype(np.float32))


def largest_error(results, references):
    """Normwise, and NaN if any is."""
    errors = [
        torch.dist(_as_float_tensor(x), reference) / reference.norm().clamp(min=1e-30)
        for x, reference in zip(flat(results), references, strict=True)
    ]
    return torch.stack(errors).max().item()


def floor_bytes(*arrays):
    """Each input read once and each result written once."""
    return sum(x.nbytes for x in flat(arrays))
