"""How the ranks' rows travel: each round, every rank sends the next few of its own to all the others."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._runtime.dtypes import DType
from ..._runtime.layout import PACK_BYTES, ceil_div, round_up
from ..._runtime.plan import Plan
from ..._runtime.tuning import TUNING

_ROW_EXTRA = 32  # what else a row needs takes about as much memory as this many more items


def fits_one_slice(rows: int, width: int) -> bool:
    return rows * (width + _ROW_EXTRA) <= TUNING.pairs_slice_items


class Slices(NamedTuple):
    """The same on every rank, since it depends only on what they have agreed on."""

    counts: Sequence[int]  # each rank's rows
    rounds: int
    places: int  # in each rank's message
    pitch: int
    dtype: DType

    @staticmethod
    def of(counts: Sequence[int], width: int, dtype: DType) -> "Slices":
        pitch = round_up(max(width, 1), PACK_BYTES // dtype.itemsize)
        rounds = ceil_div(
            max(counts), max(TUNING.pairs_slice_items // (len(counts) * (pitch + _ROW_EXTRA)), 1)
        )
        return Slices(counts, rounds, ceil_div(max(counts), max(rounds, 1)), pitch, dtype)

    @property
    def tag_bytes(self) -> int:
        return 32 if self.dtype.itemsize == 8 else 16

    @property
    def message_bytes(self) -> int:
        return self.places * (self.pitch * self.dtype.itemsize + self.tag_bytes)

    def sent(self, rank: int, turn: int) -> range:
        """Those of the rank's rows that travel in that round."""
        return range(self.counts[rank])[turn * self.places : (turn + 1) * self.places]

    def numbers(self, rank: int, turn: int) -> tuple[range, int]:
        """Where those lie among the round's rows of all ranks, and how many these are."""
        sizes = (len(self.sent(each, turn)) for each in range(len(self.counts)))
        starts = list(itertools.accumulate(sizes, initial=0))
        return range(starts[rank], starts[rank + 1]), starts[-1]

    def turns(self, plan: Plan) -> Iterator[int]:
        """A round overlaps the exchanges of both its neighbours. Rounds differ where a rank's rows end."""
        ends = {count // self.places for count in self.counts} if self.rounds else set()
        return plan.loop(range(self.rounds), {end + step for end in ends for step in (-1, 0, 1)})
