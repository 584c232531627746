"""What the sweeps write to, and the merge of its lists (kernels_cu/search/merge.cu)."""

from typing import NamedTuple

from ..._runtime import params
from ..._runtime.launch import Kernel, Launch, template
from ..._runtime.layout import WARP, ceil_div
from ..._runtime.plan import Plan, View
from ..._runtime.tuning import TUNING
from .problem import ListShape

_MERGE_THREADS = 128


class Target(NamedTuple):
    """The selector's two arrays and a filter's, each with the queries along its first axis."""

    states: View
    output: View | None = None
    bounds: View | None = None
    excluded: View | None = None

    def part(self, queries: range) -> "Target":
        return Target(self.states[queries], *(x and x[queries] for x in self[1:]))

    def merge_groups(self, plan: Plan, lists: ListShape, queries: int) -> int:
        """The first of two levels, if a warp would have too many lists. Gives the step between those left."""
        splits = self.states.shape[1]
        groups = ceil_div(splits, TUNING.search_merged_lists)
        if groups == 1:
            return 1
        group = ceil_div(splits, groups)
        self._merge(plan, lists, queries, group=group, filled=group, step=1)
        return group

    def share_thresholds(self, plan: Plan, lists: ListShape, queries: int, filled: int = 0) -> None:
        """Merges all of a query's lists into one. If only the first few are `filled`, it reads just those."""
        splits = self.states.shape[1]
        step = 1 if filled else self.merge_groups(plan, lists, queries)
        self._merge(plan, lists, queries, group=splits, filled=filled or splits, step=step)

    def _merge(
        self, plan: Plan, lists: ListShape, queries: int, *, group: int, filled: int, step: int
    ) -> None:
        splits = self.states.shape[1]
        compute = self.states.dtype
        assumes = (f"kMergeThreads == {_MERGE_THREADS}",)
        kernel = Kernel(("search/merge.cu",), template("merge_lists", compute), compute, assumes=assumes)
        packed = params.pack(
            lists=lists, queries=queries, splits=splits, group=group, filled=filled, step=step
        )
        grid = ceil_div(queries * WARP, _MERGE_THREADS), ceil_div(splits, group)
        plan.launch(Launch(kernel, grid, _MERGE_THREADS, packed), self.states, self.output)
