"""Argument checks that many ops share, and the format of their error messages."""

import math
import numbers
from collections.abc import Callable, Collection
from types import NoneType
from typing import Any, Protocol, Self, TypeAlias

import cupy
import numpy as np

from .dtypes import ANY, FLOATS, DType, Scalar, TypeSet
from .graphs import enter_graph_memory, is_capturing
from .layout import Layout, Shape
from .memory import overlaps_itself


class SupportsDLPack(Protocol):
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


Array: TypeAlias = cupy.ndarray | SupportsDLPack
Real: TypeAlias = float | np.floating[Any] | np.integer[Any]
Operand: TypeAlias = Array | Scalar | np.generic

_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
# A union takes longer to build than to test.
_FLAGS = bool, np.bool_
_CHOICES = str, NoneType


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


def type_name(value: object) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


class Call:
    """One call of a public function. It checks arguments, and as a context manager selects their device.

    If that device's stream is being captured, the block also allocates memory that lasts as the graph does.
    """

    __slots__ = ("_device_argument", "_graph_memory", "_scope", "device", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.device: int | None = None
        self._device_argument: str

    def __enter__(self) -> Self:
        switches_device = self.device is not None and self.device != cupy.cuda.runtime.getDevice()
        self._scope = cupy.cuda.Device(self.device).__enter__() if switches_device else None
        stream = cupy.cuda.get_current_stream()
        self._graph_memory = enter_graph_memory(stream) if is_capturing(stream.ptr) else None
        return self

    def __exit__(self, *error: object) -> None:
        if self._graph_memory is not None:
            self._graph_memory.close()
        if self._scope is not None:
            self._scope.__exit__(*error)

    def message(self, argument: str, needed: str, got: object) -> str:
        return f"{self.name}: {argument} must {needed}, got {got}"

    def array(self, argument: str, value: Any, types: TypeSet = ANY) -> cupy.ndarray:
        """`value` as a CuPy array, without a copy, on the same device as the call's other arrays."""
        if not isinstance(value, cupy.ndarray):
            value = self._import(argument, value)
        if value.dtype not in types.dtypes:
            raise self.wrong_type(argument, value.dtype, types)
        memory = value.data
        if memory.ptr % value.itemsize or (
            not value._c_contiguous and math.gcd(*value.strides) % value.itemsize
        ):
            needed = f"have an address and strides that are multiples of {value.itemsize} bytes"
            raise ValueError(self.message(argument, needed, f"{memory.ptr:#x} and {value.strides}"))
        if self.device is None:  # `settle_on`, without the call
            self.device, self._device_argument = memory.device_id, argument
        elif memory.device_id != self.device:
            self.settle_on(argument, memory.device_id)
        return value

    def wrong_type(self, argument: str, dtype: DType, types: TypeSet) -> TypeError:
        return TypeError(self.message(argument, f"be {types.description}", dtype))

    def settle_on(self, argument: str, device: int) -> None:
        """The first array decides the call's device, and any other device is an error."""
        if self.device is not None:
            needed = f"be on device {self.device} with {self._device_argument}"
            raise ValueError(self.message(argument, needed, f"device {device}"))
        self.device = device
        self._device_argument = argument

    def _import(self, argument: str, value: Any, kind: str = "a CUDA array") -> cupy.ndarray:
        if (
            not hasattr(value, "__dlpack_device__")
            or value.__dlpack_device__()[0] not in _DLPACK_CUDA_DEVICES
        ):
            needed = f"be {kind} (cupy.asarray moves data to the GPU)"
            raise TypeError(self.message(argument, needed, type_name(value)))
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
        if isinstance(value, cupy.ndarray):
            return self.array(argument, value, types)
        if (scalar := host_scalar(value)) is None:
            return self.array(argument, self._import(argument, value, "a number or a CUDA array"), types)
        if type(scalar) not in types.scalars:
            raise TypeError(self.message(argument, f"be {types.description}", f"the scalar {scalar!r}"))
        return scalar

    def scalar(self, argument: str, value: Any, check: Callable[["Call", str, Any], float]) -> Any:
        """An array of floats, or a host number that passes `check`."""
        if type(value) is float:
            return check(self, argument, value)
        operand = self.operand(argument, value, FLOATS)
        return operand if isinstance(operand, cupy.ndarray) else check(self, argument, operand)

    def out(self, value: Any, shape: Shape, dtype: DType, argument: str = "out") -> cupy.ndarray | None:
        """An optional array that receives a result of exactly this shape and type."""
        if value is None:
            return None
        out = self.writable(argument, value)
        self.receives(argument, out, shape, dtype)
        return out

    def receives(self, argument: str, out: Any, shape: Shape, dtype: DType) -> None:
        if out.dtype != dtype:
            raise TypeError(self.message(argument, f"be {dtype}", out.dtype))
        self.shape(argument, out.shape, shape)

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
        if type(value) is float:
            return value
        scalar = host_scalar(value)
        if scalar is None or isinstance(scalar, complex):
            raise TypeError(self.message(argument, "be a real number on the host", type_name(value)))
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
            raise TypeError(self.message(argument, "be an integer", type_name(value)))
        if not low <= number <= high:
            raise ValueError(self.message(argument, f"be in [{low}, {high}]", number))
        return number

    def axis(self, value: object, ndim: int, argument: str = "axis") -> int:
        """The axis as a non-negative index. NumPy's AxisError is both a ValueError and an IndexError."""
        axis = self.integer(argument, value)
        if not -ndim <= axis < ndim:
            raise np.exceptions.AxisError(self.message(argument, f"name one of {ndim} axes", axis))
        return axis % ndim

    def flag(self, argument: str, value: object) -> bool:
        if not isinstance(value, _FLAGS):
            raise TypeError(self.message(argument, "be True or False", type_name(value)))
        return bool(value)

    def choice(self, argument: str, value: Any, options: Collection[str | None]) -> Any:
        if not isinstance(value, _CHOICES) or value not in options:
            raise ValueError(
                self.message(argument, f"be one of {', '.join(map(repr, options))}", repr(value))
            )
        return value

    def describe(self, value: Any) -> Any:
        """A checked argument's part of a plan's cache key: an array's layout, or `float` for a float."""
        if isinstance(value, cupy.ndarray):
            return Layout.of(value)
        return float if type(value) is float else value

    def layout_like(self, x: Layout, dtype: DType) -> Layout:
        """The layout of a new array that holds an elementwise function of x."""
        return Layout.fresh(x.shape, dtype)
