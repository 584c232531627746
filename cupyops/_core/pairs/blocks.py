"""The cuBLAS path: the products of the rows in blocks of bounded size, and a fused kernel over each block."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cupy

from ..blas import gemm
from ..geometry import WARP, Team, ceil_div
from ..launch import Hardware, Launch, by_value
from ..map import empty
from ..tuning import TUNING
from .table import Meeting, Summed, Table, Workspace, intersection, range_words, round_up, summed_rows

_THREADS = 256
_ALONG_ROWS, _DOWN_COLUMNS = Team(5), Team(3, 5)
_WEIGHED_ROWS, _WEIGHED_COLUMNS = 4 * _THREADS // WARP, 4 * WARP  # by one block of threads
_ALIGNMENT = 8  # items: cuBLAS's fast kernels want rows on 16-byte boundaries


class _Product(NamedTuple):
    """sums[target] (+)= weights[part] @ table[other], where `transposed` swaps the block's axes first."""

    transposed: bool
    part: slice
    other: slice
    target: slice
    beta: float


class _Block(NamedTuple):
    rows: slice
    columns: slice
    shape: tuple[int, int]
    pitch: int
    scores: tuple[Launch, ...]
    weigh: Launch
    products: tuple[_Product, ...]


class Blocks:
    """A plan for both passes. `wanted` numbers the inputs whose gradients are to be made."""

    def __init__(self, table: Table, wanted: Sequence[int], slopes: bool, device: Hardware) -> None:
        self._table, self._slopes = table, slopes
        cuts = [list(_cut(meeting, table)) for meeting in table.meetings]
        # A symmetric meeting starts on its diagonal, so only its second block has a pass down the columns.
        self.pieces = max(_pieces(block, device) for block in cuts[0][:2]) if cuts else 0
        self.summed: list[Summed] = []
        self._blocks: list[_Block] = []
        for meeting, blocks in zip(table.meetings, cuts, strict=True):
            self._plan_meeting(meeting, blocks, wanted)
        self._items = max((block.shape[0] * block.pitch for block in self._blocks), default=0)

    def score(self, workspace: Workspace, partials: cupy.ndarray) -> cupy.ndarray:
        """Gives the buffer that holds the last block, with which `sum_rows` can start."""
        buffer = empty((self._items,), self._table.compute)
        for block in self._blocks:
            products = _multiply(block, workspace.rows, buffer)
            for launch in block.scores:
                launch(products, workspace.facts, workspace.ids, partials)
        return buffer

    def sum_rows(self, workspace: Workspace, sums: cupy.ndarray, held: cupy.ndarray | None) -> None:
        table, rows = self._table, workspace.rows
        buffer = empty((self._items,), table.compute) if held is None else held
        weights = buffer if table.dtype == table.compute else empty((self._items,), table.dtype)
        for block in reversed(self._blocks):
            if not block.products:
                continue
            if held is None or block is not self._blocks[-1]:
                _multiply(block, rows, buffer)
            block.weigh(buffer, workspace.facts, workspace.ids, weights)
            matrix = _view(block, weights)
            for transposed, part, other, target, beta in block.products:
                gemm((matrix.T if transposed else matrix)[part], rows[other], sums[target], beta=beta)

    def _plan_meeting(self, meeting: Meeting, blocks: list[Meeting], wanted: Sequence[int]) -> None:
        targets = []
        for sweep in meeting.sweeps():
            targets.append(Summed(self._table.needed(sweep.own, wanted), 1, summed_rows(self.summed)))
            self.summed.append(targets[-1])
        if meeting.symmetric:  # only its upper blocks are made, and they serve their columns too
            targets *= 2
        written: set[int] = set()
        products = {block: tuple(_products(block, targets, written)) for block in reversed(blocks)}
        scored: set[int] = set()
        self._blocks += [self._plan_block(block, products[block], scored) for block in blocks]

    def _plan_block(self, block: Meeting, products: tuple[_Product, ...], scored: set[int]) -> _Block:
        table, (rows, columns, mutual) = self._table, block
        pitch = round_up(len(columns), _ALIGNMENT)
        kernel = table.kernel("blocks.cu", "score_block", table.scorer_type(self._slopes), table.has_ids)
        directions = [(rows, columns, _ALONG_ROWS, (pitch, 1)), (columns, rows, _DOWN_COLUMNS, (1, pitch))]
        scores = []
        for own, other, team, strides in directions[: 2 if mutual and not block.symmetric else 1]:
            per_piece = round_up(ceil_div(len(other), self.pieces), WARP)
            words = (
                *table.words,
                *range_words(own, other),
                *team,
                *strides,
                per_piece,
                own.start not in scored,
            )
            scored.add(own.start)
            grid = (ceil_div(len(own) * team.size, _THREADS), self.pieces)
            shared = team.shared_bytes(_THREADS, table.scorer.stats * table.compute.itemsize)
            scores.append(Launch(kernel, grid, _THREADS, by_value(words), shared))

        across = ceil_div(len(columns), _WEIGHED_COLUMNS)
        weigh = Launch(
            table.kernel("blocks.cu", "weigh_block", table.scorer_type(), table.dtype, mutual, table.has_ids),
            across * ceil_div(len(rows), _WEIGHED_ROWS),
            _THREADS,
            by_value((*table.words, *range_words(rows, columns), pitch, across)),
        )
        shape = (len(rows), len(columns))
        return _Block(_slice(rows), _slice(columns), shape, pitch, tuple(scores), weigh, products)


def _cut(meeting: Meeting, table: Table) -> Iterator[Meeting]:
    """Blocks that are as square as the meeting allows, since thin ones slow cuBLAS down."""
    rows, columns, mutual = meeting
    items = TUNING.pairs_block_bytes // table.compute.itemsize
    side = math.isqrt(items)
    height = max(side, items // round_up(len(columns), _ALIGNMENT))
    for part in (row_parts := _parts(rows, height)):
        if meeting.symmetric:
            yield from (Meeting(part, other, True) for other in row_parts if other.start >= part.start)
        else:
            yield from (Meeting(part, other, mutual) for other in _parts(columns, items // len(row_parts[0])))


def _parts(rows: range, most: int) -> list[range]:
    count = ceil_div(len(rows), max(most // _ALIGNMENT, 1) * _ALIGNMENT)
    size = round_up(ceil_div(len(rows), count), _ALIGNMENT)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _pieces(block: Meeting, device: Hardware) -> int:
    """Into how many parts each row's logits are cut, so that few rows still fill the device."""
    blocks = ceil_div(len(block.rows) * _ALONG_ROWS.size, _THREADS)
    if block.mutual and not block.symmetric:
        blocks = ceil_div(len(block.columns) * _DOWN_COLUMNS.size, _THREADS)
    filling = device.multiprocessors * TUNING.blocks_per_multiprocessor // blocks
    return max(min(filling, len(block.columns) // TUNING.pairs_min_piece_columns), 1)


def _products(block: Meeting, targets: list[Summed], written: set[int]) -> Iterator[_Product]:
    for transposed, sweep, summed in zip((False, True), block.sweeps(), targets, strict=False):
        if part := intersection(sweep.own, summed.rows):
            target = _slice(part, summed.rows.start - summed.start)
            beta = float(target.start in written)
            written.add(target.start)
            yield _Product(transposed, _slice(part, sweep.own.start), _slice(sweep.other), target, beta)


def _slice(rows: range, origin: int = 0) -> slice:
    return slice(rows.start - origin, rows.stop - origin)


def _view(block: _Block, buffer: cupy.ndarray) -> cupy.ndarray:
    return cupy.ndarray(
        block.shape, buffer.dtype, buffer.data, (block.pitch * buffer.itemsize, buffer.itemsize)
    )


def _multiply(block: _Block, rows: cupy.ndarray, buffer: cupy.ndarray) -> cupy.ndarray:
    products = _view(block, buffer)
    gemm(rows[block.rows], rows[block.columns].T, products)
    return products
