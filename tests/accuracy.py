"""The documented accuracy, as assertions. Each takes a result on the host and its exact value."""

import ml_dtypes
import numpy as np

from tests.support import FLOATS, bfloat16, float16, float32, float64, rounded

NORMWISE = {float64: 1e-10, float32: 1e-5, float16: 2e-3, bfloat16: 1e-2}

# The bounds on one element, for each family. They are 3 to 5 times the largest error that the tests meet on
# the simulator, which leaves room for a GPU's order of summation and its approximate instructions.
ROUNDED_ONCE = {float64: 8e-14, float32: 8e-6, float16: 4e-6, bfloat16: 4e-6}
SUMS = {float64: 2e-15, float32: 1e-6, float16: 1e-6, bfloat16: 1e-6}
ROW_TERMS = {float64: 2e-13, float32: 2.5e-6}
# A loss is never a 16-bit float. Those two entries are the documented bounds, for use with `held_to`.
LOSS_TERMS = {float64: 5e-14, float32: 1.5e-5, float16: 2e-3, bfloat16: 1e-2}
# For 16-bit inputs these round the operands of a product to 16 bits: Barlow Twins always to float16.
PAIRS = {float64: 6e-13, float32: 4e-5, float16: 6e-3, bfloat16: 3.5e-2}
CORRELATIONS = {float64: 1e-14, float32: 2.5e-6, float16: 4e-3, bfloat16: 3.5e-2}
BARLOW = {float64: 5e-13, float32: 1.5e-5, float16: 8e-3, bfloat16: 8e-3}
BARLOW_LOSS = {float64: 3e-14, float32: 3e-7, float16: 2.5e-4, bfloat16: 2.5e-4}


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


def normwise(got, expected, denominator=None, slack=1.0, held_to=None):
    """‖got - expected‖ / ‖expected‖, beyond the error of rounding `expected` to the result's type.

    Here and below, `held_to` is the type whose bound applies, by default the result's.
    """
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
    bound = slack * NORMWISE[np.dtype(held_to or got.dtype)]
    assert error - rounding <= bound * denominator, f"off by {error} in {denominator}"


def elementwise(got, expected, scale, bounds, slack=1.0, held_to=None):
    """Each element within its own rounding, and its family's bound times its `scale`."""
    bound = slack * bounds[np.dtype(held_to or got.dtype)] * scale
    assert_within(got, expected, 0.5 * ulp(np.abs(expected) + bound, got.dtype) + bound)


def magnitude(x):
    """Values that are not finite count as 0, so that they widen no neighbour's bound."""
    return np.where(np.isfinite(x), np.abs(x), 0.0)


def local_scale(expected, axis=-1):
    """An element's size, or its row's RMS where that is larger, since a small element is a cancelling sum."""
    size = magnitude(expected)
    if size.ndim == 0 or size.size == 0:
        return size
    rms = np.sqrt(np.mean(size**2, axis, keepdims=True))
    if size.shape[axis] < 8:  # so few elements may all cancel at once
        rms = np.maximum(rms, np.sqrt(np.mean(size**2)))
    return np.maximum(size, rms)


def close(got, expected, bounds=ROUNDED_ONCE, *, axis=-1, slack=1.0, element_slack=1.0, held_to=None):
    """The documented normwise bound, and each element against its row, which runs along `axis`.

    `slack` multiplies both bounds, and `element_slack` the second alone.
    """
    normwise(got, expected, slack=slack, held_to=held_to)
    if got.dtype in FLOATS:
        expected = np.asarray(expected, float64)
        elementwise(got, expected, local_scale(expected, axis), bounds, slack * element_slack, held_to)


def summed(got, expected, magnitudes):
    """A sum or a product, against `magnitudes`, the same operation on absolute values."""
    normwise(got, expected, np.linalg.norm(magnitude(magnitudes)))
    if got.dtype in FLOATS:
        elementwise(got, np.asarray(expected, float64), magnitude(magnitudes), SUMS)


def loss_value(got, expected, bounds=LOSS_TERMS, *, cancelling=0.0, slack=1.0, held_to=None):
    """Each term relative to itself, or if it is a difference, to the size of what is `cancelling`."""
    expected = np.asarray(expected, float64)
    size = magnitude(expected)
    normwise(got, expected, max(np.linalg.norm(size), cancelling * np.sqrt(size.size)), slack, held_to)
    elementwise(got, expected, np.maximum(size, cancelling), bounds, slack, held_to)
