"""Products by cublasGemmStridedBatchedEx, on arrays that it can address."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import cupy
import numpy as np

from .blas_handle import with_gemm
from .dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, compute_type
from .layout import Axis, Layout, axes_of, in_memory_order, merged
from .plan import Plan, View
from .tuning import plan_cache

# cuBLAS takes leading dimensions up to 2^31 elements, but some of its kernels are wrong from 2^31 bytes.
_MAX_LEADING_BYTES = 2**31 - 1
MAX_COUNT = 2**31 - 1  # sizes and the batch count are 32-bit ints
# Within this size, a dense matrix of any type has a `matrix_form`.
MAX_SIZE = _MAX_LEADING_BYTES // FLOAT64.itemsize

# Some algorithms of cuBLAS 12.6.3 to 13.7 drop the tail of a long ragged K, such as 11,528.
_LONG_K = 4096
_K_MULTIPLE = 64

_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}  # cudaDataType
# cublasComputeType_t
_COMPUTE_32F = 68
_COMPUTE_64F = 70
_COMPUTE_TF32 = 77
_GEMM_DEFAULT = -1  # cublasGemmAlgo_t


@plan_cache
def matrix_form(x: Layout) -> tuple[bool, int] | None:
    """Whether the last two axes are row-major, and their leading dimension; None if they have none."""
    *batch_strides, row_stride, column_stride = x.strides(x.shape)
    rows, columns = x.shape[-2:]
    forms = (
        (True, columns, column_stride, row_stride if rows > 1 else columns),
        (False, rows, row_stride, column_stride if columns > 1 else rows),
    )
    for row_major, length, step, leading in forms:
        if (
            (step == 1 or length == 1)
            and length <= leading <= _MAX_LEADING_BYTES // x.dtype.itemsize
            and min(batch_strides, default=0) >= 0
        ):
            return row_major, leading
    return None


@plan_cache
def batch_axes(a: Layout, b: Layout, out: Layout) -> Sequence[Axis]:
    """The merged batch axes with the strides of (a, b, out), the longest last: one call covers that one."""
    shape = out.shape[:-2]
    strides = [x.strides((*shape, *x.shape[-2:]))[:-2] for x in (a, b, out)]
    return sorted(merged(in_memory_order(axes_of(shape, strides), 2), 3), key=lambda axis: axis.size)


def tf32_allowed() -> bool:
    """Whether the user has turned TF32 on for CuPy, as CUPY_TF32=1 does."""
    return bool(cupy._core.get_compute_type(FLOAT32) == cupy._core._routines_linalg.COMPUTE_TYPE_TF32)


def _k_ranges(k: int, out_dtype: DType) -> list[range]:
    """The inner axis, with the tail of a long ragged one apart. A 16-bit result would be rounded twice."""
    tail = k % _K_MULTIPLE
    if k > _LONG_K and tail and out_dtype.itemsize > 2:
        return [range(k - tail), range(k - tail, k)]
    return [range(k)]


def _required_form(x: Layout) -> tuple[bool, int]:
    form = matrix_form(x)
    if form is None:
        raise ValueError(
            f"cuBLAS needs each matrix's rows less than 2^31 bytes apart, got shape {x.shape} of {x.dtype}"
        )
    return form


class Gemm:
    """out = alpha a @ b + beta out, accumulated in float32 or float64. It is called with their addresses.

    a and b have one type, and out has that or, for a 16-bit type, float32. None is empty, each has a
    `matrix_form`, and out overlaps neither. Batch axes broadcast to out's.
    """

    def __init__(self, a: Layout, b: Layout, out: Layout, alpha: float, beta: float, tf32: bool) -> None:
        forms = [_required_form(x) for x in (a, b, out)]
        (a_row_major, _), (b_row_major, _), (out_row_major, _) = forms
        # cuBLAS is column-major, so it sees a row-major product as outᵀ = bᵀ aᵀ.
        self._order = first, second = (1, 0) if out_row_major else (0, 1)
        transposed = (int(a_row_major != out_row_major), int(b_row_major != out_row_major))
        m = out.shape[-2:][first]
        n = out.shape[-2:][second]

        *self._looped, batch = batch_axes(a, b, out)
        self._itemsizes = [x.dtype.itemsize for x in (a, b, out)]
        matrices = [
            (_DATA_TYPES[x.dtype], leading, stride)
            for x, (_, leading), stride in zip((a, b, out), forms, batch.strides, strict=True)
        ]
        # Host memory that cuBLAS reads: alpha, beta, and the beta of the call that adds the tail of K.
        self._factors = np.array([alpha, beta, 1], compute_type(a.dtype))
        compute = _COMPUTE_64F if a.dtype == FLOAT64 else _COMPUTE_32F
        options = batch.size, _COMPUTE_TF32 if a.dtype == FLOAT32 and tf32 else compute, _GEMM_DEFAULT
        k_strides = a.byte_strides[-1], b.byte_strides[-2]
        # For each call: cuBLAS's arguments between the handle and the addresses, and the inputs' offsets.
        self._calls = [
            (
                (transposed[first], transposed[second], m, n, len(k), self._factors.ctypes.data),
                k.start * k_strides[first],
                matrices[first],
                k.start * k_strides[second],
                (*matrices[second], self._factors[1 + i :].ctypes.data),
                (*matrices[2], *options),
            )
            for i, k in enumerate(_k_ranges(a.shape[-1], out.dtype))
        ]

    def __call__(self, *addresses: int) -> None:
        """On the current device and stream."""
        with_gemm(self._multiply, addresses)

    def _multiply(self, gemm: Callable[..., None], handle: int, addresses: Sequence[int]) -> None:
        first, second = self._order
        for at in self._batches(addresses) if self._looped else [addresses]:
            for sizes, left_offset, left, right_offset, right, out in self._calls:
                a, b = at[first] + left_offset, at[second] + right_offset
                gemm(handle, *sizes, a, *left, b, *right, at[2], *out)

    def _batches(self, addresses: Sequence[int]) -> Iterator[Sequence[int]]:
        """The addresses for each index of the batch axes that one call cannot cover."""
        for index in itertools.product(*(range(axis.size) for axis in self._looped)):
            steps = list(zip(index, self._looped, strict=True))
            yield [
                address + self._itemsizes[slot] * sum(i * axis.strides[slot] for i, axis in steps)
                for slot, address in enumerate(addresses)
            ]


_planned = plan_cache(Gemm)


def gemm(a: cupy.ndarray, b: cupy.ndarray, out: cupy.ndarray, beta: float, tf32: bool) -> None:
    _planned(Layout.of(a), Layout.of(b), Layout.of(out), 1.0, beta, tf32)(
        a.data.ptr, b.data.ptr, out.data.ptr
    )


def record_gemm(plan: Plan, a: View, b: View, out: View, *, alpha: float = 1.0, beta: float = 0.0) -> None:
    plan.add(_planned(a.layout, b.layout, out.layout, alpha, beta, False), a, b, out)
