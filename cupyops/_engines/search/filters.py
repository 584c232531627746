"""The rows that a query may get, and the launches that prepare a sweep (kernels_cu/search/filter.cu)."""

import math
from typing import Any, NamedTuple

from ..._runtime import params
from ..._runtime.dtypes import INT32
from ..._runtime.launch import Kernel, Launch, template
from ..._runtime.layout import WARP, ceil_div
from ..._runtime.plan import HostFloat, Plan, View
from ..matmul import Operand, matrix, vector
from .problem import CORPUS_STEP, MAX_PER_QUERY, Problem
from .rows import TEAM_THREADS, RowTeams

_FILE = "search/filter.cu"
BOUNDS_ITEMS = 6


class Filters(NamedTuple):
    """The ids and the mask are the Problem's. A bound is a host float, or one for each query."""

    min_score: View | HostFloat | None = None
    max_score: View | HostFloat | None = None
    exclude: View | None = None  # (queries, P) indices, with P above 0

    @property
    def has_bounds(self) -> bool:
        return self.min_score is not None or self.max_score is not None

    @property
    def per_query(self) -> int:
        return self.exclude.shape[1] if self.exclude else 0

    def part(self, queries: range) -> "Filters":
        return Filters(*(x[queries] if isinstance(x, View) else x for x in self))  # type: ignore[arg-type]

    @property
    def bound_fields(self) -> dict[str, Any]:
        least, most = self.bound_arguments[1::2]
        return {"least": vector(least), "most": vector(most)}

    @property
    def bound_arguments(self) -> list[Any]:
        """Each bound as a number and an array, of which a kernel takes the array unless that is null."""
        bounds = (self.min_score, -math.inf), (self.max_score, math.inf)
        return [
            x
            for bound, none in bounds
            for x in ((none, bound) if isinstance(bound, View) else (bound or none, None))
        ]


def record_bounds(plan: Plan, problem: Problem, filters: Filters, queries: range) -> View | None:
    """The queries' Bounds, for sweeps with the problem's precision."""
    if not filters.has_bounds:
        return None
    query = problem.query[queries]
    bounds = plan.empty((len(queries), BOUNDS_ITEMS), problem.compute)
    own = filters.part(queries)
    launch = RowTeams.of(problem).launch(
        _FILE,
        template("find_bounds", problem.input_type, problem.dtype, problem.row_type),
        {
            "queries": problem.matrix(query),
            **own.bound_fields,
            "metric": problem.metric_code,
            "largest": problem.largest,
        },
        teams=len(queries),
        assumes=[f"sizeof({template('Bounds', problem.compute)}) == {bounds.layout.byte_strides[0]}"],
    )
    plan.launch(launch, query, *own.bound_arguments, bounds)
    return bounds


def record_excluded(plan: Plan, problem: Problem, filters: Filters, queries: range) -> View | None:
    """The queries' lists, each in ascending order."""
    if not filters.exclude:
        return None
    given = filters.exclude[queries]
    excluded = plan.empty(given.shape, INT32)
    assumes = (f"kTeamThreads == {TEAM_THREADS} && kMaxPerQuery == {MAX_PER_QUERY}",)
    kernel = Kernel((_FILE,), "sort_excluded", assumes=assumes)
    packed = params.pack(indices=matrix(given), count=filters.per_query, corpus_rows=problem.corpus.shape[0])
    plan.launch(Launch(kernel, len(queries), TEAM_THREADS, packed), given, excluded)
    return excluded


def record_id_ranges(plan: Plan, rows: Operand) -> View:
    assert rows.ids
    steps = ceil_div(len(rows.place), CORPUS_STEP)
    ranges = plan.empty((steps, 2), rows.ids.dtype)
    assumes = (f"kTeamThreads == {TEAM_THREADS} && kCorpusStep == {CORPUS_STEP}",)
    kernel = Kernel((_FILE,), "find_id_ranges", assumes=assumes)
    launch = Launch(
        kernel, ceil_div(steps * WARP, TEAM_THREADS), TEAM_THREADS, params.pack(rows=len(rows.place))
    )
    plan.launch(launch, rows.ids, ranges)
    return ranges
