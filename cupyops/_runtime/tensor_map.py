"""Launches whose first two arrays go by tensor maps, through which Hopper's copy engine reads a matrix."""

import ctypes
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from .launch import Kernel, Launch, prepared

BOX_ITEMS = 64  # of 16 bits: the width of the 128-byte swizzle
_MAP_BYTES = 128


class Matrix(NamedTuple):
    """16-bit items in dense lines. The address and the stride must be multiples of 16 bytes."""

    lines: int
    items: int
    stride: int  # between lines, in items
    box_lines: int  # that one copy takes


class MappedLaunch(Launch):
    """`matrices` describes the two arrays, from the words of the params, which a plan's loop may move."""

    __slots__ = ("_matrices", "_own_matrices")
    plain_addresses = 2

    def __init__(
        self,
        kernel: Kernel,
        grid: tuple[int, ...],
        threads: int,
        params: np.ndarray,
        shared: int,
        matrices: Callable[[np.ndarray], tuple[Matrix, Matrix]],
    ) -> None:
        super().__init__(kernel, grid, threads, params, shared)
        self._matrices = matrices
        self._own_matrices = matrices(self.words)

    def __call__(self, *arguments: Any) -> None:
        super().__call__(*map(_encoded, arguments, self._own_matrices), *arguments[2:])

    def call_with(self, words: np.ndarray, *arguments: Any) -> None:
        super().call_with(words, *map(_encoded, arguments, self._matrices(words)), *arguments[2:])


# A map is a pure function of these two, and a training step meets the same addresses again and again.
@lru_cache(maxsize=4096)
def _encoded(address: int, matrix: Matrix) -> Any:
    from cuda.bindings import driver  # slow to import, and only this mainloop needs it

    # The driver wants a current context, which a new thread such as autograd's may lack.
    cupy.cuda.runtime.setDevice(cupy.cuda.runtime.getDevice())
    status, encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        2,
        address,
        [driver.cuuint64_t(matrix.items), driver.cuuint64_t(matrix.lines)],
        [driver.cuuint64_t(2 * matrix.stride)],
        [driver.cuuint32_t(BOX_ITEMS), driver.cuuint32_t(matrix.box_lines)],
        [driver.cuuint32_t(1)] * 2,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the driver refused a tensor map for {matrix} at {address:#x}: {status.name}")
    return prepared(np.frombuffer(ctypes.string_at(encoded.getPtr(), _MAP_BYTES), f"V{_MAP_BYTES}"))
