"""The cuBLAS path: the products of the rows in blocks of bounded size, and a fused kernel over each block."""

import math
from collections.abc import Iterator, Sequence

from ..._runtime import params
from ..._runtime.blas import record_gemm
from ..._runtime.dtypes import DType
from ..._runtime.launch import Hardware, Launch
from ..._runtime.layout import WARP, Team, ceil_div, round_up
from ..._runtime.plan import Plan, View
from ..._runtime.tuning import TUNING
from .table import Region, Staged, Sums, Table, intersection, total_rows

_THREADS = 256
_ALONG_ROWS, _DOWN_COLUMNS = Team(5), Team(3, 5)
_THREAD_ROWS = _THREAD_COLUMNS = 4  # of block_backward
_ALIGNMENT = 8  # items: cuBLAS's fast kernels want rows on 16-byte boundaries
_ASSUMES = (
    f"kBlockThreads == {_THREADS}",
    f"kThreadRows == {_THREAD_ROWS} && kThreadColumns == {_THREAD_COLUMNS}",
)


class Blocks:
    def __init__(self, plan: Plan, table: Table) -> None:
        self._plan, self.table = plan, table
        self.sums_have_descale = not table.any_descales
        self._cuts = [list(_cut(region, table)) for region in table.regions]
        self._items = max((len(each.rows) * _pitch(each) for cut in self._cuts for each in cut), default=0)
        self._products = self._buffer(table.compute)
        self._held: Region | None = None  # the block whose products are in that buffer

    def forward(self, staged: Staged) -> View:
        """Gives each term's Partial, once for each split."""
        plan, table = self._plan, self.table
        # A symmetric region starts on its diagonal, so only its second block has a pass down the columns.
        splits = max(_splits(block, plan.hardware) for block in self._cuts[0][:2]) if self._cuts else 0
        partials = plan.empty((splits, table.params.terms, table.epilogue.partial), table.compute)
        kernel = table.epilogue_kernel(
            "blocks.cu", "block_forward", table.has_ids, forward=True, assumes=_ASSUMES
        )
        for cut in self._cuts:
            started: set[int] = set()
            for block in cut:
                self._multiply(block, staged)
                ways = [(_ALONG_ROWS, _pitch(block), 1), (_DOWN_COLUMNS, 1, _pitch(block))]
                for (own, other, has_term, _), (team, *strides) in zip(
                    block.directions(), ways, strict=False
                ):
                    if not has_term:
                        continue
                    packed = params.pack(
                        table=table.params,
                        own=own,
                        other=other,
                        team=team,
                        own_stride=strides[0],
                        other_stride=strides[1],
                        per_split=round_up(ceil_div(len(other), splits), WARP),
                        fresh=own.start not in started,
                    )
                    started.add(own.start)
                    grid = (ceil_div(len(own) * team.size, _THREADS), splits)
                    shared = team.shared_bytes(_THREADS, table.epilogue.partial * table.compute.itemsize)
                    launch = Launch(kernel, grid, _THREADS, packed, shared)
                    plan.launch(launch, self._products, staged.stats, staged.ids, partials)
        return partials

    def backward(
        self, staged: Staged, wanted: Sequence[int]
    ) -> Iterator[tuple[Sequence[int], View, list[Sums]]]:
        """Sums dlogits times rows for the inputs `wanted`, and yields them with their sums."""
        table = self.table
        places: list[Sums] = []
        targets = []
        for region in table.regions:
            first = len(places)
            for direction in region.directions():
                places.append(Sums(table.needed(direction.own, wanted), 1, total_rows(places)))
            targets.append((places[first], places[-1]))  # a symmetric region's blocks serve their columns too
        sums = self._plan.empty((total_rows(places), table.params.pitch), table.compute)
        for_rows = self._products if table.dtype == table.compute else self._buffer(table.dtype)
        dlogits = (for_rows, self._buffer(table.dtype) if table.any_descales else for_rows)
        written: set[int] = set()
        # Last block first, since a forward pass in the same call still holds that one.
        for cut, target in reversed(list(zip(self._cuts, targets, strict=True))):
            for block in reversed(cut):
                self._backward_block(block, staged, dlogits, target, sums, written)
        yield wanted, sums, places

    def _backward_block(
        self,
        block: Region,
        staged: Staged,
        dlogits: Sequence[View],
        targets: Sequence[Sums],
        sums: View,
        written: set[int],
    ) -> None:
        plan, table, directions = self._plan, self.table, block.directions()
        parts = [
            intersection(each.own, target.rows) for each, target in zip(directions, targets, strict=False)
        ]
        if not any(parts):
            return
        self._multiply(block, staged)
        self._held = None  # the dlogits may overwrite the products
        across = ceil_div(len(block.columns), _THREAD_COLUMNS * WARP)
        variant = (table.dtype, block.mutual, table.has_ids, table.any_descales)
        launch = Launch(
            table.epilogue_kernel("blocks.cu", "block_backward", *variant, forward=False, assumes=_ASSUMES),
            across * ceil_div(len(block.rows), _THREAD_ROWS * _THREADS // WARP),
            _THREADS,
            params.pack(
                table=table.params,
                own=block.rows,
                other=block.columns,
                pitch=_pitch(block),
                blocks_across=across,
            ),
        )
        outputs = [
            x if part or not table.any_descales else None
            for x, part in zip(dlogits, [*parts, None], strict=False)
        ]
        plan.launch(launch, self._products, staged.stats, staged.ids, *outputs)

        matrices = _view(block, dlogits[0]), _view(block, dlogits[1]).mT
        for direction, part, target, matrix in zip(directions, parts, targets, matrices, strict=False):
            if part:
                rows = _shifted(part, target.start - target.rows.start)
                own = matrix[_shifted(part, -direction.own.start)]
                record_gemm(
                    plan, own, staged.rows[direction.other], sums[rows], beta=float(rows.start in written)
                )
                written.add(rows.start)

    def _buffer(self, dtype: DType) -> View:
        return self._plan.empty((self._items,), dtype)

    def _multiply(self, block: Region, staged: Staged) -> None:
        if self._held != block:
            rows = staged.rows
            record_gemm(self._plan, rows[block.rows], rows[block.columns].mT, _view(block, self._products))
            self._held = block


def _cut(region: Region, table: Table) -> Iterator[Region]:
    """Blocks that are as square as the region allows, since thin ones slow cuBLAS down."""
    rows, columns, mutual = region
    items = TUNING.pairs_block_bytes // table.compute.itemsize
    height = max(math.isqrt(items), items // _pitch(region))
    for part in (row_parts := _parts(rows, height)):
        if region.symmetric:  # only its upper blocks are made
            yield from (Region(part, other, True) for other in row_parts if other.start >= part.start)
        else:
            yield from (Region(part, other, mutual) for other in _parts(columns, items // len(row_parts[0])))


def _parts(rows: range, most: int) -> list[range]:
    count = ceil_div(len(rows), max(most // _ALIGNMENT, 1) * _ALIGNMENT)
    size = round_up(ceil_div(len(rows), count), _ALIGNMENT)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _splits(block: Region, device: Hardware) -> int:
    """Into how many parts each row's logits are cut, so that few rows still fill the device."""
    blocks = ceil_div(len(block.rows) * _ALONG_ROWS.size, _THREADS)
    if block.mutual and not block.symmetric:
        blocks = ceil_div(len(block.columns) * _DOWN_COLUMNS.size, _THREADS)
    filling = device.multiprocessors * TUNING.blocks_per_multiprocessor // blocks
    return max(min(filling, len(block.columns) // TUNING.pairs_min_split_columns), 1)


def _pitch(block: Region) -> int:
    return round_up(len(block.columns), _ALIGNMENT)


def _shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


def _view(block: Region, buffer: View) -> View:
    itemsize = buffer.dtype.itemsize
    return buffer.strided((len(block.rows), len(block.columns)), (_pitch(block) * itemsize, itemsize))
