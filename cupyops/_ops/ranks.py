"""How an op's plan talks to the other ranks of a process group, between its launches."""

from typing import Any, Literal, Protocol

from .._engines.map import record_assign
from .._runtime.dtypes import DType
from .._runtime.plan import Plan, View


class Ranks(Protocol):
    """cupyops.torch supplies it. It is part of a plan's cache key."""

    def record_agreement(self, plan: Plan, function: str, sizes: dict[str, int]) -> None:
        """A step that raises a ValueError on every rank, unless they all have these sizes."""

    def record_all_reduce(self, plan: Plan, x: View, operation: Literal["sum", "max"]) -> None:
        """A step that replaces the dense x by its sum or maximum over the ranks."""


def grad_of_all_ranks(plan: Plan, ranks: Ranks | None, grad: Any, dtype: DType) -> Any:
    """Where every rank has the same loss, this rank's rows get the sum of their incoming gradients."""
    if ranks is None:
        return grad
    total = record_assign(plan, plan.empty((), dtype), grad)
    ranks.record_all_reduce(plan, total, "sum")
    return total
