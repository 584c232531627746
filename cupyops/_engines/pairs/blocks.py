"""The cuBLAS path: the products of the rows in blocks of bounded size, and a fused kernel over each block."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..._runtime import params
from ..._runtime.blas import record_gemm
from ..._runtime.dtypes import FLOAT16, DType
from ..._runtime.launch import Kernel, Launch
from ..._runtime.layout import WARP, Team, ceil_div, ceil_log2, round_up
from ..._runtime.plan import Plan, View
from ..._runtime.splitting import parts
from ..._runtime.tuning import TUNING
from .table import (
    ALIGNMENT,
    MAX_SUMS,
    Partials,
    Region,
    Staged,
    Sums,
    Table,
    intersection,
    shifted,
    total_rows,
)

_SQUARE, _THREADS = 128, 256
_ASSUMES = (f"kSquare == {_SQUARE}", f"kBlockThreads == {_THREADS}")
_NO_SPLITS = {"start": 0, "stride": 0}


class Blocks:
    def __init__(self, plan: Plan, staged: Staged) -> None:
        self._plan, self._staged, self._table = plan, staged, (table := staged.table)
        self.sums_have_descale = not table.any_descales
        self._cuts = {
            region: list(_cut(region, table))
            for window in table.windows
            for region in table.regions_in(window)
        }
        blocks = [block for cut in self._cuts.values() for block in cut]
        # Whether each block's dlogits can follow its logits at once, which saves making those again.
        self.one_sweep = (
            len(blocks) > 1
            and not (table.streamed or table.params.interleaved)
            and all(
                not each.mutual and (table.epilogue.separable or self._is_whole(each)) for each in self._cuts
            )
        )

        items = max((len(block.rows) * _pitch(block) for block in blocks), default=0)
        self._products = plan.empty((items,), table.compute)
        self._held: Region | None = None  # the block whose products are in that buffer
        for_rows = self._products if table.dtype == table.compute else plan.empty((items,), table.dtype)
        self._dlogits = for_rows, plan.empty((items,), table.dtype) if table.any_descales else for_rows

        most = max(
            (sum(count * splits for count, splits in _split_sizes(block)) for block in blocks), default=0
        )
        self._partials = self._new_partials(most)  # of one block
        self._totals = {region.rows: self._new_partials(len(region.with_terms)) for region in table.regions}
        self._started: set[int] = set()  # the first of each run of rows that has a total
        self._sums: View | None = None
        self._summed: set[tuple[int, int]] = set()  # likewise of each run that has sums, and their start

    def forward(self, window: range) -> Iterator[Partials]:
        """Absorbs the window's logits, and yields the rows that have no more."""
        for region in self._table.regions_in(window):
            whole = self._is_whole(region)
            for block in self._cuts[region]:
                partials = self._absorb(region, block)
                if whole:
                    yield partials
            if not whole and window == self._table.windows[-1]:
                yield Partials(region.with_terms, 1, self._totals[region.rows])

    def _is_whole(self, region: Region) -> bool:
        """Whether each block has all the logits of those of its rows and columns that have terms."""
        first = self._cuts[region][0]
        return not self._table.streamed and (
            first == region if region.mutual else first.columns == region.columns
        )

    def _absorb(self, region: Region, block: Region) -> Partials:
        """Gives all that is known so far of the block's rows."""
        plan, table, staged, whole = self._plan, self._table, self._staged, self._is_whole(region)
        self._multiply(block)
        (rows, splits), *columns = sizes = _split_sizes(block)
        if whole:  # in one array; a mutual block is square, so both directions have the same splits
            places = [{"start": start, "stride": len(block.with_terms)} for start in (0, rows)]
        else:
            places = [{"start": 0, "stride": rows}, {"start": rows * splits, "stride": len(block.columns)}]
        kernel = self._kernel("block_forward", table.mask_type, bool(columns), forward=True)
        launch = Launch(kernel, _grid(block), _SQUARE, self._params(block, *places))
        plan.launch(launch, self._products, staged.stats, staged.ids, self._partials, *table.parameters)
        if whole:
            return Partials(block.with_terms, splits, self._partials)

        first, totals, directions = region.rows.start, self._totals[region.rows], []
        for own, (count, splits), source in zip((block.rows, block.columns), sizes, places, strict=False):
            fresh = own.start not in self._started
            self._started.add(own.start)
            sized = {"source": source, "splits": splits, "count": count}
            directions.append(sized | {"target": own.start - first, "fresh": fresh})
        team = Team(ceil_log2(min(ceil_div(max(splits for _, splits in sizes), 4), WARP)))
        grid = ceil_div(max(count for count, _ in sizes) * team.size, _THREADS), len(directions)
        kernel = self._kernel("merge_block", forward=True, with_parameters=False)
        packed = params.pack(team=team, directions=[directions[0], directions[-1]])
        plan.launch(Launch(kernel, grid, _THREADS, packed), self._partials, totals)
        return Partials(block.rows, 1, totals[shifted(block.rows, -first)])

    def backward(
        self, window: range, wanted: Sequence[int], between: Callable[[Partials], None] | None = None
    ) -> Iterator[tuple[Sequence[int], View, list[Sums]]]:
        """Sums dlogits times rows for the inputs `wanted`, and yields them with their sums.

        Given `between`, it is the forward pass too, and calls that for the coefficients of a block's rows.
        """
        table = self._table
        places: list[Sums] = []
        work = []
        for region in table.regions_in(window):
            first = len(places)
            for direction in region.directions():
                places.append(Sums(table.needed(direction.own, wanted), 1, total_rows(places)))
            targets = places[first], places[-1]  # a symmetric region's blocks serve their columns too
            work += [(region, block, targets) for block in self._cuts[region]]
        # The first window is the largest.
        self._sums = sums = self._sums or self._plan.empty(
            (total_rows(places), table.params.pitch), table.compute
        )

        written: dict[Sums, int] = {}  # how many rows of each
        # Else last block first, since a forward pass in the same call still holds that one.
        for region, block, targets in work if self.one_sweep else reversed(work):
            if between:
                between(self._absorb(region, block))
                if written and table.dtype == FLOAT16:
                    self._rescale(sums, written)
            self._add_block(block, targets, sums, written)
        yield wanted, sums, places

    def _add_block(
        self, block: Region, targets: Sequence[Sums], sums: View, written: dict[Sums, int]
    ) -> None:
        plan, table, staged, directions = self._plan, self._table, self._staged, block.directions()
        wanted = [
            intersection(each.own, target.rows) for each, target in zip(directions, targets, strict=False)
        ]
        if not any(wanted):
            return
        self._multiply(block)
        self._held = None  # the dlogits may overwrite the products
        variant = (table.mask_type, table.dtype, block.mutual, table.any_descales)
        kernel = self._kernel("block_backward", *variant, forward=False)
        launch = Launch(kernel, _grid(block), _THREADS, self._params(block, _NO_SPLITS, _NO_SPLITS))
        outputs = [
            x if part or not table.any_descales else None
            for x, part in zip(self._dlogits, [*wanted, None], strict=False)
        ]
        plan.launch(launch, self._products, staged.stats, staged.ids, *outputs, *table.parameters)

        matrices = _view(block, self._dlogits[0]), _view(block, self._dlogits[1]).mT
        for direction, part, target, matrix in zip(directions, wanted, targets, matrices, strict=False):
            if part:
                own = matrix[shifted(part, -direction.own.start)]
                out = sums[shifted(part, target.start - target.rows.start)]
                adds = (part.start, target.start) in self._summed
                record_gemm(plan, own, staged.rows(direction.other), out, beta=float(adds))
                self._summed.add((part.start, target.start))
                written[target] = max(written.get(target, 0), part.stop - target.rows.start)

    def _rescale(self, sums: View, written: dict[Sums, int]) -> None:
        pitch = self._table.params.pitch
        spans = [range(place.start * pitch, (place.start + rows) * pitch) for place, rows in written.items()]
        kernel = self._table.kernel("blocks.cu", "rescale_sums", self._table.compute, assumes=_ASSUMES)
        packed = params.pack(written=spans + [range(0)] * (MAX_SUMS - len(spans)))
        grid = self._plan.hardware.multiprocessors, len(spans)
        self._plan.launch(Launch(kernel, grid, _THREADS, packed), self._staged.stats, sums)

    def _multiply(self, block: Region) -> None:
        if self._held != block:
            rows, columns = map(self._staged.rows, block[:2])
            record_gemm(self._plan, rows, columns.mT, _view(block, self._products))
            self._held = block

    def _new_partials(self, count: int) -> View:
        return self._plan.empty((count, self._table.epilogue.partial), self._table.compute)

    def _kernel(self, name: str, *arguments: str | bool | DType, **options: bool) -> Kernel:
        return self._table.epilogue_kernel("blocks.cu", name, *arguments, assumes=_ASSUMES, **options)

    def _params(self, block: Region, of_rows: Any, of_columns: Any) -> Any:
        rows, columns, _ = block
        return params.pack(
            table=self._table.params,
            rows=rows,
            columns=columns,
            pitch=_pitch(block),
            of_rows=of_rows,
            of_columns=of_columns,
        )


def _cut(region: Region, table: Table) -> Iterator[Region]:
    """Blocks of whole rows where that saves a GEMM. Else near squares, since thin ones slow cuBLAS down."""
    rows, columns, mutual = region
    items = TUNING.pairs_block_bytes // table.compute.itemsize
    # Totals and sums carry over by runs of rows, so a short last window must cut the rows as the first does.
    widest = len(table.windows[0] if table.streamed else columns)
    height = items // round_up(widest, ALIGNMENT)
    if mutual or table.epilogue.separable or widest > TUNING.pairs_max_whole_row:
        height = max(height, math.isqrt(items))
    row_parts = parts(rows, height, ALIGNMENT)
    for part in row_parts:
        if region.symmetric:  # only its upper blocks are made
            yield from (Region(part, other, True) for other in row_parts if other.start >= part.start)
        else:
            others = parts(columns, items // len(row_parts[0]), ALIGNMENT)
            yield from (Region(part, other, mutual) for other in others)


def _grid(block: Region) -> tuple[int, int]:
    return ceil_div(len(block.columns), _SQUARE), ceil_div(len(block.rows), _SQUARE)


def _split_sizes(block: Region) -> list[tuple[int, int]]:
    """For its rows, and its columns if they have other terms: how many there are, and the splits of each."""
    across, down = _grid(block)
    both = [(len(block.rows), across), (len(block.columns), down)]
    return both if block.mutual and not block.symmetric else both[:1]


def _pitch(block: Region) -> int:
    return round_up(len(block.columns), ALIGNMENT)


def _view(block: Region, buffer: View) -> View:
    itemsize = buffer.dtype.itemsize
    return buffer.strided((len(block.rows), len(block.columns)), (_pitch(block) * itemsize, itemsize))
