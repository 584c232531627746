"""The exponential moving average of a model's arrays."""

from collections.abc import Iterable, Mapping
from typing import Any

import cupy
import numpy as np

from ._core import ema
from ._core.call import Array, Call, Real
from ._core.dtypes import FLOATS
from ._core.map import assign, copied, dense
from ._core.overlap import overlap, same_elements


def ema_update(*, target: Array | Iterable[Array], online: Array | Iterable[Array], momentum: Real) -> None:
    """In place, target = momentum · target + (1 - momentum) · online, for two arrays or two lists of them.

    A whole model takes one launch for every 168 arrays of a pair of types. Momentum 0 copies and 1 changes
    nothing. Keep the targets in float32 even where `online` is narrower: a 16-bit average stalls, and warns.
    Nothing is written unless every pair is valid.
    """
    call = Call("ema_update")
    momentum = call.finite("momentum", momentum, 0, 1)
    targets, onlines = _listed(call, "target", target), _listed(call, "online", online)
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
            (x, y) if ema.walk_alike(_form(x), _form(y)) else (dense(x), dense(y))
            for x, y in zip(targets, onlines, strict=True)
        ]
        _update([pair[side] for side in (0, 1) for pair in pairs], momentum)
        for x, (staged, _) in zip(targets, pairs, strict=True):
            if staged is not x and momentum < 1:
                assign(x, staged)


def _listed(call: Call, argument: str, value: Any) -> list[Any]:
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


def _form(x: cupy.ndarray) -> ema.Form:
    if x._c_contiguous:
        return x.data.device_id, x.dtype, x.shape, None
    # A stride that is no whole number of elements becomes 0, which is not dense.
    strides = tuple(0 if stride % x.itemsize else stride // x.itemsize for stride in x.strides)
    return x.data.device_id, x.dtype, x.shape, strides


def _update(arrays: list[cupy.ndarray], momentum: float) -> bool:
    return ema.update(tuple(map(_form, arrays)), [x.data.ptr for x in arrays], momentum, stacklevel=3)


def _overlaps(first: list[cupy.ndarray], second: list[cupy.ndarray]) -> list[tuple[int, int]]:
    """Every (i, j) for which first[i] and second[j] share memory."""
    lows, highs = np.array([cupy.byte_bounds(x) for x in second]).T
    return [
        (i, j)
        for i, (low, high) in enumerate(map(cupy.byte_bounds, first))
        for j in np.flatnonzero((lows < high) & (low < highs)).tolist()
        if first[i].size and second[j].size and (first[i] is second[j] or overlap(first[i], second[j]))
    ]
