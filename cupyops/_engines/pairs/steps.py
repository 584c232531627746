"""The launches around the logits, which all mainloops share."""

from collections.abc import Sequence
from typing import Any

from ..._runtime import params
from ..._runtime.dtypes import BFLOAT16, FLOAT16, INT64, DType
from ..._runtime.launch import Launch, template
from ..._runtime.layout import PACK_BYTES, WARP, Team, ceil_div, ceil_log2
from ..._runtime.plan import Plan, View, host_and_device
from ..matmul import RowShare, can_read_in_place, fuses, matrix, record_stage, share_rows, vector
from .problem import Gradients, Problem
from .table import MAX_SUMS, Partials, Staged, Sums, Table, shifted

_THREADS = 256
_TOTAL_THREADS = 512
_TOTALS_BYTES = 72
_FINISH_ROW_BYTES = 136
_MAX_INPUTS = 3
_FEW_SPLITS = 16


class Steps:
    """Each method records a launch or two."""

    def __init__(self, plan: Plan, problem: Problem, table: Table, state: View, gradients: Gradients) -> None:
        self._plan = plan
        self._problem = problem
        self._table = table
        self._state = state
        self._gradients = gradients
        forward_source, backward_source = _sources(plan, problem, table, any(gradients.inputs))
        first = table.windows[0]
        rows = first.start if backward_source else first.stop if table.streamed else table.params.rows
        self.staged = Staged(
            table,
            plan.empty((max(rows, 1), table.params.pitch), table.dtype),
            plan.empty((table.stats_size,), table.compute),
            plan.empty((rows,), INT64) if table.has_ids else None,
            forward_source,
            backward_source,
        )
        self._window: range | None = None  # the last one that was staged
        self._copied = False  # whether its rows are in the table
        self._measured = False  # whether all windows have been staged
        self._leveled = not table.any_row_scales

    def stage(self, window: range, *, forward: bool) -> None:
        """Takes the norms of the window's rows, and copies them unless that pass reads them in place.

        The first time, it does so for all rows before the window too.
        """
        plan = self._plan
        problem = self._problem
        table = self._table
        staged = self.staged
        # A lone window is staged once for both passes.
        copies = not (staged.forward_source if forward and table.streamed else staged.backward_source)
        if (window == self._window and self._copied >= copies) or (self._measured and not copies):
            return
        first = self._window is None
        self._window = window
        self._copied = copies
        self._measured |= window == table.windows[-1]

        inputs, spans = self._of_window(problem.inputs, window, others=first)
        (host_scale, scale), (host_bias, bias) = map(host_and_device, padded(problem.scalars, 2))
        ids = padded(problem.ids)
        copied = range(0 if first else window.start, window.stop if copies else window.start)
        fields = {
            "table": table.params,
            "normalize": problem.normalize,
            "inputs": matrices(spans, inputs),
            "ids": [vector(x) for x in ids],
            "targets": vector(problem.targets),
            "target_rows": problem.target_rows,
            "scale": vector(scale),
            "bias": vector(bias),
            "scale_is_temperature": problem.scale_is_temperature,
            "copied": copied,
            "with_scalars": first,
        }
        sources = (*padded(inputs), *ids, problem.targets, scale, bias, host_scale, host_bias)
        target = staged.memory if first else staged.rows(window) if copies else None
        record_stage(
            plan,
            "pairs/stage.cuh",
            template("TableScaler", table.input_type, table.dtype),
            fields,
            (*sources, target, staged.stats, staged.ids),
            dtype=table.dtype,
            rows=_rows(inputs),
            width=table.width,
            pitch=table.params.pitch,
            share=self._share(table.params.rows, table.params.pitch, problem.inputs),
        )

    def find_limits(self) -> None:
        table = self._table
        stats = self.staged.stats
        anchors = len(self._problem.anchors)
        host_gap, gaps = host_and_device(self._problem.max_negative_gap)
        self._for_each_row("find_limits", table.dtype, anchors, range(0), self.staged.memory, stats, host_gap)
        if gaps and anchors:
            kernel = table.kernel(
                "gaps.cu", "add_gaps", table.compute, assumes=[f"kGapThreads == {_THREADS}"]
            )
            packed = params.pack(table=table.params, gaps=vector(gaps))
            self._plan.launch(Launch(kernel, ceil_div(anchors, _THREADS), _THREADS, packed), gaps, stats)

    def make_terms(self, partials: Partials, values: View | None) -> None:
        problem = self._problem
        table = self._table
        rows, splits, memory = partials
        team = _team(max(ceil_div(table.width * table.input_type.itemsize, PACK_BYTES), splits), WARP)
        packed = params.pack(
            table=table.params,
            team=team,
            rows=rows,
            splits=splits,
            width=table.width,
            inputs=matrices(table.inputs, problem.inputs),
        )
        assumes = [f"kTermThreads == {_THREADS}"]
        kernel = table.epilogue_kernel(
            "terms.cu", "make_terms", table.input_type, forward=True, assumes=assumes
        )
        launch = Launch(kernel, ceil_div(len(rows) * team.size, _THREADS), _THREADS, packed)
        inputs = padded(problem.inputs)
        self._plan.launch(
            launch, *inputs, self.staged.stats, memory, self._state, values, *table.parameters.values()
        )

    def make_coefficients(self, rows: range) -> None:
        """The coefficients of some rows alone, whose dlogits follow at once."""
        self._total_terms(self._table.terms_of(rows), 1, (None, None, None), True, False)

    def total(
        self, value: View | None, *, coefficients: bool, share_max: bool = False, is_counted: bool = False
    ) -> None:
        """The loss, the scalars' gradients, and with `coefficients` those of all rows.

        Unless the stats have the count of all ranks' terms, the table must have the rows of all.
        """
        problem = self._problem
        table = self._table
        staged = self.staged
        # Without anchors of its own, a rank has nothing to divide.
        ranks = len(problem.anchors_by_rank) if problem.reduction == "mean" and problem.anchors else 1
        if ranks > 1 and not (table.epilogue.counts_all_rows or is_counted):
            rows = range(table.params.rows)
            self._for_each_row("count_anchors", table.compute, len(rows), rows, staged.stats, staged.ids)
        results = (value, *padded(self._gradients.scalars, 2))
        self._total_terms(range(table.params.terms), ranks, results, coefficients, share_max)

    def _total_terms(
        self, terms: range, ranks: int, results: Sequence[View | None], coefficients: bool, share_max: bool
    ) -> None:
        problem = self._problem
        table = self._table
        team = Team(ceil_log2(_TOTAL_THREADS))
        host_grad, grad = host_and_device(self._gradients.grad_output)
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
            level_scales=coefficients and not self._leveled,
            has_limits=table.has_limits,
            share_max=share_max,
            grad=vector(grad),
            dscale=vector(results[1]),
            dbias=vector(results[2]),
        )
        self._leveled |= coefficients
        assumes = [
            f"kTotalThreads == {_TOTAL_THREADS}",
            f"sizeof({template('Totals', table.compute)}) <= {_TOTALS_BYTES}",
        ]
        traits = table.epilogue.constants, table.epilogue.weights, table.epilogue.exponential
        kernel = table.kernel("totals.cu", "total_terms", table.dtype, *traits, assumes=assumes)
        launch = Launch(kernel, 1, _TOTAL_THREADS, packed, team.shared_bytes(_TOTAL_THREADS, _TOTALS_BYTES))
        self._plan.launch(launch, self._state, self.staged.stats, grad, host_grad, *results)

    def finish(
        self,
        window: range,
        inputs: Sequence[int],
        sums: View,
        places: Sequence[Sums],
        sums_have_row_scale: bool,
    ) -> None:
        """The gradients of the window's rows, and after the last window of all others, among these inputs."""
        problem = self._problem
        table = self._table
        stats = self.staged.stats
        wanted = [x if i in inputs else None for i, x in enumerate(self._gradients.inputs)]
        gradients, spans = self._of_window(wanted, window, others=window == table.windows[-1])
        if not any(gradients):
            return
        if problem.targets and gradients[1]:
            self._for_each_row("link_anchors", table.compute, len(problem.anchors), spans[1], stats)
        # A row with many splits of its sums needs all the threads that it can get.
        rows = _rows(gradients) if all(each.splits <= _FEW_SPLITS for each in places) else 0
        arrays = [*problem.inputs, *filter(None, gradients)]
        team, packs = self._share(rows, table.width, arrays)
        packed = params.pack(
            table=table.params,
            team=team,
            width=table.width,
            normalize=problem.normalize,
            sums_have_row_scale=sums_have_row_scale,
            inputs=matrices(table.inputs, problem.inputs),
            gradients=matrices(spans, gradients),
            sums_in_use=len(places),
            sums=[each or Sums(range(0), 0, 0) for each in padded(places, MAX_SUMS)],
        )
        assumes = [
            f"kFinishThreads == {_THREADS}",
            f"sizeof({template('FinishRow', table.dtype)}) <= {_FINISH_ROW_BYTES}",
        ]
        variant = table.input_type, table.dtype, packs, problem.targets is not None
        kernel = table.kernel("finish.cu", "finish_gradients", *variant, assumes=assumes)
        # Few rows take smaller blocks, so that more multiprocessors load their sums.
        members = _rows(gradients) * team.size
        least = max(team.size << team.spacing_bits, WARP)
        threads = max(
            min(1 << ceil_log2(ceil_div(members, self._plan.hardware.multiprocessors)), _THREADS), least
        )
        shared = _THREADS * table.compute.itemsize + threads // team.size * _FINISH_ROW_BYTES
        launch = Launch(kernel, ceil_div(members, threads), threads, packed, shared)
        self._plan.launch(launch, *padded(problem.inputs), stats, sums, *padded(gradients))

    def _share(self, rows: int, pitch: int, arrays: Sequence[View]) -> RowShare:
        items = PACK_BYTES // self._table.dtype.itemsize
        return share_rows(self._plan.hardware, rows, items, pitch, self._table.input_type, arrays)

    def _of_window(
        self, arrays: Sequence[View | None], window: range, *, others: bool
    ) -> tuple[list[View | None], list[range]]:
        """A matrix for each input, and its rows in the table. The last is cut to the window."""
        *leading, last = arrays
        *spans, rows = self._table.inputs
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


def _sources(
    plan: Plan, problem: Problem, table: Table, differentiates: bool
) -> tuple[View | None, View | None]:
    """The last input, for the forward and for the backward pass, if that pass reads it where it lies."""
    x = problem.inputs[-1]
    readable = problem.objective.streams and can_read_in_place(x, table.dtype, transposed_too=True)
    if readable and table.dtype == BFLOAT16:
        return x, x
    if readable and table.dtype == FLOAT16 and fuses(table.dtype, table.width, plan.hardware):
        # Its dlogits would be multiplied by inverse norms of any size, for which float16 lacks the range.
        return x, None if differentiates else x
    return None, None


def _rows(arrays: Sequence[View | None]) -> int:
    return sum(x.shape[0] for x in arrays if x)


def _team(members: int, most: int) -> Team:
    return Team(ceil_log2(min(members, most)))


def padded(items: Sequence[Any], count: int = _MAX_INPUTS) -> list[Any]:
    return [*items, *[None] * (count - len(items))]


def matrices(spans: Sequence[range], arrays: Sequence[View | None]) -> dict[str, Any]:
    """Matrices at these rows of the table."""
    starts = [rows.start if x else 0 for x, rows in zip(padded(arrays), padded(spans), strict=True)]
    return {"at": [matrix(x) for x in padded(arrays)], "first_in_table": starts}
