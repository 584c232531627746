"""SIGReg, the regulariser of LeJEPA. kernels_cu/ops/sigreg.cu has the maths."""

import math
from typing import Any

import cupy

from ..._engines.columns import Columns, typed_scalar, with_contiguous_rows
from ..._engines.map import record_assign, record_copy
from ..._engines.reduce import reduce
from ..._op.arguments import Positive
from ..._op.declaration import Arguments, Op, Request, Spec
from ..._op.ranks import all_reduced_grad
from ..._op.sizes import larger
from ..._runtime import blas
from ..._runtime.call import Array, Call, Operand
from ..._runtime.dtypes import FLOAT64, DType, compute_type, promote
from ..._runtime.launch import Kernel, template
from ..._runtime.layout import PACK_BYTES, Shape
from ..._runtime.plan import Plan, View

_MAX_GRID_DEPTH = 65535  # CUDA's limit on gridDim.y and gridDim.z, which index the knots and the views
_KNOT_BYTES = 64  # a thread's register budget for cosine sums
_SECTOR_COLUMNS = 8


class _Launches:
    """The launches of one call. All arrays have a leading view axis, which is added to a 2-D z."""

    def __init__(self, plan: Plan, args: Arguments, request: Request) -> None:
        self._plan = plan
        self._request = request
        self._knots = args.knots
        self._z = args.z if args.z.ndim == 3 else args.z[None]
        self._projections, self._origin_angles, self._coefficients = request.state
        self._views, rows, count = self._projections.shape
        real = self._projections.dtype
        self._real = real
        self._columns = Columns(plan, (rows, count), 1, depth=self._views)
        self._knots_per_launch = _KNOT_BYTES // real.itemsize
        self._knot_step = args.t_max * (1 / (args.knots - 1))
        self._angle_step = self._knot_step * (1 / math.pi)
        directions = args.directions
        if directions.size and (directions.dtype != real or not blas.matrix_form(directions.layout)):
            directions = record_copy(plan, directions, real)
        self._directions = directions

    def forward(self) -> None:
        plan = self._plan
        columns = self._columns
        views = self._views
        if self._z.size:
            self._project()
        else:
            record_assign(plan, self._projections, 0)
            record_assign(plan, self._origin_angles, 0)
        sums = plan.empty((views, 2 * self._knots - 1, columns.width), self._real)
        with columns.summed_into(sums) as splits:
            self._launch_on_angles("sum_characteristic", splits, sums=2 * self._knots_per_launch + 1)
        if self._request.ranks:
            self._request.ranks.record_all_reduce(plan, sums, "sum")

        grid = (columns.column_blocks, self._knots - 1, views)
        partial_losses = plan.empty((math.prod(grid),), self._real)
        arguments = sums, self._knot_step, self._coefficients, partial_losses
        self._launch(columns, template("compare_with_normal", self._real), grid, *arguments, sums=1)
        if self._request.value:
            reduce(plan, "sum", partial_losses, (0,), self._request.value, tuned=True)

    def _project(self) -> None:
        plan = self._plan
        real = self._real
        views = self._views
        directions = self._directions
        (z,) = with_contiguous_rows(plan, self._z)
        shifted = plan.empty(z.shape, real)
        origins = plan.empty((views, z.shape[2]), real)
        columns = Columns(plan, z.shape[1:], PACK_BYTES // z.dtype.itemsize, depth=views)
        kernel = template("shift_rows", z.dtype, real, columns.items)
        self._launch(columns, kernel, (*columns.grid, views), z, shifted, origins, strided=z)
        blas.record_gemm(plan, _stacked(shifted), directions, _stacked(self._projections))

        columns = Columns(plan, directions.shape, 1, max_threads_across=_SECTOR_COLUMNS, split=False)
        self._launch(
            columns,
            template("origin_angles", real),
            (*columns.grid, views),
            *(origins, directions, self._angle_step, self._origin_angles),
            sums=1,
            strided=directions,
            real=FLOAT64,
        )

    def backward(self, out: View) -> None:
        plan = self._plan
        grad = all_reduced_grad(plan, self._request.ranks, self._request.grad, self._real)
        if out.size == 0:
            return
        dprojections = plan.empty(self._projections.shape, self._real)
        self._launch_on_angles(
            "projection_gradient", self._coefficients, *typed_scalar(plan, grad, self._real), dprojections
        )
        unrounded = out if out.dtype == self._real else plan.empty(out.shape, self._real)
        blas.record_gemm(plan, _stacked(dprojections), self._directions.mT, _stacked(unrounded))
        if unrounded is not out:
            record_assign(plan, out, unrounded)

    def _launch_on_angles(self, name: str, *arguments: Any, sums: int = 0) -> None:
        kernel = template(name, self._real)
        grid = (*self._columns.grid, self._views)
        angles = self._projections, self._origin_angles, self._angle_step
        for first in range(1, self._knots, self._knots_per_launch):
            self._launch(self._columns, kernel, grid, *angles, first, *arguments, sums=sums)

    def _launch(
        self,
        columns: Columns,
        expression: str,
        grid: Shape,
        *arguments: Any,
        sums: int = 0,
        strided: View | None = None,
        real: DType | None = None,
    ) -> None:
        assumes = (f"kKnots<char> == {_KNOT_BYTES}",)
        kernel = Kernel(("ops/sigreg.cu",), expression, real or self._real, assumes=assumes)
        strides = strided.layout.strides(strided.shape)[:2] if strided else (0, 0)
        columns.record(kernel, grid, *arguments, sums=sums, knots=self._knots, strides=strides)


def _stacked(x: View) -> View:
    """The rows of all views of an array in C order, as one matrix."""
    width = x.shape[-1]
    itemsize = x.dtype.itemsize
    return x.strided((x.size // width, width), (width * itemsize, itemsize))


class _SIGReg(Op):
    is_loss = True
    saves_always = False
    saved_arrays = 3
    gathered = ()  # the ranks all-reduce their sums of cosines and sines

    def check(self, call: Call, args: Arguments) -> None:
        z = args.z
        directions = args.directions
        if z.ndim not in (2, 3):
            raise ValueError(call.message("z", "have shape (rows, width) or (views, rows, width)", z.shape))
        if directions.ndim != 2 or directions.shape[0] != z.shape[-1]:
            raise ValueError(
                call.message("directions", f"have shape ({z.shape[-1]}, count)", directions.shape)
            )
        if math.prod(z.shape[:-2]) > _MAX_GRID_DEPTH:
            raise ValueError(call.message("z", f"have at most {_MAX_GRID_DEPTH} views", z.shape))
        if max(math.prod(z.shape[:-1]), *directions.shape) > blas.MAX_COUNT:
            got = f"{z.shape} and {directions.shape}"
            raise ValueError(call.message("z and directions", "have fewer than 2^31 rows and columns", got))
        call.integer("knots", args.knots, 2, _MAX_GRID_DEPTH + 1)

    def result(self, args: Arguments) -> Spec:
        return Spec((), compute_type(promote([args.z.dtype, args.directions.dtype])))

    def state(self, args: Arguments) -> list[Spec]:
        """The shifted rows' projections, the origin's angles, and the gradient's coefficients."""
        views, rows, _ = (1, 1, 1, *args.z.shape)[-3:]
        count = (0, *args.directions.shape)[-1]
        real = self.result(args).dtype
        return [
            Spec((views, rows, count), real),
            Spec((views, count), real),
            Spec((views, larger(args.knots - 1, 0), 2, count), real),
        ]

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        gradient = request.gradients.get("z")
        origin_angles = request.state[1]
        if request.ranks and not request.resumed:
            views, count = origin_angles.shape
            sizes = {"the number of views": views, "the number of directions": count, "knots": args.knots}
            bits = {"the bits of the loss's type": 8 * origin_angles.dtype.itemsize}
            request.ranks.record_agreement(plan, self.name, sizes | bits)
        if origin_angles.size == 0:  # a mean over no views, or no directions
            for out, value in ((request.value, math.nan), (gradient, 0)):
                if out:
                    record_assign(plan, out, value)
            return
        launches = _Launches(plan, args, request)
        if not request.resumed:
            launches.forward()
        if gradient:
            launches.backward(gradient)


SIGREG = _SIGReg(gradients=("z",))


@SIGREG.declares
def sigreg_loss(z: Array, directions: Array, *, knots: int = 17, t_max: Positive = 3.0) -> cupy.ndarray:
    """How far the projections of z are from a standard normal, by the Epps-Pulley statistic.

    With p = z · a and φ = exp(−t²/2), it is the mean over views and directions a of
    N Σₖ wₖ [(mean cos tₖp − φₖ)² + (mean sin tₖp)²]. No (N, M, knots) array is made.

    Args:
        z: (N, D), or (V, N, D) for V views.
        directions: (D, M), used as given and without a gradient. Draw new unit columns at each step.
        knots: how many tₖ there are, at least 2.
        t_max: the tₖ span [0, t_max] evenly, and wₖ = φₖ · 2Δt, halved at both ends.

    Returns:
        A scalar: float32, or float64 if an input is. Rows from a standard normal give about 1.05.

    Example:
        >>> collapsed, axes = cupy.zeros((2, 2), np.float32), cupy.asarray([[1, 0], [0, 1]], np.float32)
        >>> loss = cupyops.sigreg_loss(collapsed, axes, knots=2, t_max=1.0)
        >>> round(float(loss), 4)  # 2 φ (1 − φ)², with φ = exp(−1/2)
        0.1878

    Balestriero and LeCun, "LeJEPA: Provable and Scalable Self-Supervised Learning Without the
    Heuristics", 2025.
    """
    return SIGREG.forward(z, directions, knots, t_max)


def sigreg_loss_backward(
    grad: Operand, z: Array, directions: Array, *, knots: int = 17, t_max: Positive = 3.0
) -> cupy.ndarray:
    """The gradient of `sigreg_loss` with respect to z."""
    return SIGREG.backward(grad, z, directions, knots, t_max)
