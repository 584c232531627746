"""How the rows of a sum across rows are dealt to teams. kernels_cu/row/output.cuh has the scheme."""

import math
from typing import Any, NamedTuple

from ..._runtime import params
from ..._runtime.layout import ceil_div, ceil_log2, round_up
from ..._runtime.tuning import TUNING


class Crews(NamedTuple):
    groups: int
    rows_per_group: int
    size_bits: int
    per_group: int

    @property
    def teams(self) -> int:
        return self.groups * self.per_group << self.size_bits

    def fields(self) -> dict[str, Any]:
        """The first of SumParams."""
        return {
            "groups": params.extent(self.groups),
            "rows_per_group": self.rows_per_group,
            "crew_bits": self.size_bits,
            "crews": self.per_group,
            "steps": ceil_div(self.rows_per_group, self.per_group << self.size_bits),
        }


NO_SUMS = Crews(1, 1, 0, 1)


def plan_crews(
    groups: int, rows: int, *, teams_per_block: int, blocks: float, partial_cost: float, alone: bool
) -> Crews:
    """For `groups` of `rows` each, on a device that runs `blocks` of these at once.

    `partial_cost` is the traffic of one crew's partial sums, in rows. With `alone` a crew is one team, so
    that adjacent teams take adjacent groups.
    """
    # Whole waves of teams, as few as keep a team's serial sum short.
    wave = max(int(blocks * teams_per_block) // groups, 1)
    teams = min(round_up(ceil_div(rows, TUNING.row_max_steps), wave), rows)
    size_bits = 0 if alone else ceil_log2(min(teams, teams_per_block))
    affordable = math.floor(rows * TUNING.row_partials_share / partial_cost)
    return Crews(groups, rows, size_bits, max(min(teams >> size_bits, affordable), 1))
