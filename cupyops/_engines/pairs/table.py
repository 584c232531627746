"""Where the inputs' rows lie in the table (kernels_cu/pairs/table.cuh), and which of them meet."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._runtime.dtypes import DType, compute_type
from ..._runtime.launch import Hardware, Kernel, template
from ..._runtime.layout import PACK_BYTES, round_up
from ..._runtime.plan import HostFloat, View
from ..._runtime.splitting import Parts, parts
from ..._runtime.tuning import TUNING
from ..matmul import resident_width
from ..matmul.product import BLOCK_ALIGNMENT
from .problem import Epilogue, Problem

# The layout of RowStats.
_NUMBERS = 11  # for the whole table
COUNTED = _NUMBERS - 1  # the last of them, an int
_ROW_FIELDS = 3  # for every row
_TERM_FIELDS = 4  # for a row with a term, before its coefficients
ROW_SCALE, INVERSE_NORM = range(2)
_K_STEP = 64
MAX_SUMS = 12  # two regions, each in two directions, each in up to three launches


class Direction(NamedTuple):
    """Each of the rows `own` against all of `other`, and on which side these logits enter the rows' terms."""

    own: range
    other: range
    own_has_term: bool
    other_has_term: bool


class Region(NamedTuple):
    """A rectangle of logits. They enter the terms of its rows, and if `mutual` those of its columns too."""

    rows: range
    columns: range
    mutual: bool = False

    @property
    def symmetric(self) -> bool:
        return self.mutual and self.rows == self.columns

    @property
    def with_terms(self) -> range:
        """Where it is mutual, its columns are its rows or follow them."""
        return range(self.rows.start, self.columns.stop) if self.mutual else self.rows

    def directions(self) -> list[Direction]:
        """Along its rows, then down its columns unless that is the same."""
        rows, columns, mutual = self
        both = [Direction(rows, columns, True, mutual), Direction(columns, rows, mutual, True)]
        return both[:1] if self.symmetric else both


class TableParams(NamedTuple):
    """The C++ Table."""

    rows: int
    pitch: int
    terms: int
    interleaved: bool  # whether the rows of its two inputs alternate
    boundary: int
    distance: int
    first_anchor: int
    anchors: int
    rows_with_ids: int
    terms_end: int


class Table(NamedTuple):
    params: TableParams
    input_type: DType  # the inputs' common type
    dtype: DType  # in which the rows are stored and multiplied
    width: int
    loop_width: int  # the width for which the mainloop is chosen
    inputs: tuple[range, ...]  # the rows of each
    regions: tuple[Region, ...]
    # The last input's rows in parts, of which the device holds one at a time. As a rule there is just one.
    windows: Sequence[range]
    epilogue: Epilogue
    parameters: Mapping[str, HostFloat]
    has_ids: bool
    has_limits: bool
    guided: bool
    any_row_scales: bool  # whether they may have any size, rather than one near 1
    parameter_grads: bool  # whether the forward pass finds the gradients of the scale and the bias

    @property
    def compute(self) -> DType:
        return compute_type(self.dtype)

    @property
    def stats_size(self) -> int:
        of_terms = (_TERM_FIELDS + self.epilogue.coefficients) * self.params.terms_end
        return _NUMBERS + _ROW_FIELDS * self.params.rows + of_terms

    def kernel(
        self, file: str, name: str, *arguments: str | int | bool | DType, assumes: Sequence[str]
    ) -> Kernel:
        return Kernel((f"pairs/{file}",), template(name, *arguments), self.compute, assumes=tuple(assumes))

    @property
    def mask_type(self) -> str:
        return template("Mask", self.has_ids, not self.epilogue.labelled, self.has_limits)

    def epilogue_type(self, forward: bool) -> str:
        return template(self.epilogue.name, self.compute, forward and self.parameter_grads)

    def epilogue_facts(self, forward: bool) -> tuple[str, ...]:
        """What the host assumes of the epilogue and of RowStats, for the compiler to check."""
        epilogue = self.epilogue
        struct = self.epilogue_type(forward)
        size = self.compute.itemsize
        stats = template("RowStats", self.compute)
        traits = ("constants", "weights", "labelled", "exponential", "keeps")
        return (
            f"sizeof({struct}) == {max(len(self.parameters) * size, 1)}",
            *(
                f"__INTADDR__(&(({struct}*)0)->{name}) == {i * size}"
                for i, name in enumerate(self.parameters)
            ),
            f"sizeof({struct}::Partial) == {epilogue.partial * size}",
            f"sizeof(TermOf<{struct}>) == {epilogue.term_size * size}",
            *(f"{struct}::k{name.title()} == {int(getattr(epilogue, name))}" for name in traits),
            f"{stats}::kNumbers == {_NUMBERS} && {stats}::kNextAnchor == {_ROW_FIELDS}",
            f"{stats}::kRowScale == {ROW_SCALE} && {stats}::kInverseNorm == {INVERSE_NORM}",
            f"{stats}::kCoefficients == {_ROW_FIELDS + _TERM_FIELDS}",
        )

    def epilogue_kernel(
        self,
        file: str,
        name: str,
        *arguments: str | int | bool | DType,
        forward: bool,
        assumes: Sequence[str],
        with_parameters: bool = True,
    ) -> Kernel:
        """A kernel whose template arguments start with the epilogue, and end with its parameters' types."""
        types = [self.compute] * (len(self.parameters) if with_parameters else 0)
        facts = (*assumes, *self.epilogue_facts(forward))
        kernel = self.kernel(file, name, self.epilogue_type(forward), *arguments, *types, assumes=facts)
        return kernel._replace(files=(f"ops/{self.epilogue.header}", *kernel.files))

    @property
    def streamed(self) -> bool:
        return len(self.windows) > 1

    def regions_in(self, window: range) -> list[Region]:
        """The regions that have logits, less the columns of the other windows."""
        regions = [each._replace(columns=window) if self.streamed else each for each in self.regions]
        return [each for each in regions if each.rows and each.columns]

    def terms_of(self, rows: range) -> range:
        """The terms of rows on one side, in a table that is not interleaved."""
        params = self.params
        terms = shifted(rows, -params.first_anchor)
        return terms if rows.start < params.boundary else shifted(terms, params.anchors - params.distance)

    def needed(self, rows: range, wanted: Sequence[int]) -> range:
        """The least range that holds those of `rows` that belong to the inputs `wanted`."""
        if self.params.interleaved and wanted:
            return rows
        spans = [shared for i in wanted if (shared := intersection(rows, self.inputs[i]))]
        return range(min(s.start for s in spans), max(s.stop for s in spans)) if spans else range(0)


class Staged(NamedTuple):
    """The table on the device."""

    table: Table
    memory: View  # of its rows, of which the windows' take turns
    stats: View
    ids: View | None
    # The last input, in each pass that reads it where it lies.
    forward_source: View | None
    backward_source: View | None

    def rows(self, rows: range, *, forward: bool = False) -> View:
        """The rows must lie in one window, or before the first."""
        first = self.table.windows[0]
        source = self.forward_source if forward else self.backward_source
        start = rows.start
        if source and start >= first.start:
            return source[shifted(rows, -first.start)]
        if self.table.streamed and start >= first.start:
            start = first.start + (start - first.start) % len(first)
        return self.memory[range(start, start + len(rows))]


class Partials(NamedTuple):
    """What the forward pass has found of the logits of `rows`: in `memory`, `splits` times over."""

    rows: range
    splits: int
    memory: View | None


class Sums(NamedTuple):
    """Where the backward pass leaves the sums of `rows`: `splits` times over, from the row `start` on."""

    rows: range
    splits: int
    start: int


def total_rows(sums: Sequence[Sums]) -> int:
    """The rows of the array that holds them all, and so the start of further ones."""
    return sum(each.splits * len(each.rows) for each in sums)


def arrange(problem: Problem, card: Hardware, parameter_grads: bool) -> Table:
    objective = problem.objective
    anchors = problem.anchors
    inputs = problem.inputs
    # Ids and limits are indexed by the table's rows, of which a streamed one holds only a window.
    assert not objective.streams or (not problem.ids and problem.max_negative_gap is None)
    sizes = [x.shape[0] for x in inputs]
    starts = list(itertools.accumulate(sizes, initial=0))
    everything = range(starts[-1])
    spans = [range(start, stop) for start, stop in itertools.pairwise(starts)]
    whole = len(anchors) == sizes[0]
    # NT-Xent's views alternate, so that a rank's rows are one range, and a row and its partner one tile.
    interleaved = objective.within and len(inputs) == 2
    if interleaved:
        spans = [everything[0::2], everything[1::2]]
        distance = 1
        regions = [Region(everything[2 * anchors.start : 2 * anchors.stop], everything, whole)]
    elif objective.within:
        distance = 0
        regions = [Region(anchors, everything, whole)]
    else:
        distance = sizes[0] + problem.key_offset
        columns = everything[starts[1 if problem.in_batch_negatives else 2] :]
        both_ways = objective.sides_with_terms == 2
        regions = [Region(anchors, columns, both_ways and whole)]
        if both_ways and not whole:
            regions.append(Region(spans[1][anchors.start : anchors.stop], spans[0]))

    input_type = problem.input_type
    dtype = problem.product_type
    width = inputs[0].shape[1]
    pitch = round_up(max(width, 1), PACK_BYTES // dtype.itemsize)
    # A guide marks its pairs a block at a time, so narrow rows too take the path of wide ones.
    loop_width = max(width, TUNING.max_resident_width + 1) if problem.guides else width
    resident = resident_width(dtype, loop_width, card)
    windows: Sequence[range] = (spans[-1],)
    if objective.streams and spans[-1]:
        most = TUNING.pairs_window_bytes // (pitch * compute_type(dtype).itemsize)
        windows = parts(spans[-1], most, BLOCK_ALIGNMENT) if resident else aligned_parts(spans[-1], most)
    params = TableParams(
        rows=len(everything),
        pitch=resident or pitch,
        terms=objective.state_shape(len(anchors))[0],
        interleaved=interleaved,
        boundary=sizes[0],
        distance=distance,
        first_anchor=anchors.start << interleaved,
        anchors=len(anchors),
        rows_with_ids=starts[len(problem.ids)],
        terms_end=max(region.with_terms.stop for region in regions),
    )
    return Table(
        params,
        input_type,
        dtype,
        width,
        loop_width,
        tuple(spans),
        tuple(regions),
        windows,
        objective.epilogue,
        problem.parameters,
        has_ids=bool(problem.ids),
        has_limits=problem.max_negative_gap is not None and not problem.guides,
        guided=bool(problem.guides),
        any_row_scales=dtype != input_type and not problem.normalize,
        parameter_grads=parameter_grads,
    )


def aligned_parts(rows: range, most: int) -> Parts:
    """Long parts are whole steps of cuBLAS's K loop, since a ragged K would take it a second call."""
    return parts(rows, most, _K_STEP if most >= _K_STEP**2 else BLOCK_ALIGNMENT)


def shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


def intersection(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
