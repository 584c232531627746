"""The two ways from one block's rows to its Partials and its dlogits: on the K loop, or after a GEMM."""

from collections.abc import Sequence
from typing import Any

from ..._runtime import params
from ..._runtime.blas import record_gemm
from ..._runtime.dtypes import DType
from ..._runtime.launch import Launch
from ..._runtime.layout import WARP, ceil_div
from ..._runtime.plan import Plan, View
from ..._runtime.tuning import TUNING
from ..matmul import Config
from .consumers import LossPass, Splits
from .cuts import Cut, pitch_of
from .guide import Marks
from .table import Direction, Region, Staged

_SQUARE = 128
_KEPT_COLUMNS = 64
_WEIGH_THREADS = 256
_WEIGH_ROWS = 64
_WEIGH_COLUMNS = 256


class BlockLogits:
    """Serves the blocks of some cuts, one at a time, in one buffer."""

    def __init__(self, plan: Plan, staged: Staged, cuts: Sequence[Cut], marks: Marks | None) -> None:
        self._plan = plan
        self._staged = staged
        self._table = staged.table
        self._cuts = cuts
        self._marks = marks
        self._passes: dict[tuple[range, bool], LossPass] = {}
        self._dlogits = self._buffer(self._table.dtype)

    def splits(self, region: Region, block: Region) -> tuple[int, int]:
        """How many Partials `absorb` leaves for each of the block's rows, and for each of its columns."""
        raise NotImplementedError

    def absorb(self, region: Region, block: Region, partials: View, places: Sequence[Splits]) -> None:
        """Leaves the Partials of the block's rows, and of its columns if they have a place too."""
        raise NotImplementedError

    def dlogits(self, region: Region, block: Region) -> View:
        raise NotImplementedError

    def _buffer(self, dtype: DType) -> View:
        items = max((len(each.largest.rows) * pitch_of(each.largest) for each in self._cuts), default=0)
        return self._plan.empty((items,), dtype)

    def _pass(self, region: Region, *, forward: bool) -> LossPass:
        """The windows of a region share it."""
        if (region.rows, forward) not in self._passes:
            cut = next(each for each in self._cuts if each.region.rows == region.rows)
            # A symmetric block's columns are its rows, whose Partials are found anyway.
            both = region.mutual and not (forward and region.symmetric and cut.is_one_block)
            largest = Direction(cut.largest.rows, cut.largest.columns, True, both)
            matmul = self._passes[region.rows, forward] = LossPass(
                self._plan, self._staged, largest, forward=forward
            )
            matmul.split(most=len(largest.other), overhead=TUNING.pairs_wide_split_cost_in_tiles)
        return self._passes[region.rows, forward]

    def _make_dlogits(
        self, region: Region, block: Region, *, scores: View | None = None, marks: View | None = None
    ) -> View:
        table = self._table
        self._pass(region, forward=False).launch(
            "LossDlogits",
            (table.dtype, block.mutual, not table.any_row_scales),
            block.directions()[0],
            [self._dlogits],
            pitch=pitch_of(block),
            scores=scores,
            marks=marks,
        )
        return _matrix(block, self._dlogits)

    def _block_fields(self, block: Region) -> dict[str, Any]:
        return {
            "table": self._table.params,
            "rows": block.rows,
            "columns": block.columns,
            "pitch": pitch_of(block),
        }


class FusedLogits(BlockLogits):
    """No logit reaches memory. With `keeps`, each block's dlogits must follow its `absorb` at once."""

    def __init__(
        self, plan: Plan, staged: Staged, cuts: Sequence[Cut], marks: Marks | None, keeps: bool
    ) -> None:
        super().__init__(plan, staged, cuts, marks)
        self._keeps = keeps
        blocks = [each.largest for each in cuts]
        slices = max((len(x.rows) * ceil_div(len(x.columns), _KEPT_COLUMNS) for x in blocks), default=0)
        self._exponents = plan.empty((slices, 4), self._table.compute)

    def splits(self, region: Region, block: Region) -> tuple[int, int]:
        config = self._pass(region, forward=True).config
        return config.splits, ceil_div(len(block.rows), config.rows)

    def absorb(self, region: Region, block: Region, partials: View, places: Sequence[Splits]) -> None:
        self._pass(region, forward=True).launch(
            "LossForward",
            (len(places) > 1, self._table.dtype if self._keeps else None),
            block.directions()[0],
            (partials, self._dlogits, self._exponents) if self._keeps else (partials, None, None),
            of_rows=places[0],
            of_columns=places[-1],
            pitch=pitch_of(block),
            marks=self._marks.of(block) if self._marks else None,
        )

    def dlogits(self, region: Region, block: Region) -> View:
        if not self._keeps:
            return self._make_dlogits(region, block, marks=self._marks.of(block) if self._marks else None)
        table = self._table
        assumes = (
            f"kKeptColumns == {_KEPT_COLUMNS} && kWeighThreads == {_WEIGH_THREADS}",
            f"kWeighRows == {_WEIGH_ROWS} && kWeighColumns == {_WEIGH_COLUMNS}",
        )
        kernel = table.epilogue_kernel("kept.cuh", "weigh_kept", table.dtype, forward=False, assumes=assumes)
        packed = params.pack(**self._block_fields(block), scaled=not table.any_row_scales)
        grid = ceil_div(len(block.rows), _WEIGH_ROWS) * ceil_div(len(block.columns), _WEIGH_COLUMNS)
        launch = Launch(kernel, grid, _WEIGH_THREADS, packed)
        self._plan.launch(
            launch, self._staged.stats, self._exponents, self._dlogits, *table.parameters.values()
        )
        self._plan.configs["backward"] = "cuBLAS, on the exponentials that the forward pass kept"
        return _matrix(block, self._dlogits)


class CublasLogits(BlockLogits):
    """A GEMM writes a block's products, and they serve both passes for as long as they are in the buffer."""

    def __init__(self, plan: Plan, staged: Staged, cuts: Sequence[Cut], marks: Marks | None) -> None:
        super().__init__(plan, staged, cuts, marks)
        table = self._table
        self._products = self._dlogits if table.dtype == table.compute else self._buffer(table.compute)
        self._held: Region | None = None  # the block whose products are in that buffer

    def splits(self, region: Region, block: Region) -> tuple[int, int]:
        return ceil_div(len(block.columns), _SQUARE), ceil_div(len(block.rows), _SQUARE)

    def absorb(self, region: Region, block: Region, partials: View, places: Sequence[Splits]) -> None:
        table = self._table
        staged = self._staged
        products = self._multiply(block)
        kernel = table.epilogue_kernel(
            "blocks.cu",
            "block_forward",
            table.mask_type,
            len(places) > 1,
            forward=True,
            assumes=[f"kSquare == {_SQUARE}"],
        )
        packed = params.pack(**self._block_fields(block), of_rows=places[0], of_columns=places[-1])
        launch = Launch(kernel, self.splits(region, block), _SQUARE, packed)
        self._plan.launch(launch, products, staged.stats, staged.ids, partials, *table.parameters.values())
        config = Config(
            "cublas", _SQUARE // WARP, _SQUARE, _SQUARE, stages=1, splits=self.splits(region, block)[0]
        )
        self._plan.configs.setdefault(f"forward of rows {region.rows.start}:{region.rows.stop}", config)

    def dlogits(self, region: Region, block: Region) -> View:
        products = self._multiply(block)
        self._held = None  # the dlogits may overwrite the products
        return self._make_dlogits(region, block, scores=products)

    def _multiply(self, block: Region) -> View:
        products = _matrix(block, self._products)
        if self._held != block:
            rows, columns = map(self._staged.rows, (block.rows, block.columns))
            record_gemm(self._plan, rows, columns.mT, products)
            if self._marks:
                self._marks.hide(block, self._staged.stats, products)
            self._held = block
        return products


def _matrix(block: Region, buffer: View) -> View:
    itemsize = buffer.dtype.itemsize
    return buffer.strided((len(block.rows), len(block.columns)), (pitch_of(block) * itemsize, itemsize))
