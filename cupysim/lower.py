"""Turns PTX statements into the machine's instructions, inlining every call.

Most statements are one instruction with registers for operands, and take `_plain`. The rest are listed
in `_SPECIAL` at the end.
"""

import re
from collections.abc import Callable

from . import hopper, native, ptx
from .decode import decode, decode_memory, handler, unsupported
from .errors import PtxError
from .flow import Block
from .names import Meaning, Register, Resolver, Symbol
from .program import Translation
from .ptx import TYPE_BITS, Function, Scope, Statement, expect, split_list

MAX_CALL_DEPTH = 8
MAX_STATEMENTS = 1 << 20

_MMA = re.compile(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32")
_CARRYING = re.compile(r"(addc?|subc?|madc?)(?:\.(lo|hi))?(?:\.cc)?\.([us](?:32|64))")
_MATRICES = re.compile(
    r"(?:ld|st)matrix\.sync\.aligned(?=.*\.m8n8)(?=.*\.x([124]))"
    r"(?:\.(?:m8n8|x\d|trans|shared(?:::cta)?))+\.b16"
)
# Instructions that wait for other threads. A guard on one becomes a branch around it.
_COLLECTIVE = {"bar", "barrier", "shfl", "vote", "match", "redux", "ldmatrix", "mma", "call", "brx"}
_COLLECTIVE |= {"elect", "stmatrix", "wgmma", "setmaxnreg"}
# Instructions that older cards lack, of those that the machine has. NVRTC leaves this check to the driver.
_FROM = {
    80: re.compile(r"cp\.async|mma|mbarrier|redux|(?!cvt|mov).*\.bf16|cvt.*\.b?f16x2|m(in|ax).*\.(NaN|f16)"),
    90: re.compile(r"cp\.async\.bulk|mbarrier.*(try_wait|expect_tx)|fence\.proxy\.async|elect|stmatrix"),
}
_HOPPER_ONLY = ("wgmma", "setmaxnreg")


def lower(module: ptx.Module, name: str) -> Translation:
    function = module.functions.get(name)
    if function is None or not function.is_kernel:
        raise PtxError(f"the module has no kernel named {name}")
    lowering = _Lowering(module)
    try:
        return lowering.kernel(function)
    except PtxError as error:
        place = f"\n  kernel {name}"
        if lowering.line:
            text = module.source.split("\n")[lowering.line - 1].strip()
            place += f"\n  PTX line {lowering.line}: {text[:300]}"
        raise PtxError(f"{error}{place}") from None


class _Lowering(Resolver):
    def __init__(self, module: ptx.Module) -> None:
        super().__init__(module)
        self.returns: list[Block] = []  # where each call being inlined continues
        self.statements = 0
        self.carry = self.new_rows()

    def kernel(self, function: Function) -> Translation:
        arguments: dict[str, Meaning] = {
            p.name: Symbol("param", self.parameters.place(p)) for p in function.parameters
        }
        self._inline(function, arguments)
        self.emit(handler("exit"), [])
        if self.wgmma_registers:
            hopper.watch_registers(self)
        return self.assemble(function)

    def _inline(self, function: Function, arguments: dict[str, Meaning]) -> None:
        if len(self.returns) > MAX_CALL_DEPTH:
            raise PtxError(f"cupysim lacks recursion and calls more than {MAX_CALL_DEPTH} deep")
        callers_names, self.names = self.names, arguments
        self.returns.append(Block())
        self._scope(ptx.parse_body(function))
        self.start(self.returns.pop())
        self.names, self.guard, self.line = callers_names, 0, self.line or function.line

    def _scope(self, scope: Scope) -> None:
        hidden: dict[str, Meaning | None] = {}

        def bind(names: dict[str, Meaning]) -> None:
            hidden.update({name: self.names.get(name) for name in names if name not in hidden})
            self.names.update(names)

        bind({item: Block() for item in scope.items if isinstance(item, str)})
        label = ""
        for item in scope.items:
            if isinstance(item, Scope):
                self._scope(item)
            elif isinstance(item, str):
                label = item
                if self.label(label) is self.block or self.label(label).next:
                    raise PtxError(f"the label {label} is defined twice")
                self.start(self.label(label))
            elif item.head.startswith("."):
                self.line = item.line
                bind(self.declare(item, label))
            else:
                self._instruction(item)
        for name, meaning in hidden.items():
            if meaning is None:
                del self.names[name]
            else:
                self.names[name] = meaning

    def _instruction(self, statement: Statement) -> None:
        self.line, guard, head, rest = statement
        self.statements += 1
        if self.statements > MAX_STATEMENTS:
            raise PtxError("the kernel is too long")
        for architecture, pattern in _FROM.items():
            if self.module.architecture < architecture and pattern.match(head):
                raise PtxError(f"a card would refuse {head}, which needs sm_{architecture}")
        if head.startswith(_HOPPER_ONLY) and self.module.target != "90a":
            raise PtxError(f"a card would refuse {head}, which needs sm_90a")
        self.guard = 0
        if guard:
            self.guard = self.register(guard.lstrip("!")).row * (-1 if guard[0] == "!" else 1)
        opcode = head.partition(".")[0]
        after = None
        if guard and opcode in _COLLECTIVE:
            after, self.guard = Block(), -self.guard
            self.branch(after)
            self.guard = 0
        _SPECIAL.get(opcode, _Lowering._plain)(self, head, ptx.split_operands(rest))
        if after:
            self.start(after)

    def _plain(self, head: str, operands: list[str]) -> None:
        form = decode(head)
        rows = [self.register(operand).row for operand in operands[:1]]
        rows += [self.value(operand, form.source_type) for operand in operands[1:]]
        self.emit(form, rows)
        if form.flags & native.SAT and form.type == "f32" and not head.startswith("cvt"):
            self.emit(decode("cvt.sat.f32.f32"), rows[:1] * 2)

    def _without_result(self, head: str, operands: list[str]) -> None:
        self.emit(decode(head), [self.value(operand) for operand in operands])

    def _with_predicate(self, head: str, operands: list[str]) -> None:
        """For a result written `d` or `d|p`."""
        result, _, predicate = expect(operands, 2, 3, 5)[0].partition("|")
        rows = [self.register(name.strip()).row for name in (result, predicate or "_")]
        self.emit(decode(head), rows + [self.value(operand) for operand in operands[1:]])

    def _setp(self, head: str, operands: list[str]) -> None:
        first, _, second = expect(operands, 3, 4)[0].partition("|")
        words = head.split(".")
        logic = next((word for word in words if word in ("and", "or", "xor")), None)
        if not second and not logic:
            return self._plain(head, operands)
        form = decode(".".join(word for word in words if word != logic))
        result = self.new_rows()
        sources = [self.value(operand, form.type) for operand in operands[1:]]
        self.emit(form._replace(truth=0x10001), [result, *sources[:2]])
        if form.flags & native.PAIR:
            truths = [self.compute("and_u32", result, self.constant(bit)) for bit in (1, 0x10000)]
        else:
            truths = [result, self.compute("not_pred", result)]
        truths = [self.compute(f"{logic or 'mov'}_pred", truth, *sources[2:]) for truth in truths]
        for name, truth in zip((first, second or "_"), truths, strict=True):
            self.emit(handler("mov_pred"), [self.register(name.strip()).row, truth])

    def _cvt(self, head: str, operands: list[str]) -> None:
        self._plain(head, operands)
        self.extend(self.register(operands[0]), decode(head).type)

    def _mov(self, head: str, operands: list[str]) -> None:
        result, source = expect(operands, 2)
        packing = source.startswith("{")
        if not packing and not result.startswith("{"):
            return self._plain(head, operands)
        parts = expect(split_list(source if packing else result), 1, 2, 4)
        bits = TYPE_BITS[decode(head).type] // len(parts)
        if bits == 64:
            return self._plain(head, [parts[0], source] if not packing else [result, parts[0]])
        whole = self.register(result).row if packing else self.value(source)
        for i, part in enumerate(parts):
            row, shift = whole + i * bits // 32, self.constant(i * bits % 32)
            if not packing:
                self.emit(handler("shr_u32"), [self.register(part).row, row, shift])
            elif i * bits % 32:
                self.emit(handler("bfi_u32"), [row, self.value(part), row, shift, self.constant(bits)])
            else:
                self.emit(handler("mov_u32"), [row, self.value(part)])

    def _cvta(self, head: str, operands: list[str]) -> None:
        result, source = expect(operands, 2)
        space, type, _, modifiers = decode_memory(head)
        if type != "u64" or space == "generic" or modifiers not in ((), ("to",)):
            raise unsupported(head)
        window = 0 if space == "const" else native.SPACES.index(space) << native.WINDOW_SHIFT
        rows = [
            self.register(result).row,
            self.value(source),
            self.constant(-window if modifiers else window),
        ]
        self.emit(handler("add_u64"), rows)

    def _carrying(self, head: str, operands: list[str]) -> None:
        """add, sub and mad, which may take the carry flag (addc) and may set it (add.cc)."""
        if head[3:4] != "c" and ".cc" not in head:
            return self._plain(head, operands)
        if not (match := _CARRYING.fullmatch(head)):
            raise unsupported(head)
        opcode, part, type = match.groups()
        result, *sources = expect(operands, 4 if opcode.startswith("mad") else 3)
        rows = [self.value(source) for source in sources]
        if opcode.startswith("mad"):
            rows = [self.compute(f"mul_{part}_{type}", *rows[:2]), rows[2]]
        rows.append(self.carry if opcode.endswith("c") else self.constant(0))
        name, bits = "subc" if opcode.startswith("sub") else "addc", f"u{type[1:]}"
        value = self.compute(f"{name}_{bits}", *rows)
        if ".cc" in head:
            self.emit(handler(f"{name}_carry_{bits}"), [self.carry, *rows])
        self.emit(handler(f"mov_{bits}"), [self.register(result).row, value])

    def _load_or_store(self, head: str, operands: list[str]) -> None:
        space, type, vector, modifiers = decode_memory(head)
        if not type or modifiers or vector * TYPE_BITS[type] > 256:
            raise unsupported(head)
        loading, bits = head.startswith("ld"), TYPE_BITS[type]
        first, second = expect(operands, 3 if "cache_hint" in head else 2)[:2]
        address, values = (second, first) if loading else (first, second)
        names = expect(split_list(values), vector)
        rows = [self.register(name).row if loading else self.value(name, type) for name in names]
        if bits == 64:
            rows = [row + half for row in rows for half in (0, 1)]
        width = vector * bits // 8
        base, offset, space, fixed = self.address(address, space, width)
        unit = type if loading and type in ("s8", "s16") else f"u{min(bits, 32)}"
        name = f"{'ld' if loading else 'st'}_{unit}"
        if loading and space == "param" and fixed is not None and 0 <= fixed <= self.parameters.used - width:
            name, offset = f"ld_parameter_{unit}", fixed
        self.emit(handler(name), [base, *rows], offset, space, len(rows))
        for register in names if loading else ():
            self.extend(self.register(register), type)

    def _atomic(self, head: str, operands: list[str]) -> None:
        space, type, vector, modifiers = decode_memory(head)
        if vector != 1:
            raise unsupported(head)
        form = handler("_".join(["atom", *modifiers, type]), head)._replace(type=type)
        if head.startswith("red"):
            operands = ["_", *operands]
        result, address, *values = expect(operands, 4 if "cas" in modifiers else 3)
        base, offset, space, _ = self.address(address, space, TYPE_BITS[type] // 8)
        self.emit(
            form, [base, self.register(result).row, *(self.value(v, type) for v in values)], offset, space
        )

    def _copy_async(self, head: str, operands: list[str]) -> None:
        if head.startswith("cp.async.bulk"):
            return hopper.bulk_copy(self, head, operands)
        if head.startswith("cp.async.mbarrier"):
            return hopper.arrive_after_copies(self, head, operands)
        if not re.match(r"cp\.async\.c[ag]\.shared(::cta)?\.global(\.L2::\d+B)?$", head):
            return self._without_result(head, operands)
        target, source, size_text, *limit = expect(operands, 3, 4)
        size = ptx.parse_number(size_text, "u32")
        if size not in ((16,) if ".cg" in head else (4, 8, 16)):
            raise PtxError(f"{head} cannot copy {size} bytes")
        base, offset, *_ = self.address(target, "shared", size)
        source_base, source_offset, *_ = self.address(source, "global", size)
        source_row = self.compute("add_u64", source_base, self.constant(source_offset))
        length = self.value(limit[0]) if limit else self.constant(size)
        if limit and self.names.get(limit[0]) == Register(length, 1):  # a predicate: ignore the source
            length = self.compute("selp_u32", self.constant(0), self.constant(size), length)
        self.emit(handler("cp_async"), [base, source_row, length], offset, width=size)

    def _matrices(self, head: str, operands: list[str]) -> None:
        if not (match := _MATRICES.fullmatch(head)):
            raise unsupported(head)
        loading = head.startswith("ld")
        matrices, address = expect(operands, 2)[:: 1 if loading else -1]
        rows = [self.register(name).row for name in expect(split_list(matrices), int(match[1]))]
        base, offset, space, _ = self.address(address, "shared" if ".shared" in head else "generic", 16)
        form = handler(head.partition(".")[0])._replace(flags=native.TRANS if ".trans" in head else 0)
        self.emit(form, [base, *rows], offset, space, len(rows))

    def _mma(self, head: str, operands: list[str]) -> None:
        if not (match := _MMA.fullmatch(head)):
            raise unsupported(head)
        d, a, b, c = (
            expect(split_list(v), n) for v, n in zip(expect(operands, 4), (4, 4, 2, 4), strict=True)
        )
        rows = [self.register(name).row for name in d] + [self.value(name, "f32") for name in a + b + c]
        self.emit(handler("mma_m16n8k16")._replace(type=match[1]), rows)

    def _barrier(self, head: str, operands: list[str]) -> None:
        head = ".".join(["bar", *(word for word in head.split(".")[1:] if word not in ("cta", "aligned"))])
        self.has_barrier |= head != "bar.warp.sync"
        if head in ("bar.sync", "bar.arrive") and len(operands) == 2:
            self.asynchronous = True
            head += ".named"
        (self._plain if ".red" in head else self._without_result)(head, operands)

    def _prefetch(self, head: str, operands: list[str]) -> None:
        """Nothing to do: there are no caches."""

    def _bra(self, head: str, operands: list[str]) -> None:
        self.branch(self.label(*expect(operands, 1)))

    def _brx(self, head: str, operands: list[str]) -> None:
        index, table = expect(operands, 2)
        if not isinstance(labels := self.names.get(table), list):
            raise PtxError(f"{table!r} is not a list of branch targets")
        matches = self.new_rows()
        for i, label in enumerate(labels):
            self.emit(decode("setp.eq.u32"), [matches, self.value(index), self.constant(i)])
            self.guard = matches
            self.branch(self.label(label))
            self.guard = 0
        self.emit(handler("trap"), [])

    def _ret(self, head: str, operands: list[str]) -> None:
        expect(operands, 0)
        self.branch(self.returns[-1])

    def _call(self, head: str, operands: list[str]) -> None:
        results = split_list(operands.pop(0)) if operands and operands[0].startswith("(") else []
        name, *arguments = expect(operands, 1, 2, 3)
        if name == "__assertfail":
            return self.emit(handler("trap"), [])
        if not (function := self.module.functions.get(name)) or function.is_kernel:
            raise PtxError(f"cupysim lacks calls to {name}, which the module does not define")
        formals = function.results + function.parameters
        actuals = expect(results + split_list("".join(arguments)), len(formals))
        bound: dict[str, Meaning] = {}
        for formal, actual in zip(formals, actuals, strict=True):
            if not (symbol := self.symbol(actual)):
                raise PtxError(f"{actual!r} is not a .param variable")
            bound[formal.name] = symbol
        self._inline(function, bound)


_SPECIAL: dict[str, Callable[[_Lowering, str, list[str]], None]] = {
    **dict.fromkeys(("add", "addc", "sub", "subc", "mad", "madc"), _Lowering._carrying),
    **dict.fromkeys(("ld", "ldu", "st"), _Lowering._load_or_store),
    **dict.fromkeys(("atom", "red"), _Lowering._atomic),
    **dict.fromkeys(("shfl", "match", "elect"), _Lowering._with_predicate),
    **dict.fromkeys(("bar", "barrier"), _Lowering._barrier),
    **dict.fromkeys(("membar", "fence"), hopper.fence),
    **dict.fromkeys(("ldmatrix", "stmatrix"), _Lowering._matrices),
    "mbarrier": hopper.mbarrier,
    "wgmma": hopper.wgmma,
    "setmaxnreg": hopper.set_registers,
    "prefetch": _Lowering._prefetch,
    "setp": _Lowering._setp,
    "cvt": _Lowering._cvt,
    "cvta": _Lowering._cvta,
    "mov": _Lowering._mov,
    "cp": _Lowering._copy_async,
    "mma": _Lowering._mma,
    "bra": _Lowering._bra,
    "brx": _Lowering._brx,
    "ret": _Lowering._ret,
    "call": _Lowering._call,
}
