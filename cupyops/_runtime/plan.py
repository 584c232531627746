"""A Plan: the launches of one call, recorded once and then run on any addresses.

Engines record against Views and HostFloats, which stand for what each call will bring. So a plan depends on
layouts and options alone, serves CuPy arrays and torch tensors alike, and allocates nothing when it runs.
"""

import math
import threading
from collections.abc import Callable, Hashable, Sequence, Sized
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

import cupy

from .dtypes import DType
from .launch import Launch, hardware, pointer, prepared
from .layout import PACK_BYTES, Layout, Shape, round_up
from .memory import array_at
from .tuning import TUNING, on_override

_BUFFER_ALIGNMENT = 256  # as cudaMalloc's, which cuBLAS's fastest kernels count on


@dataclass(frozen=True, slots=True)
class View:
    """An array while a plan is recorded: part of the memory that will come in the plan's `slot`."""

    layout: Layout
    slot: int
    offset: int = 0  # in bytes

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.layout.size

    def strided(self, shape: Shape, byte_strides: Sequence[int], offset: int = 0) -> "View":
        """Another view of this memory, which starts `offset` bytes further on."""
        misalignment = (self.layout.misalignment + offset) % PACK_BYTES
        layout = Layout(shape, tuple(byte_strides), self.dtype, misalignment)
        return View(layout, self.slot, self.offset + offset)

    def __getitem__(self, rows: int | range | None) -> "View":
        """One index or a range of the first axis, or for None a new first axis."""
        shape, strides = self.shape, self.layout.byte_strides
        if rows is None:
            return self.strided((1, *shape), (0, *strides))
        if isinstance(rows, int):
            return self.strided(shape[1:], strides[1:], rows * strides[0])
        return self.strided((len(rows), *shape[1:]), strides, rows.start * strides[0])

    @property
    def mT(self) -> "View":
        """With the last two axes swapped."""
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.layout.byte_strides))
        return self.strided(shape, strides)

    def broadcast_to(self, shape: Shape) -> "View":
        return self.strided(shape, [n * self.dtype.itemsize for n in self.layout.strides(shape)])


@dataclass(frozen=True, slots=True)
class HostFloat:
    """A float that each call brings, so that a temperature on a schedule needs no new plan."""

    slot: int
    functions: tuple[Callable[[Any], Any], ...] = ()

    def then(self, function: Callable[[Any], Any]) -> "HostFloat":
        return replace(self, functions=(*self.functions, function))

    def __mul__(self, factor: float) -> "HostFloat":
        return self.then(float(factor).__mul__)


def host_and_device(x: View | HostFloat | float | None) -> tuple[HostFloat | float, View | None]:
    """A scalar as two arguments of a kernel, which reads the second unless that is null."""
    return (0.0, x) if isinstance(x, View) else (x or 0.0, None)


class _Buffer(NamedTuple):
    """A temporary, which is in use from the step `first` to the step `last`."""

    slot: int
    size: int
    first: int
    last: int


class Plan:
    """Its slots are the call's operands, then its `results`, then one for each of its `workspaces`."""

    def __init__(self, device: int) -> None:
        self.device, self.hardware = device, hardware(device)
        self.results: list[Layout] = []  # of the new arrays that the caller provides
        self.workspaces: list[int] = []  # bytes of scratch memory, likewise; one at most, as a rule
        self._slots = 0
        self._temporaries: list[int] = []  # their bytes; until `finish` their slots are -1, -2, ...
        self._recorded: list[tuple[Callable[..., None], Sequence[Any]]] = []

        self._steps: list[tuple[Callable[..., None], Callable[[list[Any]], Sequence[Any]]]] = []
        self._arguments: list[Any] = []  # of all steps, with gaps for these two:
        self._addresses: list[tuple[int, int, int, Callable[[int], Any]]] = []  # gap, slot, offset, type
        self._floats: list[tuple[int, HostFloat]] = []

    def __len__(self) -> int:
        return len(self._steps)

    def operand(self, described: Any) -> Any:
        """The next operand: a View for a Layout, a HostFloat for the type float, and else what it is."""
        slot, self._slots = self._slots, self._slots + 1
        if isinstance(described, Layout):
            return View(described, slot)
        return HostFloat(slot) if described is float else described

    def result(self, layout: Layout) -> View:
        self.results.append(layout)
        view: View = self.operand(layout)
        return view

    def empty(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> View:
        """A temporary, by default in C order. It takes memory from its first step to its last."""
        self._temporaries.append(math.prod(shape) * dtype.itemsize)
        return View(Layout.fresh(shape, dtype, order), -len(self._temporaries))

    def add(self, step: Callable[..., None], *arguments: Any) -> None:
        """Each run calls `step` with an address for each View, and the value of each HostFloat."""
        self._recorded.append((step, arguments))

    def launch(self, launch: Launch, *arguments: View | HostFloat | float | None) -> None:
        """None is a null pointer, and a float has the kernel's `real` type."""
        real = launch.kernel.real.type

        def exact(x: Any) -> Any:
            if isinstance(x, HostFloat):
                return x.then(real)
            return 0 if x is None else real(x) if isinstance(x, float) else x

        self.add(launch, *map(exact, arguments))

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        """For CuPy's own kernels and methods: `function` gets each View as a CuPy array."""
        layouts, device = [x.layout if isinstance(x, View) else None for x in arguments], self.device

        def on_arrays(*values: Any) -> None:
            function(*[array_at(x, at, device) if at else x for x, at in zip(values, layouts, strict=True)])

        self.add(on_arrays, *arguments)

    def finish(self) -> "Plan":
        """Ends the recording."""
        places = self._place_temporaries()
        gaps: dict[Hashable, int] = {}

        def position(x: Any, for_kernel: bool) -> int:
            end, kind = len(self._arguments), pointer if for_kernel else int
            if isinstance(x, View):
                slot, start = places.get(x.slot, (x.slot, 0))
                if (gap := gaps.setdefault((slot, start + x.offset, kind), end)) < end:
                    return gap
                self._addresses.append((end, slot, start + x.offset, kind))
            elif isinstance(x, HostFloat):
                self._floats.append((end, x))
            self._arguments.append(
                None if isinstance(x, View | HostFloat) else prepared(x) if for_kernel else x
            )
            return end

        for step, arguments in self._recorded:
            first, *others = (position(x, isinstance(step, Launch)) for x in arguments)
            self._steps.append(
                (step, itemgetter(first, *others) if others else itemgetter(slice(first, first + 1)))
            )
        self._recorded.clear()
        return self

    def _place_temporaries(self) -> dict[int, tuple[int, int]]:
        """The slot and the offset of each. Those that are never in use together may share memory."""
        buffers: dict[int, _Buffer] = {}
        for index, (_, arguments) in enumerate(self._recorded):
            for slot in (x.slot for x in arguments if isinstance(x, View) and x.slot < 0):
                first = buffers[slot].first if slot in buffers else index
                buffers[slot] = _Buffer(slot, self._temporaries[-1 - slot], first, index)
        if TUNING.separate_temporaries:
            self.workspaces = [buffer.size for buffer in buffers.values()]
            return {slot: (self._slots + i, 0) for i, slot in enumerate(buffers)}

        starts: dict[_Buffer, int] = {}
        for buffer in sorted(buffers.values(), key=lambda buffer: -buffer.size):
            start = 0
            for other, taken in sorted(starts.items(), key=itemgetter(1)):
                if other.first <= buffer.last and buffer.first <= other.last and taken < start + buffer.size:
                    start = max(start, round_up(taken + other.size, _BUFFER_ALIGNMENT))
            starts[buffer] = start
        self.workspaces = [max(start + buffer.size for buffer, start in starts.items())] if starts else []
        return {buffer.slot: (self._slots, start) for buffer, start in starts.items()}

    def run(self, slots: Sequence[Any]) -> None:
        """On the current device and stream. `slots` has each array's address and each host float."""
        arguments = self._arguments.copy()
        for gap, slot, offset, kind in self._addresses:
            arguments[gap] = kind(slots[slot] + offset)
        for gap, host in self._floats:
            value = slots[host.slot]
            for function in host.functions:
                value = function(value)
            arguments[gap] = value
        for step, own in self._steps:
            step(*own(arguments))

    def run_in_cupy(self, operands: list[Any]) -> list[cupy.ndarray]:
        """`run`, with results and workspace from CuPy's current allocator."""
        results = [cupy.ndarray(result.shape, result.dtype) for result in self.results]
        workspaces = [cupy.cuda.alloc(size) for size in self.workspaces]
        self.run([*operands, *[x.data.ptr for x in results], *[memory.ptr for memory in workspaces]])
        return results


Planned = TypeVar("Planned", bound=Sized)


class PlanCache(Generic[Planned]):
    """Bounded by its plans' steps, since one plan for a huge batch has thousands. The oldest go first."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, Planned] = {}
        self._steps = 0
        self._lock = threading.Lock()
        self.get = self._plans.get
        on_override(self.clear)

    def add(self, key: Hashable, plan: Planned) -> Planned:
        with self._lock:
            if self._plans.setdefault(key, plan) is plan:
                self._steps += len(plan) + 1
            while self._steps > TUNING.cached_steps and len(self._plans) > 1:
                self._steps -= len(self._plans.pop(next(iter(self._plans)))) + 1
        return plan

    def clear(self) -> None:
        self._plans.clear()
        self._steps = 0
