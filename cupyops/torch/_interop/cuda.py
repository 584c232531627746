"""Every call into torch.cuda: makes CuPy work on torch's device and stream, and in torch's memory."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import cupy
import torch

from ..._runtime.diagnosis import cache_releasers
from ..._runtime.graphs import GraphAllocator, is_capturing
from .internals import current_stream_handle

Result = TypeVar("Result")

cache_releasers.append(lambda: torch.cuda.empty_cache())


class _Handle:
    """A raw stream, in the form in which CuPy takes another library's."""

    def __init__(self, handle: int) -> None:
        # torch's default stream is 0, which CuPy can be told to take for the per-thread stream.
        self._handle = handle or cupy.cuda.runtime.streamLegacy

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


@cache
def _stream(index: int, handle: int) -> cupy.cuda.Stream:
    return cupy.cuda.Stream.from_external(_Handle(handle))


def on_stream(index: int, work: Callable[..., Result], *arguments: Any) -> Result:
    """Calls `work` with this thread's CuPy calls going to the device `index`, on torch's current stream."""
    if index != cupy.cuda.runtime.getDevice():
        # The two libraries share the driver's current device. CuPy's own way back to a device that torch
        # has never used would start a context there.
        with torch.cuda.device(index):
            return on_stream(index, work, *arguments)
    # `with stream` would forget a stream that the program chose with `use`.
    previous = cupy.cuda.get_current_stream(index)
    try:
        handle = current_stream_handle(index)
        _stream(index, handle).use()
        if handle and is_capturing(handle):  # cuBLAS's workspace must come from the graph's pool too
            with cupy.cuda.using_allocator(_TorchAllocator(index)):
                return work(*arguments)
        return work(*arguments)
    finally:
        previous.use()


class Buffer(cupy.cuda.UnownedMemory):
    """Memory from torch's allocator, which reuses it only behind the work on the stream that asked for it."""

    tensor: torch.Tensor


class _TorchAllocator(GraphAllocator):
    """During its capture, torch allocates from a pool that it keeps for the graph."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __call__(self, size: int) -> cupy.cuda.MemoryPointer:
        tensor = torch.empty(size, dtype=torch.uint8, device=named_device(self._index))
        buffer = Buffer(tensor.data_ptr(), size, None, self._index)
        buffer.tensor = tensor
        return cupy.cuda.MemoryPointer(buffer, 0)


def in_torchs_memory(index: int, work: Callable[[], Result]) -> Result:
    """`on_stream`, for work that allocates CuPy arrays rather than running a plan."""
    with cupy.cuda.using_allocator(_TorchAllocator(index)):
        return on_stream(index, work)


def device_index(device: torch.device | None) -> int:
    """The index of a CUDA device, or for None of the current one. Any other kind is a ValueError."""
    torch.cuda.current_stream(device)  # refuses the other kinds, and an index that is too high
    return torch.cuda.current_device() if device is None or device.index is None else device.index


def named_device(index: int) -> torch.device:
    """torch's device for this CUDA index."""
    return torch.cuda.current_stream(index).device
