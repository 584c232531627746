"""The launches around the logits, which both paths share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._runtime import params
from ..._runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT64
from ..._runtime.launch import Launch, template
from ..._runtime.layout import PACK_BYTES, WARP, Team, ceil_div, ceil_log2
from ..._runtime.plan import HostFloat, Plan, View
from .problem import Gradients, Problem
from .table import Staged, Sums, Table

TYPE_CODES = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64, *(np.dtype(f"{s}{n}") for n in (1, 2, 4, 8) for s in "iu"))
_THREADS, _TOTAL_THREADS = 256, 512
_TOTALS_BYTES = 56
_MAX_INPUTS, _MAX_SUMS = 3, 4


def stage(plan: Plan, problem: Problem, table: Table) -> Staged:
    """Copies the inputs into the table, rounded if it has another type, and takes their norms."""
    rows, pitch = table.params.rows, table.params.pitch
    staged = Staged(
        plan.empty((rows, pitch), table.dtype),
        plan.empty((table.stats_size,), table.compute),
        plan.empty((rows,), INT64) if table.has_ids else None,
    )
    team = _team(pitch * table.dtype.itemsize // PACK_BYTES, _THREADS)
    (scale, host_scale), (bias, host_bias) = map(_device_and_host, _padded(problem.scalars, 2))
    ids = _padded(problem.ids)
    packed = params.pack(
        table=table.params,
        team=team,
        width=table.width,
        normalize=problem.normalize,
        inputs=_matrices(table, problem.inputs),
        ids=[_operand(x) for x in ids],
        scale=_operand(scale),
        bias=_operand(bias),
        scale_is_temperature=problem.scale_is_temperature,
    )
    assumes = [f"kStageThreads == {_THREADS}"]
    kernel = table.kernel("stage.cu", "stage_rows", table.input_type, table.dtype, assumes=assumes)
    blocks = max(ceil_div(rows * team.size, _THREADS), 1)  # the scalars are staged in any case
    launch = Launch(kernel, blocks, _THREADS, packed, team.shared_bytes(_THREADS, table.compute.itemsize))
    plan.launch(launch, *_padded(problem.inputs), *ids, scale, bias, host_scale, host_bias, *staged)
    return staged


def make_terms(
    plan: Plan, problem: Problem, table: Table, stats: View, partials: View, state: View, values: View | None
) -> None:
    splits = partials.shape[0]
    team = _team(max(ceil_div(table.width * table.input_type.itemsize, PACK_BYTES), splits), WARP)
    packed = params.pack(
        table=table.params,
        team=team,
        splits=splits,
        width=table.width,
        inputs=_matrices(table, problem.inputs),
    )
    assumes = [f"kTermThreads == {_THREADS}"]
    kernel = table.epilogue_kernel("terms.cu", "make_terms", table.input_type, forward=True, assumes=assumes)
    launch = Launch(kernel, ceil_div(table.params.terms * team.size, _THREADS), _THREADS, packed)
    plan.launch(launch, *_padded(problem.inputs), stats, partials, state, values)


def total_terms(
    plan: Plan,
    problem: Problem,
    table: Table,
    stats: View,
    state: View,
    total: View | None,
    gradients: Gradients,
) -> None:
    team, dlogits_follow = Team(ceil_log2(_TOTAL_THREADS)), any(gradients.inputs)
    (grad, host_grad), (dscale, dbias) = _device_and_host(gradients.incoming), _padded(gradients.scalars, 2)
    packed = params.pack(
        table=table.params,
        team=team,
        mean=problem.mean,
        least_count=table.epilogue.empty_mean_is_zero,
        scale_is_temperature=problem.scale_is_temperature,
        dlogits_follow=dlogits_follow,
        level_descales=dlogits_follow and table.any_descales,
        grad=_operand(grad),
        dscale=_operand(dscale),
        dbias=_operand(dbias),
    )
    assumes = [
        f"kTotalThreads == {_TOTAL_THREADS}",
        f"sizeof({template('Totals', table.compute)}) <= {_TOTALS_BYTES}",
    ]
    kernel = table.kernel(
        "terms.cu", "total_terms", table.dtype, table.epilogue.coefficients, assumes=assumes
    )
    launch = Launch(kernel, 1, _TOTAL_THREADS, packed, team.shared_bytes(_TOTAL_THREADS, _TOTALS_BYTES))
    plan.launch(launch, state, stats, grad, host_grad, total, dscale, dbias)


def finish(
    plan: Plan,
    problem: Problem,
    table: Table,
    stats: View,
    sums: View,
    places: Sequence[Sums],
    sums_have_descale: bool,
    gradients: Sequence[View | None],
) -> None:
    team = _team(ceil_div(table.width * table.compute.itemsize, PACK_BYTES), _THREADS)
    packed = params.pack(
        table=table.params,
        team=team,
        width=table.width,
        normalize=problem.normalize,
        sums_have_descale=sums_have_descale,
        inputs=_matrices(table, problem.inputs),
        gradients=_matrices(table, gradients),
        sums=[each or Sums(range(0), 0, 0) for each in _padded(places, _MAX_SUMS)],
    )
    assumes = [f"kFinishThreads == {_THREADS}"]
    kernel = table.kernel("finish.cu", "finish_gradients", table.input_type, assumes=assumes)
    blocks = ceil_div(sum(x.shape[0] for x in gradients if x) * team.size, _THREADS)
    launch = Launch(kernel, blocks, _THREADS, packed, team.shared_bytes(_THREADS, table.compute.itemsize))
    plan.launch(launch, *_padded(problem.inputs), stats, sums, *_padded(gradients))


def _team(members: int, most: int) -> Team:
    return Team(ceil_log2(min(members, most)))


def _padded(items: Sequence[Any], count: int = _MAX_INPUTS) -> list[Any]:
    return [*items, *[None] * (count - len(items))]


def _device_and_host(x: View | HostFloat | None) -> tuple[View | None, HostFloat | float]:
    return (x, 0.0) if isinstance(x, View) else (None, x or 0.0)


def _operand(x: View | None) -> dict[str, int]:
    """An Operand, along the array's last axis."""
    if x is None:
        return {"type": 0, "stride": 0}
    return {"type": TYPE_CODES.index(x.dtype), "stride": (0, *x.layout.strides(x.shape))[-1]}


def _matrices(table: Table, matrices: Sequence[View | None]) -> dict[str, Any]:
    """Matrices, in which one that is None has no rows."""
    each = [
        {
            "rows": len(rows) if x else 0,
            "first_in_table": rows.start if x else 0,
            "row_stride": x.layout.strides(x.shape)[0] if x else 0,
            "items": _operand(x),
        }
        for x, rows in zip(_padded(matrices), _padded(table.inputs), strict=True)
    ]
    return {"at": each}
