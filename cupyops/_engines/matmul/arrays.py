"""The parameters by which kernels_cu/matmul/arrays.cuh reads arrays of any type and stride."""

from typing import Any

import numpy as np

from ..._runtime.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64
from ..._runtime.plan import View

_TYPE_CODES = (
    FLOAT16,
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    *(np.dtype(f"{s}{n}") for n in (1, 2, 4, 8) for s in "iu"),
    "packed bits",
    BOOL,
)
_CODES = {kind: code for code, kind in enumerate(_TYPE_CODES)}


def vector(x: View | None, *, bits: bool = False) -> dict[str, int]:
    """A Vector, along the array's last axis."""
    if x is None:
        return {"type": 0, "stride": 0}
    return {"type": _CODES["packed bits" if bits else x.dtype], "stride": (0, *x.layout.strides(x.shape))[-1]}


def matrix(x: View | None, *, bits: bool = False) -> dict[str, Any]:
    """A Matrix. None has no rows."""
    if x is None:
        return {"rows": 0, "row_stride": 0, "items": vector(None)}
    return {"rows": x.shape[0], "row_stride": x.layout.strides(x.shape)[0], "items": vector(x, bits=bits)}
