"""A loss's passes on the matmul engine (kernels_cu/pairs/forward.cuh and backward.cuh)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._runtime.dtypes import INT64, DType
from ..._runtime.plan import Plan, View
from ..matmul import Config, Consumer, Kind, Matmul, Pass
from .table import INVERSE_NORM, ROW_SCALE, Direction, Staged


class Splits(NamedTuple):
    """Where some rows' results lie: once for each split, `stride` rows apart."""

    start: int = 0
    stride: int = 0


_NOWHERE = Splits()


class LossPass(Matmul):
    """Its Config is chosen for the launch `largest`.

    In the forward pass, `other_has_term` asks for the Partials of the columns too, and with `symmetric` for
    their sums.
    """

    def __init__(
        self,
        plan: Plan,
        staged: Staged,
        largest: Direction,
        *,
        forward: bool,
        symmetric: bool = False,
        config: Config | None = None,
    ) -> None:
        self._staged = staged
        self._forward = forward
        self._file = "symmetric" if symmetric else "forward" if forward else "backward"
        table = staged.table
        epilogue = table.epilogue
        size = table.compute.itemsize
        # The size of MaskedConsumer's ColumnData.
        column_bytes = size + INT64.itemsize * table.has_ids
        if largest.other_has_term and not forward:
            column_bytes += size * epilogue.coefficients
        if not largest.own_has_term:
            column_bytes += 4 + size * table.has_limits
        partials_bytes = size * epilogue.partial if forward and largest.other_has_term else 0

        if symmetric:
            kind = Kind.SYMMETRIC
            partials_bytes = size * (1 + table.parameter_grads)
        elif forward:
            kind = Kind.FORWARD_WITH_IDS if table.has_ids else Kind.FORWARD
            if epilogue.labelled or table.has_limits or table.guided:
                kind = Kind.FORWARD_WITH_LABELS
        else:
            masks_by_value = table.has_ids or table.has_limits or table.guided
            kind = Kind.BACKWARD_WITH_IDS if masks_by_value else Kind.BACKWARD
            if epilogue.labelled or epilogue.coefficients > 2:
                kind = Kind.BACKWARD_WITH_LABELS
        sizes = len(largest.own), len(largest.other), table.loop_width
        name = f"{self._file} of rows {largest.own.start}:{largest.own.stop}"
        super().__init__(plan, name, Pass(kind, *sizes, table.dtype, column_bytes, partials_bytes), config)

    def launch(
        self,
        name: str,
        options: Sequence[str | int | bool | DType | None],
        direction: Direction,
        results: Sequence[View | None],
        *,
        of_rows: Splits = _NOWHERE,
        of_columns: Splits = _NOWHERE,
        fresh: bool = True,
        pitch: int = 0,
        scores: View | None = None,
        marks: View | None = None,
    ) -> None:
        """`options` end the consumer's template arguments, and `results` are the arrays that it writes.

        `marks` are the pairs that a guide leaves out.
        """
        staged = self._staged
        forward = self._forward
        table = staged.table
        consumer = Consumer(
            (f"ops/{table.epilogue.header}", f"pairs/{'guided' if marks else self._file}.cuh"),
            f"Guided{name}" if marks else name,
            (table.epilogue_type(forward), table.mask_type, *options),
            table.epilogue_facts(forward),
        )
        fields: dict[str, Any] = {
            "table": table.params,
            "own": direction.own,
            "other": direction.other,
            # A window that is read in place here may have been staged, with other scales, for the gradients.
            "other_scales": INVERSE_NORM if forward and staged.forward_source else ROW_SCALE,
            "of_rows": of_rows,
            "of_columns": of_columns,
            "fresh": fresh,
            "pitch": pitch,
        }
        a, b = (staged.rows(rows, forward=forward) for rows in (direction.own, direction.other))
        arguments = staged.stats, staged.ids, *results, *table.parameters.values()
        self.record(consumer, a, b, fields, (marks, *arguments) if marks else arguments, scores=scores)
