"""The moving average of a whole model, from its arrays' addresses: no array object is needed.

What depends on shapes and types is planned once. Addresses may change from call to call, so what depends on
them is done with NumPy, on all arrays at once.
"""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import cupy
import numpy as np

from .call import Shape
from .dtypes import BOOL, FLOATS, DType, compute_type, promote
from .geometry import PACK_BYTES, Layout
from .launch import Kernel, template
from .tuning import TUNING, plan_cache

_THREADS = 256  # kEmaThreads
_ENTRIES = 168  # kEmaEntries

# An array without its address: device, type, shape, and strides in elements or None for C order.
Form: TypeAlias = tuple[int, DType, Shape, tuple[int, ...] | None]


def update(forms: tuple[Form, ...], addresses: Sequence[int], momentum: float, stacklevel: int = 2) -> bool:
    """Move the first half of the arrays towards the second, on their device's current stream.

    `momentum` is in [0, 1]. Gives False, having done nothing, unless all arrays are floats on one device,
    each pair is dense with one shape and order, and no target overlaps another array but its very partner.
    `ema_update` either refuses the rest or brings it into this form.
    """
    plan = _plan(forms)
    if plan is None:
        return False
    starts = np.array(addresses, np.int64)[plan.arrays]
    if (starts % plan.itemsizes).any() or _overlapping(starts, starts + plan.itemsizes * plan.sizes):
        return False
    if plan.stalls and 0 < momentum < 1:
        warnings.warn(
            "ema_update: a 16-bit target stalls, since small steps round to nothing; keep it in float32",
            RuntimeWarning,
            stacklevel + 1,
        )
    if momentum < 1:
        with cupy.cuda.Device(forms[0][0]):
            for kernel, items, block_items, part in plan.launches:
                heads = starts[0, part] // plan.itemsizes[0, part] % items
                table, blocks = _table(starts[:, part], heads + plan.sizes[part], block_items)
                kernel(blocks, _THREADS, table, momentum, 1 - momentum)
    return True


def walk_alike(target: Form, online: Form) -> bool:
    """Whether both are dense and hold the same index at each place."""
    shape = target[2]
    c_order = Layout.fresh(shape, BOOL).byte_strides
    first, second = (Layout(shape, form[3] or c_order, BOOL).strides(shape) for form in (target, online))
    order = sorted(range(len(shape)), key=lambda axis: -first[axis])
    return 0 in shape or first == second == Layout.fresh(shape, BOOL, order).strides(shape)


class _Launch(NamedTuple):
    kernel: Kernel
    items: int  # in a pack
    block_items: int
    part: slice  # of the plan's pairs


class _Plan(NamedTuple):
    """The pairs that are not empty, sorted by their types."""

    arrays: np.ndarray  # (2, pairs): where each target and its partner stand in the call
    itemsizes: np.ndarray  # (2, pairs)
    sizes: np.ndarray  # (pairs,)
    launches: list[_Launch]
    stalls: bool


@plan_cache
def _plan(forms: tuple[Form, ...]) -> _Plan | None:
    count = len(forms) // 2
    if len({form[0] for form in forms}) != 1 or any(form[1] not in FLOATS for form in forms):
        return None
    by_types: dict[tuple[DType, DType], list[int]] = {}
    for index, (target, online) in enumerate(zip(forms[:count], forms[count:], strict=True)):
        if target[2] != online[2] or not walk_alike(target, online):
            return None
        if 0 not in target[2]:
            by_types.setdefault((target[1], online[1]), []).append(index)

    order: list[int] = []
    launches = []
    for types, indices in by_types.items():
        real, packs = compute_type(promote(types)), TUNING.ema_packs_per_thread
        items = PACK_BYTES // max(dtype.itemsize for dtype in types)
        kernel = Kernel(("ema.cu",), template("ema_update", *types, real, items, packs), real)
        begin, order = len(order), order + indices
        for first in range(begin, len(order), _ENTRIES):
            part = slice(first, min(first + _ENTRIES, len(order)))
            launches.append(_Launch(kernel, items, _THREADS * packs * items, part))

    arrays = np.array(order, np.int64) + np.array([[0], [count]])
    itemsizes = np.array([form[1].itemsize for form in forms])[arrays]
    sizes = np.array([math.prod(forms[index][2]) for index in order], np.int64)
    return _Plan(arrays, itemsizes, sizes, launches, any(form[1].itemsize == 2 for form in forms[:count]))


def _overlapping(starts: np.ndarray, ends: np.ndarray) -> bool:
    """For the bytes of the targets (row 0) and of their partners (row 1)."""
    target_starts, target_ends = np.sort(starts[0]), np.sort(ends[0])
    targets_met = target_starts.searchsorted(ends) - target_ends.searchsorted(starts, "right")
    is_its_target = (starts == starts[0]) & (ends == ends[0])
    return bool((targets_met > is_its_target).any())


def _table(starts: np.ndarray, lengths: np.ndarray, block_items: int) -> tuple[np.ndarray, int]:
    """An EmaTable of ema.cu, and how many blocks cover it."""
    padding = -lengths % block_items
    padded_ends = np.cumsum(lengths + padding)
    table = np.empty((_ENTRIES, 3), np.int64)
    table[: len(lengths), :2] = starts.T
    table[: len(lengths), 2] = padded_ends - padding
    table[len(lengths) :] = table[len(lengths) - 1]
    return np.frombuffer(table, f"V{table.nbytes}"), int(padded_ends[-1]) // block_items
