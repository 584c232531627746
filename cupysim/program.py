"""A kernel under construction: its registers, its memory layout and its code, and their packing for C."""

import math
import re
import struct
from itertools import zip_longest
from typing import NamedTuple

from . import native
from .card import REGISTERS
from .decode import Form, handler
from .errors import PtxError
from .flow import Block, Operation, order_blocks
from .ptx import Function, Variable

SINK = 0  # the two rows that take unwanted results
DYNAMIC_SHARED = "dynamic shared memory"  # stands for its address until the static variables have theirs
MAX_ROWS = 1 << 18
MAX_STATIC_SHARED_BYTES = 48 << 10
MAX_LOCAL_BYTES = 512 << 10
# CuPy's own, which break the rules harmlessly. The first orders shared accesses by a shuffle; the second
# has threads return ahead of a barrier, and reads what they would have written.
TRUSTED_KERNELS = {"cupy_nonzero_kernel_incomplete_scan", "cupy_inclusive_batch_scan_kernel"}

_TYPE_CODES = {name: code for code, name in enumerate(native.TYPES)}
_TYPE_CODES |= {"pred": _TYPE_CODES["u32"], "f16x2": _TYPE_CODES["f16"], "bf16x2": _TYPE_CODES["bf16"]}
_SPACE_CODES = {name: code for code, name in enumerate(native.SPACES)}


class Translation(NamedTuple):
    """A kernel that is ready for the machine, but for addresses."""

    code: bytes
    constants: dict[int, int | str]  # by row: a number, or the global variable whose address it holds
    fields: dict[str, object]  # the rest of a native.Kernel


class Layout:
    """Places variables in one address space, `gap` unowned bytes apart so that an overrun hits nothing."""

    def __init__(self, gap: int, limit: int) -> None:
        self.gap, self.limit = gap, limit
        self.extents: list[tuple[int, int]] = []
        self.used = 0  # without the gaps

    def place(self, variable: Variable) -> int:
        start = _round_up(self.used, variable.alignment)
        self.used = start + variable.size
        if self.used > self.limit:
            raise PtxError(f"{variable.name} takes .{variable.space} memory past {self.limit} bytes")
        start += self.gap * (len(self.extents) + 1)
        self.extents.append((start, variable.size))
        return start

    def byte_map(self, alignment: int) -> bytes:
        """Which bytes belong to a variable."""
        end = self.used + self.gap * (len(self.extents) + 1) if self.extents else 0
        owned = bytearray(_round_up(end, alignment))
        for start, size in self.extents:
            owned[start : start + size] = b"\1" * size
        return bytes(owned)


class Program:
    def __init__(self) -> None:
        self.entry = self.block = Block()
        self.line = self.guard = 0  # of the statement being lowered
        self.rows = 2
        self.constants: dict[int | str, int] = {}
        self.parameters = Layout(gap=0, limit=1 << 16)
        # A gap of whole kibibytes leaves each variable's banks and alignment as they would be without it.
        self.shared = Layout(gap=1024, limit=MAX_STATIC_SHARED_BYTES)
        self.local = Layout(gap=32, limit=MAX_LOCAL_BYTES)
        self.shared_granule = 16
        self.has_barrier = False
        self.asynchronous = False
        self.sets_registers = False
        self.wgmma_registers: set[int] = set()
        self.row_lists: list[int] = []

    def new_rows(self, count: int = 2) -> int:
        self.rows += count
        if self.rows > MAX_ROWS:
            raise PtxError("too many registers")
        return self.rows - count

    def constant(self, value: int | str) -> int:
        """The row that holds a number, or the address of the global variable of that name."""
        if isinstance(value, int):
            value %= 2**64
        if value not in self.constants:
            self.constants[value] = self.new_rows()
        return self.constants[value]

    def emit(
        self, form: Form, rows: list[int], immediate: int = 0, space: str = "global", width: int = 0
    ) -> None:
        if form.operands not in (len(rows), native.VARIADIC) or len(rows) > native.MAX_OPERANDS:
            raise PtxError("wrong number of operands")
        operation = Operation(form, rows, self.line, self.guard, immediate or form.truth, space, width)
        self.block.operations.append(operation)

    def start(self, block: Block) -> None:
        self.block.next = block
        self.block = block

    def branch(self, target: Block) -> None:
        """Ends the block with a jump, under the current guard."""
        if self.guard:
            self.emit(handler("bra"), [])
            self.block.target = target
            self.start(Block())
        else:
            self.block.next = target
            self.block = Block()

    def assemble(self, function: Function) -> Translation:
        max_block, required_block = (_block_directive(function, name) for name in ("maxntid", "reqntid"))
        shared_map, local_map = self.shared.byte_map(1), self.local.byte_map(32)
        # Aligned as on a card, where a swizzle depends on it.
        dynamic_start = _round_up(len(shared_map) + 1, 1024)
        constants = {
            row: dynamic_start if value == DYNAMIC_SHARED else value for value, row in self.constants.items()
        }
        threads = min(1024, math.prod(max_block or required_block or [1024]))
        fields = {
            "rows": self.rows + 1,  # any row may be read as the low half of a 64-bit register
            "parameters": b"".join(struct.pack("II", *extent) for extent in self.parameters.extents),
            "parameter_count": len(self.parameters.extents),
            "parameter_bytes": self.parameters.used,
            "shared_map": shared_map,
            "shared_map_bytes": len(shared_map),
            "static_shared_bytes": self.shared.used,
            "dynamic_shared_limit": MAX_STATIC_SHARED_BYTES - self.shared.used,
            "shared_granule": self.shared_granule,
            "local_map": local_map,
            "local_bytes": len(local_map),
            "row_lists": struct.pack(f"{len(self.row_lists)}I", *self.row_lists),
            "dynamic_shared_start": dynamic_start,
            "entry_registers": _entry_registers(function, threads) if self.sets_registers else 0,
            "asynchronous": self.asynchronous,
            "has_barrier": self.has_barrier or self.asynchronous,
            "trusted": function.name in TRUSTED_KERNELS,
            "max_threads": threads,
            "required_block": required_block or (0, 0, 0),
        }
        return Translation(self._code(), constants, fields)

    def _code(self) -> bytes:
        blocks = order_blocks(self.entry)
        starts, code, jumps = {}, list[Operation](), []
        for block, following in zip_longest(blocks, blocks[1:]):
            starts[block] = len(code)
            code += block.operations
            if block.target:
                jumps.append((len(code) - 1, block.target))
            if block.next and block.next is not following:
                jumps.append((len(code), block.next))
                code.append(Operation(handler("bra"), [], code[-1].line if code else 1))
        for index, target in jumps:
            code[index] = code[index]._replace(immediate=starts[target])
        return b"".join(map(_pack_operation, code))


def _pack_operation(operation: Operation) -> bytes:
    form, rows, line, guard, immediate, space, width = operation
    return native.INSTRUCTION.pack(
        form.handler,
        immediate,
        abs(guard),
        form.flags | (native.GUARD_NEGATED if guard < 0 else 0),
        form.rounding,
        _SPACE_CODES[space],
        _TYPE_CODES[form.type],
        _TYPE_CODES[form.source_type],
        width,
        form.outcomes,
        line,
        *rows,
        *[SINK] * (native.MAX_OPERANDS - len(rows)),
    )


def _block_directive(function: Function, name: str) -> tuple[int, ...] | None:
    size = r"\s*(\d{1,9})"
    match = re.search(rf"\.{name}{size}(?:,{size})?(?:,{size})?", function.directives)
    return tuple(map(int, match.groups("1"))) if match else None


def _entry_registers(function: Function, threads: int) -> int:
    """A thread's registers at the start of a kernel that has setmaxnreg: all that its bounds allow."""
    stated = _block_directive(function, "maxnreg")
    blocks = _block_directive(function, "minnctapersm")
    if not stated and not blocks:
        raise PtxError("ptxas would ignore setmaxnreg: give the kernel __launch_bounds__(threads, blocks)")
    if stated and stated[0] * threads > REGISTERS:
        raise PtxError(f"{threads} threads of {stated[0]} registers are more than a multiprocessor has")
    return (stated[0] if stated else min(REGISTERS // (threads * (blocks or [1])[0]), 255)) // 8 * 8


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
