"""Rows of a table by index: embedding look-ups, and the visible tokens of a masked autoencoder."""

import math

import cupy
import numpy as np

from ._core.call import Array, Call, Operand, Shape
from ._core.dtypes import FLOATS, INTEGERS, NUMBERS_AND_BOOL, TypeSet, compute_type
from ._core.geometry import PACK_BYTES, Layout, ceil_div, shape_words
from ._core.launch import Kernel, Launch, by_value, template
from ._core.map import assign, empty
from ._core.overlap import overlap
from ._core.reduce import reduce
from ._core.scatter import keys_fit, scatter_sum
from ._core.tuning import TUNING, plan_cache

_THREADS = 256  # kGatherThreads
_WORDS = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "uint4"}


def gather_rows(
    table: Array, indices: Array, *, check: bool = True, out: Array | None = None
) -> cupy.ndarray:
    """The rows of `table` at `indices`: (n, d) with (k,) gives (k, d); (b, n, d) with (b, k) gives (b, k, d).

    An index outside [0, n) is an IndexError, for which the call waits for the device. With `check=False`
    nothing waits, and such a row is NaN, or 0 for integers.
    """
    call = Call("gather_rows")
    source, picks, shape = _operands(call, table, indices, NUMBERS_AND_BOOL)
    target = call.out(out, shape, source.dtype)
    with call:
        if call.flag("check", check):
            _check_range(call, picks, source.shape[-2])
        direct = target is not None and not overlap(target, source) and not overlap(target, picks)
        result = target if direct and target is not None else empty(shape, source.dtype)
        if result.size:
            _plan(Layout.of(source), Layout.of(picks), Layout.of(result))(source, picks, result)
        return result if direct or target is None else assign(target, result)


def gather_rows_backward(grad: Operand, table: Array, indices: Array, *, check: bool = True) -> cupy.ndarray:
    """The gradient of `table`, of which only the shape and type are used.

    Repeated indices add in a fixed order, as a tree in float32 or wider, in O(k log² k) time however they
    are spread. With `check=False` nothing waits, and an index outside [0, n) adds nothing.
    """
    call = Call("gather_rows_backward")
    source, picks, shape = _operands(call, table, indices, FLOATS)
    incoming = call.grad(grad, shape)
    rows = source.shape[-2]
    if not keys_fit(rows, picks.shape[-1]):
        raise ValueError(call.message("indices", f"be fewer than 2^64 / {rows} rows", picks.shape[-1]))
    with call:
        if call.flag("check", check):
            _check_range(call, picks, rows)
        if isinstance(incoming, float):
            incoming = assign(empty((), compute_type(source.dtype)), incoming)
        batch = () if source.ndim == 3 else None
        incoming = cupy.broadcast_to(incoming, shape)
        return scatter_sum(incoming[batch], picks[batch], rows, source.dtype).reshape(source.shape)


def _operands(
    call: Call, table: Array, indices: Array, types: TypeSet
) -> tuple[cupy.ndarray, cupy.ndarray, Shape]:
    """The two arrays, and the shape of the gathered rows."""
    source, picks = call.array("table", table, types), call.array("indices", indices, INTEGERS)
    if source.ndim not in (2, 3):
        raise ValueError(call.message("table", "have shape (n, d) or (b, n, d)", source.shape))
    if picks.ndim != source.ndim - 1 or picks.shape[:-1] != source.shape[:-2]:
        needed = "(k,)" if source.ndim == 2 else f"({len(source)}, k)"
        raise ValueError(
            call.message("indices", f"have shape {needed} for a table of {source.shape}", picks.shape)
        )
    return source, picks, (*picks.shape, source.shape[-1])


def _check_range(call: Call, indices: cupy.ndarray, rows: int) -> None:
    if indices.size == 0:
        return
    extremes = empty((2,), indices.dtype)
    for slot, operation in enumerate(("min", "max")):
        reduce(operation, indices, tuple(range(indices.ndim)), extremes[slot])
    for index in extremes.get().tolist():
        if not 0 <= index < rows:
            raise IndexError(call.message("indices", f"be in [0, {rows})", index))


@plan_cache
def _plan(table: Layout, indices: Layout, out: Layout) -> Launch:
    itemsize, (batch, count, width) = out.dtype.itemsize, (1, *out.shape)[-3:]
    strides = [list(x.strides((batch, *x.shape[-2:]))) for x in (table, out)]
    word = itemsize
    if all(own[-1] == 1 for own in strides):
        steps = (itemsize * n for n in (width, *strides[0][:-1], *strides[1][:-1]))
        word = math.gcd(PACK_BYTES, table.misalignment, out.misalignment, *steps)
    items = word // itemsize
    table_strides, out_strides = ([*(n // items for n in own[:-1]), own[-1]] for own in strides)

    shape, work = (batch, count, width // items), TUNING.gather_words_per_thread
    missing = np.full(PACK_BYTES // itemsize, math.nan if out.dtype in FLOATS else 0, out.dtype)
    walk = [
        *shape_words(shape),
        *(*table_strides, *indices.strides((batch, count)), 0, *out_strides),
        *(table.shape[-2], *missing.view(np.uint64).tolist()),
    ]
    kernel = Kernel(("gather.cu",), template("gather_rows", _WORDS[word], indices.dtype, work))
    return Launch(kernel, ceil_div(math.prod(shape), _THREADS * work), _THREADS, by_value(walk))
