"""CuPy's own ufuncs and casts against NumPy's: code that nobody here wrote, on both sides."""

import itertools

import cupy
import numpy as np
import pytest

from tests.sim.samples import REAL_TYPES, cross, samples
from tests.support import FLOATS, INTEGERS, as_tuple, bfloat16, float16, float32, float64

pytestmark = [pytest.mark.sim, pytest.mark.extended]

# Correctly rounded on both sides, so the results must be equal.
EXACT = """
    add subtract multiply true_divide negative positive absolute square reciprocal sqrt sign signbit copysign
    floor_divide remainder fmod divmod maximum minimum fmax fmin floor ceil trunc rint modf frexp nextafter
    equal not_equal less less_equal greater greater_equal isnan isinf isfinite heaviside
    logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor invert left_shift right_shift gcd lcm
"""
# Held to 4 units in the last place.
CLOSE = """
    exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 power cbrt hypot deg2rad rad2deg
    sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh
"""


def is_whole(x):
    return x == np.floor(x)


def floor_of_quotient_misleads(x, y):
    return np.isinf(x) | np.isinf(y) | (is_whole(x / y) & (np.fmod(x, y) != 0)) | is_subnormal_float32(x / y)


def product_rounds_or_cancels(x, y):
    short = [is_whole(2 * value) & (abs(value) < 4) for value in (x, y)]
    return ~(short[0] & short[1]) | (np.fmod(x, y) == 0)


# Where CuPy itself differs from NumPy: the ufuncs, the types, and the inputs.
DIFFERENCES = {
    "x // y is floor(x / y)": ("floor_divide divmod", FLOATS, floor_of_quotient_misleads),
    "x % y is x - floor(x / y) * y": ("remainder divmod", FLOATS, product_rounds_or_cancels),
    "fmod goes through float64": (
        "fmod",
        INTEGERS,
        lambda x, y: np.maximum(abs(x + 0.0), abs(y + 0.0)) > 2**53,
    ),
    "+0 is above -0": ("maximum minimum fmax fmin", FLOATS, lambda x, y: (x == 0) & (y == 0)),
    "an infinity has no neighbour": ("nextafter", [float16], lambda x, y: np.isinf(x)),
    "a zero keeps its sign": ("nextafter", [bfloat16], lambda x, y: (x == 0) & (y == 0)),
    "integer 1 / 0 is 0": ("reciprocal", INTEGERS, lambda x: x == 0),
    "shifts read 32 bits of the count": (
        "left_shift right_shift",
        INTEGERS,
        lambda x, y: abs(y + 0.0) >= 2**32,
    ),
    "an overflowing lcm wraps another way": (
        "lcm",
        INTEGERS,
        lambda x, y: abs(x * (y + 0.0)) > np.iinfo(x.dtype).max,
    ),
    "a negative subnormal counts as zero": ("log log2 log10", [float64], lambda x: (x < 0) & (x > -1e-308)),
    "sums near zero cancel": (
        "logaddexp logaddexp2",
        FLOATS,
        lambda x, y: abs(np.maximum(x, y)) < 1,
    ),
}


def is_subnormal_float32(x):
    """CuPy compiles with -ftz=true, so these count as zero, going in and coming out."""
    return x.dtype in (float32, bfloat16) and (x != 0) & (abs(x) < 2.0**-126)


def disagreements(actual, expected, inputs, exempt, ulps=0):
    assert actual.dtype == expected.dtype
    same = actual == expected
    if expected.dtype in FLOATS:
        near = abs(actual.astype(float) - expected.astype(float)) <= ulps * np.spacing(abs(expected))
        same = np.where(same, np.signbit(actual) == np.signbit(expected), near)
        same |= np.isnan(actual) & np.isnan(expected)
    for x in (*inputs, expected):
        exempt = exempt | is_subnormal_float32(x)
    wrong = np.flatnonzero(~(same | exempt))
    return [([x[i].item() for x in inputs], actual[i].item(), expected[i].item()) for i in wrong]


def has_loop(name, dtype):
    if dtype == "bfloat16" and name in ("divmod", "sign"):  # CuPy widens the one; ml_dtypes has sign(-0) = -0
        return False
    ufunc, code = getattr(np, name), "f" if dtype == "bfloat16" else np.dtype(dtype).char
    return any(loop.startswith(f"{code * ufunc.nin}->") for loop in ufunc.types)


UFUNCS = cross(
    [case for case in itertools.product((EXACT + CLOSE).split(), REAL_TYPES) if has_loop(*case)],
    usual={
        "bool": "logical_xor",
        "int8": "floor_divide right_shift",
        "uint16": "multiply",
        "int32": "power remainder",
        "int64": "floor_divide left_shift",
        "uint64": "gcd",
        "float16": "add less exp",
        "bfloat16": "multiply tanh",
        "float32": "true_divide sqrt fmod maximum rint exp log1p power sin arctan2",
        "float64": "true_divide frexp expm1 log power tan cbrt",
    },
)


@np.errstate(all="ignore")
def compare(name, dtype, differences):
    ufunc, dtype = getattr(np, name), np.dtype(dtype)
    inputs = [x.ravel() for x in np.meshgrid(*[samples(dtype)] * ufunc.nin)]
    if name == "power" and dtype in INTEGERS:
        inputs[1] = np.maximum(inputs[1], 0)  # NumPy refuses the rest
    exempt, ulps = False, 4 if name in CLOSE.split() else 0
    for names, dtypes, where in differences:
        if name in names.split() and dtype in dtypes:
            exempt = exempt | where(*inputs)
    results = as_tuple(getattr(cupy, name)(*map(cupy.asarray, inputs)))
    pairs = zip(results, as_tuple(ufunc(*inputs)), strict=True)
    return [
        case for ours, theirs in pairs for case in disagreements(ours.get(), theirs, inputs, exempt, ulps)
    ]


@pytest.mark.parametrize(("name", "dtype"), UFUNCS)
def test_ufunc(name, dtype):
    assert compare(name, dtype, DIFFERENCES.values()) == []


@pytest.mark.full
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_each_listed_difference_is_real(difference):
    names, dtypes, _ = DIFFERENCES[difference]
    assert any(compare(names.split()[0], dtype, differences=[]) for dtype in dtypes)


CASTS = cross(
    itertools.permutations(REAL_TYPES, 2),
    usual={
        "float16": "bool",
        "float64": "int8",
        "uint64": "float32",
        "float32": "bfloat16",
        "int64": "int16",
    },
)


@pytest.mark.parametrize(("to", "source"), CASTS)
@np.errstate(all="ignore")
def test_cast(to, source):
    x, to = samples(np.dtype(source)), np.dtype(to)
    undefined = False
    if x.dtype in FLOATS and to in INTEGERS:
        undefined = ~((x.astype(float) >= np.iinfo(to).min) & (x.astype(float) < np.iinfo(to).max))
    assert disagreements(cupy.asarray(x).astype(to).get(), x.astype(to), [x], undefined) == []
