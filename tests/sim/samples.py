"""Values of every real type, and the sample of a cross that the usual run takes."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import BOOL, FLOATS, INTEGERS

REAL_TYPES = [dtype.name for dtype in (BOOL, *INTEGERS, *FLOATS)]


def samples(dtype):
    """The type's edge cases, and some ordinary values."""
    random = np.random.default_rng(5)
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        edges = np.array([info.min, info.min + 1, info.max - 1, info.max], dtype)
        small = np.array([*range(-3, 9), 15, 16, 31, 32, 63, 64]).astype(dtype)
        return np.concatenate([edges, small, random.integers(info.min, info.max, 12, dtype)])
    info = ml_dtypes.finfo(dtype)
    edges = [
        0,
        info.smallest_subnormal,
        info.smallest_normal,
        info.eps,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        info.max,
        np.inf,
    ]
    sizes = np.concatenate([np.array(edges, float), random.uniform(0, 1, 6), 10 ** random.uniform(0, 4.5, 6)])
    return np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)


def cross(cases, usual):
    """(name, type) pairs as parameters, marked `full` unless the name is a word of `usual[type]`."""
    return [
        pytest.param(name, dtype, marks=() if name in usual.get(dtype, "").split() else pytest.mark.full)
        for name, dtype in cases
    ]
