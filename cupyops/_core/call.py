"""Argument checks. Every error that a user can cause is worded here."""

import math
import numbers
from collections.abc import Collection
from typing import Any, Protocol, Self, TypeAlias

import cupy
import numpy as np

from .dtypes import ANY, FLOATS, DType, Scalar, TypeSet
from .overlap import overlaps_itself


class SupportsDLPack(Protocol):
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


Array: TypeAlias = cupy.ndarray | SupportsDLPack
Real: TypeAlias = float | np.floating[Any] | np.integer[Any]
Operand: TypeAlias = Array | Scalar | np.generic
Shape: TypeAlias = tuple[int, ...]

_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged


def host_scalar(value: Any) -> Any:
    """A Python or NumPy scalar as a plain bool, int, float or complex; None for anything else."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in (float, int, bool):
        return value
    for abstract, plain in ((numbers.Integral, int), (numbers.Real, float), (numbers.Complex, complex)):
        if issubclass(type(value), abstract):
            return plain(value)
    return None


def _type_name(value: object) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


class Call:
    """One call of a public function: checks its arguments, and as a context enters their device."""

    __slots__ = ("_device_argument", "_scope", "device", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.device: int | None = None

    def __enter__(self) -> Self:
        elsewhere = self.device is not None and self.device != cupy.cuda.runtime.getDevice()
        self._scope = cupy.cuda.Device(self.device).__enter__() if elsewhere else None
        return self

    def __exit__(self, *error: object) -> None:
        if self._scope is not None:
            self._scope.__exit__(*error)

    def message(self, argument: str, needed: str, got: object) -> str:
        return f"{self.name}: {argument} must {needed}, got {got}"

    def array(self, argument: str, value: Any, types: TypeSet = ANY) -> cupy.ndarray:
        """`value` as a CuPy array, without a copy, on the same device as the call's other arrays."""
        if not isinstance(value, cupy.ndarray):
            value = self._import(argument, value)
        if value.dtype not in types.dtypes:
            raise TypeError(self.message(argument, f"be {types.description}", value.dtype))
        memory = value.data
        if memory.ptr % value.itemsize or (
            not value._c_contiguous and math.gcd(*value.strides) % value.itemsize
        ):
            needed = f"have an address and strides that are multiples of {value.itemsize} bytes"
            raise ValueError(self.message(argument, needed, f"{memory.ptr:#x} and {value.strides}"))
        if self.device is None:
            self.device, self._device_argument = memory.device_id, argument
        elif memory.device_id != self.device:
            needed = f"be on device {self.device} with {self._device_argument}"
            raise ValueError(self.message(argument, needed, f"device {memory.device_id}"))
        return value

    def _import(self, argument: str, value: Any) -> cupy.ndarray:
        if (
            not hasattr(value, "__dlpack_device__")
            or value.__dlpack_device__()[0] not in _DLPACK_CUDA_DEVICES
        ):
            needed = "be a CUDA array (cupy.asarray moves data to the GPU)"
            raise TypeError(self.message(argument, needed, _type_name(value)))
        if getattr(value, "requires_grad", False):
            needed = "not require grad (cupyops.torch has autograd; or pass a detached tensor)"
            raise TypeError(self.message(argument, needed, "a tensor that does"))
        if hasattr(value, "is_neg") and value.is_neg():  # DLPack would drop the sign
            needed = "not be a lazily negated view (resolve_neg() applies the sign)"
            raise TypeError(self.message(argument, needed, "a tensor that is"))
        try:
            return cupy.from_dlpack(value)
        except (TypeError, BufferError) as error:
            raise TypeError(self.message(argument, "be an array that CuPy can take", repr(error))) from error

    def operand(self, argument: str, value: Any, types: TypeSet) -> Any:
        """An array, or a host scalar as a plain Python one."""
        if value is None or isinstance(value, str):
            raise TypeError(self.message(argument, "be a number or a CUDA array", _type_name(value)))
        if isinstance(value, cupy.ndarray) or (scalar := host_scalar(value)) is None:
            return self.array(argument, value, types)
        if type(scalar) not in types.scalars:
            raise TypeError(self.message(argument, f"be {types.description}", f"the scalar {scalar!r}"))
        return scalar

    def grad(self, value: Any, shape: Shape) -> Any:
        """The incoming gradient of a result of this shape: a float, or an array that broadcasts to it."""
        grad = self.operand("grad", value, FLOATS)
        if not isinstance(grad, cupy.ndarray):
            return self.real("grad", grad)
        self.broadcasts_to("grad", grad.shape, shape)
        return grad

    def out(self, value: Any, shape: Shape, dtype: DType, argument: str = "out") -> cupy.ndarray | None:
        """An optional array that receives a result of exactly this shape and type."""
        if value is None:
            return None
        out = self.writable(argument, value)
        if out.dtype != dtype:
            raise TypeError(self.message(argument, f"be {dtype}", out.dtype))
        self.shape(argument, out.shape, shape)
        return out

    def writable(self, argument: str, value: Any, types: TypeSet = ANY) -> cupy.ndarray:
        array = self.array(argument, value, types)
        if overlaps_itself(array):
            got = f"shape {array.shape} with strides {array.strides}"
            raise ValueError(self.message(argument, "not overlap itself", got))
        return array

    def shape(self, argument: str, shape: Shape, needed: Shape, like: str = "") -> None:
        if shape != needed:
            raise ValueError(self.message(argument, f"have shape {needed}{like and f' like {like}'}", shape))

    def broadcasts_to(self, argument: str, shape: Shape, target: Shape) -> None:
        extra_axes = len(target) - len(shape)
        if extra_axes < 0 or any(n not in (1, m) for n, m in zip(shape, target[extra_axes:], strict=True)):
            raise ValueError(self.message(argument, f"broadcast to shape {target}", shape))

    def broadcast(self, shapes: dict[str, Shape]) -> Shape:
        try:
            return np.broadcast_shapes(*shapes.values())
        except ValueError:
            got = "shapes " + " and ".join(map(str, shapes.values()))
            raise ValueError(self.message(" and ".join(shapes), "broadcast together", got)) from None

    def real(self, argument: str, value: object) -> float:
        scalar = host_scalar(value)
        if scalar is None or isinstance(scalar, complex):
            raise TypeError(self.message(argument, "be a real number on the host", _type_name(value)))
        try:
            return float(scalar)
        except OverflowError:
            raise ValueError(self.message(argument, "fit a float", "a larger integer")) from None

    def finite(self, argument: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
        number = self.real(argument, value)
        if not (math.isfinite(number) and low <= number <= high):
            bounds = "" if (low, high) == (-math.inf, math.inf) else f" and in [{low}, {high}]"
            raise ValueError(self.message(argument, f"be finite{bounds}", number))
        return number

    def positive(self, argument: str, value: object) -> float:
        number = self.real(argument, value)
        if not 0 < number < math.inf:
            raise ValueError(self.message(argument, "be positive and finite", number))
        return number

    def integer(self, argument: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
        number = host_scalar(value)
        if type(number) is not int:
            raise TypeError(self.message(argument, "be an integer", _type_name(value)))
        if not low <= number <= high:
            raise ValueError(self.message(argument, f"be in [{low}, {high}]", number))
        return number

    def axis(self, value: object, ndim: int, argument: str = "axis") -> int:
        """The axis, counted from the front. NumPy's AxisError is both a ValueError and an IndexError."""
        axis = self.integer(argument, value)
        if not -ndim <= axis < ndim:
            raise np.exceptions.AxisError(self.message(argument, f"name one of {ndim} axes", axis))
        return axis % ndim

    def flag(self, argument: str, value: object) -> bool:
        if not isinstance(value, bool | np.bool_):
            raise TypeError(self.message(argument, "be True or False", _type_name(value)))
        return bool(value)

    def choice(self, argument: str, value: object, options: Collection[str | None]) -> None:
        if not isinstance(value, str | None) or value not in options:
            raise ValueError(
                self.message(argument, f"be one of {', '.join(map(repr, options))}", repr(value))
            )
