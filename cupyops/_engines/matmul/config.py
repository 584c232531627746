"""A pass of the matmul engine, and a Config, which says how one runs."""

from enum import Enum, auto
from typing import NamedTuple

from ..._runtime.dtypes import FLOAT32, FLOATS, DType, compute_type
from ..._runtime.launch import Hardware
from ..._runtime.layout import WARP, round_up
from ..._runtime.tuning import TUNING

DEPTH = 64  # the items of a row that one step of the K loop takes; resident rows are padded to a multiple
SLICE = 64  # the columns that the K loop hands its consumer at once
GROUP_WARPS = 4  # of a warpgroup, which multiplies 64 rows
_RESERVED_SHARED_BYTES = 1024  # for each block. The most that one can have is a multiprocessor's less this
_WARPS_PER_MULTIPROCESSOR = 8  # of a fused kernel, whose threads take up to 255 registers
_COLUMN_DATA_PADDING = 48  # a ColumnData keeps two items of each array that it does not need


class Kind(Enum):
    """A consumer, by what it needs of registers."""

    FORWARD = auto()
    FORWARD_WITH_IDS = auto()
    FORWARD_WITH_LABELS = auto()  # or with limits
    BACKWARD = auto()
    BACKWARD_WITH_IDS = auto()  # or with limits
    BACKWARD_WITH_LABELS = auto()  # or with more than two coefficients
    SYMMETRIC = auto()  # a forward pass over half of a symmetric square
    SEARCH = auto()
    HARDEST = auto()  # or the ranks of several answers
    FILTERED = auto()  # a search with bounds, exclusions or skipped tiles
    MAXSIM = auto()
    MAXSIM_SHORT = auto()  # for documents that would leave much of a wider tile empty
    MAXSIM_OWN = auto()  # each query meets only its own documents


class Pass(NamedTuple):
    """What a Config is chosen for. The sizes are those of its largest launch."""

    kind: Kind
    rows: int
    columns: int
    width: int
    dtype: DType  # in which the rows are multiplied
    column_bytes: int  # of the consumer's ColumnData, for each column
    warp_column_bytes: int = 0  # and for each column and warp

    @property
    def compute(self) -> DType:
        """The scores' type."""
        return compute_type(self.dtype) if self.dtype in FLOATS else FLOAT32


class Config(NamedTuple):
    mainloop: str
    warps: int  # that hold scores
    rows: int  # of a thread block's tile
    columns: int
    stages: int = 2
    resident_width: int = 0  # of the rows that a block keeps; 0 for the K loop
    in_registers: bool = False  # whether it keeps them there, rather than in shared memory
    lanes: int = 4  # that share a row of scores
    slices: int = 1  # in which the consumer gets a tile
    splits: int = 1  # of the columns

    def __str__(self) -> str:
        return f"Config({self.tile}, splits={self.splits})"

    @property
    def tile(self) -> str:
        """Its name in the profile."""
        loop = "block reader" if not self.fused else "resident" if self.resident_width else "K loop"
        name = "stream" if self.mainloop == "stream" else f"{self.mainloop} {loop}"
        return f"{name}, tile={self.rows}x{self.columns}, warps={self.warps}, stages={self.stages}"

    @property
    def fused(self) -> bool:
        return self.mainloop != "cublas"

    @property
    def slice_columns(self) -> int:
        """The most scores of one row that the consumer gets at once."""
        return self.columns // self.slices

    @property
    def threads(self) -> int:
        return WARP * (self.warps + GROUP_WARPS * (self.mainloop == "sm90"))

    def shared_bytes(self, of: Pass) -> int:
        """At least the size of the mainloop's Memory."""
        per_column = of.column_bytes + self.warps * of.warp_column_bytes
        data = self.slice_columns * per_column + _COLUMN_DATA_PADDING
        if not self.fused:
            return self.stages * data
        if self.mainloop == "sm90":
            # Each ring has two mbarriers for each of its stages, and tiles begin at multiples of 1024 bytes.
            column_stages = self.slices * (self.stages if self.resident_width else 1)
            rows = self.stages * self.columns + self.rows * (1 if self.resident_width else self.stages)
            return (
                2 * rows * (self.resident_width or DEPTH)
                + 1024
                + round_up(column_stages * (data + 16) + 8, 1024)
            )
        if self.resident_width:
            stage = round_up(2 * self.columns * self.resident_width + data, 128)
            rows = 2 * self.rows * self.resident_width
            return stage + max(rows, stage + 128) if self.in_registers else 2 * stage + rows
        return self.stages * 2 * (self.rows + self.columns) * DEPTH + self.slices * data

    def blocks_per_multiprocessor(self, of: Pass, card: Hardware) -> int:
        by_registers = {"cublas": TUNING.readers_per_multiprocessor, "sm90": 1}.get(
            self.mainloop, _WARPS_PER_MULTIPROCESSOR // self.warps
        )
        return min(blocks_that_fit(self.shared_bytes(of), card), by_registers)

    def resident_blocks(self, of: Pass, card: Hardware) -> int:
        """The thread blocks that run at once on the whole card."""
        return card.multiprocessors * self.blocks_per_multiprocessor(of, card)


def blocks_that_fit(shared_bytes: int, card: Hardware) -> int:
    """In one multiprocessor's shared memory."""
    return (card.shared_bytes + _RESERVED_SHARED_BYTES) // (shared_bytes + _RESERVED_SHARED_BYTES)
