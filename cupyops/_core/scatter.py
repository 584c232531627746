"""Adding rows into a table by index, without atomics: a merge sort of the indices, then sums of ranges."""

import itertools
import math
from typing import Any

import cupy

from .call import Shape
from .dtypes import INT64, UINT64, DType, compute_type, promote
from .geometry import PACK_BYTES, Layout, ceil_div, ceil_log2, shape_words
from .launch import Kernel, by_value, template
from .map import assign, empty
from .tuning import TUNING

_THREADS = 256  # kScatterThreads
_CHUNK_BITS = 6  # kChunkBits
_LEVELS = 8  # kLevels


def keys_fit(rows: int, count: int) -> bool:
    """Whether a row and a position share 64 bits."""
    return rows.bit_length() + ceil_log2(count) <= 64


def scatter_sum(grad: cupy.ndarray, indices: cupy.ndarray, rows: int, dtype: DType) -> cupy.ndarray:
    """A new (b, rows, d) array whose [b, r] is the sum of the grad[b, i] with indices[b, i] = r.

    An index that is out of range adds nothing. On the current device.
    """
    batch, count, width = grad.shape
    result = empty((batch, rows, width), dtype)
    if result.size == 0 or count == 0:
        return assign(result, 0)
    keys = [count, rows, ceil_log2(count)]  # the members of Keys
    ordered = _sorted_keys(indices, keys)
    starts = empty((batch, rows + 1), INT64)
    _launch("find_starts", starts.shape, keys, ordered, starts)

    real = compute_type(promote([grad.dtype, dtype]))
    chunks = [n for level in range(1, _LEVELS) if (n := count >> _CHUNK_BITS * level)]
    chunk_sums = empty((batch, sum(chunks), width), real)
    level_first = [0, *itertools.accumulate(chunks, initial=0), *[0] * _LEVELS][:_LEVELS]
    items, packs = PACK_BYTES // max(grad.itemsize, dtype.itemsize), TUNING.scatter_packs_per_thread
    for levels, ranges in enumerate([*chunks, rows]):
        bounds, out = (starts, result) if levels == len(chunks) else (None, chunk_sums)
        _launch(
            template("sum_ranges", grad.dtype, real, out.dtype, items, packs),
            (batch, ranges, ceil_div(width, items * packs)),
            [*keys, *Layout.of(grad).strides(grad.shape), width, levels, *level_first, sum(chunks)],
            *(ordered, bounds, grad, chunk_sums, out),
        )
    return result


def _sorted_keys(indices: cupy.ndarray, keys: list[int]) -> cupy.ndarray:
    shape, run = indices.shape, TUNING.scatter_first_run
    runs = empty(shape, UINT64)
    strides = Layout.of(indices).strides(shape)
    _launch(template("sort_runs", indices.dtype), shape, keys, indices, *strides, run, runs)
    while run < shape[1]:
        merged = empty(shape, UINT64)
        _launch("merge_runs", shape, keys, runs, run, run * TUNING.scatter_merged_runs, merged)
        runs, run = merged, run * TUNING.scatter_merged_runs
    return runs


def _launch(expression: str, shape: Shape, words: list[int], *arguments: Any) -> None:
    """One thread for each index of `shape`; `words` follow that shape in the kernel's walk."""
    kernel, walk = Kernel(("gather_backward.cu",), expression), by_value([*shape_words(shape), *words])
    kernel(ceil_div(math.prod(shape), _THREADS), _THREADS, walk, *arguments)
