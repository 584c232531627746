"""Lowers the instructions that work beside a thread: wgmma, mbarrier, bulk copies, and their fences."""

import re

from .decode import decode, handler, unsupported
from .errors import PtxError
from .flow import Operation, order_blocks
from .names import Resolver
from .ptx import expect, parse_number, split_list

_SHARED = r"(?P<shared>\.shared(?:::cta|::cluster)?)?"
_ORDER = r"(?:\.(?:acquire|release|cta|cluster))*"
_MBARRIER = re.compile(
    rf"mbarrier\.(?P<name>init|inval|expect_tx|arrive|arrive\.expect_tx|(?:test|try)_wait(?:\.parity)?)"
    rf"{_ORDER}(?:(?<=expect_tx)\.relaxed{_ORDER})?{_SHARED}\.b64"
)
_ARRIVE_AFTER_COPIES = re.compile(rf"cp\.async\.mbarrier\.arrive(?P<noinc>\.noinc)?{_SHARED}\.b64")
_BULK_COPY = re.compile(
    r"cp\.async\.bulk(?:\.tensor\.(?P<rank>[1-5])d)?\.shared::(?:cta|cluster)\.global(?:\.tile)?"
    r"\.mbarrier::complete_tx::bytes(?P<hint>\.L2::cache_hint)?"
)
_TENSOR_ADDRESS = re.compile(r"\[([^,]*),\s*(\{[^{}]*\})\s*\]")
_PRODUCT = re.compile(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d{1,3})k16\.f32\.(b?f16)\.\2")
_GROUP = re.compile(r"wgmma\.(fence|commit_group|wait_group)\.sync\.aligned")
_SET_REGISTERS = re.compile(r"setmaxnreg\.(inc|dec)\.sync\.aligned\.u32")
_NEGATED, _TRANSPOSED_A, _TRANSPOSED_B, _A_IN_REGISTERS = 1, 2, 4, 8
_MAX_PENDING_GROUPS = 7


def _matched(program: Resolver, pattern: re.Pattern[str], head: str) -> re.Match[str]:
    if not (match := pattern.fullmatch(head)):
        raise unsupported(head)
    program.asynchronous = True
    return match


def mbarrier(program: Resolver, head: str, operands: list[str]) -> None:
    match = _matched(program, _MBARRIER, head)
    name = match["name"]
    has_result = "arrive" in name or "wait" in name
    counts = (
        (3, 4) if "wait" in name else (2, 3) if name == "arrive" else (2 + has_result - (name == "inval"),)
    )
    expect(operands, *counts)
    result = program.register(operands.pop(0)).row if has_result else None
    base, offset, space, _ = program.address(operands[0], "shared" if match["shared"] else "generic", 8)
    values = [program.value(each) for each in operands[1:2]]  # a wait's time limit is only a hint

    def emit(name: str, *rows: int) -> None:
        program.emit(handler(f"mbarrier_{name}"), [base, *rows], offset, space)

    if result is None:
        emit(name, *values)
    elif "wait" in name:
        emit("wait", result, *values)
    else:
        if "expect_tx" in name:
            emit("expect_tx", values.pop())
        emit("arrive", result, *(values or [program.constant(1)]))


def arrive_after_copies(program: Resolver, head: str, operands: list[str]) -> None:
    match = _matched(program, _ARRIVE_AFTER_COPIES, head)
    space = "shared" if match["shared"] else "generic"
    base, offset, space, _ = program.address(expect(operands, 1)[0], space, 8)
    rows = [base, program.constant(int(not match["noinc"]))]
    program.emit(handler("cp_async_mbarrier_arrive"), rows, offset, space)


def bulk_copy(program: Resolver, head: str, operands: list[str]) -> None:
    match = _matched(program, _BULK_COPY, head)

    def pointer(text: str, space: str) -> int:
        base, offset, *_ = program.address(text, space, 16)
        return program.compute("add_u64", base, program.constant(offset))

    rank = int(match["rank"] or 0)
    expect(operands, (3 if rank else 4) + bool(match["hint"]))
    base, offset, *_ = program.address(operands[2 if rank else 3], "shared", 8)
    rows = [base, pointer(operands[0], "shared")]
    if not rank:
        rows += [pointer(operands[1], "global"), program.value(operands[2])]
    elif tensor := _TENSOR_ADDRESS.fullmatch(operands[1]):
        rows += [
            pointer(f"[{tensor[1]}]", "generic"),
            *map(program.value, expect(split_list(tensor[2]), rank)),
        ]
    else:
        raise PtxError(f"{operands[1]!r} is not a tensor map with coordinates")
    program.emit(handler("cp_async_bulk_tensor" if rank else "cp_async_bulk"), rows, offset, "shared", rank)


def fence(program: Resolver, head: str, operands: list[str]) -> None:
    """Other fences have nothing to do: every write is visible at once, and they order no threads."""
    if head.startswith("fence.proxy.async") and ".global" not in head:
        program.asynchronous = True
        program.emit(handler("fence_proxy_async"), [])


def set_registers(program: Resolver, head: str, operands: list[str]) -> None:
    direction = _matched(program, _SET_REGISTERS, head)[1]
    count = parse_number(expect(operands, 1)[0], "u32")
    if count % 8 or not 24 <= count <= 256:
        raise PtxError(f"a card would refuse setmaxnreg to {count}: it takes multiples of 8 from 24 to 256")
    program.sets_registers = True
    program.emit(handler(f"setmaxnreg_{direction}"), [], count)


def wgmma(program: Resolver, head: str, operands: list[str]) -> None:
    if head.startswith("wgmma.mma_async"):
        return _product(program, head, operands)
    name = _matched(program, _GROUP, head)[1]
    pending = sum(parse_number(each, "u32") for each in expect(operands, name == "wait_group"))
    if pending > _MAX_PENDING_GROUPS:
        raise PtxError(f"cupysim lacks a wait that leaves {pending} groups in flight")
    program.emit(handler(f"wgmma_{name}"), [], pending)


def _product(program: Resolver, head: str, operands: list[str]) -> None:
    size, type = _matched(program, _PRODUCT, head).groups()
    columns = int(size)
    if columns % 8 or not 8 <= columns <= 256:
        raise unsupported(head)
    in_registers = expect(operands, 7, 8)[1].startswith("{")
    d, a, b, adds, *settings = expect(operands, 8 - in_registers)
    scale_a, scale_b, *transposed = (parse_number(each, "u32") for each in settings)
    flags = _NEGATED * (scale_a != scale_b) | _TRANSPOSED_B * transposed[-1]
    flags |= _A_IN_REGISTERS if in_registers else _TRANSPOSED_A * transposed[0]
    sums = [program.register(name).row for name in expect(split_list(d), columns // 2)]
    left = [program.value(name) for name in expect(split_list(a), 4 if in_registers else 1)]
    program.wgmma_registers.update(sums, left if in_registers else ())
    form = handler("wgmma")._replace(type=type, outcomes=flags)
    rows = [program.value(adds), program.value(b), *left]
    program.emit(form, rows, len(program.row_lists), width=len(sums))
    program.row_lists += sums


def watch_registers(program: Resolver) -> None:
    """Puts a check before each instruction that touches a register of some wgmma, or a copy of one."""
    blocks = order_blocks(program.entry)
    move = decode("mov.b32").handler
    constants = set(program.constants.values())
    watched = program.wgmma_registers - constants
    moves = [
        set(each.rows) - constants
        for block in blocks
        for each in block.operations
        if each.form.handler == move
    ]
    while copies := {row for rows in moves if rows & watched for row in rows - watched}:
        watched |= copies

    def checks(operation: Operation) -> list[Operation]:
        rows = [row for row in operation.rows if row in watched]
        if not rows or operation.form.handler == handler("wgmma").handler:
            return []
        if operation.form.handler == move:
            return [operation._replace(form=handler("watch_move"))]
        return [operation._replace(form=handler("watch"), rows=rows, width=len(rows))]

    for block in blocks:
        block.operations = [new for each in block.operations for new in (*checks(each), each)]
