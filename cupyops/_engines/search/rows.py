"""The launches in which a team takes one of the caller's rows (kernels_cu/search/rows.cuh)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._runtime import params
from ..._runtime.dtypes import DType, compute_type
from ..._runtime.launch import Kernel, Launch
from ..._runtime.layout import PACK_BYTES, WARP, Team, ceil_div, ceil_log2, round_up
from .problem import METRIC_CODES, Problem

TEAM_THREADS = 256


class RowTeams(NamedTuple):
    width: int
    dtype: DType  # the inputs' common type
    padded_as: DType  # a row is padded with zeros to whole packs of this type

    @staticmethod
    def of(problem: Problem) -> "RowTeams":
        return RowTeams(problem.width, problem.input_type, problem.dtype)

    @property
    def pitch(self) -> int:
        return round_up(max(self.width, 1), PACK_BYTES // self.padded_as.itemsize)

    @property
    def team(self) -> Team:
        return Team(ceil_log2(min(self.pitch * self.dtype.itemsize // PACK_BYTES, WARP)))

    def launch(
        self,
        file: str,
        expression: str,
        fields: dict[str, Any],
        *,
        teams: int = 0,
        blocks: int = 0,
        shared: int = 0,
        assumes: Sequence[str] = (),
    ) -> Launch:
        """A launch of so many `teams` or `blocks`. Its params are a RowTeam and then the `fields`."""
        assumes = (f"kTeamThreads == {TEAM_THREADS}", METRIC_CODES, *assumes)
        kernel = Kernel((file,), expression, compute_type(self.dtype), assumes=assumes)
        packed = params.pack(rows={"team": self.team, "width": self.width, "pitch": self.pitch}, **fields)
        return Launch(
            kernel, blocks or ceil_div(teams * self.team.size, TEAM_THREADS), TEAM_THREADS, packed, shared
        )
