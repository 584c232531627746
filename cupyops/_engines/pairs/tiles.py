"""The tensor-core path: tiles of logits that never leave the chip (kernels_cu/pairs/tiles.cu)."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._runtime import params
from ..._runtime.dtypes import DType
from ..._runtime.launch import Hardware, Launch, template
from ..._runtime.layout import WARP, ceil_div, round_up
from ..._runtime.plan import Plan, View
from ..._runtime.tuning import TUNING
from .table import Direction, Staged, Sums, Table, total_rows

_WARPS, _BLOCKS_PER_MULTIPROCESSOR = 4, 2
_WIDTH_STEP, _MAX_WIDTH = 64, 256


class _TileShape(NamedTuple):
    slabs: int  # of 16 own rows, for each warp
    columns: int

    @property
    def rows(self) -> int:
        return _WARPS * 16 * self.slabs

    def shared_bytes(self, table: Table, other_has_term: bool) -> int:
        """The size of the Mainloop's Memory."""
        row_bytes, fields = 2 * table.params.pitch, 1 + other_has_term * table.epilogue.coefficients
        tile = self.columns * (row_bytes + 4 * fields) + 8 * (self.columns if table.has_ids else 1)
        return self.rows * row_bytes + 2 * round_up(tile, 128)


# By width and whether there are ids: the shapes of the forward and of the backward pass. They are the largest
# that do not spill. Two slabs halve the reads of shared memory, which would otherwise set the speed.
_SHAPES = {
    (64, False): (_TileShape(2, 64), _TileShape(2, 64)),
    (64, True): (_TileShape(2, 48), _TileShape(2, 32)),
    (128, False): (_TileShape(2, 64), _TileShape(2, 48)),
    (128, True): (_TileShape(2, 48), _TileShape(1, 64)),
}
_WIDE_SHAPES = (_TileShape(1, 32), _TileShape(1, 32))


def widest_tile(dtype: DType, device: Hardware) -> int:
    """The widest rows that this path serves if they are multiplied in `dtype`; 0 for none."""
    return _MAX_WIDTH if dtype.itemsize == 2 and device.capability >= (8, 0) and TUNING.pairs_tiles else 0


class Tiles:
    sums_have_descale = False

    def __init__(self, plan: Plan, table: Table) -> None:
        pitch = round_up(table.params.pitch, _WIDTH_STEP)
        self._plan, self.table = plan, table._replace(params=table.params._replace(pitch=pitch))
        self._shapes = _SHAPES.get((pitch, table.has_ids), _WIDE_SHAPES)
        self._directions = [each for region in table.regions for each in region.directions()]

    def forward(self, staged: Staged) -> View:
        """Gives each term's Partial, once for each split."""
        table, size = self.table, self.table.epilogue.partial
        with_terms = [each._replace(other_has_term=False) for each in self._directions if each.own_has_term]
        launches = [self._launch(each, size, 0, forward=True) for each in with_terms]
        # The two directions of a loss have the same sizes, and so the same number of splits.
        splits = launches[0][1] if launches else 0
        partials = self._plan.empty((splits, table.params.terms, size), table.compute)
        for launch, _ in launches:
            self._plan.launch(launch, *staged, partials)
        return partials

    def backward(
        self, staged: Staged, wanted: Sequence[int]
    ) -> Iterator[tuple[Sequence[int], View, list[Sums]]]:
        """Sums dlogits times rows for the inputs `wanted`. Yields some of them with their sums, in turns."""
        table, pitch = self.table, self.table.params.pitch
        launches, places = self._backward_launches(wanted)
        # Tiles share no work between inputs, so large ones take turns with the memory for their sums.
        large = total_rows(places) * pitch * table.compute.itemsize > TUNING.pairs_splits_bytes
        if large and len(wanted) > 1 and not table.params.interleaved:
            for each in wanted:
                yield from self.backward(staged, [each])
            return
        sums = self._plan.empty((total_rows(places), pitch), table.compute)
        for launch in launches:
            self._plan.launch(launch, *staged, sums)
        yield wanted, sums, places

    def _backward_launches(self, wanted: Sequence[int]) -> tuple[list[Launch], list[Sums]]:
        launches: list[Launch] = []
        places: list[Sums] = []
        for direction in self._directions:
            if own := self.table.needed(direction.own, wanted):
                start, pitch = total_rows(places), self.table.params.pitch
                launch, splits = self._launch(direction._replace(own=own), pitch, start, forward=False)
                launches.append(launch)
                places.append(Sums(own, splits, start))
        return launches, places

    def _launch(self, direction: Direction, results: int, start: int, *, forward: bool) -> tuple[Launch, int]:
        """A launch that leaves `results` floats for each own row and split, and its splits."""
        table, device, shape = self.table, self._plan.hardware, self._shapes[not forward]
        own, other, own_has_term, other_has_term = direction
        shared = shape.shared_bytes(table, other_has_term)
        slots = device.multiprocessors * min(device.shared_bytes // shared, _BLOCKS_PER_MULTIPROCESSOR)
        blocks, tiles = ceil_div(len(own), shape.rows), ceil_div(len(other), shape.columns)

        def duration(splits: int) -> int:
            waves = ceil_div(blocks * splits, slots)
            return waves * (ceil_div(tiles, splits) + TUNING.pairs_split_cost_in_tiles)

        most = min(tiles, slots, TUNING.pairs_splits_bytes // (4 * results * len(own)))
        per_split = ceil_div(tiles, min(range(1, max(most, 1) + 1), key=duration))
        splits = ceil_div(tiles, per_split)

        variant = (table.dtype, table.params.pitch, *shape, table.has_ids)
        mainloop = template("MaskedLoop", table.epilogue_type(forward), *variant, other_has_term)
        kernel = table.epilogue_kernel(
            "tiles.cu",
            *(
                ("tiles_forward", *variant)
                if forward
                else ("tiles_backward", *variant, own_has_term, other_has_term)
            ),
            forward=forward,
            assumes=(f"kTileWarps == {_WARPS}", f"sizeof({mainloop}::Memory) == {shared}"),
        )
        packed = params.pack(
            table=table.params, own=own, other=other, per_split=per_split * shape.columns, start=start
        )
        return Launch(kernel, (blocks, splits), _WARPS * WARP, packed, shared), splits
