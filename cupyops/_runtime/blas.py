"""The one place that calls cuBLAS: cublasGemmStridedBatchedEx, on arrays that it can address."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import cupy
import numpy as np

from .diagnosis import explained
from .dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, compute_type
from .layout import Axis, Layout, axes_of, in_memory_order, merged
from .plan import Plan, View
from .tuning import plan_cache

MAX_SIZE = 2**31 - 1  # sizes, leading dimensions and the batch count are 32-bit ints

_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}  # cudaDataType
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77  # cublasComputeType_t
_GEMM_DEFAULT = -1  # cublasGemmAlgo_t
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16  # cublasMath_t; else split sums may be added in 16 bits


class _Handle:
    """The project's own, so that its math mode neither affects CuPy's calls nor is affected by them."""

    def __init__(self) -> None:
        from cupy_backends.cuda.libs import cublas  # loads the library, which import cupyops must not

        self.cublas, self.pointer = cublas, cublas.create()
        cublas.setMathMode(self.pointer, _DISALLOW_REDUCED_PRECISION_REDUCTION)


# By device. A call borrows one, since torch runs the backward pass on another thread, at peak memory, where
# a handle of that thread's own might not fit.
_IDLE_HANDLES: defaultdict[int, list[_Handle]] = defaultdict(list)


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
            and length <= leading <= MAX_SIZE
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


class Gemm:
    """out = alpha a @ b + beta out, accumulated in float32 or float64. It is called with their addresses.

    a and b have one type, and out has that or, for a 16-bit type, float32. None is empty, each has a
    `matrix_form`, and out overlaps neither. Batch axes broadcast to out's.
    """

    def __init__(self, a: Layout, b: Layout, out: Layout, alpha: float, beta: float, tf32: bool) -> None:
        forms = [form for form in map(matrix_form, (a, b, out)) if form]
        (a_row_major, _), (b_row_major, _), (out_row_major, _) = forms
        # cuBLAS is column-major, so it sees a row-major product as outᵀ = bᵀ aᵀ.
        self._order = first, second = (1, 0) if out_row_major else (0, 1)
        transposed = (int(a_row_major != out_row_major), int(b_row_major != out_row_major))
        m, n = out.shape[-2:][first], out.shape[-2:][second]

        *self._looped, batch = batch_axes(a, b, out)
        self._itemsizes = [x.dtype.itemsize for x in (a, b, out)]
        matrices = [
            (_DATA_TYPES[x.dtype], leading, stride)
            for x, (_, leading), stride in zip((a, b, out), forms, batch.strides, strict=True)
        ]
        self._factors = np.array([alpha, beta], compute_type(a.dtype))  # cuBLAS reads them on the host
        compute = _COMPUTE_64F if a.dtype == FLOAT64 else _COMPUTE_32F
        options = batch.size, _COMPUTE_TF32 if a.dtype == FLOAT32 and tf32 else compute, _GEMM_DEFAULT
        # cuBLAS's arguments after the handle, and after each of the three addresses.
        self._arguments = (
            (transposed[first], transposed[second], m, n, a.shape[-1], self._factors.ctypes.data),
            matrices[first],
            (*matrices[second], self._factors[1:].ctypes.data),
            (*matrices[2], *options),
        )

    def __call__(self, *addresses: int) -> None:
        """On the current device and stream."""
        idle = _IDLE_HANDLES[cupy.cuda.runtime.getDevice()]
        try:
            handle = idle.pop()
        except IndexError:
            handle = explained(_Handle)
        try:
            self._multiply(handle, addresses)
        finally:
            idle.append(handle)

    def _multiply(self, handle: _Handle, addresses: Sequence[int]) -> None:
        (first, second), (sizes, left, right, out) = self._order, self._arguments
        handle.cublas.setStream(handle.pointer, cupy.cuda.get_current_stream().ptr)
        for at in self._batches(addresses) if self._looped else [addresses]:
            handle.cublas.gemmStridedBatchedEx(
                handle.pointer, *sizes, at[first], *left, at[second], *right, at[2], *out
            )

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
