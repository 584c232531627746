"""Where the inputs' rows lie in the table (kernels_cu/pairs/table.cuh), and which of them meet."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import cupy
import numpy as np

from ..dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, compute_type, promote
from ..geometry import PACK_BYTES, Layout, ceil_div
from ..launch import Kernel, template
from .problems import Options, Scorer

TYPE_CODES = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64, *(np.dtype(f"{s}{n}") for n in (1, 2, 4, 8) for s in "iu"))
_FACT_NUMBERS, _FACT_FIELDS = 4, 3  # of Facts, before the weights


class Sweep(NamedTuple):
    """Each of the rows `own` sums over `other`. A side weighs if its terms depend on these logits."""

    own: range
    other: range
    own_weighs: bool
    other_weighs: bool


class Meeting(NamedTuple):
    """Each of `rows` is scored against all `columns`; if `mutual`, those are scored against the rows too."""

    rows: range
    columns: range
    mutual: bool = False

    @property
    def symmetric(self) -> bool:
        return self.mutual and self.rows == self.columns

    def sweeps(self) -> list[Sweep]:
        """Its rows' sweep, then its columns' unless that is the same."""
        rows, columns, mutual = self
        both = [Sweep(rows, columns, True, mutual), Sweep(columns, rows, mutual, True)]
        return both[:1] if self.symmetric else both


class Table(NamedTuple):
    dtype: DType
    width: int
    pitch: int
    inputs: tuple[range, ...]  # the rows of each
    meetings: tuple[Meeting, ...]
    scorer: Scorer
    has_ids: bool
    rows: int
    terms: int
    interleaved: bool  # whether the rows of its two inputs alternate
    pairing: tuple[int, ...]  # the other members of the C++ Table

    @property
    def words(self) -> tuple[int, ...]:
        return self.rows, self.pitch, self.terms, self.interleaved, *self.pairing

    @property
    def compute(self) -> DType:
        return compute_type(self.dtype)

    @property
    def fact_count(self) -> int:
        return _FACT_NUMBERS + (_FACT_FIELDS + self.scorer.weights) * self.rows

    def kernel(self, file: str, name: str, *arguments: str | int | bool | DType) -> Kernel:
        return Kernel((f"pairs/{file}",), template(name, *arguments), self.compute)

    def scorer_type(self, slopes: bool = False) -> str:
        """With `slopes`, its forward pass also finds each term's slopes by the scale and the bias."""
        return template(self.scorer.name, self.compute, slopes)

    def needed(self, rows: range, wanted: Sequence[int]) -> range:
        """The least range that holds those of `rows` that belong to the inputs `wanted`."""
        if self.interleaved and wanted:
            return rows
        spans = [shared for i in wanted if (shared := intersection(rows, self.inputs[i]))]
        return range(min(s.start for s in spans), max(s.stop for s in spans)) if spans else range(0)


class Workspace(NamedTuple):
    """The table on the device."""

    rows: cupy.ndarray
    ids: cupy.ndarray | None
    facts: cupy.ndarray


class Summed(NamedTuple):
    """Where a sweep leaves its sums: `pieces` times over, from the row `start` of their array on."""

    rows: range
    pieces: int
    start: int


def summed_rows(summed: Sequence[Summed]) -> int:
    """The rows of the array that holds them all, and so the start of a further one."""
    return sum(each.pieces * len(each.rows) for each in summed)


def arrange(options: Options, inputs: Sequence[Layout], id_count: int) -> Table:
    """`id_count` is the number of the Problem's arrays of ids."""
    objective, scored = options.objective, options.scored
    sizes = [x.shape[0] for x in inputs]
    starts = list(itertools.accumulate(sizes, initial=0))
    everything = range(starts[-1])
    spans = [range(start, stop) for start, stop in itertools.pairwise(starts)]
    whole = len(scored) == sizes[0]
    # NT-Xent's views alternate, so that a rank's rows are one range, and a row and its partner one tile.
    interleaved = objective.within and len(inputs) == 2
    if interleaved:
        spans, distance = [everything[0::2], everything[1::2]], 1
        meetings = [Meeting(everything[2 * scored.start : 2 * scored.stop], everything, whole)]
    elif objective.within:
        distance, meetings = 0, [Meeting(everything, everything, True)]
    else:
        distance = sizes[0] + options.key_offset
        columns = everything[starts[1 if options.in_batch_negatives else 2] :]
        both_ways = objective.scored_inputs == 2
        meetings = [Meeting(scored, columns, both_ways and whole)]
        if both_ways and not whole:
            meetings.append(Meeting(spans[1][scored.start : scored.stop], spans[0]))

    dtype, width = promote(x.dtype for x in inputs), inputs[0].shape[1]
    pitch = round_up(max(width, 1), PACK_BYTES // dtype.itemsize)
    terms = objective.state_shape(len(scored))[0]
    rows_with_ids = starts[min(id_count + 1, len(inputs))]  # the queries take their keys' ids
    pairing = (sizes[0], distance, scored.start << interleaved, len(scored), rows_with_ids)
    meetings = [meeting for meeting in meetings if meeting.rows and meeting.columns]
    described = (objective.scorer, id_count > 0, len(everything), terms, interleaved, pairing)
    return Table(dtype, width, pitch, tuple(spans), tuple(meetings), *described)


def intersection(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def range_words(*ranges: range) -> list[int]:
    return [word for rows in ranges for word in (rows.start, rows.stop)]
