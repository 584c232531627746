"""SwAV's Sinkhorn-Knopp assignment, as a centre for the logits. kernels_cu/ops/sinkhorn.cu has the maths."""

import math
from typing import Any, Literal

import cupy

from ..._engines.columns import THREADS, Columns, sum_splits, typed_scalar
from ..._engines.reduce import reduce
from ..._op.arguments import Temperature
from ..._op.declaration import Arguments, Op, Request, Spec
from ..._runtime import params
from ..._runtime.call import Array, Call
from ..._runtime.dtypes import FLOAT64, compute_type
from ..._runtime.launch import Kernel, template
from ..._runtime.layout import PACK_BYTES, WARP, Shape, axes_of, ceil_div, merged, strides_of
from ..._runtime.plan import Plan, View
from ..._runtime.tuning import TUNING

_ROWS_PER_WARP = 8
_MAX_ITERATIONS = 1000  # each iteration adds a few launches to the plan


class _Launches:
    """The launches of one call."""

    def __init__(self, plan: Plan, args: Arguments, request: Request) -> None:
        self._plan = plan
        self._ranks = request.ranks
        self._logits = args.logits
        shape = args.logits.shape
        *row_shape, width = shape
        *row_strides, column_stride = args.logits.layout.strides(shape)
        rows = math.prod(row_shape)
        items = PACK_BYTES // args.logits.dtype.itemsize
        self._real = compute_type(args.logits.dtype)
        self._temperature = typed_scalar(plan, args.temperature, self._real)
        self._columns = Columns(plan, (rows, width), items)
        self._col_maxes = plan.empty((width,), self._real)

        row_blocks = ceil_div(rows, THREADS // WARP * _ROWS_PER_WARP)
        steps = ceil_div(width, WARP * items)
        splits = ceil_div(plan.hardware.wanted_blocks, max(row_blocks, 1))
        steps_per_split = max(ceil_div(steps, splits), TUNING.sinkhorn_min_packs_per_thread)
        self._row_grid = (row_blocks, ceil_div(steps, steps_per_split))
        axes = merged(axes_of(tuple(row_shape), [row_strides]) if rows else [], 1)
        self._variant = (args.logits.dtype, self._real, items, len(axes))
        self._fields = {
            "row_shape": params.shape(axis.size for axis in axes),
            "row_strides": params.strides(strides_of(axes, 0)),
            "column_stride": column_stride,
            "columns_per_split": steps_per_split * WARP * items,
        }

    def record(self, iterations: int, out: View) -> None:
        plan = self._plan
        columns = self._columns
        col_maxes = self._col_maxes
        offsets = plan.empty(col_maxes.shape, self._real)
        old_offsets = None
        sums = plan.empty(col_maxes.shape, self._real)
        partials = plan.empty((columns.column_blocks, 2), FLOAT64)
        for _ in range(iterations):
            if old_offsets is None:
                self._start_columns(sums)
            else:
                row_sums = self._sum_rows(old_offsets) if columns.rows else None
                with columns.summed_into(sums) as splits:
                    self._launch_on_logits(
                        "sum_columns", columns.grid, old_offsets, row_sums, splits, sums=columns.items
                    )
            self._all_reduce(sums, "sum")
            arguments = sums, col_maxes, old_offsets, *self._temperature, offsets, partials
            self._launch_on_vector(
                "update_centre", columns.width, *arguments, sums=2 * FLOAT64.itemsize // self._real.itemsize
            )
            old_offsets = offsets
        self._launch_on_vector(
            "finish_centre", columns.width, col_maxes, offsets, sum_splits(plan, partials), out
        )

    def _start_columns(self, column_sums: View) -> None:
        """The columns' maxima over all ranks, and this rank's sums of the first round."""
        plan = self._plan
        # Each split leaves two vectors, so there are half as many splits.
        columns = Columns(plan, (self._columns.rows, self._columns.width), self._columns.items, depth=2)
        maxes, sums = (plan.empty((columns.splits, columns.width), self._real) for _ in range(2))
        kernel = self._kernel("start_columns", *self._variant)
        arguments = self._logits, *self._temperature, maxes, sums
        columns.record(kernel, columns.grid, *arguments, sums=2 * columns.items, **self._fields)
        reduce(plan, "max", maxes, (0,), self._col_maxes, tuned=True)
        self._all_reduce(self._col_maxes, "max")
        top = plan.empty((), self._real)
        reduce(plan, "max", self._col_maxes, (0,), top, tuned=True)
        merged_from = maxes, sums, columns.splits, self._col_maxes, top
        self._launch_on_vector("merge_columns", columns.width, *merged_from, *self._temperature, column_sums)

    def _all_reduce(self, x: View, operation: Literal["sum", "max"]) -> None:
        if self._ranks:
            self._ranks.record_all_reduce(self._plan, x, operation)

    def _sum_rows(self, offsets: View) -> View:
        rows = self._columns.rows
        splits = self._row_grid[1]
        parts = self._plan.empty((splits, rows, 2), self._real)
        self._launch_on_logits("sum_rows", self._row_grid, offsets, parts)
        if splits == 1:
            return parts
        row_sums = self._plan.empty((rows, 2), self._real)
        self._launch_on_vector("merge_row_sums", rows, parts, splits, *self._temperature, row_sums)
        return row_sums

    def _launch_on_logits(
        self, name: str, grid: Shape, offsets: View | None, *more: Any, sums: int = 0
    ) -> None:
        arguments = self._logits, self._col_maxes, offsets, *self._temperature, *more
        self._columns.record(self._kernel(name, *self._variant), grid, *arguments, sums=sums, **self._fields)

    def _launch_on_vector(self, name: str, length: int, *arguments: Any, sums: int = 0) -> None:
        self._columns.record(
            self._kernel(name, self._real), (ceil_div(length, THREADS),), *arguments, sums=sums
        )

    def _kernel(self, name: str, *variant: Any) -> Kernel:
        assumes = (f"kRowsPerWarp == {_ROWS_PER_WARP}",)
        return Kernel(("ops/sinkhorn.cu",), template(name, *variant), self._real, assumes=assumes)


class _Sinkhorn(Op):
    gathered = ()  # the ranks all-reduce their column sums

    def check(self, call: Call, args: Arguments) -> None:
        if args.logits.ndim < 2:
            raise ValueError(call.message("logits", "have shape (samples, prototypes)", args.logits.shape))
        call.integer("iterations", args.iterations, 1, _MAX_ITERATIONS)

    def result(self, args: Arguments) -> Spec:
        return Spec(args.logits.shape[-1:], compute_type(args.logits.dtype))

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        centre = request.value
        assert centre
        if request.ranks:
            sizes = {"the number of prototypes": centre.size, "iterations": args.iterations}
            bits = {"the bits of the result's type": 8 * centre.dtype.itemsize}
            request.ranks.record_agreement(plan, self.name, sizes | bits)
        if centre.size:
            _Launches(plan, args, request).record(args.iterations, centre)


SINKHORN = _Sinkhorn()


@SINKHORN.declares
def sinkhorn_center(logits: Array, *, temperature: Temperature = 0.05, iterations: int = 3) -> cupy.ndarray:
    """The vector c, of mean 0, for which softmax((logits − c) / temperature) is SwAV's assignment.

    That is exp(logits / temperature) after `iterations` rounds, each of which scales the prototypes'
    columns to equal sums and then the samples' rows.

    Args:
        logits: (N, K), or (..., K) with samples along all other axes. A sample with nothing but −inf takes
            no part, and nor does such a prototype, whose c is 0. A mask such as −1e4 or −1e9 serves as −inf.
        temperature: a positive host float, or one element on the device.
        iterations: from 1 to 1000.

    Returns:
        (K,): float32, or float64 for float64 logits. It has no gradient. It serves as a loss's `center`,
        with the same `teacher_temperature`, so the assignment is never stored.

    Example:
        >>> logits = cupy.asarray([[3, 0], [2, 1]], np.float32)  # both samples prefer prototype 0
        >>> [round(c, 3) for c in cupyops.sinkhorn_center(logits).tolist()]  # leaves [[2, 1], [1, 2]]
        [1.0, -1.0]

    Caron et al., "Unsupervised Learning of Visual Features by Contrasting Cluster Assignments", 2020.
    """
    return SINKHORN.forward(logits, temperature, iterations)
