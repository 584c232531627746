"""The checks of a call on tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._runtime.call import Call, host_scalar, type_name
from ..._runtime.dtypes import ANY, FLOATS, DType, TypeSet
from ..._runtime.layout import PACK_BYTES, Layout
from . import sharded
from .bridge import CUPY_TYPES
from .internals import has_tangent, is_tracing


def is_host_scalar(x: object, first: object) -> bool:
    """Whether it is a 0-d host tensor, which torch takes for a number beside the CUDA tensor `first`."""
    if not (isinstance(x, Tensor) and x.ndim == 0 and x.is_cpu and isinstance(first, Tensor)):
        return False
    # A CPU tensor that stands in for a CUDA tensor has a device index.
    return first.is_cuda or (not is_tracing() and x.get_device() < 0 <= first.get_device())


class TorchCall(Call):
    __slots__ = ()

    def message(self, argument: str, needed: str, got: object) -> str:
        return super().message("dim" if argument == "axis" else argument, needed, got)

    def tensor(self, argument: str, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(self.message(argument, "be a torch.Tensor", type_name(value)))
        return value

    def cupy_type(self, argument: str, tensor: Tensor, types: TypeSet = ANY) -> DType:
        self.check_kind(argument, tensor, types)
        return CUPY_TYPES[tensor.dtype]

    def check_kind(self, argument: str, tensor: Tensor, types: TypeSet) -> None:
        """Refuses what CuPy has no array for. The error asks for the `types`."""
        if tensor.dtype not in CUPY_TYPES or tensor.layout is not torch.strided or tensor.is_nested:
            got = "a nested tensor" if tensor.is_nested else f"{tensor.layout} and {tensor.dtype}"
            raise TypeError(self.message(argument, f"be a strided tensor of {types.description}", got))

    def array(self, argument: str, value: Any, types: TypeSet = ANY) -> Tensor:
        tensor = self.tensor(argument, value)
        if (dtype := self.cupy_type(argument, tensor, types)) not in types.dtypes:
            raise self.wrong_type(argument, dtype, types)
        if (index := tensor.get_device()) != self.device:
            if index < 0:
                needed = "be a CUDA tensor (.cuda() moves it to the GPU)"
                raise TypeError(self.message(argument, needed, f"one on {tensor.device}"))
            self.settle_on(argument, index)
        start = tensor.data_ptr() - tensor.storage_offset() * dtype.itemsize
        if start <= 0 and tensor.numel():
            raise ValueError(self.message(argument, "have memory", "a tensor whose storage was freed"))
        if start % dtype.itemsize and tensor.numel():
            needed = f"have an address that is a multiple of {dtype.itemsize} bytes"
            raise ValueError(self.message(argument, needed, f"{tensor.data_ptr():#x}"))
        return tensor

    def scalar(self, argument: str, value: Any, check: Callable[[Call, str, Any], float]) -> Any:
        if isinstance(value, Tensor):
            return self.array(argument, value, FLOATS)
        if host_scalar(value) is None:
            needed = "be a real number or a torch.Tensor with one element"
            raise TypeError(self.message(argument, needed, type_name(value)))
        return check(self, argument, value)

    def describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return super().describe(value)
        strides = tuple(n * value.itemsize for n in value.stride())
        return Layout(tuple(value.shape), strides, CUPY_TYPES[value.dtype], value.data_ptr() % PACK_BYTES)

    def layout_like(self, x: Layout, dtype: DType) -> Layout:
        strides = [stride // x.dtype.itemsize for stride in x.byte_strides]
        like = torch.empty_like(torch.empty_strided(x.shape, strides, device="meta"))
        return Layout(x.shape, tuple(n * dtype.itemsize for n in like.stride()), dtype)


class TracedCall(TorchCall):
    """The checks ahead of torch's dispatcher, which would convert a wrong argument or garble the error.

    torch.compile traces them, so they look at Python's types alone. The operator checks the rest.
    """

    __slots__ = ()

    def array(self, argument: str, value: Any, types: TypeSet | None = None) -> Tensor:
        tensor = self.tensor(argument, value)
        sharded.refuse(self, argument, tensor)
        self.check_kind(argument, tensor, types or ANY)  # torch 2.11 cannot trace that as a default
        if has_tangent(tensor):  # an operator would drop it without a word
            needed = "have no tangent, since there is no forward-mode derivative"
            raise NotImplementedError(self.message(argument, needed, "a dual tensor"))
        return tensor

    def integer(self, argument: str, value: object, low: float = -(2**63), high: float = 2**63 - 1) -> int:
        return super().integer(argument, value, low, high)

    def finite(self, argument: str, value: object, low: float = 0, high: float = 0) -> float:
        return self.real(argument, value)

    def positive(self, argument: str, value: object) -> float:
        return self.real(argument, value)
