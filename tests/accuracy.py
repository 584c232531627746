"""The documented accuracy, as assertions. Each takes a result on the host and its exact value."""

import ml_dtypes
import numpy as np

from tests.support import FLOATS, bfloat16, float16, float32, float64, rounded

NORMWISE = {float64: 1e-10, float32: 1e-5, float16: 2e-3, bfloat16: 1e-2}


def ulp(exact, dtype):
    info = ml_dtypes.finfo(dtype)
    with np.errstate(invalid="ignore"):  # of a signalling NaN
        _, exponent = np.frexp(np.clip(np.abs(exact), float(info.smallest_normal), float(info.max)))
    return np.ldexp(float(info.eps), exponent - 1)


def assert_within(got, exact, bound):
    """Elementwise. NaN must meet NaN, and a value that overflows the type must be that infinity."""
    assert got.shape == exact.shape
    wide, nearest = rounded(got, exact.dtype), rounded(rounded(exact, got.dtype), exact.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        right = (np.abs(wide - exact) <= bound) | (wide == nearest) | (np.isnan(wide) & np.isnan(exact))
    wrong = np.argwhere(~np.atleast_1d(right))
    assert right.all(), f"{len(wrong)} wrong, first at {wrong[0]}: {wide[~right][:4]} for {exact[~right][:4]}"


def exact(got, expected):
    if got.dtype in FLOATS:
        return ulps(0)(got, expected)
    assert got.shape == np.shape(expected)
    np.testing.assert_array_equal(got, expected)


def ulps(single, double=None):
    """That many ulps from the correctly rounded value. 16-bit floats are float32 results, rounded once."""

    def check(got, expected):
        if got.dtype not in FLOATS:
            return exact(got, expected)
        expected = np.asarray(expected, np.result_type(expected, float64))
        computed_in = float64 if got.dtype == float64 else float32
        allowed = double if got.dtype == float64 and double is not None else single
        bound = allowed * ulp(expected, computed_in) + 0.5 * ulp(expected, got.dtype)
        if got.dtype.itemsize == 2:
            bound += 0.5 * ulp(expected, float32)
        if got.dtype in (float32, bfloat16):  # subnormals may count as zero
            bound = np.where(np.abs(expected) < 2.0**-126, 2.0**-126, bound)
        assert_within(got, expected, bound)

    return check


def activation(got, expected, scale=0.0):
    """One ulp in 16 bits, else relative, down to 1e-35. Near a gradient's root `scale` is its terms' size."""
    relative = 1e-12 if got.dtype == float64 else 5e-5
    bound = ulp(expected, got.dtype) if got.dtype.itemsize == 2 else relative * np.abs(expected)
    bound = np.where(np.abs(expected) < 1e-35, np.maximum(bound, 1e-35), bound)
    assert_within(got, expected, np.maximum(bound, relative * scale))


def normwise(got, expected, denominator=None, slack=1.0):
    """‖got - expected‖ / ‖expected‖, beyond the error of rounding `expected` to the result's type."""
    if got.dtype not in FLOATS:
        return exact(got, expected)
    expected = np.asarray(expected, float64)
    assert got.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(rounded(got, float64)[~finite], expected[~finite])
    error, rounding = (
        np.linalg.norm(rounded(x, float64)[finite] - expected[finite])
        for x in (got, rounded(expected, got.dtype))
    )
    denominator = np.linalg.norm(expected[finite]) if denominator is None else denominator
    assert error - rounding <= slack * NORMWISE[got.dtype] * denominator, f"off by {error} in {denominator}"


def loss_value(got, expected):
    """As `normwise`, with a denominator of at least the root of the number of terms."""
    normwise(got, expected, max(np.linalg.norm(np.nan_to_num(expected)), np.sqrt(np.size(expected))))
