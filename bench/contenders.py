"""Makes a workload's inputs, and the call to time for each contender: cupyops or one of its peers."""

from dataclasses import replace
from functools import partial

import cupy
import numpy as np
import torch

import cupyops as ops
import cupyops.torch
import cupysim
from bench import plain_cupy, plain_torch
from bench.bare_function import BareLoss
from bench.names import BARE, COMPILED, CUPY, EAGER, FORCED, OURS, OURS_TORCH, PEERS

DEVICE = "cpu" if cupysim.installed() else "cuda"  # on the simulator CPU tensors stand in for CUDA's
ON_THE_MATMUL_ENGINE = {
    *("nt_xent_loss", "info_nce_loss", "clip_loss", "siglip_loss", "margin_softmax_loss"),
    *("multi_similarity_loss", "batch_hard_triplet_loss", "koleo_loss"),
    *("topk_similarity", "positive_rank", "kmeans", "maxsim", "splade_pool"),
}


def tree_map(function, arrays):
    """The same structure of dicts and lists, with `function` applied to each array."""
    if isinstance(arrays, dict):
        return {name: tree_map(function, x) for name, x in arrays.items()}
    return [function(x) for x in arrays] if isinstance(arrays, list) else function(arrays)


def tree_leaves(arrays):
    if isinstance(arrays, dict | list | tuple):
        return [
            x for part in (arrays.values() if isinstance(arrays, dict) else arrays) for x in tree_leaves(part)
        ]
    return [arrays]


def inputs(workload, dtype, size, device=DEVICE):
    """Random tensors, the same for every contender. On the device "meta" they have no contents."""
    torch.manual_seed(0)
    torch.set_default_dtype(getattr(torch, dtype))
    try:
        with torch.device(device):
            return workload.arrays(*size)
    finally:
        torch.set_default_dtype(torch.float32)


def contenders(workload, dtype):
    """Each mainloop is timed in the workload's usual type, if that has 16-bit products."""
    rounds = dtype == "bfloat16" or workload.precision
    forced = (
        FORCED if workload.function in ON_THE_MATMUL_ENGINE and rounds and dtype == workload.types[0] else ()
    )
    if workload.autocast:
        return [OURS_TORCH, EAGER, COMPILED, *forced]
    names = [OURS, *((EAGER, COMPILED) if workload.plain else PEERS), *workload.extra_peers, *forced]
    if hasattr(cupyops.torch, workload.function):
        names.append(OURS_TORCH)
    return names


def prepare(workload, contender, tensors):
    """The call to time, which takes no arguments. For an in-place update it returns what it `writes`."""
    if workload.autocast:
        return training_step(workload, OURS_TORCH if contender in FORCED else contender, tensors)
    if contender in (OURS, CUPY, *FORCED):
        arrays = tree_map(cupy.from_dlpack, tensors)
        function = getattr(plain_cupy if contender == CUPY else ops, workload.function)
        if workload.wrt and "grad" in arrays:
            function = partial(_both_passes, function, getattr(ops, f"{workload.function}_backward"))
        elif workload.wrt and contender != CUPY:
            function = ops.value_and_grad(function, workload.wrt)
    else:
        arrays = tensors | {name: tensors[name].detach().requires_grad_() for name in workload.wrt}
        function = workload.extra_peers.get(contender) or _with_autograd(
            _on_tensors(workload, contender), workload.wrt
        )
    call = partial(function, **arrays, **_options(workload, contender))
    return lambda: [arrays[name] for name in workload.writes] if (results := call()) is None else results


def _options(workload, contender):
    if workload.precision and contender.startswith(OURS):
        return workload.options | {"precision": workload.precision}
    return workload.options


def training_step(workload, contender, tensors):
    """The loss and its backward(), as a training loop runs them. The call returns the loss and gradients."""
    leaves = {name: tensors[name].detach().requires_grad_() for name in workload.wrt}
    if contender == BARE:
        forward = partial(BareLoss.apply, *leaves.values())
    else:
        function = _on_tensors(workload, contender)
        forward = partial(function, **tensors | leaves, **_options(workload, contender))
    if workload.autocast:
        forward = torch.autocast(DEVICE, torch.bfloat16)(forward)
    if not leaves:  # a search
        return forward

    def step():
        loss = forward()
        (loss.sum() if loss.ndim else loss).backward()
        results = [loss]
        for leaf in leaves.values():
            results.append(leaf.grad)
            leaf.grad = None  # as zero_grad() does, so that the next step does not accumulate
        return results

    return step


def _on_tensors(workload, contender):
    if contender == OURS_TORCH:
        return getattr(cupyops.torch, workload.function)
    function = workload.plain or getattr(plain_torch, workload.function)
    if contender == EAGER:
        return function
    assert contender == COMPILED
    torch.compiler.reset()
    backend = "aot_eager" if cupysim.installed() else "inductor"  # aot_eager traces but builds no code
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)


def _both_passes(forward, backward, grad, **arguments):
    return forward(**arguments), backward(grad, **arguments)


def _with_autograd(loss, wrt):
    def with_gradients(grad=None, **arguments):
        value = loss(**arguments)
        return value, *torch.autograd.grad(value, [arguments[name] for name in wrt], grad)

    return with_gradients if wrt else loss


def expected(workload, tensors):
    """The results of torch eager on float32 copies of the inputs, without autocast."""
    copies = tree_map(lambda x: x.to(torch.float32, copy=True) if x.is_floating_point() else x, tensors)
    call = (training_step if workload.autocast else prepare)(replace(workload, autocast=False), EAGER, copies)
    return [x.detach().float() for x in tree_leaves(call())[: workload.checked]]


def _as_float_tensor(x):
    return x.detach().float() if isinstance(x, torch.Tensor) else torch.from_dlpack(x.astype(np.float32))


def largest_error(results, references):
    """The largest normwise relative error among the results, or NaN if any error is NaN."""
    errors = [
        torch.dist(_as_float_tensor(x), reference) / reference.norm().clamp(min=1e-30)
        for x, reference in zip(tree_leaves(results), references, strict=True)
    ]
    return torch.stack(errors).max().item()


def floor_bytes(*arrays):
    """The least possible traffic: each input is read once and each result is written once."""
    return sum(x.nbytes for x in tree_leaves(arrays))
