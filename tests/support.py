"""Moving arrays to the device in a chosen layout, and back."""

from contextlib import contextmanager

import cupy
import ml_dtypes
import numpy as np

from cupyops._runtime import tuning

float16, bfloat16, float32, float64 = FLOATS = tuple(
    map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
)
INTEGERS = tuple(np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8))
NUMBERS = FLOATS + INTEGERS
BOOL = np.dtype(bool)


def tuned_paths():
    """A context in which even tiny arrays take the tuned kernels, and each temporary has exact bounds."""
    return tuning.override(map_min_elements=1, reduce_min_elements=1, separate_temporaries=True)


@contextmanager
def tf32_in_cupy():
    """What CUPY_TF32=1 sets."""
    before = cupy._core.get_compute_type(float32)
    cupy._core.set_compute_type(float32, cupy._core._routines_linalg.COMPUTE_TYPE_TF32)
    try:
        yield
    finally:
        cupy._core.set_compute_type(float32, before)


def rounded(values, dtype):
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values).astype(dtype)


def widened(array):
    """Floats as float64, for a reference; other types as they are."""
    return rounded(array, float64) if array.dtype in FLOATS else array


def device(values, dtype=float32):
    return cupy.asarray(rounded(values, dtype))


def view_of(array, base, view):
    """A device array with the values of `array` and the strides and offset that `view` has in `base`."""
    view[...] = array
    offset = view.ctypes.data - base.ctypes.data
    return cupy.ndarray(view.shape, view.dtype, cupy.asarray(base).data + offset, view.strides)


def host(x):
    """Read back as bytes, so that no kernel stands between a result and its check."""
    if x.size == 0:
        return np.empty(x.shape, x.dtype)
    reaches = [(n - 1) * stride for n, stride in zip(x.shape, x.strides, strict=True)]
    before, after = -sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    span = cupy.ndarray((before + after + x.itemsize,), np.uint8, x.data - before).get()
    return np.ndarray(x.shape, x.dtype, span, before, x.strides).copy()


def _padded(array, pad):
    return np.full((*array.shape[:-1], pad(array.shape[-1])), 3, array.dtype)


def _misaligned(array):
    base = np.full(array.size + 1, 3, array.dtype)
    return view_of(array, base, base[1:].reshape(array.shape))


def _transposed(array):
    base = np.empty(array.shape[::-1], array.dtype)
    return view_of(array, base, base.T)


def _reversed(array):
    base = np.empty(array.shape, array.dtype)
    return view_of(array, base, np.flip(base))


def _strided(array):
    base = _padded(array, lambda n: 2 * n)
    return view_of(array, base, base[..., ::2])


def _second_half(array):
    base = _padded(array, lambda n: 2 * n)
    return view_of(array, base, base[..., array.shape[-1] :])


def _ragged(array):
    base = _padded(array, lambda n: n + 3)
    return view_of(array, base, base[..., 1:-2])


LAYOUTS = {
    "dense": lambda array: cupy.asarray(np.array(array, order="C")),
    "misaligned": _misaligned,
    "transposed": _transposed,
    "reversed": _reversed,
    "strided": _strided,
    "second_half": _second_half,
    "ragged": _ragged,
}


def laid_out(array, layout):
    return LAYOUTS[layout if array.ndim and array.size else "dense"](array)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def traffic(trace):
    return sum(launch.bytes_read + launch.bytes_written for launch in trace.launches)
