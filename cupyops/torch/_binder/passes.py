"""One pass of an op on tensors: a look-up, then the plan's launches on the tensors' addresses.

`values` are what Op.plan takes: the op's arguments in order, the gathered arrays if it has any, grad_output
or None, None for `out`, and any saved state.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ..._op.declaration import Op, Task
from ..._runtime.layout import PACK_BYTES
from ..._runtime.plan import PlanCache
from .._interop.bridge import TORCH_TYPES
from .._interop.call import TorchCall, is_host_scalar
from .._interop.internals import needs_dispatcher
from .ranks import owners_of

_HOST_FLOATS = (float, np.floating)
_OPTIONS = frozenset({str, bool, int})


def grads_in_forward(op: Op, values: Sequence[Any]) -> bool:
    """Whether a forward pass that gradients will follow makes them at once. Only the arguments decide."""
    if not op.grads_in_forward:
        return False
    # Where a size depends on data, a graph saves the state, which serves any size.
    return guard_or_false(op.allows_grads_in_forward(dict(zip(op.rules, values, strict=False))))


def tensor_positions(values: Sequence[Any]) -> list[int]:
    return [i for i, x in enumerate(values) if isinstance(x, Tensor)]


class Pass:
    """The checked plan of all calls that have one cache key.

    A task with both `save` and `wrt` is a forward pass that those gradients will follow. The pass's own
    `task` then either makes them or saves the state.
    """

    def __init__(self, op: Op, task: Task, values: Sequence[Any]) -> None:
        self._call = call = TorchCall(op.name)
        checked = op.checked(call, values[: len(op.rules)])
        names = [*op.gathered_names, "grad", "out", *["the saved state"] * op.saved_arrays]
        rest = zip(names, values[len(checked) :], strict=False)
        others = [None if x is None else call.array(name, x) for name, x in rest]
        operands = [*checked.values(), *others]
        if task.save and task.wrt:
            at_once = grads_in_forward(op, operands)
            task = task._replace(save=False, unscaled=True) if at_once else task._replace(wrt=())
        self.task = task
        self._plan = op.plan(call, [*checked, *op.gathered_names], operands, task)
        self.device_index = self._plan.device
        self._device = values[0].device
        self.tensor_positions = tensor_positions(values)
        self.owners = owners_of(op, values, None, task.wrt if task.unscaled else ())  # without a group
        self._floats = [
            (i, name, op.rules[name].check) for i, (name, x) in enumerate(checked.items()) if type(x) is float
        ]
        self._results = [
            (x.shape, [n // x.dtype.itemsize for n in x.byte_strides], TORCH_TYPES[x.dtype])
            for x in self._plan.results
        ]

    def __len__(self) -> int:
        return len(self._plan)

    def __call__(self, slots: list[Any]) -> list[Tensor]:
        """The results. It must be called `on_stream`."""
        for i, name, check in self._floats:  # the key only tells whether each is 0
            slots[i] = check(self._call, name, slots[i])
        device = self._device
        tensors = []
        for shape, strides, dtype in self._results:
            tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
        # Workspaces are freed on return: torch reuses memory only behind the work on the stream that had it.
        for size in self._plan.workspaces:
            tensors.append(torch.empty(size, dtype=torch.uint8, device=device))
        for x in tensors:
            slots.append(x.data_ptr())
        self._plan.run(slots)
        return tensors[: len(self._results)]


_PASSES: PlanCache[Pass] = PlanCache()


def find(
    op: Op, task: Task, values: Sequence[Any], dispatched: bool = False
) -> tuple[Pass | None, list[Any]]:
    """The pass, and the values as its slots. The pass is None if the call must take the operators.

    The cache key has all that the checks depend on, so only the first call with that key makes them.
    """
    key: list[Any] = [op, task]
    slots = list(values)
    try:
        for i, x in enumerate(values):
            if x is None:
                key.append(None)
            elif (kind := type(x)) in _OPTIONS:  # first, since Tensor's metaclass is slow to say no
                key += kind, x
            elif kind is float:  # a rule may take 0 to mean that its option is off
                key.append(float if x else 0.0)
            elif isinstance(x, Tensor):
                slots[i] = address = x.data_ptr()
                in_memory = address > x.storage_offset() * x.itemsize and not x.is_neg()
                key += kind, x.shape, x.stride(), x.dtype, x.get_device(), address % PACK_BYTES, in_memory
            elif isinstance(x, _HOST_FLOATS):
                key.append(float if x else 0.0)
            else:
                key += kind, x
        if (found := _PASSES.get(frozen := tuple(key))) is not None:
            return found, slots
    except (RuntimeError, TypeError):  # a value that has no key, such as a sparse tensor or a list
        key.clear()

    unusual = any(map(needs_dispatcher, values))
    if not dispatched and (unusual or any(is_host_scalar(x, values[0]) for x in values)):
        return None, slots
    found = Pass(op, task, values)
    if not key:
        raise TypeError(f"{op.name}: the arguments must be strided CUDA tensors and plain host values")
    return found if unusual else _PASSES.add(frozen, found), slots


def run(op: Op, task: Task, values: Sequence[Any], dispatched: bool = False) -> Any:
    """The results of the pass that `find` gives, or None. It must be called `on_stream`."""
    found, slots = find(op, task, values, dispatched)
    return None if found is None else found(slots)
