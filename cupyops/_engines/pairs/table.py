"""Where the inputs' rows lie in the table (kernels_cu/pairs/table.cuh), and which of them meet."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ..._runtime.dtypes import DType, compute_type, product_type, promote
from ..._runtime.launch import Kernel, template
from ..._runtime.layout import PACK_BYTES, round_up
from ..._runtime.plan import View
from .problem import Epilogue, Problem

_NUMBERS, _FIELDS = 6, 3  # of RowStats: those of the whole table, and a row's before its coefficients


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


class Table(NamedTuple):
    params: TableParams
    input_type: DType  # the inputs' common type
    dtype: DType  # in which the rows are stored and multiplied
    width: int
    inputs: tuple[range, ...]  # the rows of each
    regions: tuple[Region, ...]
    epilogue: Epilogue
    has_ids: bool
    any_descales: bool  # whether the rows' descales may have any size, rather than one near 1
    parameter_grads: bool  # whether the forward pass finds the gradients of the scale and the bias

    @property
    def compute(self) -> DType:
        return compute_type(self.dtype)

    @property
    def stats_size(self) -> int:
        return _NUMBERS + (_FIELDS + self.epilogue.coefficients) * self.params.rows

    def kernel(
        self, file: str, name: str, *arguments: str | int | bool | DType, assumes: Sequence[str]
    ) -> Kernel:
        return Kernel((f"pairs/{file}",), template(name, *arguments), self.compute, assumes=tuple(assumes))

    def epilogue_type(self, forward: bool) -> str:
        return template(self.epilogue.name, self.compute, forward and self.parameter_grads)

    def epilogue_kernel(
        self, file: str, name: str, *arguments: int | bool | DType, forward: bool, assumes: Sequence[str]
    ) -> Kernel:
        """One whose first template argument is the epilogue."""
        epilogue, struct, size = self.epilogue, self.epilogue_type(forward), self.compute.itemsize
        stats = template("RowStats", self.compute)
        term = template("Term", self.compute, f"{struct}::kCoefficients")
        sizes = (
            f"sizeof({struct}::Partial) == {epilogue.partial * size}",
            f"sizeof({term}) == {epilogue.term_size * size}",
            f"{stats}::kNumbers == {_NUMBERS} && {stats}::kCoefficients == {_FIELDS}",
        )
        kernel = self.kernel(file, name, struct, *arguments, assumes=(*assumes, *sizes))
        return kernel._replace(files=(f"ops/{epilogue.header}", *kernel.files))

    def needed(self, rows: range, wanted: Sequence[int]) -> range:
        """The least range that holds those of `rows` that belong to the inputs `wanted`."""
        if self.params.interleaved and wanted:
            return rows
        spans = [shared for i in wanted if (shared := intersection(rows, self.inputs[i]))]
        return range(min(s.start for s in spans), max(s.stop for s in spans)) if spans else range(0)


class Staged(NamedTuple):
    """The table on the device."""

    rows: View
    stats: View
    ids: View | None


class Sums(NamedTuple):
    """Where the backward pass leaves the sums of `rows`: `splits` times over, from the row `start` on."""

    rows: range
    splits: int
    start: int


def total_rows(sums: Sequence[Sums]) -> int:
    """The rows of the array that holds them all, and so the start of further ones."""
    return sum(each.splits * len(each.rows) for each in sums)


def arrange(problem: Problem, parameter_grads: bool) -> Table:
    objective, anchors, inputs = problem.objective, problem.anchors, problem.inputs
    sizes = [x.shape[0] for x in inputs]
    starts = list(itertools.accumulate(sizes, initial=0))
    everything = range(starts[-1])
    spans = [range(start, stop) for start, stop in itertools.pairwise(starts)]
    whole = len(anchors) == sizes[0]
    # NT-Xent's views alternate, so that a rank's rows are one range, and a row and its partner one tile.
    interleaved = objective.within and len(inputs) == 2
    if interleaved:
        spans, distance = [everything[0::2], everything[1::2]], 1
        regions = [Region(everything[2 * anchors.start : 2 * anchors.stop], everything, whole)]
    elif objective.within:
        distance, regions = 0, [Region(everything, everything, True)]
    else:
        distance = sizes[0] + problem.key_offset
        columns = everything[starts[1 if problem.in_batch_negatives else 2] :]
        both_ways = objective.sides_with_terms == 2
        regions = [Region(anchors, columns, both_ways and whole)]
        if both_ways and not whole:
            regions.append(Region(spans[1][anchors.start : anchors.stop], spans[0]))

    input_type, width = promote(x.dtype for x in inputs), inputs[0].shape[1]
    dtype = product_type(input_type, problem.precision)
    params = TableParams(
        rows=len(everything),
        pitch=round_up(max(width, 1), PACK_BYTES // dtype.itemsize),
        terms=objective.state_shape(len(anchors))[0],
        interleaved=interleaved,
        boundary=sizes[0],
        distance=distance,
        first_anchor=anchors.start << interleaved,
        anchors=len(anchors),
        rows_with_ids=starts[len(problem.ids)],
    )
    return Table(
        params,
        input_type,
        dtype,
        width,
        tuple(spans),
        tuple(region for region in regions if region.rows and region.columns),
        objective.epilogue,
        has_ids=bool(problem.ids),
        any_descales=dtype != input_type and not problem.normalize,
        parameter_grads=parameter_grads,
    )


def intersection(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
