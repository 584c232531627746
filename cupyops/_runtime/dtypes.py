"""The types that ops take, their promotion, and their names in the kernels."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Scalar: TypeAlias = bool | int | float | complex
# An operand's type for promotion: an array's dtype, or the Python type of a host scalar.
Kind: TypeAlias = DType | type

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

_FLOAT_NAMES = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "float", FLOAT64: "double"}
_INTEGER_NAMES = {
    np.dtype(f"{sign}{bits // 8}"): f"{sign}{bits}" for sign in "iu" for bits in (8, 16, 32, 64)
}
_COMPLEX_NAMES: dict[DType, str] = {
    np.dtype(np.complex64): "complex<float>",
    np.dtype(np.complex128): "complex<double>",
}
_C_NAMES = {BOOL: "bool", **_FLOAT_NAMES, **_INTEGER_NAMES, **_COMPLEX_NAMES}


@dataclass(frozen=True, eq=False)
class TypeSet:
    """The array types and host scalars that an argument may have, and how an error describes them."""

    description: str
    dtypes: frozenset[DType]
    scalars: tuple[type, ...] = (bool, int, float)

    def __contains__(self, dtype: object) -> bool:
        return dtype in self.dtypes


BOOLS = TypeSet("bool", frozenset({BOOL}), (bool,))
INTEGERS = TypeSet("an integer type", frozenset(_INTEGER_NAMES), (int,))
FLOATS = TypeSet("float16, bfloat16, float32 or float64", frozenset(_FLOAT_NAMES))
NUMBERS = TypeSet(f"an integer type, {FLOATS.description}", FLOATS.dtypes | INTEGERS.dtypes)
NUMBERS_AND_BOOL = TypeSet(f"bool, {NUMBERS.description}", NUMBERS.dtypes | BOOLS.dtypes)
ANY = TypeSet(
    "bool or a numeric type", NUMBERS_AND_BOOL.dtypes | frozenset(_COMPLEX_NAMES), (bool, int, float, complex)
)


def c_name(dtype: DType | None) -> str:
    """The type's name in kernels_cu/common/types.cuh. None is an operand that is left out."""
    return "Absent" if dtype is None else _C_NAMES[dtype]


def compute_type(dtype: DType) -> DType:
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype


def product_type(dtype: DType, precision: str) -> DType:
    """The matmul operand type for inputs of `dtype`. float16 has TF32's 11 bits, at twice its throughput."""
    return FLOAT16 if dtype == FLOAT32 and precision == "high" else dtype


def promote(kinds: Iterable[Kind]) -> DType:
    """NumPy 2's promotion, in which bfloat16 ranks as float16 does and the two together give float32."""
    return _promote(*kinds)


@lru_cache(maxsize=1024, typed=True)  # typed, since the dtype float64 equals the weak `float`
def _promote(*operands: Kind) -> DType:
    dtypes = {kind for kind in operands if isinstance(kind, np.dtype)}
    weak_scalars = [kind() for kind in operands if isinstance(kind, type)]
    if BFLOAT16 not in dtypes:
        return np.result_type(*dtypes, *weak_scalars)
    result = np.result_type(*dtypes - {BFLOAT16}, FLOAT32 if FLOAT16 in dtypes else FLOAT16, *weak_scalars)
    return BFLOAT16 if result == FLOAT16 else result
