"""The tensor-core path: tiles of logits that never leave the chip (kernels_cu/pairs/tiles.cu)."""

from collections.abc import Sequence
from typing import NamedTuple

import cupy

from ..geometry import WARP, ceil_div
from ..launch import Hardware, Kernel, Launch, by_value
from ..tuning import TUNING
from .table import Summed, Sweep, Table, Workspace, range_words, round_up, summed_rows

_WARPS, _BLOCKS_PER_MULTIPROCESSOR = 4, 2
_WIDTH_STEP, _MAX_WIDTH = 64, 256


class _Shape(NamedTuple):
    slabs: int  # of 16 own rows, for each warp
    columns: int  # of a tile

    @property
    def rows(self) -> int:
        return _WARPS * 16 * self.slabs

    def shared_bytes(self, table: Table, other_weighs: bool) -> int:
        """The size of a Sweep's Memory."""
        row_bytes, fields = 2 * table.pitch, 1 + other_weighs * table.scorer.weights
        tile = self.columns * (row_bytes + 4 * fields) + 8 * (self.columns if table.has_ids else 1)
        return self.rows * row_bytes + 2 * round_up(tile, 128)


# By width and whether there are ids: the shapes of the forward and of the backward pass. They are the largest
# that do not spill. Two slabs halve the reads of shared memory, which would otherwise set the speed.
_SHAPES = {
    (64, False): (_Shape(2, 64), _Shape(2, 64)),
    (64, True): (_Shape(2, 48), _Shape(2, 32)),
    (128, False): (_Shape(2, 64), _Shape(2, 48)),
    (128, True): (_Shape(2, 48), _Shape(1, 64)),
}
_WIDE_SHAPES = (_Shape(1, 32), _Shape(1, 32))


def tiled(table: Table, device: Hardware) -> Table | None:
    """The table with the pitch that this path needs; None if the path does not serve it."""
    serves = table.dtype.itemsize == 2 and table.pitch <= _MAX_WIDTH and device.capability >= (8, 0)
    return table._replace(pitch=round_up(table.pitch, _WIDTH_STEP)) if serves and TUNING.pairs_tiles else None


class Tiles:
    """A plan for both passes. `wanted` numbers the inputs whose gradients are to be made."""

    def __init__(self, table: Table, wanted: Sequence[int], slopes: bool, device: Hardware) -> None:
        self._table, self._device = table, device
        forward, backward = _SHAPES.get((table.pitch, table.has_ids), _WIDE_SHAPES)
        sweeps = [sweep for meeting in table.meetings for sweep in meeting.sweeps()]

        # The two directions of a loss have the same sizes, and so the same number of pieces.
        self.pieces, self._scores = 0, []
        kernel = self._kernel("score_tiles", forward, slopes)
        for sweep in sweeps:
            if sweep.own_weighs:
                scoring = sweep._replace(other_weighs=False)
                launch, self.pieces = self._launch(kernel, forward, scoring, table.scorer.stats, 0)
                self._scores.append(launch)

        self.summed: list[Summed] = []
        self._sums = []
        for sweep in sweeps:
            if own := table.needed(sweep.own, wanted):
                kernel = self._kernel("sum_tiles", backward, False, sweep.own_weighs, sweep.other_weighs)
                start = summed_rows(self.summed)
                launch, pieces = self._launch(kernel, backward, sweep._replace(own=own), table.pitch, start)
                self.summed.append(Summed(own, pieces, start))
                self._sums.append(launch)

    def score(self, workspace: Workspace, partials: cupy.ndarray) -> None:
        for launch in self._scores:
            launch(workspace.rows, workspace.facts, workspace.ids, partials)

    def sum_rows(self, workspace: Workspace, sums: cupy.ndarray, held: cupy.ndarray | None) -> None:
        for launch in self._sums:
            launch(workspace.rows, workspace.facts, workspace.ids, sums)

    def _kernel(self, name: str, shape: _Shape, slopes: bool, *weighing: bool) -> Kernel:
        table = self._table
        variant = (table.pitch, *shape, table.has_ids, *weighing)
        return table.kernel("tiles.cu", name, table.scorer_type(slopes), table.dtype, *variant)

    def _launch(
        self, kernel: Kernel, shape: _Shape, sweep: Sweep, results: int, start: int
    ) -> tuple[Launch, int]:
        """The launch of a sweep that leaves `results` floats for each row and piece, and its pieces."""
        shared = shape.shared_bytes(self._table, sweep.other_weighs)
        slots = self._device.multiprocessors * min(
            self._device.shared_bytes // shared, _BLOCKS_PER_MULTIPROCESSOR
        )
        blocks, tiles = ceil_div(len(sweep.own), shape.rows), ceil_div(len(sweep.other), shape.columns)

        def duration(pieces: int) -> int:
            waves = ceil_div(blocks * pieces, slots)
            return waves * (ceil_div(tiles, pieces) + TUNING.pairs_piece_cost_in_tiles)

        most = min(tiles, slots, TUNING.pairs_pieces_bytes // (4 * results * len(sweep.own)))
        per_piece = ceil_div(tiles, min(range(1, max(most, 1) + 1), key=duration))
        pieces = ceil_div(tiles, per_piece)
        words = (*self._table.words, *range_words(sweep.own, sweep.other), per_piece * shape.columns, start)
        return Launch(kernel, (blocks, pieces), _WARPS * WARP, by_value(words), shared), pieces
