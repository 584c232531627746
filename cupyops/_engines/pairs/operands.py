"""The parameters by which kernels_cu/pairs/operands.cuh reads arrays of any type and stride."""

from typing import Any

import numpy as np

from ..._runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from ..._runtime.plan import View

_TYPE_CODES = (
    FLOAT16,
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    *(np.dtype(f"{s}{n}") for n in (1, 2, 4, 8) for s in "iu"),
)


def operand(x: View | None) -> dict[str, int]:
    """An Operand, along the array's last axis."""
    if x is None:
        return {"type": 0, "stride": 0}
    return {"type": _TYPE_CODES.index(x.dtype), "stride": (0, *x.layout.strides(x.shape))[-1]}


def matrix(x: View | None, first_in_table: int = 0) -> dict[str, Any]:
    """A Matrix. None has no rows."""
    rows, stride = (x.shape[0], x.layout.strides(x.shape)[0]) if x else (0, 0)
    return {"rows": rows, "first_in_table": first_in_table, "row_stride": stride, "items": operand(x)}
