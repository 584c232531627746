"""How the Row engine's kernel is laid over the rows."""

import math
from typing import NamedTuple

from ..._runtime import params
from ..._runtime.dtypes import DType, compute_type, promote
from ..._runtime.launch import Hardware, Kernel, Launch, template
from ..._runtime.layout import (
    PACK_BYTES,
    WARP,
    Axis,
    Layout,
    Shape,
    Team,
    axes_of,
    ceil_div,
    ceil_log2,
    in_memory_order,
    merged,
    strides_of,
)
from ..._runtime.plan import HostFloat
from ..._runtime.tuning import TUNING

_MAX_THREADS = 512
_PACKS_PER_THREAD = 4  # of each input; with more, triplet loss spills
_SCALAR_BYTES_PER_THREAD = 32  # of each input, in the compute type, where the row is not dense
_STATS_VALUES = 5
_INPUTS, _OUTPUTS, _SLOTS = range(3), range(3, 6), 9  # enum Slot


class RowOp(NamedTuple):
    header: str  # in kernels_cu/ops
    name: str
    arguments: tuple[str | bool, ...] = ()  # of the template, after the compute type
    parameters: tuple[HostFloat, ...] = ()  # up to two


class RowPlan(NamedTuple):
    passes: tuple[Launch, ...]
    compute: DType
    partials: int  # how many values the first of two passes leaves for the second


def plan_rows(
    op: RowOp, shape: Shape, axis: int, arrays: tuple[Layout | None, ...], device: Hardware
) -> RowPlan:
    """`arrays` follows enum Slot. The first six broadcast to `shape`, the rest to it without `axis`."""
    row, outer, leader = _axes(shape, axis, arrays)
    lines = {slot: x for slot in (*_INPUTS, *_OUTPUTS) if (x := arrays[slot])}
    inputs = [x.dtype for slot, x in lines.items() if slot in _INPUTS]
    compute = compute_type(promote(inputs))

    dense = [slot for slot in lines if row.strides[slot] == 1]
    items = PACK_BYTES // max(dtype.itemsize for dtype in inputs) if dense else 1
    per_thread = _PACKS_PER_THREAD if dense else _SCALAR_BYTES_PER_THREAD // compute.itemsize
    aligned = {slot for slot in dense if lines[slot].packs_align(items, strides_of(outer, slot))}
    ragged = items > 1 and (row.size % items != 0 or len(aligned) < len(lines))

    # Where an array is densest across the rows, adjacent threads take adjacent rows. If another is dense
    # along them, half a warp does, so that the two halves fill that one's sectors.
    spacing_bits = 0 if leader is None else ceil_log2(min(outer[-1].size, WARP // 2 if dense else WARP))
    most_members = _MAX_THREADS >> spacing_bits
    packs, peeled_packs = ceil_div(row.size, items), ceil_div(row.size + items - 1, items)
    first_written = _OUTPUTS[0] if _OUTPUTS[0] in lines else _INPUTS[0]
    peel = (
        first_written in set(dense) - aligned
        and packs >= TUNING.row_min_peeled_packs
        and not packs <= most_members * per_thread < peeled_packs  # one more pack would mean a second read
    )
    packs = peeled_packs if peel else packs
    # Four members, where there is work for them, so that a team's access covers whole sectors.
    members = max(ceil_div(packs, per_thread), min(packs, 4) if dense else 1)
    team = Team(ceil_log2(min(members, most_members)), spacing_bits)
    threads = max(team.size << spacing_bits, TUNING.row_min_block)

    rows = math.prod(a.size for a in outer)
    blocks = ceil_div(rows * team.size, threads)
    chunks = max(ceil_div(packs, team.size * per_thread), 1)
    splits = max(min(2 * device.multiprocessors // blocks, chunks // TUNING.row_min_split_chunks), 1)
    chunks_per_split = ceil_div(chunks, splits)
    splits = ceil_div(chunks, chunks_per_split)
    if splits == 1:
        grids = {"kResident" if chunks == 1 else "kLooped": 1}
    else:
        grids = {"kGatherSplits": splits, "kFinishSplits": splits if lines.keys() & _OUTPUTS else 1}

    def kernel(kind: str) -> Kernel:
        variant = (compute, f"Pass::{kind}", items, per_thread, ragged, len(outer))
        types = (x.dtype if x else None for x in arrays)
        struct = template(op.name, compute, *op.arguments)
        assumes = (
            f"kMaxRowThreads == {_MAX_THREADS}",
            f"sizeof({struct}::Stats) <= {_STATS_VALUES * compute.itemsize}",
        )
        expression = template("rows", struct, *variant, *types)
        return Kernel((f"ops/{op.header}", "row/row.cu"), expression, compute, assumes=assumes)

    packed = params.pack(
        rows=params.shape(a.size for a in outer),
        team=team,
        length=row.size,
        peel=peel,
        chunks_per_split=chunks_per_split,
        splits=splits,
        steps=row.strides[: _OUTPUTS.stop],
        strides=[params.strides(strides_of(outer, slot)) for slot in range(_SLOTS)],
    )
    shared = team.shared_bytes(threads, _STATS_VALUES * compute.itemsize)
    return RowPlan(
        tuple(
            Launch(kernel(kind), (blocks, height), threads, packed, shared) for kind, height in grids.items()
        ),
        compute,
        blocks * threads // team.size * splits * _STATS_VALUES if splits > 1 else 0,
    )


def _axes(shape: Shape, axis: int, arrays: tuple[Layout | None, ...]) -> tuple[Axis, list[Axis], int | None]:
    """The row, the merged axes that number the rows, and the slot of an array that is densest across rows."""
    outer_shape = shape[:axis] + shape[axis + 1 :]
    strides = []
    for slot, x in enumerate(arrays):
        if x is None or slot in (*_INPUTS, *_OUTPUTS):
            strides.append(x.strides(shape) if x else (0,) * len(shape))
        else:
            per_row = x.strides(outer_shape)
            strides.append((*per_row[:axis], 0, *per_row[axis:]))
    outer = axes_of(shape, strides)
    row = outer.pop(axis)

    def densest_across(slot: int) -> bool:
        return any(0 < abs(a.strides[slot]) < abs(row.strides[slot]) for a in outer)

    leader = next(filter(densest_across, (*_OUTPUTS, *_INPUTS)), None)
    return row, merged(outer if leader is None else in_memory_order(outer, leader), _SLOTS), leader
