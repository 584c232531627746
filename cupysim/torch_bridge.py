"""Lets torch's CPU tensors stand in for CUDA tensors, and answers torch.cuda's calls on devices and streams.

A storage becomes memory of the current device when it is first asked for its device or its address, or
exported through DLPack, and stays there. Its tensors still say `device="cpu"`, so torch runs its own
operations as usual. `cupysim.install` switches this on if the program imports torch, and only then.
"""

import collections
import contextlib
import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cupy
import torch
from torch import Tensor
from torch.utils import dlpack

from . import memory
from .native import state

_HOST = -1
_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}  # of the DLTensor in a capsule's struct

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_own_data_ptr, _own_get_device = torch._C.TensorBase.data_ptr, torch._C.TensorBase.get_device
_export, _import = dlpack.to_dlpack, torch._C._from_dlpack
_own_dlpack, _own_dlpack_device = Tensor.__dlpack__, Tensor.__dlpack_device__


class _Placement(NamedTuple):
    device: int
    extent: tuple[int, int] | None = None  # its address and size, once it is device memory
    release: Callable[[], object] = lambda: None


_PLACEMENT = "_cupysim_placement"  # an attribute of the storage, which keeps its Python object for life
# While kernels are skipped, adopting each new tensor would count as the program's host time.
_postponed: "collections.deque[weakref.ref[Tensor]]" = collections.deque(maxlen=64)
_devices_used: set[int] = set()  # by any placement so far


def _settle(storage: torch.UntypedStorage, placement: _Placement) -> None:
    _devices_used.add(placement.device)
    setattr(storage, _PLACEMENT, placement)


def place(tensor: Tensor, device: int | None) -> Tensor:
    """Says that a tensor's storage is on this simulated device, or with None that it is host memory."""
    storage = tensor.untyped_storage()
    if placement := getattr(storage, _PLACEMENT, None):
        placement.release()
    _settle(storage, _Placement(_HOST if device is None else device))
    return tensor


def _stands_in(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor or type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and tensor.is_cpu and tensor.layout is torch.strided


def _adopt(tensor: Tensor) -> int:
    """Makes the storage device memory, and gives its device."""
    if not _stands_in(tensor):
        return _own_get_device(tensor)
    storage = tensor.untyped_storage()
    placement = getattr(storage, _PLACEMENT, None) or _Placement(cupy.cuda.runtime.getDevice())
    extent = storage.data_ptr(), storage.nbytes()
    if placement.extent != extent and placement.device != _HOST:  # new, or resized since
        placement.release()
        release = memory.adopt(storage, *extent, placement.device)
        _settle(storage, _Placement(placement.device, extent, release))
    return placement.device


def _adopt_postponed(address: int) -> None:
    """The storage that holds this address, if a tensor of it was asked for its address lately."""
    for reference in reversed(list(_postponed)):
        if (tensor := reference()) is not None and _stands_in(tensor):
            storage = tensor.untyped_storage()
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                return _adopt_if_possible(tensor)


def _adopt_if_possible(tensor: Tensor) -> None:
    with contextlib.suppress(ValueError):  # it straddles an allocation, and a kernel that uses it will fault
        _adopt(tensor)


def _get_device(tensor: Tensor) -> int:
    if not (state.skipping and _stands_in(tensor)):
        return _adopt(tensor)
    current: int = cupy.cuda.runtime.getDevice()
    if _devices_used <= {current}:  # a storage's Python object takes microseconds to make
        return current
    placement = getattr(tensor.untyped_storage(), _PLACEMENT, None)
    return placement.device if placement else current


def _data_ptr(tensor: Tensor) -> int:
    address = _own_data_ptr(tensor)
    if state.skipping:
        _postponed.append(weakref.ref(tensor))
    else:
        _adopt_if_possible(tensor)
    return address


def _device_field(capsule: object) -> "ctypes.Array[ctypes.c_int32]":
    """The device type and index in a DLPack capsule, which follow the data pointer."""
    name = _capsule_name(capsule)
    return (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name] + 8)


def _on_device(capsule: object, device: int) -> object:
    if device != _HOST:
        _device_field(capsule)[:] = [_DLPACK_CUDA, device]
    return capsule


def _to_dlpack(tensor: Tensor) -> object:
    return _on_device(_export(tensor), _adopt(tensor))


def _dlpack(tensor: Tensor, *, stream: int | None = None, **options: Any) -> object:
    """A consumer that names no stream, such as NumPy, gets host memory."""
    return _on_device(_own_dlpack(tensor, **options), _HOST if stream is None else _adopt(tensor))


def _dlpack_device(tensor: Tensor) -> tuple[int, int]:
    device = _get_device(tensor)
    return _own_dlpack_device(tensor) if device == _HOST else (dlpack.DLDeviceType.kDLCUDA, device)


def _from_dlpack(capsule: object) -> Tensor:
    field = _device_field(capsule)
    kind, device = field
    if kind != _DLPACK_CUDA:
        return _import(capsule)
    field[:] = [_DLPACK_CPU, 0]
    tensor = _import(capsule)
    memory.expose(tensor.data_ptr(), tensor.untyped_storage().nbytes())
    return place(tensor, device)


def _index(device: torch.device | str | int | None) -> int:
    """The device "cpu" stands for the current one."""
    if isinstance(device, torch.device | str):
        named = torch.device(device)
        if named.type not in ("cuda", "cpu"):
            raise ValueError(f"Expected a cuda device, but got: {device}")
        device = named.index
    return cupy.cuda.runtime.getDevice() if device is None else device


class _Stream(torch.Stream):
    """torch.cuda.Stream. Its `device` is "cpu", where the tensors of its simulated device are."""

    device = torch.device("cpu")
    inner: cupy.cuda.Stream

    def __new__(cls, device: Any = None, priority: int = 0, *, default: bool = False) -> "_Stream":
        with _Device(device) as owner:
            inner = cupy.cuda.Stream(null=default, non_blocking=True, priority=priority)
        stream = super().__new__(cls, stream_id=inner.ptr, device_index=owner.id, device_type=0)
        stream.inner = inner
        return stream

    @property
    def cuda_stream(self) -> int:
        return int(self.inner.ptr)

    def synchronize(self) -> None:
        self.inner.synchronize()

    def wait_stream(self, stream: torch.Stream) -> None:
        """Work is done when it is issued."""


class _CurrentStreams(threading.local):
    """torch's own, which CuPy knows nothing of. The current device is one that they share."""

    def __init__(self) -> None:
        self.by_device: dict[int, _Stream] = {}


_current = _CurrentStreams()


def _default_stream(device: Any = None) -> _Stream:
    return _Stream(device, default=True)


def _current_stream(device: Any = None) -> _Stream:
    index = _index(device)
    return _current.by_device.get(index) or _current.by_device.setdefault(index, _default_stream(index))


def _current_raw_stream(index: int) -> int:
    stream = _current.by_device.get(index)
    return 0 if stream is None else stream.cuda_stream


def _set_stream(stream: _Stream) -> None:
    cupy.cuda.runtime.setDevice(stream.device_index)
    _current.by_device[stream.device_index] = stream


@contextlib.contextmanager
def _stream(stream: _Stream) -> Iterator[None]:
    with cupy.cuda.Device(stream.device_index):
        previous = _current_stream()
        _set_stream(stream)
        try:
            yield
        finally:
            _set_stream(previous)


def _synchronize(device: Any = None) -> None:
    cupy.cuda.Device(_index(device)).synchronize()


class _Device(cupy.cuda.Device):
    """torch.cuda.device."""

    def __init__(self, device: Any) -> None:
        super().__init__(_index(device))


_ANSWERS: dict[object, dict[str, object]] = {
    Tensor: {
        "data_ptr": _data_ptr,
        "get_device": _get_device,
        "__dlpack__": _dlpack,
        "__dlpack_device__": _dlpack_device,
    },
    dlpack: {"to_dlpack": _to_dlpack},
    torch: {"to_dlpack": _to_dlpack},
    torch._C: {
        "_from_dlpack": _from_dlpack,
        "_cuda_getCurrentRawStream": _current_raw_stream,
    },
    torch.cuda: {
        "Stream": _Stream,
        "current_device": lambda: _index(None),
        "current_stream": _current_stream,
        "default_stream": _default_stream,
        "device": _Device,
        "is_available": lambda: False,  # a real GPU's tensors would be out of the simulator's reach
        "set_device": lambda device: cupy.cuda.runtime.setDevice(_index(device)),
        "set_stream": _set_stream,
        "stream": _stream,
        "synchronize": _synchronize,
    },
}


def switch_on() -> None:
    memory.on_unknown_address.append(_adopt_postponed)
    for owner, answers in _ANSWERS.items():
        for name, answer in answers.items():
            setattr(owner, name, answer)
