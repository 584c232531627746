"""The norms' backward loop has the next row's loads in flight during this row's arithmetic, by its SASS."""

import re
from typing import NamedTuple

import cupy
import pytest

import cupyops as ops
import cupysim
from tests.selection import cross
from tests.support import bfloat16, float32
from tests.toolchain import SPILL_FREE, disassembled, launched_kernels, options_for

pytestmark = pytest.mark.extended
ARITHMETIC = ("FADD", "FMUL", "FFMA")
TYPES = {"bfloat16": (bfloat16, bfloat16), "mixed": (bfloat16, float32), "float32": (float32, float32)}
SIZES = (65536, 1024), (16384, 4096)


class Instruction(NamedTuple):
    labels: str
    opcode: str
    operands: str
    scoreboard: int  # which counts its result as outstanding
    awaited: int  # a bit for each scoreboard that must be clear before it issues


def decoded(sass: str) -> list[Instruction]:
    """Since sm_70, bits 110 to 112 of an instruction are its scoreboard, and 116 to 121 those it awaits."""
    pattern = r"((?:\.L_\w+:\s+)*)/\*\w{4,}\*/\s+(?:@\S+\s+)?(\S+)(.*?);\s*/\* \w+ \*/\s*/\* (\w+) \*/"
    return [
        Instruction(labels, opcode, operands, int(high, 16) >> 46 & 7, int(high, 16) >> 52 & 63)
        for labels, opcode, operands, high in re.findall(pattern, sass)
    ]


def loop_over_rows(code: list[Instruction]) -> list[Instruction]:
    """The shortest loop that loads and stores whole packs."""
    places = {label: i for i, each in enumerate(code) for label in re.findall(r"\.L_\w+", each.labels)}
    loops = [
        code[places[label] : i + 1]
        for i, each in enumerate(code)
        if each.opcode == "BRA"
        for label in re.findall(r"\.L_\w+", each.operands)
    ]
    return min((x for x in loops if {"LDG.E.128", "STG.E.128"} <= {each.opcode for each in x}), key=len)


def bytes_in_flight(loop: list[Instruction]) -> int:
    """Of one thread's loads that nothing awaits for nine tenths of the loop's arithmetic."""

    def arithmetic_beside(i: int) -> int:
        count = 0
        for each in loop[i + 1 :] + loop[:i]:
            # The calls are the slow paths of division and square root, which ordinary values skip.
            if each.awaited >> loop[i].scoreboard & 1 and not each.opcode.startswith("CALL"):
                break
            count += each.opcode.startswith(ARITHMETIC)
        return count

    total = sum(each.opcode.startswith(ARITHMETIC) for each in loop)
    return sum(
        16 for i, x in enumerate(loop) if x.opcode == "LDG.E.128" and arithmetic_beside(i) >= 0.9 * total
    )


@pytest.mark.sim
@pytest.mark.parametrize(
    ("name", "types", "architecture"),
    cross(("layer_norm", "rms_norm"), TYPES, SPILL_FREE, usual=[("layer_norm", "mixed", 90)]),
)
def test_a_multiprocessor_has_the_next_rows_in_flight(name: str, types: str, architecture: int) -> None:
    dtype, weight_type = TYPES[types]
    with launched_kernels() as kernels, cupysim.trace(execute=False) as trace:
        for shape in SIZES:
            x = cupy.empty(shape, dtype)
            vectors = [cupy.empty(shape[1], weight_type)] * (2 if name == "layer_norm" else 1)
            getattr(ops, f"{name}_backward")(x, x, *vectors)
    (kernel,) = (each for each in kernels if each.expression.startswith("rows"))
    # A multiprocessor holds at least one block, and at these sizes every thread has all its packs.
    (threads,) = {launch.block[0] for launch in trace.launches if "Norm" in launch.name}
    sass = disassembled(kernel, options_for(kernel, architecture), "--print-instruction-encoding")
    code = decoded(sass)
    assert not [each for each in code if each.opcode.startswith(("LDL", "STL"))]
    assert threads * bytes_in_flight(loop_over_rows(code)) >= 32 << 10
