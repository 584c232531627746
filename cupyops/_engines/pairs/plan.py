"""The launches around the logits, which both paths share."""

from collections.abc import Sequence
from typing import Any

from ..._runtime import params
from ..._runtime.dtypes import INT64, DType
from ..._runtime.launch import Launch, template
from ..._runtime.layout import PACK_BYTES, WARP, Team, ceil_div, ceil_log2
from ..._runtime.plan import Plan, View, host_and_device
from .operands import matrix, operand
from .problem import Gradients, Problem
from .table import MAX_SUMS, Partials, Staged, Sums, Table, shifted

_THREADS, _TOTAL_THREADS = 256, 512
_TOTALS_BYTES = 72
_MAX_INPUTS = 3


class Steps:
    """Each method records a launch or two."""

    def __init__(self, plan: Plan, problem: Problem, table: Table, state: View, gradients: Gradients) -> None:
        self._plan, self._problem, self._table = plan, problem, table
        self._state, self._gradients = state, gradients
        rows = table.windows[0].stop if table.streamed else table.params.rows
        self.staged = Staged(
            table,
            plan.empty((rows, table.params.pitch), table.dtype),
            plan.empty((table.stats_size,), table.compute),
            plan.empty((rows,), INT64) if table.has_ids else None,
        )
        self._window: range | None = None  # the one that is staged
        self._leveled = not table.any_descales

    def stage(self, window: range) -> None:
        """Copies the window, and the first time all rows before it, into the table, and takes their norms."""
        if window == self._window:
            return
        plan, problem, table, staged = self._plan, self._problem, self._table, self.staged
        first, self._window = self._window is None, window
        inputs, spans = self._of_window(problem.inputs, window, others=first)
        team = _team(table.params.pitch * table.dtype.itemsize // PACK_BYTES, _THREADS)
        (host_scale, scale), (host_bias, bias) = map(host_and_device, _padded(problem.scalars, 2))
        ids = _padded(problem.ids)
        packed = params.pack(
            table=table.params,
            team=team,
            width=table.width,
            normalize=problem.normalize,
            inputs=_matrices(spans, inputs),
            ids=[operand(x) for x in ids],
            targets=operand(problem.targets),
            target_rows=problem.target_rows,
            scale=operand(scale),
            bias=operand(bias),
            scale_is_temperature=problem.scale_is_temperature,
            first_row=0 if first else window.start,
            with_scalars=first,
        )
        assumes = [f"kStageThreads == {_THREADS}"]
        kernel = table.kernel("stage.cu", "stage_rows", table.input_type, table.dtype, assumes=assumes)
        blocks = max(_blocks(inputs, team), 1)  # the scalars are staged in any case
        launch = Launch(kernel, blocks, _THREADS, packed, team.shared_bytes(_THREADS, table.compute.itemsize))
        sources = (*_padded(inputs), *ids, problem.targets, scale, bias, host_scale, host_bias)
        plan.launch(
            launch, *sources, staged.memory if first else staged.rows(window), staged.stats, staged.ids
        )

    def find_limits(self) -> None:
        arguments = self.staged.memory, self.staged.stats, self._problem.max_negative_gap
        self._for_each_row("find_limits", self._table.dtype, len(self._problem.anchors), range(0), *arguments)

    def make_terms(self, partials: Partials, values: View | None) -> None:
        problem, table, (rows, splits, memory) = self._problem, self._table, partials
        team = _team(max(ceil_div(table.width * table.input_type.itemsize, PACK_BYTES), splits), WARP)
        packed = params.pack(
            table=table.params,
            team=team,
            rows=rows,
            splits=splits,
            width=table.width,
            inputs=_matrices(table.inputs, problem.inputs),
        )
        assumes = [f"kTermThreads == {_THREADS}"]
        kernel = table.epilogue_kernel(
            "terms.cu", "make_terms", table.input_type, forward=True, assumes=assumes
        )
        launch = Launch(kernel, ceil_div(len(rows) * team.size, _THREADS), _THREADS, packed)
        inputs = _padded(problem.inputs)
        self._plan.launch(launch, *inputs, self.staged.stats, memory, self._state, values, *table.parameters)

    def make_coefficients(self, rows: range) -> None:
        """Of some rows alone, whose dlogits follow at once."""
        self._total_terms(self._table.terms_of(rows), 1, (None, None, None), True, False)

    def total(self, value: View | None, *, coefficients: bool, share_shifts: bool = False) -> None:
        """The loss, the scalars' gradients, and with `coefficients` those of all rows."""
        problem, table, staged = self._problem, self._table, self.staged
        # Without anchors of its own, a rank has nothing to divide.
        ranks = len(problem.anchors_by_rank) if problem.reduction == "mean" and problem.anchors else 1
        if ranks > 1 and not table.epilogue.counts_all_rows:
            rows = range(table.params.rows)
            self._for_each_row("count_anchors", table.compute, len(rows), rows, staged.stats, staged.ids)
        results = (value, *_padded(self._gradients.scalars, 2))
        self._total_terms(range(table.params.terms), ranks, results, coefficients, share_shifts)

    def _total_terms(
        self, terms: range, ranks: int, results: Sequence[View | None], coefficients: bool, share_shifts: bool
    ) -> None:
        problem, table, team = self._problem, self._table, Team(ceil_log2(_TOTAL_THREADS))
        host_grad, grad = host_and_device(self._gradients.incoming)
        all_terms = problem.objective.sides_with_terms * sum(problem.anchors_by_rank)
        packed = params.pack(
            table=table.params,
            team=team,
            terms=terms,
            mean=problem.reduction == "mean",
            least_count=table.epilogue.empty_mean_is_zero or any(problem.anchors_by_rank),
            scale_is_temperature=problem.scale_is_temperature,
            ranks=ranks,
            all_terms=all_terms if table.epilogue.counts_all_rows else 0,
            grad_per_term=problem.reduction == "none",
            dlogits_follow=coefficients,
            level_descales=coefficients and not self._leveled,
            has_limits=table.has_limits,
            share_shifts=share_shifts,
            grad=operand(grad),
            dscale=operand(results[1]),
            dbias=operand(results[2]),
        )
        self._leveled |= coefficients
        assumes = [
            f"kTotalThreads == {_TOTAL_THREADS}",
            f"sizeof({template('Totals', table.compute)}) <= {_TOTALS_BYTES}",
        ]
        kernel = table.kernel(
            "totals.cu", "total_terms", table.dtype, table.epilogue.coefficients, assumes=assumes
        )
        launch = Launch(kernel, 1, _TOTAL_THREADS, packed, team.shared_bytes(_TOTAL_THREADS, _TOTALS_BYTES))
        self._plan.launch(launch, self._state, self.staged.stats, grad, host_grad, *results)

    def finish(
        self,
        window: range,
        inputs: Sequence[int],
        sums: View,
        places: Sequence[Sums],
        sums_have_descale: bool,
    ) -> None:
        """The gradients of the window's rows, and after the last window of all others, among these inputs."""
        problem, table, stats = self._problem, self._table, self.staged.stats
        wanted = [x if i in inputs else None for i, x in enumerate(self._gradients.inputs)]
        gradients, spans = self._of_window(wanted, window, others=window == table.windows[-1])
        if not any(gradients):
            return
        if problem.targets and gradients[1]:
            self._for_each_row("link_anchors", table.compute, len(problem.anchors), spans[1], stats)
        team = _team(ceil_div(table.width * table.compute.itemsize, PACK_BYTES), _THREADS)
        packed = params.pack(
            table=table.params,
            team=team,
            width=table.width,
            normalize=problem.normalize,
            sums_have_descale=sums_have_descale,
            has_targets=problem.targets is not None,
            inputs=_matrices(table.inputs, problem.inputs),
            gradients=_matrices(spans, gradients),
            sums=[each or Sums(range(0), 0, 0) for each in _padded(places, MAX_SUMS)],
        )
        assumes = [f"kFinishThreads == {_THREADS}"]
        kernel = table.kernel("finish.cu", "finish_gradients", table.input_type, table.dtype, assumes=assumes)
        shared = team.shared_bytes(_THREADS, table.compute.itemsize)
        launch = Launch(kernel, _blocks(gradients, team), _THREADS, packed, shared)
        self._plan.launch(launch, *_padded(problem.inputs), stats, sums, *_padded(gradients))

    def _of_window(
        self, matrices: Sequence[View | None], window: range, *, others: bool
    ) -> tuple[list[View | None], list[range]]:
        """One for each input, and its rows in the table. Of the last, only the window."""
        (*leading, last), (*spans, rows) = matrices, self._table.inputs
        if last and self._table.streamed:
            last = last[shifted(window, -rows.start)]
        return [*(x if others else None for x in leading), last], [*spans, window]

    def _for_each_row(self, name: str, dtype: DType, count: int, rows: range, *arguments: Any) -> None:
        if count:
            kernel = self._table.kernel(
                "partners.cu", name, dtype, assumes=[f"kPartnerThreads == {_THREADS}"]
            )
            packed = params.pack(table=self._table.params, rows=rows)
            self._plan.launch(Launch(kernel, ceil_div(count * WARP, _THREADS), _THREADS, packed), *arguments)


def _blocks(matrices: Sequence[View | None], team: Team) -> int:
    return ceil_div(sum(x.shape[0] for x in matrices if x) * team.size, _THREADS)


def _team(members: int, most: int) -> Team:
    return Team(ceil_log2(min(members, most)))


def _padded(items: Sequence[Any], count: int = _MAX_INPUTS) -> list[Any]:
    return [*items, *[None] * (count - len(items))]


def _matrices(spans: Sequence[range], matrices: Sequence[View | None]) -> dict[str, Any]:
    """Matrices at these rows of the table."""
    placed = zip(_padded(matrices), _padded(spans), strict=True)
    return {"at": [matrix(x, rows.start if x else 0) for x, rows in placed]}
