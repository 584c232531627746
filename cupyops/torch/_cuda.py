"""Every call into torch.cuda: makes CuPy work on torch's device and stream, in torch's memory."""

from functools import cache
from typing import Any

import cupy
import torch

_UINT8 = torch.uint8


class Buffer(cupy.cuda.UnownedMemory):
    """Memory from torch's allocator, which reuses it only behind the work on the stream that asked for it."""

    tensor: torch.Tensor


class _Queue:
    """One of torch's streams as CuPy sees it, with the allocator of its device."""

    def __init__(self, index: int, handle: int) -> None:
        self.device = named_device(index)
        # torch's default stream is 0, which CuPy can be told to take for the per-thread stream.
        self._handle = handle or cupy.cuda.runtime.streamLegacy
        self.stream = cupy.cuda.Stream.from_external(self)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle

    def allocate(self, size: int) -> cupy.cuda.MemoryPointer:
        tensor = torch.empty(size, dtype=_UINT8, device=self.device)
        buffer = Buffer(tensor.data_ptr(), size, None, tensor.get_device())
        buffer.tensor = tensor
        return cupy.cuda.MemoryPointer(buffer, 0)


_queue = cache(_Queue)


class Scope:
    """Inside, this thread's CuPy calls go to the device `index` and to torch's current stream on it."""

    __slots__ = ("_allocator", "_device", "_index", "_previous_stream")

    def __init__(self, index: int) -> None:
        self._index = index

    def __enter__(self) -> None:
        index = self._index
        # The raw handle, as Triton takes it: torch.cuda.current_stream builds an object for every call.
        queue = _queue(index, torch._C._cuda_getCurrentRawStream(index))
        # The two libraries share the driver's current device. CuPy's own way back to a device that torch
        # has never used would start a context there.
        self._device = torch.cuda.device(index) if index != cupy.cuda.runtime.getDevice() else None
        if self._device:
            self._device.__enter__()
        # `with stream` would forget a stream that the program chose with `use`.
        self._previous_stream = cupy.cuda.get_current_stream(index)
        queue.stream.use()
        self._allocator = cupy.cuda.using_allocator(queue.allocate)
        self._allocator.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._allocator.__exit__(None, None, None)
        self._previous_stream.use()
        if self._device:
            self._device.__exit__(*error)


def device_index(device: torch.device | None) -> int:
    """That of a CUDA device, or for None of the current one. Any other kind is a ValueError."""
    torch.cuda.current_stream(device)  # refuses the other kinds, and an index that is too high
    return torch.cuda.current_device() if device is None or device.index is None else device.index


def named_device(index: int) -> torch.device:
    """What torch calls the CUDA device of this index."""
    return torch.cuda.current_stream(index).device
