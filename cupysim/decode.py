"""From an opcode with its modifiers, such as `fma.rm.ftz.f32`, to the machine's handler and its settings.

The rule is that modifiers which are not settings become part of the handler's name. So a new row in one
of machine/'s tables needs nothing here, and an unknown modifier is an error rather than ignored.
"""

import functools
from typing import NamedTuple

from . import native
from .errors import PtxError
from .native import EQUAL, GREATER, LESS, UNORDERED
from .ptx import TYPE_BITS

HALVES = ("f16", "bf16", "f16x2", "bf16x2")
FLOATS = (*HALVES, "f32", "f64")

_FLAGS = {"ftz": native.FTZ, "sat": native.SAT, "relu": native.RELU, "satfinite": native.SATFINITE}
_ORDERED = {
    "eq": EQUAL,
    "ne": LESS | GREATER,
    "lt": LESS,
    "le": LESS | EQUAL,
    "gt": GREATER,
    "ge": GREATER | EQUAL,
}
_COMPARISONS = {
    **_ORDERED,
    **{f"{name}u": outcomes | UNORDERED for name, outcomes in _ORDERED.items()},
    **{"lo": LESS, "ls": LESS | EQUAL, "hi": GREATER, "hs": GREATER | EQUAL},
    **{"num": LESS | EQUAL | GREATER, "nan": UNORDERED},
}
# What `set` and `setp` write for true, by the result's type.
_TRUTH = {
    **{"pred": 1, "u16": 0xFFFF, "s16": 0xFFFF, "u32": 0xFFFFFFFF, "s32": 0xFFFFFFFF, "f32": 0x3F800000},
    **{"f16": 0x3C00, "bf16": 0x3F80, "f16x2": 0x3C003C00, "bf16x2": 0x3F803F80},
}
# Caching and ordering mean nothing where one warp runs at a time.
_MEMORY_HINTS = {
    *("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "noftz"),
    *("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "cta", "gpu", "sys"),
}


class Form(NamedTuple):
    """All of an instruction but its operands and guard."""

    handler: int
    operands: int
    type: str = "u32"
    source_type: str = "u32"
    flags: int = 0
    rounding: int = 0
    outcomes: int = 0
    truth: int = 0


class MemoryForm(NamedTuple):
    space: str
    type: str
    vector: int
    modifiers: tuple[str, ...]


def unsupported(head: str) -> PtxError:
    return PtxError(f"cupysim lacks the instruction {head}")


@functools.cache
def handler(name: str, head: str = "") -> Form:
    """The machine's instruction `name`, with no settings. `head` is what to call it if there is none."""
    opcode = native.find_opcode(name)
    if opcode is None:
        raise unsupported(head or name)
    return Form(*opcode)


def unsigned(type: str) -> str:
    """Untyped bits are handled as unsigned integers."""
    return f"u{type[1:]}" if type in ("b8", "b16", "b32", "b64") else type


@functools.cache
def decode(head: str) -> Form:
    """For instructions whose operands are all registers or values."""
    form = _decode(head)
    if form.operands == native.VARIADIC or "_" in head.partition(".")[0]:  # the machine's own, not PTX
        raise unsupported(head)
    return form


def _decode(head: str) -> Form:
    opcode, *words = head.split(".")
    types = [unsigned(word) for word in words if word in TYPE_BITS]
    modifiers = [word for word in words if word not in TYPE_BITS]
    if opcode == "dp4a" and types == ["s32", "s32"]:  # one type for each operand's bytes
        types = ["s32"]
    if len(types) != (2 if opcode in ("cvt", "set") else min(len(types), 1)):
        raise unsupported(head)
    if not types:
        return handler("_".join([opcode, *modifiers]), head)

    flags = rounding = 0
    if opcode == "cvt" or any(type in FLOATS for type in types):
        flags, rounding, modifiers = _take_settings(modifiers)
    if any(type.endswith("x2") for type in types):
        flags |= native.PAIR
    type = types[-1]
    suffix = "half" if type in HALVES else type

    if opcode == "cvt":
        if modifiers or "pred" in types:
            raise unsupported(head)
        form = handler(_conversion(types[0], type, plain=not flags))
        return form._replace(type=types[0], source_type=type, flags=flags, rounding=rounding)
    if opcode in ("set", "setp"):
        result = types[0] if opcode == "set" else "pred"
        if len(modifiers) != 1 or modifiers[0] not in _COMPARISONS or result not in _TRUTH:
            raise unsupported(head)
        form = handler(f"compare_{suffix}", head)
        form = form._replace(outcomes=_COMPARISONS[modifiers[0]], truth=_TRUTH[result])
    elif opcode in ("mov", "selp") and type != "pred":
        form = handler("_".join([opcode, *modifiers, "u64" if TYPE_BITS[type] == 64 else "u32"]), head)
    else:
        form = handler("_".join([opcode, *modifiers, suffix]), head)
    return form._replace(type=type, source_type=type, flags=flags, rounding=rounding)


@functools.cache
def decode_memory(head: str) -> MemoryForm:
    space, type, vector, modifiers = "generic", "", 1, []
    for word in head.split(".")[1:]:
        if word.removesuffix("::cta") in native.SPACES or word in ("param::entry", "param::func"):
            space = word.partition("::")[0]
        elif word in TYPE_BITS and word != "pred" and not type:
            type = unsigned(word)
        elif word in ("v2", "v4", "v8"):
            vector = int(word[1])
        elif word not in _MEMORY_HINTS and not word.startswith(("L1::", "L2::")):
            modifiers.append(word)
    return MemoryForm(space, type, vector, tuple(modifiers))


def _take_settings(words: list[str]) -> tuple[int, int, list[str]]:
    flags, rounding, others = 0, 0, []
    for word in words:
        if word in _FLAGS:
            flags |= _FLAGS[word]
        elif word.removesuffix("i") in native.ROUNDINGS:
            rounding = native.ROUNDINGS.index(word[:2])
            flags |= native.INTEGRAL if word.endswith("i") else 0
        else:
            others.append(word)
    return flags, rounding, others


def _conversion(to: str, source: str, plain: bool) -> str:
    if plain and native.find_opcode(f"cvt_{to}_{source}"):
        return f"cvt_{to}_{source}"
    if to.endswith("x2"):
        return "cvt_pair"
    if to not in FLOATS and source not in FLOATS:
        return "cvt_integer"
    return "cvt_single" if {to, source} <= {"f16", "bf16", "f32"} else "cvt_double"
