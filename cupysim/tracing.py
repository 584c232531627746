"""Traces, and the switches that change how kernels run. All apply to every thread."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from .native import Record, machine, state

_names: list[str] = []  # a record in C holds an index into this
_open_traces: list["Trace"] = []


@dataclass(frozen=True)
class Launch:
    """A kernel, a GEMM ("cublas_gemm"), a copy within device memory ("memcpy") or a fill ("memset")."""

    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    device: int
    stream: int
    shared_bytes: int  # static and dynamic, per block
    bytes_read: int  # global memory, each address once per warp request
    bytes_written: int
    requests: int  # global accesses, per warp
    sectors: int  # 32-byte sectors, summed over requests
    bank_conflicts: int  # shared-memory wavefronts beyond the fewest possible
    flops: int  # of GEMMs and mma instructions only


class Trace:
    """What the devices were asked to do. It can be read inside its `with` block as well as after."""

    def __init__(self) -> None:
        self.syncs = 0  # waits for the device, and copies to the host
        self._launches: list[Launch] = []
        self._start_bytes = self._peak_bytes = state.bytes_in_use

    @property
    def launches(self) -> list[Launch]:
        _collect()
        return self._launches

    @property
    def peak_bytes(self) -> int:
        """The most device memory in use, above what was when the trace began."""
        _collect()
        return self._peak_bytes - self._start_bytes


def _collect() -> None:
    """Hands the open traces what C has gathered since the last call."""
    taken = Record()
    peak = machine.take_peak_bytes()
    launches = []
    while machine.take_record(ctypes.byref(taken)):
        counts = (getattr(taken, field[0]) for field in Record._fields_[3:])
        launches.append(Launch(_names[taken.name_index], tuple(taken.grid), tuple(taken.block), *counts))
    for each in _open_traces:
        each._launches += launches
        each._peak_bytes = max(each._peak_bytes, peak)


@contextlib.contextmanager
def _switched_on(switch: str, on: bool = True) -> Iterator[None]:
    # Counted rather than saved and restored, since threads may leave in any order.
    setattr(state, switch, getattr(state, switch) + on)
    try:
        yield
    finally:
        setattr(state, switch, getattr(state, switch) - on)


@contextlib.contextmanager
def trace(execute: bool = True) -> Iterator[Trace]:
    _collect()
    result = Trace()
    _open_traces.append(result)
    try:
        with _switched_on("tracing"), _switched_on("skipping", not execute):
            yield result
    finally:
        _collect()
        _open_traces.remove(result)


def block_order(order: str) -> contextlib.AbstractContextManager[None]:
    if order not in ("forward", "reverse"):
        raise ValueError(f"order must be 'forward' or 'reverse', not {order!r}")
    return _switched_on("reversed", order == "reverse")


def perturb_approx() -> contextlib.AbstractContextManager[None]:
    return _switched_on("perturbed")


@functools.cache
def name_index(name: str) -> int:
    _names.append(name)
    return _names.index(name)


def record(name: str, device: int, stream: int, **counts: int) -> None:
    """Logs device work that is not a kernel."""
    entry = Record(name_index(name), (1, 1, 1), (1, 1, 1), device, stream, **counts)
    machine.log_record(ctypes.byref(entry))


def count_sync() -> None:
    for each in _open_traces:
        each.syncs += 1
