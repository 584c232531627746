"""Adds Partials to their rows' totals (`merge_block` in kernels_cu/pairs/blocks.cu)."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._runtime import params
from ..._runtime.launch import Launch
from ..._runtime.layout import WARP, Team, ceil_div, ceil_log2
from ..._runtime.plan import Plan, View
from .consumers import Splits
from .table import Partials, Table

BLOCK_THREADS = 256
LEVEL_UNIT = 2**14
BLOCK_FACTS = (f"kBlockThreads == {BLOCK_THREADS}", f"kLevelUnit == {LEVEL_UNIT}")


class Merge(NamedTuple):
    source: Splits
    splits: int
    count: int  # type: ignore[assignment]
    target: int
    fresh: bool


def record_merges(
    plan: Plan, table: Table, merges: Sequence[Merge], source: View | None, totals: View
) -> None:
    """Makes one or two merges in one launch."""
    if rows := max(each.count for each in merges):
        team = Team(ceil_log2(min(ceil_div(max(1, *(each.splits for each in merges)), 4), WARP)))
        kernel = table.epilogue_kernel(
            "blocks.cu", "merge_block", forward=True, assumes=BLOCK_FACTS, with_parameters=False
        )
        packed = params.pack(team=team, directions=[merges[0], merges[-1]])
        grid = ceil_div(rows * team.size, BLOCK_THREADS), len(merges)
        plan.launch(Launch(kernel, grid, BLOCK_THREADS, packed), source, totals)


def record_merge(plan: Plan, table: Table, partials: Partials, rows: range, totals: View) -> None:
    """Adds the Partials of `rows`, which are some of those that it has, to the same rows of `totals`."""
    source = Splits(rows.start - partials.rows.start, len(partials.rows))
    record_merges(
        plan, table, [Merge(source, partials.splits, len(rows), rows.start, False)], partials.memory, totals
    )


def new_partials(plan: Plan, table: Table, count: int) -> View:
    """Gives totals that have absorbed no logit yet."""
    totals = plan.empty((count, table.epilogue.partial), table.compute)
    record_merges(plan, table, [Merge(Splits(), 0, count, 0, True)], None, totals)
    return totals
