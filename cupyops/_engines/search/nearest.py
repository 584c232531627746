"""Each row's nearest: among other rows, or with the farthest too within a batch."""

from collections.abc import Iterator

from ..._runtime import params
from ..._runtime.launch import Kernel, Launch, template
from ..._runtime.layout import ceil_div
from ..._runtime.plan import Plan, View
from ..matmul import Kind
from .problem import CORPUS_STEP, Problem, Selector
from .run import Search
from .target import Target

_THREADS = 256


def find_nearest(plan: Plan, problem: Problem, indices: View) -> None:
    """Each query's best row by the products alone, or -1. There is at least one query and one row."""
    compute = problem.compute
    struct = template("Nearest", compute)
    selector = Selector(
        "nearest.cuh", struct, False, state_bytes=2 * compute.itemsize, split_cost=CORPUS_STEP
    )
    search = Search(plan, problem, selector)
    states = plan.empty((search.chunk, search.splits, 2), compute)
    assumes = (f"kNearestThreads == {_THREADS}",)
    kernel = Kernel(("search/nearest.cuh",), template("finish_nearest", compute), assumes=assumes)
    for queries in search.chunks():
        search.sweep(queries, Target(states))
        count = len(queries.place)
        launch = Launch(
            kernel, ceil_div(count, _THREADS), _THREADS, params.pack(queries=count, splits=search.splits)
        )
        plan.launch(launch, states, queries.scales, indices[queries.place])


def find_hardest(plan: Plan, problem: Problem) -> Iterator[tuple[range, View]]:
    """A batch of at least one row searches itself, with its labels as ids if it has any.

    Yields some rows with their Extremes, (rows, splits, ...), which must be used before the next.
    """
    labelled = problem.query_ids is not None
    values = 6 * (1 + labelled)  # three Candidates for each side
    selector = Selector(
        "hardest.cuh",
        template("Hardest", problem.compute, labelled),
        labelled,
        state_bytes=values * problem.compute.itemsize,
        split_cost=CORPUS_STEP,
        kind=Kind.HARDEST,
    )
    search = Search(plan, problem, selector)
    extremes = plan.empty((search.chunk, search.splits, values), problem.compute)
    for queries in search.chunks():
        search.sweep(queries, Target(extremes))
        yield queries.place, extremes
