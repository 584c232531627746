"""Tensors as CuPy arrays and back, without a copy, a wait or an event."""

from collections.abc import Iterable
from typing import Any

import cupy
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .._core.call import Call
from .._core.dtypes import ANY, DType

TORCH_TYPES: dict[DType, torch.dtype] = {
    dtype: getattr(torch, dtype.name) for dtype in sorted(ANY.dtypes, key=str)
}
CUPY_TYPES = {torch_type: dtype for dtype, torch_type in TORCH_TYPES.items()}


def device_of(function: str, argument: str, tensor: Tensor) -> int:
    """The index of the tensor's device, if it is one that CuPy can take."""
    if tensor.layout is not torch.strided or tensor.dtype not in CUPY_TYPES:
        needed, got = f"be a strided tensor of {ANY.description}", f"{tensor.layout} and {tensor.dtype}"
        raise TypeError(Call(function).message(argument, needed, got))
    index = tensor.get_device()
    if index < 0:
        needed = "be a CUDA tensor (.cuda() moves it to the GPU)"
        raise TypeError(Call(function).message(argument, needed, f"one on {tensor.device}"))
    return index


def to_cupy(tensor: Tensor) -> cupy.ndarray:
    """A view for use inside a Scope.

    There both libraries are on one stream, so a bare capsule serves: `__dlpack__` would compare streams, and
    refuse a tensor that requires grad.
    """
    return cupy.from_dlpack(to_dlpack(tensor))


def all_to_cupy(arguments: Iterable[Any]) -> list[Any]:
    """With views in place of the tensors."""
    return [to_cupy(x) if isinstance(x, Tensor) else x for x in arguments]


def to_torch(array: cupy.ndarray) -> Tensor:
    """An array that was allocated inside a Scope, as an ordinary tensor on the storage that it lies in.

    Through DLPack it would have a foreign storage, which `record_stream` ignores and nothing can resize.
    """
    memory, itemsize = array.data, array.itemsize
    buffer: Tensor = memory.mem.tensor
    offset, strides = (memory.ptr - memory.mem.ptr) // itemsize, [s // itemsize for s in array.strides]
    result = buffer.new_empty(0, dtype=TORCH_TYPES[array.dtype])
    return result.set_(buffer.untyped_storage(), offset, array.shape, strides)


def promoted(*tensors: Tensor | None) -> torch.dtype:
    """The common type of float tensors. Unlike in torch's own ops, a 0-d tensor counts in full."""
    first, *others = (x.dtype for x in tensors if x is not None)
    for dtype in others:
        first = torch.promote_types(first, dtype)
    return first


def loss_type(*tensors: Tensor | None) -> torch.dtype:
    return torch.promote_types(promoted(*tensors), torch.float32)
