"""Scatter-add without atomics: a merge sort of the indices, then a segmented sum."""

import itertools
import math
from typing import Any

from ..._runtime import params
from ..._runtime.dtypes import INT64, UINT64, compute_type, promote
from ..._runtime.launch import Kernel, Launch, template
from ..._runtime.layout import PACK_BYTES, Shape, ceil_div, ceil_log2
from ..._runtime.plan import Plan, View
from ..._runtime.tuning import TUNING
from ..map import record_assign

_THREADS = 256
_CHUNK_BITS = 6
_LEVELS = 8


def keys_fit(rows: int, count: int) -> bool:
    """Whether a row index and a position fit in one 64-bit sort key."""
    return rows.bit_length() + ceil_log2(count) <= 64


def scatter_sum(
    plan: Plan, grad: View, indices: View, result: View, weights: View | None = None
) -> View | None:
    """result[b, r] = Σ weights[i] grad[b, i] where indices[b, i] = r. Out-of-range indices are skipped.

    Unless an array is empty, gives the (batch, rows + 1) running counts of the indices.
    """
    batch, count, width = grad.shape
    rows = result.shape[1]
    if result.size == 0 or count == 0:
        record_assign(plan, result, 0)
        return None
    keys = {"count": count, "rows": rows, "position_bits": ceil_log2(count)}
    sorted_keys = _sorted_keys(plan, indices, keys)
    starts = plan.empty((batch, rows + 1), INT64)
    plan.launch(_launch("find_starts", starts.shape, keys=keys), sorted_keys, starts)

    real = compute_type(promote([grad.dtype, result.dtype]))
    chunks = [n for level in range(1, _LEVELS) if (n := count >> _CHUNK_BITS * level)]
    chunk_sums = plan.empty((batch, sum(chunks), width), real)
    items = PACK_BYTES // max(grad.dtype.itemsize, result.dtype.itemsize)
    packs = TUNING.scatter_packs_per_thread
    for levels, ranges in enumerate([*chunks, rows]):
        bounds, out = (starts, result) if levels == len(chunks) else (None, chunk_sums)
        launch = _launch(
            template("sum_ranges", grad.dtype, real, out.dtype, items, packs, weights is not None),
            (batch, ranges, ceil_div(width, items * packs)),
            keys=keys,
            grad=params.strides(grad.layout.strides(grad.shape)),
            width=width,
            levels=levels,
            level_first=[0, *itertools.accumulate(chunks, initial=0), *[0] * _LEVELS][:_LEVELS],
            chunks=sum(chunks),
        )
        plan.launch(launch, sorted_keys, bounds, grad, weights, chunk_sums, out)
    return starts


def _sorted_keys(plan: Plan, indices: View, keys: dict[str, int]) -> View:
    shape = indices.shape
    run = TUNING.scatter_first_run
    runs = plan.empty(shape, UINT64)
    strides = params.strides(indices.layout.strides(shape))
    sort = _launch(template("sort_runs", indices.dtype), shape, keys=keys, indices=strides, run=run)
    plan.launch(sort, indices, runs)
    while run < shape[1]:
        merged = plan.empty(shape, UINT64)
        merged_run = run * TUNING.scatter_merged_runs
        plan.launch(_launch("merge_runs", shape, keys=keys, run=run, merged_run=merged_run), runs, merged)
        runs = merged
        run = merged_run
    return runs


def _launch(expression: str, shape: Shape, **fields: Any) -> Launch:
    """One thread for each index of `shape`."""
    assumes = (f"kScatterThreads == {_THREADS}", f"kChunkBits == {_CHUNK_BITS}")
    packed = params.pack(threads={"shape": params.shape(shape)}, **fields)
    kernel = Kernel(("scatter/scatter.cu",), expression, assumes=assumes)
    return Launch(kernel, ceil_div(math.prod(shape), _THREADS), _THREADS, packed)
