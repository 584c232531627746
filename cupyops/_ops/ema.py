"""The exponential moving average of a model's arrays.

It runs on addresses, so that no array object is needed. What depends on shapes and types is planned once.
Addresses may change from call to call, so what depends on them is done with NumPy, on all arrays at once.
"""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import cupy
import numpy as np

from .._engines.map import assign, copied, dense
from .._runtime.call import Array, Call, Real
from .._runtime.dtypes import BOOL, FLOATS, INT64, DType, compute_type, promote
from .._runtime.launch import Kernel, Launch, template
from .._runtime.layout import PACK_BYTES, Layout, Shape
from .._runtime.memory import overlap, same_elements
from .._runtime.tuning import TUNING, plan_cache

_THREADS, _ENTRIES = 256, 168
_PARAMS = np.dtype([("entries", [("target", INT64), ("online", INT64), ("end", INT64)], (_ENTRIES,))])

# An array without its address: device, type, shape, and strides in elements or None for C order.
Description: TypeAlias = tuple[int, DType, Shape, tuple[int, ...] | None]


def ema_update(*, target: Array | Iterable[Array], online: Array | Iterable[Array], momentum: Real) -> None:
    """In place, target = momentum · target + (1 - momentum) · online, for two arrays or two lists of them.

    A whole model takes one launch for every 168 arrays of a pair of types. Momentum 0 copies and 1 changes
    nothing. Keep the targets in float32 even where `online` is narrower: a 16-bit average stalls, and warns.
    Nothing is written unless every pair is valid.
    """
    call = Call("ema_update")
    momentum = call.finite("momentum", momentum, 0, 1)
    targets, onlines = listed(call, "target", target), listed(call, "online", online)
    if not targets:
        raise ValueError(call.message("target", "hold an array", "none (was it a generator, used up?)"))
    arrays = targets + onlines
    if (
        len(onlines) == len(targets)
        and set(map(type, arrays)) == {cupy.ndarray}
        and _update(arrays, momentum)
    ):
        return

    targets, onlines = _checked(call, targets, onlines, indexed=targets[0] is not target)
    with call:
        for i, j in _overlaps(targets, onlines):
            if i != j or not same_elements(targets[i], onlines[j]):
                onlines[j] = copied(onlines[j])
        pairs = [
            (x, y) if _same_order(_describe(x), _describe(y)) else (dense(x), dense(y))
            for x, y in zip(targets, onlines, strict=True)
        ]
        _update([pair[side] for side in (0, 1) for pair in pairs], momentum)
        for x, (staged, _) in zip(targets, pairs, strict=True):
            if staged is not x and momentum < 1:
                assign(x, staged)


def listed(call: Call, argument: str, value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        raise TypeError(
            call.message(argument, "be an array or a list of them", "a mapping (pass its values())")
        )
    return list(value) if isinstance(value, Iterable) and not hasattr(value, "__dlpack__") else [value]


def _checked(
    call: Call, targets: list[Any], onlines: list[Any], indexed: bool
) -> tuple[list[cupy.ndarray], list[cupy.ndarray]]:
    entry = "{}[{}]".format if indexed else "{}".format
    targets = [call.writable(entry("target", i), x, FLOATS) for i, x in enumerate(targets)]
    onlines = [call.array(entry("online", i), x, FLOATS) for i, x in enumerate(onlines)]
    if len(onlines) != len(targets):
        raise ValueError(call.message("online", f"hold {len(targets)} arrays like target", len(onlines)))
    for i, (x, y) in enumerate(zip(targets, onlines, strict=True)):
        call.shape(entry("online", i), y.shape, x.shape, entry("target", i))
    for i, j in _overlaps(targets, targets):
        if i < j:
            got = f"[{i}] and [{j}], which overlap"
            raise ValueError(call.message("target", "list each array once", got))
    return targets, onlines


def _describe(x: cupy.ndarray) -> Description:
    if x._c_contiguous:
        return x.data.device_id, x.dtype, x.shape, None
    # A stride that is no whole number of elements becomes 0, which is not dense.
    strides = tuple(0 if stride % x.itemsize else stride // x.itemsize for stride in x.strides)
    return x.data.device_id, x.dtype, x.shape, strides


def _update(arrays: list[cupy.ndarray], momentum: float) -> bool:
    return update_by_address(
        tuple(map(_describe, arrays)), [x.data.ptr for x in arrays], momentum, stacklevel=3
    )


def _overlaps(first: list[cupy.ndarray], second: list[cupy.ndarray]) -> list[tuple[int, int]]:
    """Every (i, j) for which first[i] and second[j] share memory."""
    lows, highs = np.array([cupy.byte_bounds(x) for x in second]).T
    return [
        (i, j)
        for i, (low, high) in enumerate(map(cupy.byte_bounds, first))
        for j in np.flatnonzero((lows < high) & (low < highs)).tolist()
        if first[i].size and second[j].size and (first[i] is second[j] or overlap(first[i], second[j]))
    ]


def update_by_address(
    described: tuple[Description, ...], addresses: Sequence[int], momentum: float, stacklevel: int = 2
) -> bool:
    """Move the first half of the arrays towards the second, on their device's current stream.

    `momentum` is in [0, 1]. Gives False, having done nothing, unless all arrays are floats on one device,
    each pair is dense with one shape and order, and no target overlaps another array but its very partner.
    `ema_update` either refuses the rest or brings it into this form.
    """
    plan = _plan(described)
    if plan is None:
        return False
    starts = np.array(addresses, np.int64)[plan.arrays]
    if (
        not starts.all()
        or (starts % plan.itemsizes).any()
        or _overlapping(starts, starts + plan.itemsizes * plan.sizes)
    ):
        return False
    if plan.stalls and 0 < momentum < 1:
        warnings.warn(
            "ema_update: a 16-bit target stalls, since small steps round to nothing; keep it in float32",
            RuntimeWarning,
            stacklevel + 1,
        )
    if momentum < 1:
        with cupy.cuda.Device(described[0][0]):
            for kernel, items, block_items, part in plan.launches:
                heads = starts[0, part] // plan.itemsizes[0, part] % items
                table, blocks = _table(starts[:, part], heads + plan.sizes[part], block_items)
                Launch(kernel, blocks, _THREADS, table)(
                    kernel.real.type(momentum), kernel.real.type(1 - momentum)
                )
    return True


def _same_order(target: Description, online: Description) -> bool:
    """Whether both are dense and hold the same index at each place."""
    shape = target[2]
    c_order = Layout.fresh(shape, BOOL).byte_strides
    first, second = (Layout(shape, each[3] or c_order, BOOL).strides(shape) for each in (target, online))
    order = sorted(range(len(shape)), key=lambda axis: -first[axis])
    return 0 in shape or first == second == Layout.fresh(shape, BOOL, order).strides(shape)


class _Batch(NamedTuple):
    kernel: Kernel
    items: int  # in a pack
    block_items: int
    part: slice  # of the plan's pairs


class _Plan(NamedTuple):
    """The pairs that are not empty, sorted by their types."""

    arrays: np.ndarray  # (2, pairs): where each target and its partner stand in the call
    itemsizes: np.ndarray  # (2, pairs)
    sizes: np.ndarray  # (pairs,)
    launches: list[_Batch]
    stalls: bool


@plan_cache
def _plan(described: tuple[Description, ...]) -> _Plan | None:
    count = len(described) // 2
    if len({each[0] for each in described}) != 1 or any(each[1] not in FLOATS for each in described):
        return None
    by_types: dict[tuple[DType, DType], list[int]] = {}
    for index, (target, online) in enumerate(zip(described[:count], described[count:], strict=True)):
        if target[2] != online[2] or not _same_order(target, online):
            return None
        if 0 not in target[2]:
            by_types.setdefault((target[1], online[1]), []).append(index)

    order: list[int] = []
    launches = []
    for types, indices in by_types.items():
        real, packs = compute_type(promote(types)), TUNING.ema_packs_per_thread
        items = PACK_BYTES // max(dtype.itemsize for dtype in types)
        expression = template("ema_update", *types, real, items, packs)
        kernel = Kernel(("ops/ema.cu",), expression, real, assumes=(f"kEmaThreads == {_THREADS}",))
        begin, order = len(order), order + indices
        for first in range(begin, len(order), _ENTRIES):
            part = slice(first, min(first + _ENTRIES, len(order)))
            launches.append(_Batch(kernel, items, _THREADS * packs * items, part))

    arrays = np.array(order, np.int64) + np.array([[0], [count]])
    itemsizes = np.array([each[1].itemsize for each in described])[arrays]
    sizes = np.array([math.prod(described[index][2]) for index in order], np.int64)
    return _Plan(arrays, itemsizes, sizes, launches, any(each[1].itemsize == 2 for each in described[:count]))


def _overlapping(starts: np.ndarray, ends: np.ndarray) -> bool:
    """For the bytes of the targets (row 0) and of their partners (row 1)."""
    target_starts, target_ends = np.sort(starts[0]), np.sort(ends[0])
    targets_met = target_starts.searchsorted(ends) - target_ends.searchsorted(starts, "right")
    is_its_target = (starts == starts[0]) & (ends == ends[0])
    return bool((targets_met > is_its_target).any())


def _table(starts: np.ndarray, lengths: np.ndarray, block_items: int) -> tuple[np.ndarray, int]:
    """The EmaParams, and how many blocks cover them."""
    padding = -lengths % block_items
    padded_ends = np.cumsum(lengths + padding)
    table = np.empty(1, _PARAMS)
    entries, used = table["entries"][0], len(lengths)
    entries["target"][:used], entries["online"][:used], entries["end"][:used] = *starts, padded_ends - padding
    entries[used:] = entries[used - 1]
    return table, int(padded_ends[-1]) // block_items
