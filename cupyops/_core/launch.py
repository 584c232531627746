"""Compiling and launching RawModule kernels."""

import struct
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from .diagnosis import explained
from .dtypes import FLOAT32, DType, c_name
from .sources import source

OPTIONS = ("--std=c++17",)
_DEFAULT_SHARED_LIMIT = 48 * 1024


class Hardware(NamedTuple):
    """What launch plans may know of a device."""

    multiprocessors: int
    capability: tuple[int, int]
    shared_bytes: int  # the most that one block can opt in to


@cache
def _hardware(device: int) -> Hardware:
    runtime = cupy.cuda.runtime
    major, minor = divmod(int(cupy.cuda.Device(device).compute_capability), 10)
    return Hardware(
        runtime.deviceGetAttribute(runtime.cudaDevAttrMultiProcessorCount, device),
        (major, minor),
        runtime.deviceGetAttribute(runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
    )


def hardware() -> Hardware:
    """The current device."""
    return _hardware(cupy.cuda.runtime.getDevice())


def template(name: str, *arguments: str | int | bool | DType | None) -> str:
    """`name<arguments>` in C++. None stands for the type of an operand that is left out."""
    words = (
        str(a).lower() if isinstance(a, int) else a if isinstance(a, str) else c_name(a) for a in arguments
    )
    return f"{name}<{', '.join(words)}>"


def by_value(words: Iterable[int]) -> np.ndarray:
    """A struct argument whose members are all 64 bits wide: i64, u64 and pointers."""
    unsigned = [word % 2**64 for word in words]
    packed = struct.pack(f"{len(unsigned)}Q", *unsigned)
    return np.frombuffer(packed, f"V{len(packed)}")


class Kernel(NamedTuple):
    """One instantiation of a kernel template, compiled for a device when it is first launched there."""

    files: tuple[str, ...]
    expression: str
    real: DType = FLOAT32  # the C type of its floating-point parameters
    appendix: str = ""  # one line of C++ that follows the files

    @property
    def code(self) -> str:
        return source(*self.files) + self.appendix

    def __call__(self, grid: int | tuple[int, ...], threads: int, *arguments: Any, shared: int = 0) -> None:
        """Launch on the current device and stream.

        CuPy passes scalars without looking at the parameters, so their C types are fixed here: an int is
        an i64, a float is `real`, None is a null pointer, and an array is the address of its first element.
        """
        function = _compiled(self, cupy.cuda.runtime.getDevice())
        if shared > _DEFAULT_SHARED_LIMIT and shared > function.max_dynamic_shared_size_bytes:
            function.max_dynamic_shared_size_bytes = shared
        real = self.real.type
        exact = [real(a) if type(a) is float else 0 if a is None else a for a in arguments]
        function(grid if isinstance(grid, tuple) else (grid,), (threads,), tuple(exact), shared_mem=shared)


class Launch(NamedTuple):
    """A planned launch of a kernel whose first parameter is a struct that describes its walk."""

    kernel: Kernel
    blocks: int | tuple[int, ...]
    threads: int
    walk: np.ndarray
    shared: int = 0

    def __call__(self, *arguments: Any) -> None:
        self.kernel(self.blocks, self.threads, self.walk, *arguments, shared=self.shared)


@cache
def _compiled(kernel: Kernel, device: int) -> cupy.RawKernel:
    module = cupy.RawModule(code=kernel.code, options=OPTIONS, name_expressions=[kernel.expression])
    with explained:
        return module.get_function(kernel.expression)
