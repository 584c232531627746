"""Matrix products: NumPy's rules, brought into the forms that cuBLAS can address."""

import math

import cupy

from .._engines.map import assign, copied
from .._runtime import blas
from .._runtime.call import Array, Call
from .._runtime.dtypes import FLOATS, DType, compute_type, promote
from .._runtime.layout import Layout
from .._runtime.memory import empty, overlap
from .._runtime.tuning import TUNING


def matmul(
    a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False, out: Array | None = None
) -> cupy.ndarray:
    """a @ b, with NumPy's batch broadcasting and its rules for 1-D operands.

    A transpose swaps the operand's last two axes, and leaves a 1-D operand as it is. Sums are kept in
    float32 or float64. float32 uses TF32 only if that is turned on for CuPy (CUPY_TF32=1).
    """
    call = Call("matmul")
    left, right = _operand(call, "a", a, transpose_a), _operand(call, "b", b, transpose_b)
    rows, columns = left.shape[-2:-1], right.shape[1:][-1:]  # () for a vector
    left, right = left if rows else left[None], right if columns else right[:, None]
    if left.shape[-1] != right.shape[-2]:
        needed = f"have {left.shape[-1]} rows, one for each column of a"
        raise ValueError(call.message("b", needed, f"{right.shape[-2]} (after any transposes)"))
    batch = call.broadcast({"the batch axes of a": left.shape[:-2], "b": right.shape[:-2]})
    shape, dtype = (*batch, *rows, *columns), promote([left.dtype, right.dtype])
    target = call.out(out, shape, dtype)

    with call:
        result = empty(shape, dtype) if target is None else target
        if result.size == 0 or left.shape[-1] == 0:
            return assign(result, 0)
        matrices = result[..., slice(None) if rows else None, slice(None) if columns else None]
        if overlap(matrices, left) or overlap(matrices, right):
            assign(matrices, _product(left, right, empty(matrices.shape, dtype), dtype))
        else:
            _product(left, right, matrices, dtype)
    return result


def _operand(call: Call, argument: str, value: Array, transpose: bool) -> cupy.ndarray:
    x = call.array(argument, value, FLOATS)
    if x.ndim == 0:
        raise ValueError(call.message(argument, "have at least one axis", "a 0-d array"))
    return x.swapaxes(-1, -2) if call.flag(f"transpose_{argument}", transpose) and x.ndim > 1 else x


def _product(
    a: cupy.ndarray, b: cupy.ndarray, out: cupy.ndarray, dtype: DType, beta: float = 0.0
) -> cupy.ndarray:
    """out = a @ b + beta out, with a and b in `dtype`. Copies only what cuBLAS cannot address."""
    if max(a.shape[-1], math.prod(out.shape[:-2]), *out.shape[-2:]) > blas.MAX_SIZE:
        return _product_in_halves(a, b, out, dtype, beta)
    a, b = (x if x.dtype == dtype and blas.matrix_form(Layout.of(x)) else _compact(x, dtype) for x in (a, b))
    target = out
    if not blas.matrix_form(Layout.of(out)):
        target = _writable_copy(out, beta)
    if _calls(a, b, target) > TUNING.matmul_max_calls:
        a, b = (
            copied(cupy.broadcast_to(x, (*out.shape[:-2], *x.shape[-2:]))) if x.ndim > 2 else x
            for x in (a, b)
        )
        target = target if target._c_contiguous else _writable_copy(out, beta)

    blas.gemm(*_folded(a, b, target), beta, blas.tf32_allowed())
    return out if target is out else assign(out, target)


def _compact(x: cupy.ndarray, dtype: DType) -> cupy.ndarray:
    """A copy in C order, in which a matrix that the batch shares is still stored once."""
    return copied(x[tuple(slice(None if stride else 1) for stride in x.strides[:-2])], dtype)


def _writable_copy(out: cupy.ndarray, beta: float) -> cupy.ndarray:
    return copied(out) if beta else empty(out.shape, out.dtype)


def _calls(a: cupy.ndarray, b: cupy.ndarray, out: cupy.ndarray) -> int:
    *looped, _ = blas.batch_axes(Layout.of(a), Layout.of(b), Layout.of(out))
    return math.prod(axis.size for axis in looped)


def _folded(
    a: cupy.ndarray, b: cupy.ndarray, out: cupy.ndarray
) -> tuple[cupy.ndarray, cupy.ndarray, cupy.ndarray]:
    """A dense batch against one matrix, as in a linear layer, is a single tall product."""
    rows = out.size // out.shape[-1]
    whole_batch = a.size == rows * a.shape[-1] and rows <= blas.MAX_SIZE
    if b.ndim == 2 and a.ndim > 2 and whole_batch and a._c_contiguous and out._c_contiguous:
        return a.reshape(rows, -1), b, out.reshape(rows, -1)
    return a, b, out


def _product_in_halves(
    a: cupy.ndarray, b: cupy.ndarray, out: cupy.ndarray, dtype: DType, beta: float
) -> cupy.ndarray:
    """Halves a size that does not fit cuBLAS's 32-bit ints."""

    def halves(x: cupy.ndarray, axis: int) -> list[cupy.ndarray]:
        return cupy.array_split(x, 2, axis) if x.ndim >= -axis and x.shape[axis] > 1 else [x, x]

    if a.shape[-1] > blas.MAX_SIZE:
        total = out if out.dtype == compute_type(dtype) else empty(out.shape, compute_type(dtype))
        for left, right, carried in zip(halves(a, -1), halves(b, -2), (beta, 1.0), strict=True):
            _product(left, right, total, dtype, carried)
        return out if total is out else assign(out, total)

    axes = range(-out.ndim, 0 if max(out.shape[-2:]) > blas.MAX_SIZE else -2)
    axis = max(axes, key=lambda i: out.shape[i])
    lefts, rights = [a, a] if axis == -1 else halves(a, axis), [b, b] if axis == -2 else halves(b, axis)
    for left, right, part in zip(lefts, rights, halves(out, axis), strict=True):
        _product(left, right, part, dtype, beta)
    return out
