"""Records a pass with few rows, which reads its columns once (kernels_cu/matmul/mainloop_stream.cuh)."""

import math

from ..._runtime.dtypes import DType
from ..._runtime.launch import Hardware, template
from ..._runtime.layout import PACK_BYTES, WARP, ceil_div, round_up
from ..._runtime.plan import Plan, View
from ..._runtime.tuning import TUNING
from .config import Config, Pass, blocks_that_fit
from .product import Mainloop, Matmul

_CONFIG = Config("stream", warps=8, rows=16, columns=256, lanes=WARP)
_STEP_BYTES = 128  # of each row of B


def can_stream(of: Pass, b: View, card: Hardware) -> bool:
    """Whether the rows of `b` are dense, and those of A are few enough to stay in shared memory."""
    dense = b.size > 0 and (of.width == 1 or b.layout.byte_strides[1] == b.dtype.itemsize)
    fits = of.rows <= _CONFIG.rows and _fixed_bytes(of) + _bytes_of_a(of, b.dtype) <= card.shared_bytes
    return dense and fits and not TUNING.mainloop and "stream" not in TUNING.refused


class Stream(Matmul):
    """A pass that `can_stream`. A has the pass's type, and B any type that converts to it exactly.

    If that type has one byte, both are packed bits.
    """

    def __init__(self, plan: Plan, name: str, of: Pass, b: View, most_splits: int) -> None:
        """Each launch takes some rows of `b`, or of an array whose rows are as well aligned."""
        card = plan.hardware
        tensor_cores = of.dtype.itemsize == 2 and card.capability >= (8, 0)
        row_stride = b.layout.strides(b.shape)[0]
        access = math.gcd(
            PACK_BYTES, b.layout.misalignment, *(n * b.dtype.itemsize for n in (row_stride, of.width))
        )
        struct = template(
            "Stream",
            *(("Bits", "Bits") if of.dtype.itemsize == 1 else (of.dtype, b.dtype)),
            access,
            tensor_cores,
        )
        self._loop = Mainloop(
            struct,
            _fixed_bytes(of),
            _bytes_of_a(of, b.dtype),
            (f"{struct}::kDepth == {_STEP_BYTES // b.dtype.itemsize} && kStreamRows == {_CONFIG.rows}",),
        )
        fitting = blocks_that_fit(self._loop.memory_bytes + self._loop.further_bytes, card)
        slots = card.multiprocessors * min(fitting, 1 + tensor_cores)
        splits = max(min(slots, ceil_div(of.columns, _CONFIG.columns), most_splits), 1)
        super().__init__(plan, name, of, _CONFIG._replace(splits=splits))

    def _mainloop(self, a: View, b: View) -> Mainloop:
        return self._loop

    def _leading_dimension(self, x: View) -> int:
        return x.layout.strides(x.shape)[0]


def _fixed_bytes(of: Pass) -> int:
    """At least the size of the mainloop's Memory."""
    scores = _CONFIG.rows * (_CONFIG.columns + 8) * of.compute.itemsize
    return scores + _CONFIG.columns * of.column_bytes + 128


def _bytes_of_a(of: Pass, b_type: DType) -> int:
    row = round_up(of.width, _STEP_BYTES // b_type.itemsize) * of.dtype.itemsize + 64
    return round_up(of.rows, 4) * row
