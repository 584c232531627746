"""A loss over classes that are sharded. Every rank has the rows of all, and no class leaves its rank."""

from ..._runtime.layout import ceil_div
from ..._runtime.plan import Plan, View
from ..._runtime.ranks import Ranks, record_collective
from ..map import record_assign
from .home import Home
from .merge import new_partials, record_merge
from .problem import Gradients, Problem
from .table import Partials


def run_sharded(
    plan: Plan,
    problem: Problem,
    ranks: Ranks,
    values: View | None,
    state: View,
    resumed: bool,
    gradients: Gradients,
) -> None:
    """The targets count from this rank's first class. It gives all terms, and its part of each gradient."""
    home = Home(plan, problem, state, resumed, gradients)
    table = home.table
    if not resumed and home.rows:
        # Each rank merges the Partials of an equal share of the rows.
        share = range(ceil_div(len(home.rows), ranks.size))
        totals = home.absorb(ranks.size * len(share))
        traded = plan.empty(totals.shape, totals.dtype)
        record_collective(plan, ranks, "trade", traded, totals)
        merged = new_partials(plan, table, len(share))
        record_merge(plan, table, Partials(share, ranks.size, traded), share, merged)
        record_collective(plan, ranks, "gather", totals, merged)

        home.make_terms(totals, None)
        home.for_each_term("clear_foreign_terms")
        ranks.record_all_reduce(plan, state, "sum")
        home.for_each_term("spoil_missing_terms")
        if values:
            record_assign(plan, values, table.epilogue.values_of(state))
    if gradients.wanted:
        home.total(None)
        home.differentiate()
