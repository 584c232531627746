"""Records one pass: a mainloop with a consumer (kernels_cu/matmul/matmul.cu), and on cuBLAS a GEMM first."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._runtime import params
from ..._runtime.blas import record_gemm
from ..._runtime.dtypes import DType
from ..._runtime.launch import Kernel, Launch, template
from ..._runtime.layout import WARP, ceil_div, round_up
from ..._runtime.plan import Plan, View
from ..._runtime.splitting import filled_share, quickest_splits
from ..._runtime.tensor_map import MappedLaunch, Matrix
from ..._runtime.tuning import TUNING
from .choice import default_config
from .config import DEPTH, GROUP_WARPS, Config, Pass
from .operand import argument_types

BLOCK_ALIGNMENT = 8  # items: cuBLAS's fast kernels want rows on 16-byte boundaries


class Consumer(NamedTuple):
    """A struct as kernels_cu/matmul/consumer.cuh describes."""

    files: tuple[str, ...]
    name: str
    arguments: tuple[str | int | bool | DType | None, ...]  # of its template, after the layout
    assumes: tuple[str, ...] = ()


class Mainloop(NamedTuple):
    """A struct that makes the scores, and the bytes of shared memory that it needs."""

    name: str
    memory_bytes: int  # at least the size of its Memory
    further_bytes: int = 0
    assumes: tuple[str, ...] = ()


class Matmul:
    """A pass, which may take many launches. They share one Config, chosen for the sizes in `of`."""

    def __init__(self, plan: Plan, name: str, of: Pass, config: Config | None = None) -> None:
        self._plan = plan
        self._name = name
        self._pass = of
        self._compute = of.compute
        self.config = config or default_config(of, plan.hardware)
        plan.passes[of] = self.config
        self._step = self.config.columns
        self._block: View | None = None

    @property
    def slots(self) -> int:
        """The thread blocks that run at once."""
        return self.config.resident_blocks(self._pass, self._plan.hardware)

    @property
    def filled(self) -> float:
        """The share of those places that the largest launch fills, over all its waves."""
        return filled_share(ceil_div(self._pass.rows, self.config.rows) * self.config.splits, self.slots)

    def split(self, *, most: int, overhead: float, step: int = 0) -> int:
        """Chooses the number of splits of the columns that ends soonest, and gives it.

        Splits are cut at multiples of `step`, by default whole tiles. Each costs `overhead` steps beside its
        own.
        """
        of = self._pass
        config = self.config
        self._step = step or config.columns
        steps = ceil_div(of.columns, self._step)
        slots = self.slots
        blocks = ceil_div(of.rows, config.rows)
        splits = quickest_splits(
            steps,
            blocks=blocks,
            slots=slots,
            most=min(most, steps, slots, TUNING.max_splits),
            overhead=overhead,
        )
        self.config = config._replace(splits=splits)
        return splits

    def per_split(self, columns: int) -> int:
        return round_up(ceil_div(columns, self.config.splits), self._step)

    def record(
        self,
        consumer: Consumer,
        a: View,
        b: View,
        fields: Any,
        arguments: Sequence[Any],
        *,
        segment: int = 0,
        scores: View | None = None,
    ) -> None:
        """Hands the scores a bᵀ to the consumer, whose Params are the `fields`.

        On cuBLAS, `scores` may hold them already. Columns may come in segments, whose length is then the
        step.
        """
        config = self._plan.configs[self._name] = self.config
        rows = a.shape[0]
        columns = b.shape[0]
        if config.fused:
            operands: Sequence[View | None] = a, b
            strides = self._leading_dimension(a), self._leading_dimension(b)
        else:
            scores = scores or self._multiply(a, b)
            operands = scores, None
            strides = scores.layout.byte_strides[0] // self._compute.itemsize, 0
        shape = {
            "rows": rows,
            "columns": columns,
            "width": min(a.shape[1], b.shape[1]),  # the other may be padded
            "a_stride": strides[0],
            "b_stride": strides[1],
            "per_split": self.per_split(columns),
            "segment": segment,
        }
        mainloop = self._mainloop(a, b)
        struct = template(consumer.name, f"{mainloop.name}::Layout", *consumer.arguments)
        hopper = config.mainloop == "sm90"
        files = f"matmul/mainloop_{config.mainloop}.cuh", f"matmul/matmul{'_sm90' * hopper}.cu"
        kernel = Kernel(
            (*consumer.files, *files),
            template("matmul", mainloop.name, struct, *argument_types(arguments, self._compute)),
            self._compute,
            assumes=(
                *consumer.assumes,
                *mainloop.assumes,
                f"sizeof({mainloop.name}::Memory<{struct}::ColumnData>) <= {mainloop.memory_bytes}",
                f"{mainloop.name}::Layout::kColumns == {config.slice_columns}",
                f"{struct}::kSegmented == {int(segment > 0)}",
            ),
            target="sm_90a" * hopper,
        )
        grid = ceil_div(rows, config.rows), config.splits
        packed = params.pack(shape=shape, consumer=fields)
        settings = kernel, grid, config.threads, packed, mainloop.memory_bytes + mainloop.further_bytes
        matrices = partial(_matrices, config, _is_transposed(a), _is_transposed(b))
        launch = MappedLaunch(*settings, matrices) if hopper else Launch(*settings)
        self._plan.launch(launch, *operands, *arguments)

    def _multiply(self, a: View, b: View) -> View:
        """All of the pass's blocks take turns in one buffer."""
        pitch = round_up(self._pass.columns, BLOCK_ALIGNMENT)
        self._block = self._block or self._plan.empty((self._pass.rows, pitch), self._compute)
        scores = self._block.strided((a.shape[0], b.shape[0]), self._block.layout.byte_strides)
        record_gemm(self._plan, a, b.mT, scores)
        return scores

    def _mainloop(self, a: View, b: View) -> Mainloop:
        return Mainloop(self._mainloop_name(a, b), self.config.shared_bytes(self._pass))

    def _mainloop_name(self, a: View, b: View) -> str:
        config = self.config
        if config.mainloop == "sm90":
            forms = _is_transposed(a), _is_transposed(b)
            ring = (
                self._pass.dtype,
                config.warps // GROUP_WARPS,
                config.columns,
                config.slices,
                *forms,
                config.stages,
            )
            if config.resident_width:
                return template("ResidentSm90", *ring, config.resident_width)
            return template("KLoopSm90", *ring)
        if not config.fused:
            thread_rows = config.rows * config.lanes // (config.warps * WARP)
            layout = config.warps, config.lanes, thread_rows, config.columns // config.lanes
            return template("BlockReader", self._compute, *layout)
        slabs = config.rows // (16 * config.warps)
        tile = self._pass.dtype, config.warps, slabs, config.columns, self._form(a), self._form(b)
        if config.resident_width:
            return template("Resident", *tile, config.resident_width, config.in_registers)
        return template("KLoop", *tile, config.stages)

    def _form(self, x: View) -> str:
        """A Form of kernels_cu/matmul/shared_tile.cuh."""
        if _is_transposed(x):
            return "kTransposed"
        packed = self._leading_dimension(x) == x.shape[1] == self.config.resident_width
        return "kPacked" if packed else "kStrided"

    def _leading_dimension(self, x: View) -> int:
        return x.layout.byte_strides[_is_transposed(x)] // x.dtype.itemsize


def _is_transposed(x: View) -> bool:
    return x.layout.byte_strides[1] != x.dtype.itemsize


def _matrices(
    config: Config, transposed_a: bool, transposed_b: bool, words: np.ndarray
) -> tuple[Matrix, Matrix]:
    """A and B as matmul/swizzled_tile.cuh copies them, from the MatmulShape that leads the params."""
    rows, columns, width, a_stride, b_stride = words[:5].tolist()

    def matrix(count: int, stride: int, transposed: bool, box_rows: int) -> Matrix:
        if transposed:
            return Matrix(width, count, stride, config.resident_width or DEPTH)
        # A lone row may have any stride. No copy reads an operand without rows.
        return Matrix(max(count, 1), width, stride if count > 1 else width, box_rows)

    return matrix(rows, a_stride, transposed_a, config.rows), matrix(
        columns, b_stride, transposed_b, config.slice_columns
    )
