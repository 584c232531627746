"""A guide's products, as one bit for each pair of a block (kernels_cu/pairs/guide.cuh)."""

import numpy as np

from ..._runtime import params
from ..._runtime.launch import Kernel, Launch, template
from ..._runtime.layout import ceil_div
from ..._runtime.plan import Plan, View
from ..._runtime.splitting import parts
from ..._runtime.tuning import TUNING
from ..matmul import Consumer, Kind, Matmul, Pass, fuses
from ..matmul.product import BLOCK_ALIGNMENT
from .cuts import pitch_of
from .problem import Gradients, Problem
from .steps import Steps
from .table import Region, Staged, arrange

_MARK_COLUMNS = 64
_HIDE_THREADS = 256
_STRIPS_IN_A_BLOCK = 4  # on cuBLAS, so that the guide's products add little to the loss's own
_FILES = ("pairs/guide.cuh",)
_ASSUMES = (f"kMarkColumns == {_MARK_COLUMNS} && kHideThreads == {_HIDE_THREADS}",)


def stage_guide(plan: Plan, problem: Problem, state: View) -> Staged:
    """The guide's own table, with the anchors' limits. Its rows have the same places as the loss's."""
    problem = problem._replace(inputs=problem.guides, guides=(), ids=(), scalars=[1.0], normalize=True)
    table = arrange(problem, plan.hardware, parameter_grads=False)
    steps = Steps(plan, problem, table, state, Gradients(None, (), (), later=False))
    steps.stage(table.windows[0], forward=True)
    steps.find_limits()
    return steps.staged


class Marks:
    """The pairs that the guide leaves out, for one block at a time.

    Both passes of the loss have the same blocks. So they mark them by the same launches, and make one choice
    even where rounding decides it.
    """

    def __init__(self, plan: Plan, guide: Staged, block: Region) -> None:
        """No later block is larger than `block`."""
        self._plan = plan
        self._guide = guide
        table = guide.table
        self._strip_rows = len(block.rows)
        if not fuses(table.dtype, table.width, plan.hardware):
            row_bytes = pitch_of(block) * table.compute.itemsize
            rows = TUNING.pairs_block_bytes // (_STRIPS_IN_A_BLOCK * row_bytes)
            self._strip_rows = max(rows // BLOCK_ALIGNMENT, 1) * BLOCK_ALIGNMENT
        sizes = min(self._strip_rows, len(block.rows)), len(block.columns), table.width
        self._matmul = Matmul(plan, "guide", Pass(Kind.FORWARD, *sizes, table.dtype, table.compute.itemsize))
        step = max(self._matmul.config.columns, _MARK_COLUMNS)
        self._matmul.split(most=len(block.columns), overhead=TUNING.pairs_wide_split_cost_in_tiles, step=step)
        self._words = plan.empty((_words_of(block),), np.dtype(np.uint16))
        self._held: Region | None = None

    def of(self, block: Region) -> View:
        if self._held == block:
            return self._words
        self._held = block
        guide = self._guide
        consumer = Consumer(_FILES, "MarkPairs", (), _ASSUMES)
        columns = guide.rows(block.columns)
        for own in self._plan.loop(parts(block.rows, self._strip_rows)):
            fields = {
                "table": guide.table.params,
                "own": own,
                "other": block.columns,
                "block_rows": block.rows,
            }
            self._matmul.record(consumer, guide.rows(own), columns, fields, (guide.stats, self._words))
        return self._words

    def hide(self, block: Region, stats: View, products: View) -> None:
        """Masks the block's marked pairs among the loss's products."""
        words = self.of(block)
        kernel = Kernel(_FILES, template("hide_marked", products.dtype), products.dtype, assumes=_ASSUMES)
        packed = params.pack(rows=len(block.rows), columns=len(block.columns), pitch=pitch_of(block))
        launch = Launch(kernel, ceil_div(_words_of(block), _HIDE_THREADS), _HIDE_THREADS, packed)
        self._plan.launch(launch, words, stats, products)


def _words_of(block: Region) -> int:
    return 4 * len(block.rows) * ceil_div(len(block.columns), _MARK_COLUMNS)
