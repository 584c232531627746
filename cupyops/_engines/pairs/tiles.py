"""The tensor-core path: tiles of logits that never leave the chip (kernels_cu/pairs/tiles.cu)."""

from collections.abc import Hashable, Iterator, Sequence

from ..._runtime import params
from ..._runtime.launch import Launch, template
from ..._runtime.layout import Shape, ceil_div, round_up
from ..._runtime.plan import Plan, View
from ..._runtime.splitting import quickest_splits
from ..._runtime.tuning import TUNING
from . import mma
from .mma import TileShape
from .table import Direction, Partials, Staged, Sums, Table, shifted, total_rows

# By width, and whether the mask has ids or limits: the shapes of the forward and of the backward pass.
# They are the largest that do not spill. Two slabs halve the reads of shared memory, which would otherwise
# set the speed.
_SHAPES = {
    (64, False): (TileShape(2, 64), TileShape(2, 64)),
    (64, True): (TileShape(2, 48), TileShape(2, 32)),
    (128, False): (TileShape(2, 64), TileShape(2, 48)),
    (128, True): (TileShape(2, 48), TileShape(1, 64)),
}
_WIDE_SHAPES = (TileShape(1, 32), TileShape(1, 32))


def padded(table: Table) -> Table:
    """The table as this path wants it."""
    return table._replace(params=table.params._replace(pitch=round_up(table.params.pitch, mma.WIDTH_STEP)))


def _shapes(table: Table) -> tuple[TileShape, TileShape]:
    forward, backward = _SHAPES.get((table.params.pitch, table.has_ids or table.has_limits), _WIDE_SHAPES)
    if table.epilogue.coefficients > 2:  # each takes registers for every column
        backward = backward._replace(columns=min(backward.columns, 48))
    return forward, backward


def _shared_bytes(shape: TileShape, table: Table, direction: Direction) -> int:
    """With MaskedLoop's ColumnData, in which an array that is not needed keeps two words."""
    columns, anchors = shape.columns, not direction.own_has_term
    fields = columns * (1 + direction.other_has_term * table.epilogue.coefficients)
    optional = ((table.has_ids, 2), (anchors, 1), (anchors and table.has_limits, 1))
    words = fields + sum(columns * size if present else 2 for present, size in optional)
    return shape.shared_bytes(table.params.pitch, 4 * words)


class Tiles:
    sums_have_descale = False

    def __init__(self, plan: Plan, staged: Staged) -> None:
        self._plan, self._staged, self._table = plan, staged, staged.table
        self._shapes = _shapes(self._table)
        self._results: dict[Hashable, View] = {}  # which the windows share

    def forward(self, window: range) -> Iterator[Partials]:
        """Absorbs the window's logits, and yields the rows that have no more."""
        table, size = self._table, self._table.epilogue.partial
        for region, largest in zip(table.regions_in(window), table.regions_in(table.windows[0]), strict=True):
            # The two directions of a mutual region have the same sizes, and so the same number of splits.
            rows, splits = region.with_terms, self._splits(largest.directions()[0], size, forward=True)
            partials = self._result(rows, (splits * len(rows), size))
            for direction in region.directions():
                if direction.own_has_term:
                    own = partials[shifted(direction.own, -rows.start)]
                    self._launch(direction, own, splits, len(rows), window == table.windows[0], forward=True)
            if window == table.windows[-1]:
                yield Partials(rows, splits, partials)

    def backward(
        self, window: range, wanted: Sequence[int]
    ) -> Iterator[tuple[Sequence[int], View, list[Sums]]]:
        """Sums dlogits times rows for the inputs `wanted`. Yields some of them with their sums, in turns."""
        table, pitch = self._table, self._table.params.pitch
        largest: list[Sums] = []
        for direction in self._directions(table.windows[0], wanted):
            largest.append(
                Sums(direction.own, self._splits(direction, pitch, forward=False), total_rows(largest))
            )
        # Tiles share no work between inputs, so large ones take turns with the memory for their sums.
        large = total_rows(largest) * pitch * table.compute.itemsize > TUNING.pairs_splits_bytes
        if large and len(wanted) > 1 and not table.params.interleaved:
            for each in wanted:
                yield from self.backward(window, [each])
            return
        sums, places = self._result(tuple(wanted), (total_rows(largest), pitch)), []
        for direction, (_, splits, start) in zip(self._directions(window, wanted), largest, strict=True):
            own = direction.own
            fresh = window in (table.windows[0], own)
            self._launch(direction, sums[range(start, sums.shape[0])], splits, len(own), fresh, forward=False)
            places.append(Sums(own, splits, start))
        yield wanted, sums, places

    def _directions(self, window: range, wanted: Sequence[int]) -> Iterator[Direction]:
        for region in self._table.regions_in(window):
            for direction in region.directions():
                if own := self._table.needed(direction.own, wanted):
                    yield direction._replace(own=own)

    def _result(self, key: Hashable, shape: Shape) -> View:
        return self._results.setdefault(key, self._plan.empty(shape, self._table.compute))

    def _splits(self, direction: Direction, results: int, *, forward: bool) -> int:
        """For a launch that leaves `results` floats for each own row and split."""
        shape = self._shapes[not forward]
        slots = mma.resident_blocks(self._plan.hardware, _shared_bytes(shape, self._table, direction))
        tiles = ceil_div(len(direction.other), shape.columns)
        return quickest_splits(
            tiles,
            blocks=ceil_div(len(direction.own), shape.rows),
            slots=slots,
            most=min(tiles, slots, TUNING.pairs_splits_bytes // (4 * results * len(direction.own))),
            overhead=TUNING.pairs_split_cost_in_tiles,
        )

    def _launch(
        self,
        direction: Direction,
        results: View,
        splits: int,
        split_stride: int,
        fresh: bool,
        *,
        forward: bool,
    ) -> None:
        table, staged, shape = self._table, self._staged, self._shapes[not forward]
        if forward:
            direction = direction._replace(other_has_term=False)
        own, other, *has_terms = direction
        shared = _shared_bytes(shape, table, direction)
        variant = (table.mask_type, table.dtype, table.params.pitch, *shape)
        loop = template("MaskedLoop", table.epilogue_type(forward), *variant, *has_terms)
        kernel = table.epilogue_kernel(
            "tiles.cu",
            "tiles_forward" if forward else "tiles_backward",
            *variant,
            *(() if forward else has_terms),
            forward=forward,
            assumes=(mma.ASSUMED_WARPS, f"sizeof({loop}::Loop::Memory) == {shared}"),
        )
        packed = params.pack(
            table=table.params,
            own=own,
            other=other,
            per_split=round_up(ceil_div(len(other), splits), shape.columns),
            split_stride=split_stride,
            fresh=fresh,
        )
        launch = Launch(kernel, (ceil_div(len(own), shape.rows), splits), mma.THREADS, packed, shared)
        rows = staged.rows(own), staged.rows(other)
        self._plan.launch(launch, *rows, staged.stats, staged.ids, results, *table.parameters)
