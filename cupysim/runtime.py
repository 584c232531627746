"""CuPy's CUDA runtime calls. Each public method stands in for CuPy's wrapper of the same name.

Work is done when it is issued, unless it is captured, so streams are only labels and no wait takes time.
"""

import ctypes
import itertools
import time
from collections.abc import Callable
from functools import partial

from cupy_backends.cuda.api import runtime

from . import capture, memory, tracing
from .card import MEMORY_BYTES, Card
from .errors import KernelFault
from .graph import Graph
from .native import machine, state

_INVALID_VALUE, _INVALID_DEVICE, _INVALID_HANDLE = 1, 101, 400


class Runtime:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._attributes = card.attributes()
        self._attribute_names = {
            code: name.removeprefix("cudaDevAttr")
            for name, code in vars(runtime).items()
            if name.startswith("cudaDevAttr")
        }
        self._attribute_names |= {
            75: "ComputeCapabilityMajor",
            76: "ComputeCapabilityMinor",
        }  # CuPy omits them
        self._handles = itertools.count(0x1000, 0x10)  # clear of the default streams' 0, 1 and 2
        self._streams: dict[int, tuple[int, int]] = {}  # flags and priority
        self._event_times: dict[int, float] = {}
        self._graphs: dict[int, Graph] = {}  # those that can be launched, too
        self._pinned: dict[int, ctypes.Array[ctypes.c_char]] = {}
        state.capacity = MEMORY_BYTES * card.devices

    # Devices

    def driverGetVersion(self) -> int:
        return int(runtime.runtimeGetVersion())

    def getDeviceCount(self) -> int:
        return self._card.devices

    def setDevice(self, device: int) -> None:
        self._check_device(device)
        machine.set_device(device)

    def deviceGetAttribute(self, attribute: int, device: int) -> int:
        self._check_device(device)
        name = self._attribute_names.get(attribute, attribute)
        if name not in self._attributes:
            raise _UnknownAttribute(f"cupysim lacks the device attribute {name}")
        return self._attributes[name]

    def getDeviceProperties(self, device: int) -> dict[str, object]:
        self._check_device(device)
        return self._card.properties()

    def deviceCanAccessPeer(self, device: int, peer: int) -> int:
        return 0

    def deviceSynchronize(self) -> None:
        capture.check_device_wait()
        tracing.count_sync()

    def _check_device(self, device: int) -> None:
        if not 0 <= device < self._card.devices:
            raise runtime.CUDARuntimeError(_INVALID_DEVICE)

    # Memory

    def memGetInfo(self) -> tuple[int, int]:
        return max(0, MEMORY_BYTES - machine.bytes_on(machine.cuda_getDevice())), MEMORY_BYTES

    def hostAlloc(self, size: int, flags: int) -> int:
        capture.check_unsafe("cudaHostAlloc")
        buffer = ctypes.create_string_buffer(size)
        self._pinned[ctypes.addressof(buffer)] = buffer
        return ctypes.addressof(buffer)

    def freeHost(self, address: int) -> None:
        capture.check_unsafe("cudaFreeHost")
        del self._pinned[address]

    def pointerGetMemoryType(self, address: int) -> int:
        if machine.device_of(address) >= 0:
            return int(runtime.memoryTypeDevice)
        pinned = any(0 <= address - start < len(buffer) for start, buffer in list(self._pinned.items()))
        return int(runtime.memoryTypeHost if pinned else runtime.memoryTypeUnregistered)

    def pointerGetAttributes(self, address: int) -> runtime.PointerAttributes:
        device, type = machine.device_of(address), self.pointerGetMemoryType(address)
        if device < 0:
            return runtime.PointerAttributes(-2, 0, address, type)
        return runtime.PointerAttributes(device, address, 0, type)

    def memcpy(self, to: int, source: int, size: int, kind: int) -> None:
        self.memcpyAsync(to, source, size, kind, 0)
        if machine.device_of(source) < 0:  # blocks the host, as a copy the other way always does
            tracing.count_sync()

    def memcpyAsync(self, to: int, source: int, size: int, kind: int, stream: int) -> None:
        if not size:
            return
        copy = partial(self._copy, to, source, size, kind)
        if stream > runtime.streamLegacy and capture.is_capturing(stream):
            copy = partial(self._replay_copy, to, source, size, kind)
            if self._is_pageable(to, source):
                raise NotImplementedError("cupysim lacks the capture of a copy from or to pageable memory")
        capture.enqueue(stream, "copying", copy)

    def _is_pageable(self, *addresses: int) -> bool:
        return runtime.memoryTypeUnregistered in map(self.pointerGetMemoryType, addresses)

    def _replay_copy(self, to: int, source: int, size: int, kind: int, stream: int) -> None:
        if self._is_pageable(to, source):
            raise KernelFault(f"a graph copies {size} bytes from {source:#x} to {to:#x}: use after free")
        self._copy(to, source, size, kind, stream)

    def _copy(self, to: int, source: int, size: int, kind: int, stream: int) -> None:
        from_device = (
            kind in (runtime.memcpyDeviceToHost, runtime.memcpyDeviceToDevice)
            or machine.device_of(source) >= 0
        )
        to_device = (
            kind in (runtime.memcpyHostToDevice, runtime.memcpyDeviceToDevice) or machine.device_of(to) >= 0
        )
        if from_device:
            memory.check(source, size, "copying from")
        if to_device:
            memory.check(to, size, "copying to")
        if from_device and to_device:
            tracing.record("memcpy", machine.cuda_getDevice(), stream, bytes_read=size, bytes_written=size)
            if state.skipping:
                return
        elif from_device:
            tracing.count_sync()
        machine.copy_bytes(to, source, size)

    def memcpyPeer(self, to: int, to_device: int, source: int, source_device: int, size: int) -> None:
        self.memcpyAsync(to, source, size, runtime.memcpyDeviceToDevice, 0)

    def memcpyPeerAsync(
        self, to: int, to_device: int, source: int, source_device: int, size: int, stream: int
    ) -> None:
        self.memcpyAsync(to, source, size, runtime.memcpyDeviceToDevice, stream)

    def memset(self, address: int, value: int, size: int) -> None:
        self.memsetAsync(address, value, size, 0)

    def memsetAsync(self, address: int, value: int, size: int, stream: int) -> None:
        if size:
            capture.enqueue(stream, "filling memory", partial(self._fill, address, value, size))

    def _fill(self, address: int, value: int, size: int, stream: int) -> None:
        memory.check(address, size, "filling")
        tracing.record("memset", machine.cuda_getDevice(), stream, bytes_written=size)
        if not state.skipping:
            machine.fill_bytes(address, value, size)

    # Streams

    def streamCreate(self) -> int:
        return self.streamCreateWithPriority(0, 0)

    def streamCreateWithFlags(self, flags: int) -> int:
        return self.streamCreateWithPriority(flags, 0)

    def streamCreateWithPriority(self, flags: int, priority: int) -> int:
        stream = next(self._handles)
        self._streams[stream] = flags, priority
        return stream

    def streamDestroy(self, stream: int) -> None:
        capture.forget_stream(stream)
        del self._streams[stream]

    def streamGetFlags(self, stream: int) -> int:
        return self._streams.get(stream, (0, 0))[0]

    def streamGetPriority(self, stream: int) -> int:
        return self._streams.get(stream, (0, 0))[1]

    def streamQuery(self, stream: int) -> int:
        return _status_of(_check_stream_read, stream)

    def streamSynchronize(self, stream: int) -> None:
        _check_stream_read(stream)
        tracing.count_sync()

    def streamWaitEvent(self, stream: int, event: int, flags: int = 0) -> None:
        """Outside a capture the event has already happened, and the host does not wait."""
        if flags:
            raise NotImplementedError("cupysim lacks the flag cudaEventWaitExternal")
        capture.wait_for_event(stream, event)

    # Graphs

    def streamBeginCapture(self, stream: int, mode: int = capture.RELAXED) -> None:
        capture.begin(stream, mode)

    def streamEndCapture(self, stream: int) -> int:
        return self._new_graph(capture.end(stream))

    def graphInstantiate(self, graph: int) -> int:
        return self._new_graph(self._graph(graph))

    def graphUpload(self, graph: int, stream: int) -> None:
        self._graph(graph)
        capture.check_uncaptured(stream, "uploading a graph")

    def graphLaunch(self, graph: int, stream: int) -> None:
        capture.check_uncaptured(stream, "launching a graph")
        self._graph(graph).launch(stream)

    def graphDestroy(self, graph: int) -> None:
        del self._graphs[graph]

    def graphExecDestroy(self, graph: int) -> None:
        del self._graphs[graph]

    def _new_graph(self, graph: Graph) -> int:
        handle = next(self._handles)
        self._graphs[handle] = graph
        return handle

    def _graph(self, handle: int) -> Graph:
        if handle not in self._graphs:
            raise runtime.CUDARuntimeError(_INVALID_VALUE)
        return self._graphs[handle]

    # Events

    def eventCreate(self) -> int:
        return next(self._handles)

    def eventCreateWithFlags(self, flags: int) -> int:
        return next(self._handles)

    def eventDestroy(self, event: int) -> None:
        capture.forget_event(event)
        self._event_times.pop(event, None)

    def eventRecord(self, event: int, stream: int) -> None:
        capture.record_event(event, stream)
        self._event_times[event] = time.perf_counter()

    def eventQuery(self, event: int) -> int:
        return _status_of(_check_event_read, event)

    def eventSynchronize(self, event: int) -> None:
        _check_event_read(event)
        tracing.count_sync()

    def eventElapsedTime(self, start: int, end: int) -> float:
        """Milliseconds on the host's clock, which say nothing about a GPU."""
        capture.check_event_read(start)
        capture.check_event_read(end)
        if start not in self._event_times or end not in self._event_times:
            raise runtime.CUDARuntimeError(_INVALID_HANDLE)
        return 1000 * (self._event_times[end] - self._event_times[start])


def _check_stream_read(stream: int) -> None:
    capture.check_uncaptured(stream, "a wait or a query by the host")
    capture.check_unsafe("waiting for a stream, or querying one,")


def _check_event_read(event: int) -> None:
    capture.check_event_read(event)
    capture.check_unsafe("waiting for an event, or querying one,")


def _status_of(check: Callable[[int], None], handle: int) -> int:
    """CuPy's queries return CUDA's status, where its other calls raise it."""
    try:
        check(handle)
    except runtime.CUDARuntimeError as error:
        return int(error.status)
    return 0


class _UnknownAttribute(runtime.CUDARuntimeError):
    """Carries the status that `Device.attributes` skips over when it asks for every attribute."""

    def __init__(self, message: str) -> None:
        RuntimeError.__init__(self, message)
        self.status = _INVALID_VALUE
