"""A Plan: the launches of one call, recorded once and then run on any addresses.

Engines record against Views and HostFloats, which stand for what each call will bring. So a plan depends on
layouts and options alone, serves CuPy arrays and torch tensors alike, and allocates nothing when it runs.
"""

import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

import cupy

from .dtypes import DType
from .launch import Launch, hardware, pointer, prepared
from .layout import Layout, Shape, round_up
from .loop import Iteration, Loop, Recorded
from .memory import array_at
from .tuning import TUNING, on_override
from .views import HostFloat, View, host_and_device

__all__ = ["HostFloat", "Plan", "PlanCache", "View", "host_and_device"]

Item = TypeVar("Item")

# A Loop is made from three recorded iterations, so shorter runs gain nothing by it.
MIN_LOOP = 4
_BUFFER_ALIGNMENT = 256  # as cudaMalloc's, which cuBLAS's fastest kernels count on


class _Buffer(NamedTuple):
    """A temporary, which is in use from the step `first` to the step `last`."""

    slot: int
    size: int
    first: int
    last: int


class Plan:
    """Its slots are the call's operands, then its `results`, then one for each of its `workspaces`."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.hardware = hardware(device)
        self.configs: dict[str, object] = {}  # how each matmul pass runs, by its name
        self.passes: dict[Any, Any] = {}  # the same, by the Pass that each was chosen for
        self.communicates = False  # whether it holds collectives, and so must run once on every rank
        self.title = ""  # the call, for the log
        self.results: list[Layout] = []  # of the new arrays that the caller provides
        self.workspaces: list[int] = []  # bytes of scratch memory, likewise; one at most, as a rule
        self._slots = 0
        self._temporaries: list[int] = []  # their bytes; until `finish` their slots are -1, -2, ...
        self._buffers: dict[int, _Buffer] = {}  # the temporaries that steps use, by slot
        self._recorded: list[Recorded] = []
        self._clock = 0  # counts the steps, inside loops too

        self._steps: list[tuple[Callable[..., None], Callable[[list[Any]], Sequence[Any]]]] = []
        self._arguments: list[Any] = []  # of all steps, with gaps for these two:
        self._addresses: list[tuple[int, int, int, Callable[[int], Any]]] = []  # gap, slot, offset, type
        self._floats: list[tuple[int, HostFloat]] = []

    def __len__(self) -> int:
        """The steps that were recorded, which does not grow with a loop's count."""
        return self._clock

    def operand(self, described: Any) -> Any:
        """The next operand: a View for a Layout, a HostFloat for the type float, and else what it is."""
        slot = self._slots
        self._slots += 1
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
        self._recorded.append(Recorded(step, arguments))
        self._use(arguments, self._clock, self._clock)
        self._clock += 1

    def _use(self, arguments: Iterable[Any], first: int, last: int) -> None:
        """Keeps the temporaries among the arguments alive over these steps."""
        for slot in (x.slot for x in arguments if isinstance(x, View) and x.slot < 0):
            since = min(first, self._buffers[slot].first) if slot in self._buffers else first
            self._buffers[slot] = _Buffer(slot, self._temporaries[-1 - slot], since, last)

    def loop(self, items: Sequence[Item], peeled: Iterable[int] = (), unroll: int = 1) -> Iterator[Item]:
        """Iterates over `items`, but records only a few iterations of each long run, and keeps it as a Loop.

        The first item, the last, and those at the indices `peeled` may record anything. Between them, each
        group of `unroll` items must record the same steps, with params and offsets that move by equal
        strides. The body must not count on seeing every item, and what it makes on first use must first be
        used by one of those that stand apart.
        """
        apart = sorted({i for i in (0, len(items) - 1, *peeled) if 0 <= i < len(items)})
        for index, following in itertools.pairwise([*apart, len(items)]):
            yield items[index]
            start = index + 1
            count = (following - start) // unroll
            if count >= MIN_LOOP:
                yield from self._fold(items, start, count, unroll)
                start += count * unroll
            yield from (items[i] for i in range(start, following))

    def _fold(self, items: Sequence[Item], start: int, count: int, unroll: int) -> Iterator[Item]:
        began = self._clock
        samples = []
        for number in (0, 1, count - 1):
            outside = len(self._recorded)
            first_local = -1 - len(self._temporaries)
            yield from (items[start + number * unroll + i] for i in range(unroll))
            samples.append(Iteration(self._recorded[outside:], first_local))
            del self._recorded[outside:]
        first, second, _ = samples
        # All iterations use the first one's temporaries.
        self._buffers = {slot: each for slot, each in self._buffers.items() if slot > second.first_local}
        self._use((x for x in first.arguments if not first.is_local(x)), began, self._clock - 1)
        loop = Loop(count, *samples)
        if first.steps:
            self._recorded.append(Recorded(loop, first.arguments))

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
        layouts = [x.layout if isinstance(x, View) else None for x in arguments]
        device = self.device

        def on_arrays(*values: Any) -> None:
            function(*[array_at(x, at, device) if at else x for x, at in zip(values, layouts, strict=True)])

        self.add(on_arrays, *arguments)

    def finish(self) -> "Plan":
        """Ends the recording."""
        places = self._place_temporaries()
        gaps: dict[Hashable, int] = {}

        def position(x: Any, for_kernel: bool) -> int:
            end = len(self._arguments)
            kind = pointer if for_kernel else int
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
            plain = step.plain_addresses if isinstance(step, Launch) else len(arguments)
            first, *others = (position(x, i >= plain) for i, x in enumerate(arguments))
            self._steps.append(
                (step, itemgetter(first, *others) if others else itemgetter(slice(first, first + 1)))
            )
        self._recorded.clear()
        return self

    def _place_temporaries(self) -> dict[int, tuple[int, int]]:
        """The slot and the offset of each. Those that are never in use together may share memory."""
        buffers = self._buffers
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
    """Bounded by its plans' steps, since plans differ much in size. The oldest go first."""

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
