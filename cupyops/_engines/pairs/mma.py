"""The geometry of the tensor-core mainloop (kernels_cu/pairs/mma.cuh), which Search and maxsim share."""

from typing import NamedTuple

from ..._runtime.dtypes import DType
from ..._runtime.launch import Hardware
from ..._runtime.layout import WARP, round_up
from ..._runtime.tuning import TUNING

_WARPS, _BLOCKS_PER_MULTIPROCESSOR, _MAX_WIDTH = 4, 2, 256
THREADS = _WARPS * WARP
WIDTH_STEP = 64
ASSUMED_WARPS = f"kTileWarps == {_WARPS}"


class TileShape(NamedTuple):
    slabs: int  # of 16 own rows, for each warp
    columns: int

    @property
    def rows(self) -> int:
        return _WARPS * 16 * self.slabs

    def shared_bytes(self, width: int, column_data_bytes: int) -> int:
        """The size of the Mainloop's Memory: the own rows, and two tiles with their ColumnData."""
        return self.rows * 2 * width + 2 * round_up(self.columns * 2 * width + column_data_bytes, 128)


def resident_blocks(device: Hardware, shared_bytes: int) -> int:
    """Those that run at once on the whole device."""
    return device.multiprocessors * min(device.shared_bytes // shared_bytes, _BLOCKS_PER_MULTIPROCESSOR)


def widest_tile(dtype: DType, device: Hardware) -> int:
    """The widest rows that tensor cores serve if they are multiplied in `dtype`; 0 for none."""
    return _MAX_WIDTH if dtype.itemsize == 2 and device.capability >= (8, 0) and TUNING.pairs_tiles else 0
