"""The one place that calls cuBLAS: each device's handle, and the way around CuPy during a capture."""

import ctypes
import sys
import threading
from collections.abc import Callable
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from functools import cache
from typing import Any

import cupy

from .diagnosis import cuda_major, explained
from .graphs import enter_graph_memory, is_capturing
from .launch import hardware
from .layout import round_up

_DISALLOW_REDUCED_PRECISION_REDUCTION = 16  # cublasMath_t; else split sums may be added in 16 bits
_WORKSPACE_ALIGNMENT = 256  # which the user's allocator need not give

_MATRIX = c_void_p, c_int, c_int, c_longlong  # its address, type, leading dimension and stride
_PARAMETERS = {
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmStridedBatchedEx": (
        *(c_void_p, *[c_int] * 5),  # the handle, the transposes, m, n and k
        *(c_void_p, *_MATRIX, *_MATRIX),  # alpha, A and B
        *(c_void_p, *_MATRIX),  # beta and C
        *[c_int] * 3,  # the batch, the compute type and the algorithm
    ),
}


class _Handle:
    """A cuBLAS handle apart from CuPy's, so that neither's math mode affects the other's calls."""

    def __init__(self) -> None:
        from cupy_backends.cuda.libs import cublas  # loads the library, which import cupyops must not

        self.cublas = cublas
        self.lock = threading.Lock()  # held from setting its stream until the product is enqueued
        self.pointer = cublas.create()
        cublas.setMathMode(self.pointer, _DISALLOW_REDUCED_PRECISION_REDUCTION)


# One for each device, which threads take in turns. A second might be needed where none can be made: during a
# capture, or in torch's backward pass, on another thread and at peak memory.
_HANDLES: dict[int, _Handle] = {}
_CREATING = threading.Lock()


def with_gemm(work: Callable[[Callable[..., None], int, Any], None], argument: Any) -> None:
    """Calls `work(gemm, handle, argument)`. `gemm` is cublasGemmStridedBatchedEx on the current stream."""
    device = cupy.cuda.runtime.getDevice()
    stream = cupy.cuda.get_current_stream(device)
    handle = _HANDLES.get(device) or _new_handle(device, stream.ptr)
    if not is_capturing(stream.ptr):
        with handle.lock:  # CuPy's wrapper sets the stream, and that drops any workspace
            return work(handle.cublas.gemmStridedBatchedEx, handle.pointer, argument)

    # Without a workspace cuBLAS would add nodes that allocate, and a graph with those cannot be nested.
    size = (32 if hardware(device).capability >= (9, 0) else 4) << 20
    with enter_graph_memory(stream):
        workspace = cupy.cuda.alloc(size + _WORKSPACE_ALIGNMENT)
    set_stream, set_workspace, gemm = _unwrapped()
    with handle.lock:
        set_stream(handle.pointer, stream.ptr)
        set_workspace(handle.pointer, round_up(workspace.ptr, _WORKSPACE_ALIGNMENT), size)
        work(gemm, handle.pointer, argument)


def _new_handle(device: int, stream: int) -> _Handle:
    with _CREATING:
        if device not in _HANDLES:
            if is_capturing(stream):
                raise RuntimeError(
                    "cupyops cannot start cuBLAS while a CUDA graph is being captured: "
                    "make the same call once before the capture"
                )
            _HANDLES[device] = explained(_Handle)
        return _HANDLES[device]


@cache
def _unwrapped() -> tuple[Callable[..., Any], ...]:
    """The functions of _PARAMETERS. cuBLAS allows a capture, but each of CuPy's wrappers refuses one.

    Of several builds of cuBLAS in a process, they must come from CuPy's, which made the handle.
    """
    from cupy_backends.cuda.libs import cublas

    library = ctypes.CDLL(f"cublas64_{cuda_major()}.dll" if sys.platform == "win32" else cublas.__file__)
    if not all(hasattr(library, name) for name in _PARAMETERS):
        # From CuPy 14.3 on, its module is not linked with cuBLAS, and calls it through nvmath.
        from nvmath.bindings.cublas import gemm_strided_batched_ex, set_stream, set_workspace

        return set_stream, set_workspace, gemm_strided_batched_ex

    def check(status: int, *_: Any) -> Any:
        if status:
            raise cublas.CUBLASError(status)

    functions = tuple(getattr(library, name) for name in _PARAMETERS)
    for function, parameters in zip(functions, _PARAMETERS.values(), strict=True):
        function.argtypes, function.errcheck = parameters, check
    return functions
