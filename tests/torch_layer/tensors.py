"""Tensors on the device under test, and the op table's records as calls of cupyops.torch."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import cupyops.torch as layer
import cupysim
from cupyops.torch._binder import binding
from tests.support import as_tuple, bfloat16
from tests.table import OPS, usual_type

DEVICE = "cpu" if cupysim.installed() else "cuda"
SHAPE = (37, 24)
DIFFERENTIABLE = {op.forward.function for op in OPS if op.forward}


def on_device(values, index=0):
    """A tensor, or None for the index of one that stays on the host."""
    if not cupysim.installed():
        return values.to("cpu" if index is None else f"cuda:{index}")
    from cupysim import torch_bridge

    return torch_bridge.place(values, index)


def tensor(array, index=0):
    array = np.array(array, order="C")
    if array.dtype == bfloat16:
        return on_device(torch.tensor(array.view(np.int16)).view(torch.bfloat16), index)
    return on_device(torch.tensor(array), index)


def array(x):
    x = x.detach().cpu()
    return x.view(torch.int16).numpy().view(bfloat16) if x.dtype == torch.bfloat16 else x.numpy()


def normal(*shape, dtype=torch.float32, seed=0, grad=False):
    values = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return on_device(values.to(dtype)).requires_grad_(grad)


def learnt(op, name, x):
    return (
        op.function in DIFFERENTIABLE
        and x.is_floating_point()
        and name not in ("target", "teacher", "center", "directions")
    )


def tensors_for(op, shape=SHAPE, dtype=None, index=0, grad=True):
    """The record's arrays as tensors. With `grad`, all that can have a gradient require one."""
    inputs = op.inputs(shape, dtype or usual_type(op))
    if op.name == "prelu":
        inputs["alpha"] = inputs["alpha"][0]
    tensors = {name: tensor(x, index) for name, x in inputs.items()}
    return {name: x.requires_grad_(grad and learnt(op, name, x)) for name, x in tensors.items()}


def options_of(op):
    return {"dim" if name == "axis" else name: value for name, value in op.options.items()}


def call(op, tensors, **more):
    """The results, or for an op that works in place what it wrote to."""
    results = getattr(layer, op.name)(**tensors, **options_of(op) | more)
    return tuple(tensors[name] for name in op.writes) or as_tuple(results)


def gradients(result, tensors, grad=None):
    leaves = [x for x in tensors.values() if x.requires_grad]
    return torch.autograd.grad(result, leaves, torch.ones_like(result) if grad is None else grad)


RECORDS = sorted((op for op in OPS if op.name in layer.__all__), key=lambda op: op.waits)
FIRST_RECORDS = list({op.name: op for op in reversed(RECORDS)}.values())[::-1]


def each_record(where=lambda op: True):
    """One for each function in the usual run, and its other variants under `full`."""
    usual = set(map(id, FIRST_RECORDS))
    cases = [
        pytest.param(op, id=op.id, marks=() if id(op) in usual else pytest.mark.full)
        for op in RECORDS
        if where(op)
    ]
    return pytest.mark.parametrize("op", cases)


def is_differentiable(op):
    return op.function in DIFFERENTIABLE


def both_passes(op, tensors, **more):
    results = call(op, tensors, **more)
    found = (*results, *gradients(results[0], tensors)) if is_differentiable(op) else results
    return [x.detach() for x in found]


@contextmanager
def tf32(spelling="new"):
    if spelling == "old":
        torch.set_float32_matmul_precision("high")
    else:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


class Recorded(TorchDispatchMode):
    """Lists the custom ops that run, with their arguments, less plain copies."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "cupyops" and operator.name() != "cupyops::snapshot":
            self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})


def operator_calls(op):
    """A Recorded of both passes: as a mode sees them, and then as an exported graph makes them."""
    with Recorded() as recorded:
        both_passes(op, tensors_for(op))
        if recorded.calls[0][0].name().endswith("_ahead"):
            with mock.patch.object(binding, "requires_grad_is_known", lambda: False):
                both_passes(op, tensors_for(op))
    return recorded


def opcheck(recorded, checks):
    """Backward ops get no gradients of their own. They are traced as part of their forward ops.

    Tracing would differentiate all results, and those of an op that works ahead include its gradients.
    So that op is traced without any here, and with them in test_compile.py.
    """
    tracing = "test_aot_dispatch_dynamic" in checks
    for operator, arguments in recorded.calls:
        is_backward = "_backward" in operator.name()
        if is_backward or (tracing and operator.name().endswith("_ahead")):
            arguments = tree_map_only(torch.Tensor, torch.detach, arguments)
        if not (is_backward and tracing):
            torch.library.opcheck(operator, arguments, test_utils=checks)
