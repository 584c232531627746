"""The two ways to make scores: on tensor cores (kernels_cu/search/tiles.cu), or with cuBLAS (blocks.cu)."""

import math
from typing import Any, NamedTuple

from ..._runtime import params
from ..._runtime.blas import record_gemm
from ..._runtime.launch import Kernel, Launch, template
from ..._runtime.layout import WARP, ceil_div, round_up
from ..._runtime.plan import Plan, View
from ..._runtime.splitting import parts, quickest_splits
from ..._runtime.tuning import TUNING
from ..pairs import mma
from .problem import CORPUS_STEP, Problem, Selector
from .stage import Staged

_TILE_COLUMNS = 64
_BLOCK_WARPS, _BLOCK_ALIGNMENT = 8, 8


class Target(NamedTuple):
    """The selector's two arrays, each with the queries along its first axis."""

    states: View
    output: View | None = None

    def part(self, queries: range) -> "Target":
        return Target(self.states[queries], self.output and self.output[queries])


class Path:
    """Takes queries past windows of the corpus, in the same number of splits each time."""

    def __init__(self, plan: Plan, problem: Problem, selector: Selector) -> None:
        self._plan, self._problem, self._selector = plan, problem, selector
        self._splits = 0

    def prepare(self, queries: int, rows: int) -> int:
        """For sweeps of at most these sizes. Gives the number of splits."""
        raise NotImplementedError

    def sweep(self, queries: Staged, window: Staged, target: Target) -> None:
        raise NotImplementedError

    def _choose_splits(self, queries: int, rows: int, blocks: int, slots: int) -> int:
        """Those that end soonest, if `blocks` thread blocks take the queries and `slots` run at once."""
        selector, steps = self._selector, ceil_div(rows, CORPUS_STEP)
        affordable = TUNING.search_state_bytes // max(queries * selector.state_bytes, 1)
        most = min(slots, rows // selector.split_cost, affordable)
        overhead = selector.split_cost / CORPUS_STEP
        self._splits = quickest_splits(steps, blocks=blocks, slots=slots, most=most, overhead=overhead)
        return self._splits

    def _sweep(self, queries: Staged, window: Staged) -> tuple[dict[str, Any], int]:
        """A Sweep, and how many of its splits have rows. The first of a query's sweeps has rows for all."""
        rows = len(window.place)
        per_split = ceil_div(rows, CORPUS_STEP * self._splits) * CORPUS_STEP
        fields = {
            "queries": len(queries.place),
            "rows": rows,
            "first_query": queries.place.start,
            "first_row": window.place.start,
            "splits": self._splits,
            "per_split": per_split,
            "fresh": window.place.start == 0,
            "same_ids": self._selector.same_ids,
            "lists": self._selector.lists,
        }
        return fields, ceil_div(rows, per_split)

    def _kernel(self, file: str, name: str, *arguments: Any, assumes: tuple[str, ...]) -> Kernel:
        selector, shifted = self._selector, self._problem.metric == "euclidean"
        return Kernel(
            (f"search/{selector.header}", f"search/{file}"),
            template(name, selector.struct, shifted, *arguments),
            assumes=(f"kCorpusStep == {CORPUS_STEP}", *assumes),
        )


class Tiles(Path):
    def __init__(self, plan: Plan, problem: Problem, selector: Selector) -> None:
        super().__init__(plan, problem, selector)
        width = round_up(max(problem.width, 1), mma.WIDTH_STEP)
        # The largest shapes that do not spill, and that leave room for two blocks on a multiprocessor.
        slabs, columns = (selector.slabs, _TILE_COLUMNS) if width <= 128 else (1, _TILE_COLUMNS // 2)
        shape = mma.TileShape(slabs, columns)
        self._block_queries = shape.rows
        self._shared = shape.shared_bytes(width, 8 * columns + 8 * (columns if selector.has_ids else 2))
        variant = (problem.dtype, width, slabs, columns)
        loop = template("SweepLoop", selector.struct, *variant)
        assumes = (mma.ASSUMED_WARPS, f"sizeof({loop}::Memory) == {self._shared}")
        self._tile_kernel = self._kernel("tiles.cu", "sweep_tiles", *variant, assumes=assumes)

    def prepare(self, queries: int, rows: int) -> int:
        slots = mma.resident_blocks(self._plan.hardware, self._shared)
        blocks = ceil_div(queries, self._block_queries)
        return self._choose_splits(queries, rows, blocks, slots)

    def sweep(self, queries: Staged, window: Staged, target: Target) -> None:
        sweep, splits = self._sweep(queries, window)
        packed = params.pack(
            sweep=sweep,
            width=self._problem.width,
            query_stride=queries.rows.layout.strides(queries.rows.shape)[0],
            corpus_stride=window.rows.layout.strides(window.rows.shape)[0],
        )
        grid = (ceil_div(len(queries.place), self._block_queries), splits)
        launch = Launch(self._tile_kernel, grid, mma.THREADS, packed, self._shared)
        self._plan.launch(launch, *queries[1:], *window[1:], *target)


class Blocks(Path):
    def prepare(self, queries: int, rows: int) -> int:
        """Blocks are as square as the inputs allow, since thin ones slow cuBLAS down."""
        compute = self._problem.compute
        items = TUNING.search_block_bytes // compute.itemsize
        self._height = len(parts(range(queries), max(math.isqrt(items), items // rows))[0])
        self._length = len(parts(range(rows), items // self._height, CORPUS_STEP)[0])
        self._products = self._plan.empty((self._height, round_up(self._length, _BLOCK_ALIGNMENT)), compute)
        slots = self._plan.hardware.multiprocessors * TUNING.search_blocks_per_multiprocessor
        return self._choose_splits(queries, self._length, ceil_div(self._height, _BLOCK_WARPS), slots)

    def sweep(self, queries: Staged, window: Staged, target: Target) -> None:
        for rows in parts(range(len(window.place)), round_up(self._length, CORPUS_STEP), CORPUS_STEP):
            for some in parts(range(len(queries.place)), self._height):
                self._block(queries.part(some), window.part(rows), target.part(some))

    def _block(self, queries: Staged, block: Staged, target: Target) -> None:
        plan, buffer = self._plan, self._products
        products = buffer.strided((len(queries.place), len(block.place)), buffer.layout.byte_strides)
        record_gemm(plan, queries.rows, block.rows.mT, products)
        assumes = (f"kBlockSweepWarps == {_BLOCK_WARPS}",)
        kernel = self._kernel("blocks.cu", "sweep_block", self._problem.compute, assumes=assumes)
        sweep, splits = self._sweep(queries, block)
        grid = (ceil_div(len(queries.place), _BLOCK_WARPS), splits)
        launch = Launch(kernel, grid, _BLOCK_WARPS * WARP, params.pack(sweep=sweep, pitch=buffer.shape[1]))
        plan.launch(launch, products, queries.scales, queries.ids, block.scales, block.ids, *target)


def takes_tiles(plan: Plan, problem: Problem) -> bool:
    return max(problem.width, 1) <= mma.widest_tile(problem.dtype, plan.hardware)


def scores_per_turn(plan: Plan, problem: Problem) -> int:
    """The most scores of one query that a selector absorbs at once."""
    return _TILE_COLUMNS if takes_tiles(plan, problem) else CORPUS_STEP
