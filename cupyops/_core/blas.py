"""The one place that calls cuBLAS: cublasGemmStridedBatchedEx, on arrays that it can address."""

import itertools
import threading
import weakref
from collections.abc import Sequence

import cupy
import numpy as np

from .diagnosis import explained
from .dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, compute_type
from .geometry import Axis, Layout, axes_of, in_memory_order, merged
from .tuning import plan_cache

MAX_SIZE = 2**31 - 1  # sizes, leading dimensions and the batch count are 32-bit ints

_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}  # cudaDataType
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16  # cublasMath_t; else split sums may be added in 16 bits


class _Handle:
    """The project's own, so that its math mode neither affects CuPy's calls nor is affected by them."""

    def __init__(self) -> None:
        from cupy_backends.cuda.libs import cublas  # loads the library, which import cupyops must not

        self.cublas, self.pointer = cublas, cublas.create()
        cublas.setMathMode(self.pointer, _DISALLOW_REDUCED_PRECISION_REDUCTION)
        weakref.finalize(self, cublas.destroy, self.pointer).atexit = False


class _Handles(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[int, _Handle] = {}

    def current(self) -> _Handle:
        device = cupy.cuda.runtime.getDevice()
        if device not in self.by_device:
            with explained:
                self.by_device[device] = _Handle()
        return self.by_device[device]


_HANDLES = _Handles()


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


def gemm(
    a: cupy.ndarray,
    b: cupy.ndarray,
    out: cupy.ndarray,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    allow_tf32: bool = False,
) -> None:
    """out = alpha a @ b + beta out on the current device and stream, accumulated in float32 or float64.

    a and b have one type, and out has that or, for a 16-bit type, float32. None is empty, each has a
    `matrix_form`, and out overlaps neither. Batch axes broadcast to out's.
    """
    layouts = Layout.of(a), Layout.of(b), Layout.of(out)
    forms = [form for form in map(matrix_form, layouts) if form]
    (a_row_major, lda), (b_row_major, ldb), (out_row_major, ldc) = forms
    # cuBLAS is column-major, so it sees a row-major product as outᵀ = bᵀ aᵀ.
    first, second = (1, 0) if out_row_major else (0, 1)
    m, n = out.shape[-2:][first], out.shape[-2:][second]
    transposed = (a_row_major != out_row_major, b_row_major != out_row_major)

    handle = _HANDLES.current()
    cublas = handle.cublas
    if a.dtype == FLOAT64:
        compute = cublas.CUBLAS_COMPUTE_64F
    elif a.dtype == FLOAT32 and allow_tf32:
        compute = cublas.CUBLAS_COMPUTE_32F_FAST_TF32
    else:
        compute = cublas.CUBLAS_COMPUTE_32F
    factors = np.array([alpha, beta], compute_type(a.dtype))  # read on the host, before the call returns
    alpha_address = factors.ctypes.data

    *looped, batch = batch_axes(*layouts)
    cublas.setStream(handle.pointer, cupy.cuda.get_current_stream().ptr)
    for index in itertools.product(*(range(axis.size) for axis in looped)):
        matrices = [
            (
                x.data.ptr
                + x.itemsize * sum(i * axis.strides[slot] for i, axis in zip(index, looped, strict=True)),
                _DATA_TYPES[x.dtype],
                leading,
                batch.strides[slot],
            )
            for slot, (x, leading) in enumerate(((a, lda), (b, ldb), (out, ldc)))
        ]
        cublas.gemmStridedBatchedEx(
            *(handle.pointer, int(transposed[first]), int(transposed[second]), m, n, a.shape[-1]),
            *(alpha_address, *matrices[first], *matrices[second]),
            *(alpha_address + factors.itemsize, *matrices[2]),
            *(batch.size, compute, cublas.CUBLAS_GEMM_DEFAULT),
        )
