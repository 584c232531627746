"""Points CuPy's CUDA calls at the simulator.

CuPy links the CUDA runtime statically, so no library can be swapped underneath it. But its compiled
modules call each other through tables of function pointers (`__pyx_capi__`), which they read when they
are imported. Rewriting the tables of the two lowest modules first redirects all the rest.
"""

import ctypes
import inspect
import itertools
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from .build import shared_library
from .native import machine

# These never reach a device.
_UNTOUCHED = {"check_status", "runtimeGetVersion", "_getCUDAMajorVersion", "get_build_version"}
_FORMAT_CODES = {"int": "i", "unsigned int": "I", "intptr_t": "n", "size_t": "n", "PyObject *": "O"}
# For each C result type: how to make it from a Python object, and what tells Cython of an exception.
_RESULTS = {
    "int": ("PyLong_AsSsize_t", "-1"),
    "unsigned int": ("PyLong_AsSsize_t", "0"),
    "size_t": ("PyLong_AsSsize_t", "-1"),
    "intptr_t": ("PyLong_AsSsize_t", "0"),
    "float": ("PyFloat_AsDouble", "0"),
}
_FAILURE_OVERRIDES = {"funcGetAttribute": "-2"}
# The calls whose one optional argument, an int, matters. Cython passes it in a struct, or passes null.
_WITH_OPTIONAL_INT = {"streamBeginCapture"}
_PRELUDE = """
#include <stddef.h>
#include <stdint.h>
#pragma GCC visibility push(default)
typedef void PyObject;
typedef struct { int count, value; } Optional;
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
intptr_t PyLong_AsSsize_t(PyObject*);
double PyFloat_AsDouble(PyObject*);
void Py_DecRef(PyObject*);
"""

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_set_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)


def redirect(module: ModuleType, implementation: object) -> None:
    """Serves each of the module's calls from machine/driver.c, from `implementation`, or with an error."""
    thunks = {}
    for name, capsule in sorted(module.__pyx_capi__.items()):
        signature = re.fullmatch(r"(.*?) ?\((.*)\)", _capsule_name(capsule).decode())
        if not signature or name in _UNTOUCHED:
            continue
        if in_c := getattr(machine, f"cuda_{name}", None):
            _set_capsule(capsule, ctypes.cast(in_c, ctypes.c_void_p))
            setattr(module, name, in_c)
        elif signature[1] in _RESULTS or signature[1].endswith("*"):
            setattr(module, name, getattr(implementation, name, _lacking(name)))
            thunks[name] = _thunk(name, signature[1], signature[2].split(", "))

    library = ctypes.PyDLL(str(shared_library({"thunks.c": _PRELUDE + "\n".join(thunks.values())})))
    for name in thunks:
        # CuPy's destructors make calls until the very end of the process, so this reference is never dropped.
        target = ctypes.py_object(getattr(module, name))
        ctypes.pythonapi.Py_IncRef(target)
        ctypes.c_void_p.in_dll(library, f"target_{name}").value = id(target.value)
        _set_capsule(module.__pyx_capi__[name], ctypes.cast(library[f"call_{name}"], ctypes.c_void_p))


def replace_attributes(module: ModuleType, implementation: object) -> None:
    """The same for a module that CuPy reaches only by attribute look-up."""
    for name, _ in inspect.getmembers(module, inspect.isroutine):
        if name not in _UNTOUCHED:
            lacking = _lacking(f"{module.__name__}.{name}")
            setattr(module, name, getattr(implementation, name, lacking))
    if library := getattr(implementation, "library", None):  # for those who open the module with ctypes
        module.__file__ = str(library)


def _lacking(name: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(f"cupysim lacks the CUDA call {name}")

    return refuse


def _thunk(name: str, result: str, parameters: list[str]) -> str:
    """C that forwards a call to Python. A ctypes callback would swallow the exceptions."""
    # Cython's own trailing parameters, and types that only the missing calls take, are left off.
    types = list(itertools.takewhile(_FORMAT_CODES.__contains__, parameters))
    declared = ", ".join(f"{type} a{i}" for i, type in enumerate(types)) or "void"
    codes = "".join(_FORMAT_CODES[type] for type in types)
    passed = "".join(f", a{i}" for i in range(len(types)))
    call = f'PyObject_CallFunction(target_{name}, "({codes})"{passed})'
    if name in _WITH_OPTIONAL_INT:
        declared += ", int skip_dispatch, const Optional* optional"
        with_optional = f'PyObject_CallFunction(target_{name}, "({codes}i)"{passed}, optional->value)'
        call = f"optional && optional->count ? {with_optional} : {call}"
    if result not in _RESULTS:
        return f"PyObject* target_{name};\nPyObject* call_{name}({declared}) {{ return {call}; }}"
    convert, failure = _RESULTS[result]
    return f"""PyObject* target_{name};
        {result} call_{name}({declared}) {{
          PyObject* object = {call};
          if (!object) return {_FAILURE_OVERRIDES.get(name, failure)};
          {result} value = {convert}(object);
          Py_DecRef(object);
          return value;
        }}"""
