"""Wide rows, and all rows on cuBLAS: the logits in blocks, whose dlogits cuBLAS multiplies by the rows."""

from collections.abc import Callable, Iterator, Sequence

from ..._runtime import params
from ..._runtime.blas import record_gemm
from ..._runtime.dtypes import FLOAT16
from ..._runtime.launch import Hardware, Launch
from ..._runtime.layout import WARP, ceil_div
from ..._runtime.plan import Plan, View
from ..matmul import fuses
from .consumers import Splits
from .cuts import Cut, cut
from .guide import Marks
from .logits import BlockLogits, CublasLogits, FusedLogits
from .merge import BLOCK_FACTS, BLOCK_THREADS, LEVEL_UNIT, Merge, record_merges
from .table import Partials, Region, Staged, Sums, Table, intersection, shifted, total_rows

_MAX_RESCALED = 4  # two regions, each in two directions


def _cuts(table: Table, window: range, card: Hardware) -> list[Cut]:
    in_memory = table.dtype if fuses(table.dtype, table.loop_width, card) else table.compute
    return [cut(region, table, in_memory.itemsize) for region in table.regions_in(window)]


def allows_one_sweep(table: Table, card: Hardware) -> bool:
    """Whether each block's dlogits can follow its logits at once, which saves making those again."""
    cuts = _cuts(table, table.windows[0], card)
    if table.streamed or table.params.interleaved or not cuts:
        return False
    if any(each.region.mutual or not (each.whole or table.epilogue.separable) for each in cuts):
        return False
    if fuses(table.dtype, table.loop_width, card):
        return table.epilogue.keeps
    return len(cuts) > 1 or not cuts[0].is_one_block  # a lone block's products stay in their buffer anyway


class Blocks:
    def __init__(
        self, plan: Plan, staged: Staged, guide: Staged | None, *, one_sweep: bool, keeps: bool
    ) -> None:
        """With `keeps`, the fused forward pass stores its exponentials."""
        self._plan = plan
        self._staged = staged
        self._table = table = staged.table
        self._backwards = not one_sweep  # so that a forward pass in the same call still holds the first block
        self.sums_have_row_scale = not table.any_row_scales
        # All windows but the last are alike.
        cuts = [each for i in (0, -1) for each in _cuts(table, table.windows[i], plan.hardware)]
        marks = Marks(plan, guide, cuts[0].largest) if guide and cuts else None
        self._logits: BlockLogits = (
            FusedLogits(plan, staged, cuts, marks, keeps)
            if fuses(table.dtype, table.loop_width, plan.hardware)
            else CublasLogits(plan, staged, cuts, marks)
        )
        self._largest_cuts = cuts
        self._partials: View | None = None  # of one block
        self._totals = {region.rows: self._new_partials(len(region.with_terms)) for region in table.regions}
        self._sums: View | None = None
        self._leveled: View | None = None

    def forward(self, window: range) -> Iterator[Partials]:
        """Absorbs the window's logits, and yields the rows that have no more."""
        for each in _cuts(self._table, window, self._plan.hardware):
            for block in each.blocks(self._plan):
                known = self._absorb(each, block)
                if each.whole:
                    yield from known
            if not each.whole and window == self._table.windows[-1]:
                yield Partials(each.region.with_terms, 1, self._totals[each.region.rows])

    def _absorb(self, of: Cut, block: Region) -> list[Partials]:
        """Gives all that is known so far of the block's rows, and of its columns if that is all of them."""
        if self._partials is None:
            self._partials = self._new_partials(max(map(self._partials_of_a_block, self._largest_cuts)))
        partials = self._partials
        rows, columns, _ = block
        row_splits, column_splits = self._logits.splits(of.region, block)
        places = [Splits(0, len(rows))]
        found = [Partials(rows, row_splits, partials)]
        if block.mutual and not block.symmetric:
            start = len(rows) * row_splits
            places.append(Splits(start, len(columns)))
            found.append(Partials(columns, column_splits, partials[range(start, partials.shape[0])]))
            if of.whole and row_splits == column_splits:  # one launch can then make all the terms
                places = [Splits(first, len(block.with_terms)) for first in (0, len(rows))]
                found = [Partials(block.with_terms, row_splits, partials)]
        self._logits.absorb(of.region, block, partials, places)
        return found if of.whole else [self._merge(of.region, block, found, places)]

    def _partials_of_a_block(self, of: Cut) -> int:
        block = of.largest
        row_splits, column_splits = self._logits.splits(of.region, block)
        return len(block.rows) * row_splits + block.mutual * len(block.columns) * column_splits

    def _merge(
        self, region: Region, block: Region, found: Sequence[Partials], places: Sequence[Splits]
    ) -> Partials:
        """Adds a block's Partials to the totals of its rows and columns, and gives those of its rows."""
        table = self._table
        totals = self._totals[region.rows]
        first_column = table.windows[0].start if table.streamed else region.columns.start
        are_first = block.columns.start == first_column, block.rows.start == region.rows.start
        merges = [
            Merge(place, splits, len(rows), rows.start - region.rows.start, fresh)
            for (rows, splits, _), place, fresh in zip(found, places, are_first, strict=False)
        ]
        record_merges(self._plan, table, merges, self._partials, totals)
        return Partials(block.rows, 1, totals[shifted(block.rows, -region.rows.start)])

    def backward(
        self, window: range, wanted: Sequence[int], between: Callable[[Partials], None] | None = None
    ) -> Iterator[tuple[Sequence[int], View, list[Sums]]]:
        """Sums dlogits times rows for the inputs `wanted`, and yields them with their sums.

        Given `between`, it is the forward pass too, and calls that for the coefficients of a block's rows.
        """
        plan = self._plan
        table = self._table
        places: list[Sums] = []
        work = []
        for each in _cuts(table, window, plan.hardware):
            earlier = list(places)
            for direction in each.region.directions():
                places.append(Sums(table.needed(direction.own, wanted), 1, total_rows(places)))
            targets = places[len(earlier)], places[-1]  # a symmetric region's blocks serve their columns too
            work.append((each, targets, earlier))
        # The first window is the largest.
        self._sums = sums = self._sums or plan.empty((total_rows(places), table.params.pitch), table.compute)

        for each, targets, earlier in reversed(work) if self._backwards else work:
            # The first and the last block that is wanted stand apart: one of them levels the rows.
            edges = [row for target in targets if target.rows for row in (target.rows[0], target.rows[-1])]
            for block in each.blocks(plan, backwards=self._backwards, edges=edges):
                if between:
                    between(*self._absorb(each, block))
                    if table.dtype == FLOAT16:
                        self._rescale(sums, [*earlier, *_summed_before(each.region, block, targets)])
                self._add_block(each.region, block, targets, sums, window == table.windows[0])
        yield wanted, sums, places

    def _add_block(
        self, region: Region, block: Region, targets: Sequence[Sums], sums: View, first_window: bool
    ) -> None:
        directions = block.directions()
        wanted = [
            intersection(each.own, target.rows) for each, target in zip(directions, targets, strict=False)
        ]
        if not any(wanted):
            return
        dlogits = self._logits.dlogits(region, block)

        def leads(part: range, whole: range) -> bool:
            return part.stop == whole.stop if self._backwards else part.start == whole.start

        # A row's sums start with the first block that has it. The windows share the rows, but no column.
        fresh = first_window and leads(block.columns, region.columns), leads(block.rows, region.rows)
        for direction, part, target, matrix, starts in zip(
            directions, wanted, targets, (dlogits, dlogits.mT), fresh, strict=False
        ):
            if part:
                own = matrix[shifted(part, -direction.own.start)]
                out = sums[shifted(part, target.start - target.rows.start)]
                others, alpha = self._summands(direction.other)
                record_gemm(self._plan, own, others, out, alpha=alpha, beta=float(not starts))

    def _summands(self, rows: range) -> tuple[View, float]:
        """The rows by which dlogits are multiplied, and the factor that those lack."""
        table = self._table
        staged = self._staged
        if not table.any_row_scales:
            return staged.rows(rows), 1.0
        if self._leveled is None:
            self._leveled = self._plan.empty(staged.memory.shape, table.dtype)
            kernel = table.kernel("blocks.cu", "level_rows", table.dtype, assumes=BLOCK_FACTS)
            blocks = ceil_div(table.params.rows * WARP, BLOCK_THREADS)
            launch = Launch(kernel, blocks, BLOCK_THREADS, params.pack(table=table.params))
            self._plan.launch(launch, staged.stats, staged.memory, self._leveled)
        return self._leveled[rows], 1 / LEVEL_UNIT

    def _rescale(self, sums: View, summed: Sequence[Sums]) -> None:
        pitch = self._table.params.pitch
        spans = [
            range(each.start * pitch, (each.start + len(each.rows)) * pitch) for each in summed if each.rows
        ]
        if spans:
            kernel = self._table.kernel("blocks.cu", "rescale_sums", self._table.compute, assumes=BLOCK_FACTS)
            packed = params.pack(written=spans + [range(0)] * (_MAX_RESCALED - len(spans)))
            grid = self._plan.hardware.multiprocessors, len(spans)
            self._plan.launch(Launch(kernel, grid, BLOCK_THREADS, packed), self._staged.stats, sums)

    def _new_partials(self, count: int) -> View:
        return self._plan.empty((count, self._table.epilogue.partial), self._table.compute)


def _summed_before(region: Region, block: Region, targets: Sequence[Sums]) -> list[Sums]:
    """The leading parts of the rows' and the columns' sums that the region's earlier blocks have written."""
    ends = (
        block.rows.start if block.columns.start == region.columns.start else block.rows.stop,
        block.columns.start if block.rows.start == region.rows.start else region.columns.stop,
    )
    return [
        each._replace(rows=intersection(each.rows, range(end)))
        for each, end in zip(targets, ends, strict=True)
    ]
