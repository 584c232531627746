"""cuBLAS's GEMMs on NumPy.

Each public method stands in for CuPy's wrapper of the same name, or for the function of the C library.
"""

import ctypes
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from cupy.cuda import get_current_stream
from cupy_backends.cuda.api.runtime import CUDARuntimeError
from cupy_backends.cuda.libs.cublas import CUBLASError

from . import capture, memory, tracing
from .cublas_library import library_of
from .errors import KernelFault
from .native import machine, state

# cudaDataType
_F32, _F64, _F16, _C64, _C128, _BF16 = 0, 1, 2, 4, 5, 14
_DTYPES = {
    _F32: np.dtype(np.float32),
    _F64: np.dtype(np.float64),
    _F16: np.dtype(np.float16),
    _C64: np.dtype(np.complex64),
    _C128: np.dtype(np.complex128),
    _BF16: np.dtype(ml_dtypes.bfloat16),
}
# cublasComputeType_t; the code after each is its pedantic twin.
_COMPUTE_16F, _COMPUTE_32F, _COMPUTE_64F = 64, 68, 70
_FAST_32F = (74, 75, 77)  # may round float32 inputs to float16, bfloat16 or TF32; exact here
# CuPy also takes a cudaDataType for the compute type.
_LEGACY_COMPUTE = {
    _F16: _COMPUTE_16F,
    _F32: _COMPUTE_32F,
    _C64: _COMPUTE_32F,
    _F64: _COMPUTE_64F,
    _C128: _COMPUTE_64F,
}
# The (compute, input, output) types that cublasGemmEx accepts, and the type of alpha and beta for each.
_SCALE_TYPES = {
    (compute + pedantic, source, result): scale
    for compute, source, result, scale in (
        (_COMPUTE_16F, _F16, _F16, _F16),
        (_COMPUTE_32F, _F16, _F16, _F32),
        (_COMPUTE_32F, _F16, _F32, _F32),
        (_COMPUTE_32F, _BF16, _BF16, _F32),
        (_COMPUTE_32F, _BF16, _F32, _F32),
        (_COMPUTE_32F, _F32, _F32, _F32),
        (_COMPUTE_32F, _C64, _C64, _C64),
        (_COMPUTE_64F, _F64, _F64, _F64),
        (_COMPUTE_64F, _C128, _C128, _C128),
    )
    for pedantic in (0, 1)
} | {(compute, type, type): type for compute in _FAST_32F for type in (_F32, _C64)}
_OPERATIONS = _NO_TRANSPOSE, _TRANSPOSE, _CONJUGATE_TRANSPOSE = 0, 1, 2
_SCALARS_ON_DEVICE = 1
_NOT_INITIALIZED = 1  # cublasStatus_t
_WORKSPACE_ALIGNMENT = 256
_SCRIBBLED_BYTES = 1 << 20


@dataclass
class _Handle:
    device: int
    stream: int = 0
    math_mode: int = 0
    pointer_mode: int = 0
    workspace: tuple[int, int] = (0, 0)  # the address and size of the caller's, if it gave one


class _Matrices(NamedTuple):
    """A batch of column-major matrices as they lie in memory. `leading` and `stride` are in elements."""

    name: str
    address: int
    dtype: np.dtype[Any]
    batch: int
    rows: int
    columns: int
    leading: int
    stride: int

    @property
    def nbytes(self) -> int:
        return (self.batch if self.stride else 1) * self.rows * self.columns * self.dtype.itemsize

    def check(self, device: int) -> None:
        if self.leading < max(1, self.rows):
            raise _refusal(f"the leading dimension of {self.name} is {self.leading}, for {self.rows} rows")
        if not self.batch * self.rows * self.columns:
            return
        if self.address % self.dtype.itemsize:
            raise _refusal(f"{self.name} is misaligned")
        memory.check(*self.span(), f"cublas_gemm: {self.name} spans")
        if machine.device_of(self.address) != device:
            raise KernelFault(f"cublas_gemm: {self.name} belongs to another device than the handle")

    def view(self) -> np.ndarray:
        start, size = self.span()
        buffer = memoryview((ctypes.c_char * size).from_address(start))
        strides = [step * self.dtype.itemsize for step in (self.stride, 1, self.leading)]
        shape = self.batch, self.rows, self.columns
        return np.ndarray(shape, self.dtype, buffer, self.address - start, strides)

    def read(self, dtype: np.dtype[Any], operation: int = _NO_TRANSPOSE) -> np.ndarray:
        if not all(machine.rows_are_written(*columns) for columns in self._columns()):
            raise KernelFault(f"cublas_gemm reads {self.name}, but nothing has written some of this memory")
        values = self.view().astype(dtype, copy=False)
        if operation == _CONJUGATE_TRANSPOSE:
            values = values.conj()
        return values if operation == _NO_TRANSPOSE else values.mT

    def write(self, values: np.ndarray) -> None:
        self.view()[...] = values
        for columns in self._columns():
            machine.mark_rows_written(*columns)

    def span(self) -> tuple[int, int]:
        """The lowest address, and the bytes from there to the end."""
        reach, size = (self.batch - 1) * self.stride, self.dtype.itemsize
        elements = abs(reach) + (self.columns - 1) * self.leading + self.rows
        return self.address + min(reach, 0) * size, elements * size

    def _columns(self) -> list[tuple[int, int, int, int]]:
        """For each matrix: its address, and the length, number and pitch of its columns, in bytes."""
        size = self.dtype.itemsize
        starts = (self.address + i * self.stride * size for i in range(self.batch))
        return [(start, self.rows * size, self.columns, self.leading * size) for start in starts]


class _Product(NamedTuple):
    """A GEMM that cuBLAS has accepted."""

    left: _Matrices
    transa: int
    right: _Matrices
    transb: int
    result: _Matrices
    factors: list[Callable[[], Any]]  # they give alpha and beta
    device: int
    workspace: tuple[int, int]

    def run(self, stream: int) -> None:
        left, transa, right, transb, result, factors, device, workspace = self
        for operand in (left, right, result):  # a graph may outlive them
            operand.check(device)
        _use_workspace(*workspace)
        scale, keep = (read() for read in factors)
        k = left.rows if transa else left.columns
        if not state.skipping:
            dtype = np.promote_types(scale.dtype, np.float32)
            with np.errstate(all="ignore"):
                values = np.zeros((), dtype)
                if k and scale:  # by way of the transposes, which gives C's column-major order
                    values = scale * (right.read(dtype, transb).mT @ left.read(dtype, transa).mT).mT
                result.write(values + keep * result.read(dtype) if keep else values)
        tracing.record(
            "cublas_gemm",
            device,
            stream,
            bytes_read=left.nbytes + right.nbytes + (result.nbytes if keep else 0),
            bytes_written=result.nbytes,
            flops=2 * result.rows * result.columns * k * result.batch,
        )


class Cublas:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._handles: dict[int, _Handle] = {}
        self.library = library_of(self)

    def create(self) -> int:
        try:
            capture.check_unsafe("cublasCreate")
        except CUDARuntimeError as error:
            raise CUBLASError(_NOT_INITIALIZED) from error
        handle = next(self._numbers)
        self._handles[handle] = _Handle(machine.cuda_getDevice())
        return handle

    def destroy(self, handle: int) -> None:
        del self._handles[handle]

    def setStream(self, handle: int, stream: int) -> None:
        if capture.is_capturing(stream):  # CuPy's own refusal, not cuBLAS's
            raise NotImplementedError("calling cuBLAS API during stream capture is currently unsupported")
        self.cublasSetStream_v2(handle, stream)

    def cublasSetStream_v2(self, handle: int, stream: int) -> None:
        self._handles[handle].stream = stream
        self._handles[handle].workspace = 0, 0

    def cublasSetWorkspace_v2(self, handle: int, address: int, size: int) -> None:
        if address % _WORKSPACE_ALIGNMENT:
            raise KernelFault("cuBLAS would refuse a workspace that is not aligned to 256 bytes")
        self._handles[handle].workspace = address, size

    def getStream(self, handle: int) -> int:
        return self._handles[handle].stream

    def setMathMode(self, handle: int, mode: int) -> None:
        self._handles[handle].math_mode = mode

    def getMathMode(self, handle: int) -> int:
        return self._handles[handle].math_mode

    def setPointerMode(self, handle: int, mode: int) -> None:
        self._handles[handle].pointer_mode = mode

    def getPointerMode(self, handle: int) -> int:
        return self._handles[handle].pointer_mode

    def gemmStridedBatchedEx(self, handle: int, *arguments: int) -> None:
        # CuPy's wrapper puts the handle on the current stream before every call.
        self.setStream(handle, get_current_stream().ptr)
        self.cublasGemmStridedBatchedEx(handle, *arguments)

    def cublasGemmStridedBatchedEx(self, handle: int, *arguments: int) -> None:
        transa, transb, m, n, k, alpha = arguments[:6]
        a, a_type, lda, a_stride, b, b_type, ldb, b_stride = arguments[6:14]
        beta, c, c_type, ldc, c_stride, batch, compute, _algorithm = arguments[14:]
        if max(m, n, k, lda, ldb, ldc, batch) >= 2**31:
            raise OverflowError("value too large to convert to int")
        if min(m, n, k, batch) < 0 or transa not in _OPERATIONS or transb not in _OPERATIONS:
            raise _refusal("a size is negative or an operation unknown")
        scale_type = _SCALE_TYPES.get((_LEGACY_COMPUTE.get(compute, compute), a_type, c_type))
        if scale_type is None or a_type != b_type:
            raise _refusal(f"compute type {compute} does not go with types {a_type}, {b_type} and {c_type}")
        context = self._handles[handle]
        if context.device != machine.cuda_getDevice():
            raise _refusal(f"the handle is of device {context.device}, which is not current")

        left = _Matrices("A", a, _DTYPES[a_type], batch, *((k, m) if transa else (m, k)), lda, a_stride)
        right = _Matrices("B", b, _DTYPES[b_type], batch, *((n, k) if transb else (k, n)), ldb, b_stride)
        result = _Matrices("C", c, _DTYPES[c_type], batch, m, n, ldc, c_stride)
        for operand in (left, right, result):
            operand.check(context.device)
        if not batch * m * n:
            return
        _check_overlap(result, (left, right) if k else ())
        factors = [_scalar(context, address, _DTYPES[scale_type]) for address in (alpha, beta)]
        product = _Product(left, transa, right, transb, result, factors, context.device, context.workspace)
        capture.enqueue(context.stream, "a GEMM", product.run)

    def gemmEx(self, handle: int, *arguments: int) -> None:
        *head, b, b_type, ldb, beta, c, c_type, ldc, compute, algorithm = arguments
        as_batch = [*head, 0, b, b_type, ldb, 0, beta, c, c_type, ldc, 0, 1, compute, algorithm]
        self.gemmStridedBatchedEx(handle, *as_batch)

    def sgemmEx(self, handle: int, *arguments: int) -> None:
        self.gemmEx(handle, *arguments, _COMPUTE_32F, -1)


def _check_overlap(result: _Matrices, inputs: tuple[_Matrices, ...]) -> None:
    """cuBLAS takes these calls, and gives an undefined result."""
    if result.batch > 1 and np.shares_memory((written := result.view())[0], written[1:]):
        raise KernelFault("cublas_gemm: the matrices of C overlap each other")
    start, size = result.span()
    for operand in inputs:
        other_start, other_size = operand.span()
        near = start < other_start + other_size and other_start < start + size
        if near and np.shares_memory(result.view(), operand.view()):
            raise KernelFault(f"cublas_gemm: C overlaps {operand.name}")


def _use_workspace(address: int, size: int) -> None:
    """cuBLAS may write any of it. Poisoning its start shows up an array that was given the same memory."""
    if size:
        memory.check(address, size, "cublas_gemm: the workspace spans")
        if not state.skipping:
            ctypes.memset(address, 0xFF, min(size, _SCRIBBLED_BYTES))


def _scalar(context: _Handle, address: int, dtype: np.dtype[Any]) -> Callable[[], Any]:
    """What gives its value when the GEMM runs. One on the host is read at once."""

    def read() -> Any:
        return np.frombuffer(ctypes.string_at(address, dtype.itemsize), dtype)[0]

    def read_device() -> Any:
        memory.check(address, dtype.itemsize, "cublas_gemm: alpha or beta spans")
        return read()

    if not address:
        raise _refusal("alpha or beta is a null pointer")
    if context.pointer_mode == _SCALARS_ON_DEVICE:
        return read_device
    if machine.device_of(address) >= 0:
        raise _refusal("alpha or beta is in device memory, and the pointer mode says host")
    value = read()
    return lambda: value


def _refusal(reason: str) -> KernelFault:
    return KernelFault(f"cuBLAS would refuse this GEMM: {reason}")
