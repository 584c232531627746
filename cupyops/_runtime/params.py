"""A kernel's first argument: a struct of named 64-bit fields, which the compiler checks against the C++.

    pack(team=Team(5), length=1024, strides=[{"of": [64, 1]}])

is the C++ `struct { Team team; i64 length; Strides<2> strides[1]; }`. A dict or a NamedTuple is a struct,
a list or a tuple an array, and a range a `Range`.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from .dtypes import UINT64, DType
from .layout import ceil_div, ceil_log2


def pack(**fields: Any) -> np.ndarray:
    """One element of a structured type, which CuPy passes by value."""
    words: list[int] = []
    structure = _flatten(fields, words)
    return np.array(words, UINT64).view(_dtype(structure))


def _flatten(value: Any, words: list[int]) -> Any:
    """Appends the value's words, and gives its structure in a form that can be a cache key."""
    if isinstance(value, int):
        return words.append(value % 2**64)
    if isinstance(value, range):
        value = {"first": value.start, "end": value.stop}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return tuple([(name, _flatten(member, words)) for name, member in value.items()])
    (item,) = {_flatten(each, words) for each in value}
    return len(value), item


@cache
def _dtype(structure: Any) -> DType:
    if structure is None:
        return UINT64
    if isinstance(structure[0], int):
        return np.dtype((_dtype(structure[1]), structure[:1]))
    return np.dtype([(name, _dtype(member)) for name, member in structure])


def layout_conditions(struct: str, dtype: DType) -> Iterator[str]:
    """C++ that is true if `struct` has the size of `dtype`, and each of its fields at the same place."""
    yield f"sizeof({struct}) == {dtype.itemsize}"
    for path, offset in _offsets(dtype, "", 0):
        # offsetof. NVRTC has no such macro, and 13.0, which PyPI's torch pins, no __builtin_offsetof.
        yield f"__INTADDR__(&(({struct}*)0)->{path[1:]}) == {offset}"


def _offsets(dtype: DType, path: str, offset: int) -> Iterator[tuple[str, int]]:
    if dtype.subdtype:
        item, (count,) = dtype.subdtype
        for index in sorted({0, count - 1}):
            yield from _offsets(item, f"{path}[{index}]", offset + index * item.itemsize)
    elif dtype.fields:
        for name, (member, start, *_) in dtype.fields.items():
            yield from _offsets(member, f"{path}.{name}", offset + start)
    else:
        yield path, offset


def extent(size: int) -> dict[str, int]:
    """An Extent of common/indexing.cuh. Its quotients are exact below 2^63."""
    return {"size": size, "multiplier": ceil_div(1 << 63 + ceil_log2(size), size), "shift": ceil_log2(size)}


def shape(sizes: Iterable[int]) -> dict[str, Any]:
    """A Shape of common/indexing.cuh."""
    return {"extents": [extent(size) for size in sizes]}


def strides(elements: Iterable[int]) -> dict[str, Any]:
    """A Strides of common/indexing.cuh."""
    return {"of": list(elements)}
