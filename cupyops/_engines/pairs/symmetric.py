"""The forward pass over half of a large symmetric square of narrow rows (kernels_cu/pairs/symmetric.cuh)."""

from ..._runtime import params
from ..._runtime.launch import Launch
from ..._runtime.layout import WARP, ceil_div
from ..._runtime.plan import Plan
from ..._runtime.splitting import parts
from ..._runtime.tuning import TUNING
from ..matmul import Config
from .consumers import LossPass, Splits
from .table import Direction, Partials, Staged, Table

_THREADS = 256
_ALWAYS_AFFORDABLE_SPLITS = 16  # their Partials are smaller than the sums of the backward pass


def is_large_and_symmetric(table: Table) -> bool:
    large = table.params.rows >= TUNING.pairs_min_symmetric_rows
    return large and table.regions[0].symmetric and table.epilogue.log_sum_exp and not table.has_ids


def record_symmetric(plan: Plan, staged: Staged) -> Partials:
    """The rows must be normalised. They go in strips, so that the columns' sums take linear memory."""
    table = staged.table
    rows = table.regions[0].rows
    sums = 1 + table.parameter_grads

    def pass_for(own: range, config: Config | None = None) -> LossPass:
        half = rows[: len(rows) // 2 + 1]
        return LossPass(
            plan, staged, Direction(own, half, True, True), forward=True, symmetric=True, config=config
        )

    config = pass_for(rows).config
    tile = config.rows
    # A tile leaves its sums for half of the rows. A strip's are then no larger than those of the backward
    # pass.
    strips = parts(rows, tile * 2 * table.params.pitch // sums, tile)
    matmul = pass_for(strips[0], config)
    affordable = TUNING.pairs_splits_bytes // (4 * table.epilogue.partial * len(rows))
    splits = matmul.split(
        most=max(affordable, _ALWAYS_AFFORDABLE_SPLITS), overhead=TUNING.pairs_split_cost_in_tiles
    )

    partials = plan.empty(((splits + 1) * len(rows), table.epilogue.partial), table.compute)
    of_columns = partials[range(splits * len(rows), partials.shape[0])]
    mutual = (ceil_div(len(rows), tile) - 1) // 2 * tile
    column_sums = plan.empty((ceil_div(strips.size, tile), sums, max(mutual, 1)), table.compute)
    assumes = [f"kRingThreads == {_THREADS}"]
    kernel = table.epilogue_kernel(
        "symmetric.cuh", "add_column_sums", forward=True, assumes=assumes, with_parameters=False
    )
    for own in plan.loop(strips):
        direction = Direction(own, rows, True, True)
        matmul.launch(
            "LossSymmetric", (), direction, (partials, column_sums), of_rows=Splits(own.start, len(rows))
        )
        packed = params.pack(table=table.params, own=own, tile=tile, fresh=own.start == 0)
        shared = _THREADS * sums * table.compute.itemsize
        launch = Launch(kernel, ceil_div(len(rows), WARP), _THREADS, packed, shared)
        plan.launch(launch, staged.stats, column_sums, of_columns)
    return Partials(rows, splits + 1, partials)
