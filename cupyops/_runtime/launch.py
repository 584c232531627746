"""Compiling and launching RawModule kernels."""

from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda.function import CIntptr, CNumpyArray

from .diagnosis import explained
from .dtypes import FLOAT32, UINT64, DType, c_name
from .params import layout_conditions
from .sources import source
from .tuning import TUNING

OPTIONS = ("--std=c++17",)
_DEFAULT_SHARED_LIMIT = 48 * 1024


class Hardware(NamedTuple):
    """What plans may know of a device."""

    multiprocessors: int
    capability: tuple[int, int]
    shared_bytes: int  # the most that one block can opt in to

    @property
    def wanted_blocks(self) -> int:
        """Work is split until there are this many."""
        return self.multiprocessors * TUNING.blocks_per_multiprocessor


@cache
def hardware(device: int) -> Hardware:
    # Device.compute_capability ends in setDevice, which would start a context on the current GPU.
    card = cupy.cuda.runtime.getDeviceProperties(device)
    return Hardware(
        card["multiProcessorCount"], (card["major"], card["minor"]), card["sharedMemPerBlockOptin"]
    )


def template(name: str, *arguments: str | int | bool | DType | None) -> str:
    """`name<arguments>` in C++. None stands for the type of an operand that is left out."""
    words = (
        str(a).lower() if isinstance(a, int) else a if isinstance(a, str) else c_name(a) for a in arguments
    )
    return f"{name}<{', '.join(words)}>"


class Kernel(NamedTuple):
    """One instantiation of a kernel template, compiled for a device when it is first launched there."""

    files: tuple[str, ...]
    expression: str
    real: DType = FLOAT32  # the C type of its floating-point arguments
    appendix: str = ""  # one line of C++ that follows the files
    assumes: tuple[str, ...] = ()  # what the host relies on, such as "kMapThreads == 256"
    params: DType | None = None  # the type of its first argument, which a Launch fills in
    target: str = ""  # such as "sm_90a", if it needs more than the card's own architecture gives

    @property
    def options(self) -> tuple[str, ...]:
        # CuPy appends its own -arch, and NVRTC takes the first. A kernel with a target checks that it got it.
        return (*OPTIONS, f"-arch={self.target}") if self.target else OPTIONS

    @property
    def code(self) -> str:
        """Its source, which compiles only if the host is right about the struct and all that it assumes."""
        conditions = [*self.assumes, *(layout_conditions("HostParams", self.params) if self.params else ())]
        lines = [
            self.appendix,
            "template <class First, class... Rest> First first_argument(void (*)(First, Rest...));",
            f"using HostParams = decltype(first_argument({self.expression}));",
            *(f'static_assert({each}, "the host assumes {each}");' for each in conditions),
        ]
        return source(*self.files) + "\n".join(lines)


# CuPy wraps every argument at every launch, which costs more than the launch, unless it is wrapped already.
pointer = CIntptr


def prepared(constant: int | np.generic | np.ndarray) -> Any:
    """An argument that is the same at every launch."""
    return pointer(constant) if isinstance(constant, int) else CNumpyArray(np.ascontiguousarray(constant))


class Launch:
    """A kernel with its grid and its `params`. Calling it launches it on the current device and stream.

    CuPy passes the other arguments without looking at the kernel, so each must have its exact C type. An
    array is the address of its first element, and an int is 64 bits wide and serves as an address too.
    """

    __slots__ = ("_block", "_functions", "_grid", "_params", "_shared", "kernel", "words")
    plain_addresses = 0  # so many leading arguments must come as ints, not `prepared`

    def __init__(
        self, kernel: Kernel, grid: int | tuple[int, ...], threads: int, params: np.ndarray, shared: int = 0
    ) -> None:
        self.kernel = kernel._replace(params=params.dtype)
        self.words = params.view(UINT64)
        self._shared = shared
        self._params = prepared(params.view(f"V{params.itemsize}"))
        self._functions: dict[int, Any] = {}  # by device
        self._grid = grid if isinstance(grid, tuple) else (grid,)
        self._block = (threads,)

    @property
    def signature(self) -> Hashable:
        """All that sets it apart from another launch, except the `words` of its params."""
        return self.kernel, self._grid, self._block, self._shared

    def __call__(self, *arguments: Any) -> None:
        device = cupy.cuda.runtime.getDevice()
        function = self._functions.get(device) or self._load(device)
        function(self._grid, self._block, (self._params, *arguments), self._shared)

    def call_with(self, words: np.ndarray, *arguments: Any) -> None:
        """Launches it with other params."""
        device = cupy.cuda.runtime.getDevice()
        function = self._functions.get(device) or self._load(device)
        function(self._grid, self._block, (words.view(f"V{words.nbytes}"), *arguments), self._shared)

    def _load(self, device: int) -> Any:
        compiled = _compiled(self.kernel, device)
        if self._shared > _DEFAULT_SHARED_LIMIT and self._shared > compiled.max_dynamic_shared_size_bytes:
            compiled.max_dynamic_shared_size_bytes = self._shared
        return self._functions.setdefault(device, compiled.kernel)


@cache
def _compiled(kernel: Kernel, device: int) -> cupy.RawKernel:
    module = cupy.RawModule(code=kernel.code, options=kernel.options, name_expressions=[kernel.expression])
    return explained(module.get_function, kernel.expression)
