"""PTX syntax: text to functions, variables and statements. What they mean is lower.py's business."""

import re
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from .errors import PtxError

MAX_VARIABLE_BYTES = 1 << 26
MAX_NESTING = 64

_NAME = r"[A-Za-z_$%][\w$]*+"
_COMMENT = re.compile(r'"[^"\n]*+"|//[^\n]*+|/\*.*?(?:\*/|\Z)', re.DOTALL)
_TOP_LEVEL = re.compile(
    rf"""\s*+(?:
        \.(?:version|target|address_size|file)\b[^\n]*+
      | \.pragma\b[^;]*+;
      | \.section\b[^{{]*+\{{[^}}]*+\}}
      | (?:\.(?:visible|weak|extern|common)\s++)?(?:
          (?P<variable>\.(?:global|const|shared)\b[^;]*+);
        | \.(?P<kind>entry|func)\s*+(?:\((?P<results>[^()]*+)\)\s*+)?(?P<name>{_NAME})\s*+
          (?:\((?P<parameters>[^()]*+)\))?(?P<directives>[^{{}};()]*+)(?P<end>[{{;])))""",
    re.VERBOSE | re.ASCII,
)
_STATEMENT = re.compile(
    rf"""(\s*+)(?:
        ([{{}}])
      | \.loc\b[^\n]*+
      | ({_NAME})\s*+:(?!:)
      | (?:@(!?{_NAME})\s++)?([\w.:]++)([^;]*+);)""",
    re.VERBOSE | re.ASCII,
)
_VARIABLE = re.compile(
    rf"""\s*+\.(?P<space>\w++)(?P<qualifiers>(?:\s*+\.\w++(?:\s++\d++)?)++)\s++(?P<name>{_NAME})
         (?P<shape>(?:\s*+\[\d{{0,12}}\])*+)\s*+(?:=(?P<initializer>.*+))?""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_OPERAND = re.compile(r"\s*+(\{[^{}]*+\}|\([^()]*+\)|\[[^\[\]]*+\]|[^,{}()]++)\s*+(?:,(?!\s*+\Z)|\Z)")
_INTEGER = re.compile(r"-?(?:0[xX][\da-fA-F]{1,16}|0[bB][01]{1,64}|[1-9]\d{0,19}|(0[0-7]{0,22}))U?")
_DECIMAL = re.compile(r"-?\d++\.\d*+(?:[eE][-+]?\d++)?")
_FLOAT_BITS = re.compile(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}")

TYPE_BITS = {
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    **{"pred": 1, "f16": 16, "bf16": 16, "f16x2": 32, "bf16x2": 32, "f32": 32, "f64": 64},
}


class Variable(NamedTuple):
    space: str
    name: str
    type: str
    alignment: int
    size: int  # 0 for an array of unstated length
    initializer: str | None


class Statement(NamedTuple):
    line: int
    guard: str | None
    head: str  # an opcode with its modifiers, or a directive
    rest: str


@dataclass
class Scope:
    """What lies between a pair of braces. A string among the items is a label."""

    items: list["Statement | Scope | str"] = field(default_factory=list)


@dataclass
class Function:
    name: str
    is_kernel: bool
    results: list[Variable]
    parameters: list[Variable]
    directives: str
    line: int
    body: str


@dataclass
class Module:
    source: str
    target: str  # "80" for sm_80
    functions: dict[str, Function] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)

    @property
    def architecture(self) -> int:
        return int(self.target.removesuffix("a"))


def parse_module(source: str) -> Module:
    """Bodies stay text until `parse_body`, since most of a module's kernels may never be launched."""
    target = re.search(r"^\.target sm_(\d{1,3}a?)", source, re.MULTILINE)
    module = Module(source, target[1] if target else "90")
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), source).rstrip()
    position = 0
    while position < len(text):
        match = _TOP_LEVEL.match(text, position)
        if not match:
            raise _syntax_error(text, position, 1)
        position = match.end()
        if match["variable"]:
            variable = parse_variable(match["variable"])
            module.variables[variable.name] = variable
        elif match["end"] == "{":
            end = _closing_brace(text, position, match["name"])
            results, parameters = (
                [parse_variable(item) for item in split_list(match[group] or "")]
                for group in ("results", "parameters")
            )
            line = text.count("\n", 0, position) + 1
            module.functions[match["name"]] = Function(
                match["name"],
                match["kind"] == "entry",
                results,
                parameters,
                match["directives"],
                line,
                text[position:end],
            )
            position = end + 1
    return module


def parse_body(function: Function) -> Scope:
    text, line, position = function.body.rstrip(), function.line, 0
    scopes = [Scope()]
    while position < len(text):
        match = _STATEMENT.match(text, position)
        if not match:
            raise _syntax_error(text, position, function.line)
        space, brace, label, guard, head, rest = match.groups()
        if head:
            scopes[-1].items.append(Statement(line + space.count("\n"), guard, head, rest.strip()))
        elif label:
            scopes[-1].items.append(label)
        elif brace == "{":
            scopes.append(Scope())
            scopes[-2].items.append(scopes[-1])
        elif brace:
            scopes.pop()
        if not 0 < len(scopes) <= MAX_NESTING:
            raise PtxError(f"PTX line {line}: braces are unbalanced or nested too deeply")
        line += match[0].count("\n")
        position = match.end()
    return scopes[0]


def parse_variable(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text)
    words = match["qualifiers"].replace(".", " ").split() if match else []
    types = [word for word in words if word in TYPE_BITS and word != "pred"]
    if not match or len(types) != 1:
        raise PtxError(f"cannot parse the declaration {text.strip()[:80]!r}")
    size = alignment = TYPE_BITS[types[0]] // 8 * (4 if "v4" in words else 2 if "v2" in words else 1)
    # After .ptr, an alignment describes what is pointed at.
    if stated := re.search(r"\.align\s+(\d{1,9})", match["qualifiers"].partition(".ptr")[0]):
        alignment = int(stated[1])
    for length in re.findall(r"\[(\d*)\]", match["shape"]):
        size *= int(length or 0)
    if size > MAX_VARIABLE_BYTES or alignment.bit_count() != 1 or alignment > 4096:
        raise PtxError(f"{match['name']} has an impossible size or alignment")
    return Variable(match["space"], match["name"], types[0], alignment, size, match["initializer"])


def parse_number(text: str, type: str) -> int:
    """Returns the 64 bits of a literal. Only a decimal fraction depends on `type`."""
    if match := _INTEGER.fullmatch(text):
        return int(text.rstrip("U"), 8 if match[1] else 0) % 2**64
    if _FLOAT_BITS.fullmatch(text):
        return int(text[2:], 16)
    if _DECIMAL.fullmatch(text) and (type == "f64" or (type == "f32" and abs(float(text)) < 3.4e38)):
        return int.from_bytes(struct.pack("<d" if type == "f64" else "<f", float(text)), "little")
    raise PtxError(f"{text!r} is neither a declared name nor a number")


def split_list(text: str) -> list[str]:
    """Splits `a, b`, `{a, b}` or `(a, b)`."""
    text = text.strip("{}() \t\n")
    return [item.strip() for item in text.split(",")] if text else []


def split_operands(text: str) -> list[str]:
    """Splits at the commas outside braces, brackets and parentheses."""
    if "{" not in text and "(" not in text:
        return [item.strip() for item in text.split(",")] if text else []
    operands, position = [], 0
    while position < len(text):
        match = _OPERAND.match(text, position)
        if not match:
            raise PtxError("cannot parse the operands")
        operands.append(match[1].strip())
        position = match.end()
    return operands


def expect(operands: list[str], *counts: int) -> list[str]:
    if len(operands) not in counts:
        raise PtxError("wrong number of operands")
    return operands


def _closing_brace(text: str, position: int, name: str) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, position):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise PtxError(f"the PTX ends inside {name}")


def _syntax_error(text: str, position: int, first_line: int) -> PtxError:
    rest = text[position:].lstrip()
    line = first_line + text.count("\n", 0, len(text) - len(rest))
    return PtxError(f"PTX line {line}: cannot parse {rest[:80].splitlines()[0]!r}" if rest else "cut short")
