"""cuBLAS's own C functions, for programs that go around CuPy's wrappers with ctypes, as a capture must.

Such a program opens the file of CuPy's module, which up to 14.2 is linked with cuBLAS. This takes its place.
"""

import ctypes
import sys
import traceback
from collections.abc import Callable
from ctypes import c_int, c_longlong, c_size_t
from pathlib import Path

from .build import shared_library

_SUCCESS, _INVALID_VALUE = 0, 7
_C_NAMES = {c_int: "int", c_longlong: "long long", c_size_t: "size_t"}
_MATRIX = c_size_t, c_int, c_int, c_longlong  # its address, type, leading dimension and stride
_PARAMETERS = {
    "cublasSetStream_v2": (c_size_t, c_size_t),
    "cublasSetWorkspace_v2": (c_size_t, c_size_t, c_size_t),
    "cublasGemmStridedBatchedEx": (
        *(c_size_t, *[c_int] * 5),
        *(c_size_t, *_MATRIX, *_MATRIX),
        *(c_size_t, *_MATRIX),
        *[c_int] * 3,
    ),
}

_callbacks: list[object] = []  # the library holds only their addresses


def library_of(implementation: object) -> Path:
    """A library whose functions call the methods of the same names."""
    path = shared_library({"cublas.c": "#include <stddef.h>\n" + "\n".join(map(_forwarder, _PARAMETERS))})
    library = ctypes.CDLL(str(path))
    for name, types in _PARAMETERS.items():
        callback = ctypes.CFUNCTYPE(c_int, *types)(_with_status(getattr(implementation, name)))
        _callbacks.append(callback)
        ctypes.c_void_p.in_dll(library, f"target_{name}").value = ctypes.cast(callback, ctypes.c_void_p).value
    return path


def _forwarder(name: str) -> str:
    declared = ", ".join(f"{_C_NAMES[type]} a{i}" for i, type in enumerate(_PARAMETERS[name]))
    passed = ", ".join(f"a{i}" for i in range(len(_PARAMETERS[name])))
    return f"""__attribute__((visibility("default"))) int (*target_{name})({declared});
        __attribute__((visibility("default"))) int {name}({declared}) {{ return target_{name}({passed}); }}"""


def _with_status(method: Callable[..., None]) -> Callable[..., int]:
    """No exception can pass through C, so the reason goes to stderr."""

    def call(*arguments: int) -> int:
        try:
            method(*arguments)
        except BaseException as error:  # ctypes would swallow even Ctrl-C, and return any status
            print("cupysim:", *traceback.format_exception_only(error), end="", file=sys.stderr)
            return _INVALID_VALUE
        return _SUCCESS

    return call
