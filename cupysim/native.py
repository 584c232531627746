"""Python's view of the C code in machine/. The layouts and numbers here mirror machine.h."""

import ctypes
import functools
import struct
from ctypes import c_bool, c_char_p, c_int, c_ssize_t, c_uint32, c_uint64, c_void_p, py_object
from pathlib import Path

from .build import shared_library

TYPES = ("u8", "u16", "u32", "u64", "s8", "s16", "s32", "s64", "f16", "bf16", "f32", "f64")
ROUNDINGS = ("rn", "rz", "rm", "rp")
SPACES = ("global", "shared", "local", "param", "const", "generic")
WINDOW_SHIFT = 60
FTZ, SAT, RELU, SATFINITE, INTEGRAL, PAIR, TRANS, GUARD_NEGATED = (1 << bit for bit in range(8))
LESS, EQUAL, GREATER, UNORDERED = (1 << bit for bit in range(4))
VARIADIC = -1
MAX_OPERANDS = 14
INSTRUCTION = struct.Struct(f"qqI7BI{MAX_OPERANDS}I")


class Opcode(ctypes.Structure):
    _fields_ = (("run", c_void_p), ("operands", c_int))


class Kernel(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("name", "source", "code", "constants", "parameters")),
        *((name, c_char_p) for name in ("shared_map", "local_map", "row_lists")),
        *((name, c_uint32) for name in ("name_index", "device", "rows", "constant_count", "parameter_count")),
        *((name, c_uint32) for name in ("parameter_bytes", "static_shared_bytes", "shared_map_bytes")),
        *((name, c_uint32) for name in ("dynamic_shared_limit", "local_bytes", "shared_granule")),
        *(
            (name, c_uint32)
            for name in ("trusted", "asynchronous", "dynamic_shared_start", "entry_registers")
        ),
        *((name, c_uint32) for name in ("has_barrier", "max_threads")),
        ("required_block", c_uint32 * 3),
    )


class Record(ctypes.Structure):
    _fields_ = (
        ("name_index", c_uint64),
        ("grid", c_uint64 * 3),
        ("block", c_uint64 * 3),
        *((name, c_uint64) for name in ("device", "stream", "shared_bytes", "bytes_read", "bytes_written")),
        *((name, c_uint64) for name in ("requests", "sectors", "bank_conflicts", "flops")),
    )


class State(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("tracing", "skipping", "reversed", "perturbed")),
        *((name, c_uint64) for name in ("capacity", "bytes_in_use", "peak_bytes")),
    )


# Each function's result, then its arguments.
_SIGNATURES: dict[str, tuple[type | None, ...]] = {
    "set_error_types": (None, py_object, py_object),
    "set_device": (None, c_int),
    "log_record": (None, c_void_p),
    "take_record": (c_bool, c_void_p),
    "take_peak_bytes": (c_uint64,),
    "adopt": (c_bool, c_uint64, c_uint64, c_uint32),
    "release": (c_bool, c_uint64),
    "bytes_on": (c_uint64, c_uint32),
    "device_of": (c_int, c_uint64),
    "check_range": (c_char_p, c_uint64, c_uint64),
    "rows_are_written": (c_bool, *[c_uint64] * 4),
    "mark_rows_written": (None, *[c_uint64] * 4),
    "copy_bytes": (None, c_uint64, c_uint64, c_uint64),
    "fill_bytes": (None, c_uint64, c_int, c_uint64),
    "cuda_getDevice": (c_int,),
    "cuda_streamIsCapturing": (c_bool, c_ssize_t),
    "cuda__ensure_context": (py_object,),
    "cuda_malloc": (c_ssize_t, c_uint64),
    "cuda_free": (py_object, c_ssize_t),
    "cuda_launchKernel": (py_object, c_void_p, *[c_uint32] * 7, c_ssize_t, c_void_p),
}


def _load(path: Path) -> ctypes.PyDLL:
    # PyDLL keeps the interpreter lock during calls, which makes them safe across threads and forks.
    library = ctypes.PyDLL(str(path))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


LIBRARY = shared_library(
    {path.name: path.read_text() for path in Path(__file__).with_name("machine").glob("*.[ch]")}
)
machine = _load(LIBRARY)
state = State.in_dll(machine, "state")
ORIGIN = ctypes.addressof(state)  # any fixed place in the library


@functools.cache
def find_opcode(name: str) -> tuple[int, int] | None:
    """An instruction's handler, as an offset from ORIGIN, and its number of operands; None if unknown."""
    try:
        opcode = Opcode.in_dll(machine, f"ptx_{name}")
    except ValueError:
        return None
    return opcode.run - ORIGIN, opcode.operands
