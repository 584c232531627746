"""What the names in PTX stand for: declarations, and the rows and addresses of operands."""

import re
from typing import NamedTuple

from . import native, ptx
from .decode import handler
from .errors import PtxError
from .flow import Block
from .program import DYNAMIC_SHARED, SINK, Program
from .ptx import TYPE_BITS, Statement, split_list

_REGISTERS = re.compile(r"\.(\w+)\s+(.+)", re.DOTALL)
_REGISTER_RANGE = re.compile(r"([\w$%]+)(?:<(\d{1,9})>)?")
_ADDRESS = re.compile(r"\[\s*([\w$%]+)\s*(?:\+\s*(-?\w+)\s*)?\]")


class Register(NamedTuple):
    row: int
    bits: int


class Symbol(NamedTuple):
    space: str
    address: int | str  # a global variable goes by its name until the kernel is loaded


class Address(NamedTuple):
    base: int  # a row
    offset: int
    space: str  # a symbol's own, whatever the instruction says
    fixed: int | None  # the whole address, if it is known before the launch


Meaning = Register | Symbol | Block | list[str]


class Resolver(Program):
    def __init__(self, module: ptx.Module) -> None:
        super().__init__()
        self.module = module
        self.names: dict[str, Meaning] = {}  # those in scope in the current function
        self.module_symbols: dict[str, Symbol] = {}

    def declare(self, statement: Statement, label: str) -> dict[str, Meaning]:
        text = f"{statement.head} {statement.rest}"
        if text.startswith(".reg"):
            return self._registers(text.removeprefix(".reg").strip())
        if statement.head == ".branchtargets":
            return {label: split_list(statement.rest)}
        if statement.head == ".pragma":
            return {}
        variable = ptx.parse_variable(text)
        if variable.space == "shared":
            return {variable.name: Symbol("shared", self.shared.place(variable))}
        if variable.space in ("local", "param"):  # a call's arguments live in the thread's own memory
            return {variable.name: Symbol("local", self.local.place(variable))}
        raise PtxError(f"cupysim lacks the directive {statement.head}")

    def _registers(self, text: str) -> dict[str, Meaning]:
        match = _REGISTERS.fullmatch(text)
        if not match or match[1] not in TYPE_BITS:
            raise PtxError("cannot parse the register declaration")
        bits = TYPE_BITS[match[1]]
        wide = bits == 64
        registers: dict[str, Meaning] = {}
        for item in split_list(match[2]):
            if not (declared := _REGISTER_RANGE.fullmatch(item)):
                raise PtxError("cannot parse the register declaration")
            name, count = declared[1], int(declared[2] or 1)
            first = self.new_rows(count << wide)
            for i in range(count):
                registers[f"{name}{i}" if declared[2] else name] = Register(first + (i << wide), bits)
        return registers

    def label(self, name: str) -> Block:
        if not isinstance(block := self.names.get(name), Block):
            raise PtxError(f"{name!r} is not a label")
        return block

    def register(self, name: str) -> Register:
        if isinstance(register := self.names.get(name), Register):
            return register
        if name == "_":
            return Register(SINK, 32)
        raise PtxError(f"{name!r} is not a register")

    def symbol(self, name: str) -> Symbol | None:
        if isinstance(symbol := self.names.get(name), Symbol):
            return symbol
        if name not in self.module_symbols and (variable := self.module.variables.get(name)):
            address: int | str = name
            if variable.space == "shared":
                address = self.shared.place(variable) if variable.size else DYNAMIC_SHARED
            self.module_symbols[name] = Symbol(variable.space, address)
        return self.module_symbols.get(name)

    def value(self, text: str, type: str = "u64") -> int:
        """The row that holds a source operand."""
        if isinstance(register := self.names.get(text), Register):
            return register.row
        if text.startswith("!"):
            return self.compute("not_pred", self.register(text[1:]).row)
        if text.startswith("%"):
            special = f"read_{text[1:].replace('.', '_')}"
            if not native.find_opcode(special):
                raise PtxError(f"{text} is neither declared nor a special register that cupysim has")
            return self.compute(special)
        if symbol := self.symbol(text):
            return self.constant(symbol.address)
        return self.constant(32 if text == "WARP_SZ" else ptx.parse_number(text, type))

    def compute(self, name: str, *rows: int) -> int:
        result = self.new_rows()
        self.emit(handler(name), [result, *rows])
        return result

    def address(self, text: str, space: str, width: int) -> Address:
        if not (match := _ADDRESS.fullmatch(text)):
            raise PtxError(f"{text!r} is not an address")
        offset = (ptx.parse_number(match[2] or "0", "u64") + 2**63) % 2**64 - 2**63
        if symbol := self.symbol(match[1]):
            space = symbol.space
        if space in ("shared", "generic"):
            self.shared_granule = min(self.shared_granule, width)
        fixed = symbol.address + offset if symbol and isinstance(symbol.address, int) else None
        return Address(self.value(match[1]), offset, space, fixed)

    def extend(self, register: Register, type: str) -> None:
        """A load or a conversion may have a destination wider than its type."""
        if register.bits == 64 and TYPE_BITS[type] < 64:
            self.emit(handler("cvt_s64_s32" if type[0] == "s" else "cvt_u64_u32"), [register.row] * 2)
