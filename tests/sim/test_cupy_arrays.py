"""CuPy's own reductions, scans and indexing against NumPy's."""

import itertools

import cupy
import ml_dtypes
import numpy as np
import pytest

from tests.sim.samples import REAL_TYPES, cross, samples
from tests.support import FLOATS, widened

pytestmark = [pytest.mark.sim, pytest.mark.extended]

SHAPE = (5, 13, 40)
RANDOM = np.random.default_rng(8)
ROWS = RANDOM.integers(-5, 5, 7)
ORDER = RANDOM.permutation(SHAPE[2])
MASK = RANDOM.random(SHAPE) < 0.3


def small_numbers(dtype):
    """Every sum and product of these is exact in any order, even in bfloat16."""
    x = np.zeros(np.prod(SHAPE), int)
    x[:40] = np.resize([1, 2, -1, 1, 1], 40)
    return np.random.default_rng(9).permutation(x).reshape(SHAPE).astype(dtype)


def with_special_values(x):
    x = x.copy()
    x[0, 1, 2], x[1, 2, 3], x[1, 2, 30], x[4, 12, 39] = np.nan, np.inf, -np.inf, np.inf
    return x


def edge_cases(dtype):
    values = samples(dtype)
    if dtype in FLOATS:
        # CuPy flushes float32's subnormals, and its argmax gives any one of several NaNs.
        values = values[(values == 0) | (abs(values.astype(float)) >= 2.0**-126)]
    return np.random.default_rng(10).choice(values, SHAPE)


ARITHMETIC = "sum nansum prod cumsum mean var"
SELECTING = "max min argmax argmin nanmax any all count_nonzero"
LACKING = [("cumsum", "bfloat16"), ("var", "bfloat16")]  # in CuPy 14.2
REDUCTIONS = cross(
    [
        case
        for case in itertools.product(f"{ARITHMETIC} {SELECTING}".split(), REAL_TYPES)
        if case not in LACKING
    ],
    usual={
        "bool": "any",
        "int8": "sum",
        "int32": "cumsum",
        "float16": "max",
        "float32": "mean",
        "float64": "argmin",
    },
)


@pytest.mark.parametrize(("name", "dtype"), REDUCTIONS)
@np.errstate(invalid="ignore")
def test_reduction(name, dtype):
    dtype = np.dtype(dtype)
    x = edge_cases(dtype) if name in SELECTING.split() else small_numbers(dtype)
    if name == "prod":
        x = np.where(x == 0, 1, x).astype(dtype)
    inputs = [x, with_special_values(x)] if dtype in FLOATS else [x]
    for x, axis in itertools.product(inputs, (None, 0, 2)):
        actual = getattr(cupy, name)(cupy.asarray(x), axis=axis).get()
        assert actual.dtype == getattr(np, name)(x, axis=axis).dtype
        expected = getattr(np, name)(widened(x), axis=axis)
        if name in ("mean", "var"):  # these divide, so the order of summing shows
            np.testing.assert_allclose(
                widened(actual), expected, rtol=8 * float(ml_dtypes.finfo(actual.dtype).eps)
            )
        else:
            np.testing.assert_array_equal(widened(actual), expected)


def assigned(x, index, values):
    x[index] = values
    return x


INDEXING = {
    "slices": lambda xp, x: x[::-2, 1:, ::3].copy(),
    "transpose": lambda xp, x: xp.ascontiguousarray(x.transpose(2, 0, 1)),
    "rows": lambda xp, x: x[xp.asarray(ROWS)],
    "two_arrays": lambda xp, x: x[xp.asarray(ROWS), :, xp.asarray(ROWS)],
    "mask": lambda xp, x: x[xp.asarray(MASK)],
    "set_slice": lambda xp, x: assigned(x, np.s_[:, 1], x[0, 0]),
    "set_columns": lambda xp, x: assigned(x.copy(), np.s_[..., xp.asarray(ORDER)], x),
    "set_mask": lambda xp, x: assigned(x, xp.asarray(MASK), x[0, 0, 0].copy()),
    "where": lambda xp, x: xp.where(xp.asarray(MASK), x, x[0]).astype(x.dtype),  # CuPy widens bfloat16
    "concatenate": lambda xp, x: xp.concatenate([x, x[:, :2]], axis=1),
    "nonzero": lambda xp, x: xp.flatnonzero(x),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    cross(
        itertools.product(INDEXING, REAL_TYPES),
        usual={
            "uint8": "slices",
            "bfloat16": "rows",
            "float32": "mask",
            "bool": "nonzero",
            "int64": "set_columns",
        },
    ),
)
def test_indexing(name, dtype):
    x = edge_cases(np.dtype(dtype))
    actual, expected = INDEXING[name](cupy, cupy.asarray(x)).get(), INDEXING[name](np, x)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("name", "dtype"),
    cross(
        [
            *itertools.product(
                ("add", "maximum", "minimum"), ("int32", "uint32", "uint64", "float32", "float64")
            ),
            ("add", "float16"),
        ],
        usual={"float16": "add", "float32": "maximum"},
    ),
)
def test_scatter_with_repeated_indices(name, dtype):
    random = np.random.default_rng(11)
    index, values = random.integers(0, 7, 200), random.integers(0, 9, 200).astype(dtype)
    # An even length: CuPy updates a float16 by way of the whole word that it lies in.
    actual, expected = cupy.asarray(np.full(8, 4, dtype)), np.full(8, 4, dtype)
    getattr(cupy, name).at(actual, cupy.asarray(index), cupy.asarray(values))
    getattr(np, name).at(expected, index, values)
    np.testing.assert_array_equal(actual.get(), expected)
