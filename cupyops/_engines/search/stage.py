"""Prepares chunks of an input for the sweeps (kernels_cu/search/stage.cuh)."""

from ..._runtime.dtypes import INT64
from ..._runtime.launch import template
from ..._runtime.layout import PACK_BYTES, round_up
from ..._runtime.plan import Plan, View
from ..map import record_assign
from ..matmul import Operand, can_read_in_place, record_stage, share_rows, vector
from .problem import CORPUS_STEP, METRIC_CODES, Problem
from .rows import RowTeams


class Stage:
    """Prepares one chunk after another, in the same memory."""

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
        mask: View | None = None,
        shifts: View | None = None,
    ) -> None:
        """With `has_ids`, the chunks have room for ids even where there are none to put there."""
        self._plan = plan
        self._problem = problem
        self._x = x
        self._ids = ids
        self._has_ids = has_ids
        self._fingerprints = fingerprints
        self._negated = negated
        self._mask = mask
        self._shifts = shifts
        self._teams = RowTeams.of(problem)
        self._in_place = can_read_in_place(x, problem.dtype)
        self._memory: Operand | None = None
        self._held: Operand | None = None

    @property
    def row_bytes(self) -> int:
        copy = 0 if self._in_place else self._teams.pitch * self._problem.dtype.itemsize
        return copy + 2 * self._problem.compute.itemsize + INT64.itemsize * self._has_ids

    def chunk(self, place: range) -> Operand:
        """The first chunk must be the largest."""
        if self._held and self._held.place == place:
            return self._held
        plan = self._plan
        problem = self._problem
        teams = self._teams
        source = self._x[place]
        given_ids = self._ids and self._ids[place]
        mask = self._mask and self._mask[place]
        padded = round_up(len(place), CORPUS_STEP)
        self._memory = self._memory or Operand(
            place,
            plan.empty((len(place), teams.pitch), problem.dtype),
            plan.empty((padded, 2), problem.compute),
            plan.empty((padded,), INT64) if self._has_ids else None,
        )
        _, copy, scales, ids = self._memory.part(range(len(place)))
        fields = {
            "input": problem.matrix(source),
            "ids": vector(given_ids),
            "mask": vector(mask),
            "padded_rows": padded,
            "metric": problem.metric_code,
            "negated": self._negated,
        }
        items = PACK_BYTES // problem.input_type.itemsize
        written_ids = ids if given_ids or self._fingerprints else None
        share = share_rows(plan.hardware, self._x.shape[0], items, teams.pitch, problem.input_type, [source])
        record_stage(
            plan,
            "search/stage.cuh",
            template("SearchScaler", problem.input_type, problem.dtype, problem.row_type, self._fingerprints),
            fields,
            (source, given_ids, mask, None if self._in_place else copy, scales, written_ids),
            dtype=problem.dtype,
            rows=padded,
            width=teams.width,
            pitch=teams.pitch,
            share=share if problem.row_type == "MatrixRow" else share._replace(packs=0),
            assumes=[METRIC_CODES],
        )
        if scales and self._shifts:
            record_assign(plan, scales.mT[1][range(len(place))], self._shifts[place])
        self._held = Operand(place, source if self._in_place else copy, scales, ids)
        return self._held
