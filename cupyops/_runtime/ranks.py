"""A plan's view of a process group: the ranks' sizes, and the collectives that it can record."""

from typing import Literal, Protocol, TypeAlias

from .plan import Plan, View

# Each rank has an equal part of the larger array. "trade" is all-to-all, and "scatter" sums the parts first.
Collective: TypeAlias = Literal["gather", "trade", "scatter"]


class Ranks(Protocol):
    """A process group, as cupyops.torch implements it. It is part of a plan's cache key.

    All ranks must record the same collectives, so those may depend on no Config and on nothing of a profile.
    """

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def rows(self) -> dict[str, tuple[int, ...]]:
        """Each rank's batch size, for the first argument and for every one whose rows the others meet."""

    def record_agreement(self, plan: Plan, function: str, sizes: dict[str, int]) -> None:
        """Records a check that raises a ValueError on every rank unless all ranks have these sizes."""

    def record_all_reduce(self, plan: Plan, x: View, operation: Literal["sum", "max"]) -> None:
        """Records an in-place all-reduce of the dense x."""

    def record_start(self, plan: Plan, collective: Collective, result: View, source: View) -> None:
        """Both are dense. Until the wait, later steps may only read the source."""

    def record_wait(self, plan: Plan, result: View, source: View) -> None: ...


def record_collective(plan: Plan, ranks: Ranks, collective: Collective, result: View, source: View) -> None:
    ranks.record_start(plan, collective, result, source)
    ranks.record_wait(plan, result, source)
