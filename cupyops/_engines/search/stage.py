"""The launches in which a team takes one of the caller's rows (kernels_cu/search/rows.cuh)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._runtime import params
from ..._runtime.dtypes import INT64, DType, compute_type
from ..._runtime.launch import Kernel, Launch, template
from ..._runtime.layout import PACK_BYTES, WARP, Team, ceil_div, ceil_log2, round_up
from ..._runtime.plan import Plan, View
from ..pairs.operands import matrix, operand
from .problem import CORPUS_STEP, METRICS, Problem

_THREADS = 256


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
        """Of so many `teams` or `blocks`. The kernel's params are a RowTeam and then the `fields`."""
        assumes = (f"kTeamThreads == {_THREADS}", "kCosine == 0 && kDot == 1 && kEuclidean == 2", *assumes)
        kernel = Kernel((file,), expression, compute_type(self.dtype), assumes=assumes)
        packed = params.pack(rows={"team": self.team, "width": self.width, "pitch": self.pitch}, **fields)
        return Launch(kernel, blocks or ceil_div(teams * self.team.size, _THREADS), _THREADS, packed, shared)


class Staged(NamedTuple):
    """Some rows of an input, as a sweep reads them."""

    place: range  # in the input
    rows: View  # of the products' type, in whole packs
    scales: View
    ids: View | None

    def part(self, rows: range) -> "Staged":
        ids = self.ids and self.ids[rows]
        return Staged(self.place[rows.start : rows.stop], self.rows[rows], self.scales[rows], ids)


class Stage:
    """Prepares one window of an input after another, in the same memory."""

    def __init__(
        self,
        plan: Plan,
        problem: Problem,
        x: View,
        ids: View | None,
        *,
        has_ids: bool,
        fingerprints: bool = False,
        negated: bool = False,
    ) -> None:
        """With `has_ids`, the windows have room for ids even where there are none to put there."""
        self._plan, self._problem, self._x, self._ids = plan, problem, x, ids
        self._has_ids, self._fingerprints, self._negated = has_ids, fingerprints, negated
        self._teams = RowTeams.of(problem)
        self._in_place = _can_be_multiplied(x, problem.dtype)
        self._memory: Staged | None = None
        self._held: Staged | None = None

    @property
    def row_bytes(self) -> int:
        copy = 0 if self._in_place else self._teams.pitch * self._problem.dtype.itemsize
        return copy + 2 * self._problem.compute.itemsize + INT64.itemsize * self._has_ids

    def window(self, place: range) -> Staged:
        """The first window must be the largest."""
        if self._held and self._held.place == place:
            return self._held
        plan, problem, teams = self._plan, self._problem, self._teams
        source, given_ids, padded = (
            self._x[place],
            self._ids and self._ids[place],
            round_up(len(place), CORPUS_STEP),
        )
        self._memory = self._memory or Staged(
            place,
            plan.empty((len(place), teams.pitch), problem.dtype),
            plan.empty((padded, 2), problem.compute),
            plan.empty((padded,), INT64) if self._has_ids else None,
        )
        _, copy, scales, ids = self._memory.part(range(len(place)))
        fields = {
            "input": matrix(source),
            "ids": operand(given_ids),
            "padded_rows": padded,
            "metric": METRICS.index(problem.metric),
            "negated": self._negated,
        }
        launch = teams.launch(
            "search/stage.cu",
            template("stage_window", problem.input_type, problem.dtype, self._fingerprints),
            fields,
            teams=padded,
        )
        written_ids = ids if given_ids or self._fingerprints else None
        plan.launch(launch, source, given_ids, None if self._in_place else copy, scales, written_ids)
        self._held = Staged(place, source if self._in_place else copy, scales, ids)
        return self._held


def _can_be_multiplied(x: View, dtype: DType) -> bool:
    """Whether cp.async, and the fast kernels of cuBLAS, can read it where it lies."""
    (rows, width), (row_stride, stride) = x.shape, x.layout.strides(x.shape)
    return (
        x.dtype == dtype
        and stride == 1
        and width > 0
        and (rows == 1 or width <= row_stride < 2**31)
        and x.layout.packs_align(PACK_BYTES // dtype.itemsize, (row_stride, width))
    )
