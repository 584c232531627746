"""What the ops with a process group share."""

from collections.abc import Iterable
from typing import Any

from .._engines.map import record_assign
from .._runtime.call import Call
from .._runtime.dtypes import DType
from .._runtime.plan import Plan
from .._runtime.ranks import Ranks


def check_same_rows(call: Call, ranks: Ranks, sets: Iterable[Iterable[str]]) -> None:
    """Checks that batch sizes match within each set. Every rank checks all ranks, so all raise together."""
    for names in sets:
        given = [(name, ranks.rows[name]) for name in names if name in ranks.rows]
        for name, rows in given[1:]:
            if rows != given[0][1]:
                needed = "have the rows of {} on each rank, {}".format(*given[0])
                raise ValueError(call.message(name, needed, rows))


def first_own_row(ranks: Ranks | None, args: Any, name: str) -> int:
    """The offset of this rank's rows in an argument: 0 unless the argument was gathered."""
    gathered = getattr(args, f"gathered_{name}", None)
    return sum(ranks.rows[name][: ranks.rank]) if ranks and gathered else 0


def all_reduced_grad(plan: Plan, ranks: Ranks | None, grad: Any, dtype: DType) -> Any:
    """grad_output summed over the ranks, since each rank's copy of the loss depends on this rank's rows."""
    if ranks is None:
        return grad
    total = record_assign(plan, plan.empty((), dtype), grad)
    ranks.record_all_reduce(plan, total, "sum")
    return total
