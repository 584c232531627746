"""Barlow Twins, and the cross-correlation matrix that it pushes towards the identity.

kernels_cu/ops/barlow.cu has the maths.
"""

import math
from typing import Any

import cupy

from .._engines.map import record_assign, record_copy
from .._engines.reduce import reduce
from .._runtime import blas, params
from .._runtime.call import Array, Call, Operand
from .._runtime.dtypes import FLOAT16, FLOAT32, FLOAT64, DType, compute_type, product_type, promote
from .._runtime.launch import Kernel, Launch, template
from .._runtime.layout import PACK_BYTES, WARP, Team, ceil_div, ceil_log2
from .._runtime.plan import HostFloat, Plan, View
from .._runtime.tuning import TUNING
from .arguments import NonNegative, Precision
from .declaration import Arguments, Op, Request, Spec

_THREADS = 256
_MOMENTS, _FIELDS, _TOTALS = 5, 8, 3
_LARGEST_WEIGHT = 2.0**15  # so that small weights are still normal numbers in float16


class _Columns:
    """How the kernels are laid over the columns of two (rows, width) arrays of one type."""

    def __init__(self, plan: Plan, x: View, y: View, wide: DType) -> None:
        self._plan, self._dtype, self._wide, self._shape = plan, x.dtype, wide, x.shape
        self._row_strides = [z.layout.strides(z.shape)[0] for z in (x, y)]
        (rows, width), self.items = x.shape, PACK_BYTES // x.dtype.itemsize
        packs = ceil_div(width, self.items)
        spacing_bits = ceil_log2(min(packs, WARP))
        self._team = Team(ceil_log2(_THREADS) - spacing_bits, spacing_bits)
        across = ceil_div(packs, 1 << spacing_bits)
        splits = ceil_div(plan.hardware.multiprocessors * TUNING.blocks_per_multiprocessor, across)
        self._per_split = max(ceil_div(rows, splits), self._team.size * TUNING.barlow_min_rows_per_thread)
        self.grid = (across, ceil_div(rows, self._per_split))

    def launch(
        self,
        name: str,
        variant: tuple[Any, ...],
        *arguments: Any,
        sums: int = 0,
        view: int = 0,
        depth: int = 1,
    ) -> None:
        """`sums` is how many values each thread gives to a team's reduction."""
        expression = template(name, self._dtype, self._wide, self.items, *variant)
        self._launch(expression, (*self.grid, depth), _THREADS * sums * self._wide.itemsize, view, arguments)

    def launch_per_column(self, name: str, *arguments: Any) -> None:
        self._launch(template(name, self._wide), (ceil_div(self._shape[1], _THREADS),), 0, 0, arguments)

    def _launch(self, expression: str, grid: tuple[int, ...], shared: int, view: int, arguments: Any) -> None:
        assumes = (
            f"kBarlowThreads == {_THREADS}",
            f"kFields == {_FIELDS} && kVariance == {_FIELDS - _TOTALS}",
        )
        packed = params.pack(
            team=self._team,
            rows=self._shape[0],
            width=self._shape[1],
            rows_per_split=self._per_split,
            row_strides=self._row_strides,
            view=view,
        )
        kernel = Kernel(("ops/barlow.cu",), expression, self._wide, assumes=assumes)
        self._plan.launch(Launch(kernel, grid, _THREADS, packed, shared), *arguments)


class _BarlowTwins(Op):
    is_loss = True
    capturable = saves_always = False
    saved_arrays = 4

    def check(self, call: Call, args: Arguments) -> None:
        _check_matrices(call, args)
        call.shape("z2", args.z2.shape, args.z1.shape, "z1")
        if (rows := args.z1.shape[0]) < 2:
            raise ValueError(call.message("z1", "have at least two rows to take a variance over", rows))

    def result(self, args: Arguments) -> Spec:
        return Spec((), compute_type(_common_type(args)))

    def state(self, args: Arguments) -> list[Spec]:
        """The statistics, their totals, the standardised views, and two n × n matrices or one of d × d."""
        (rows, width), dtype = (*args.z1.shape, 0, 0)[:2], _common_type(args)
        # Standardised values are at most √n, so bfloat16 too can have float16's three more bits.
        work = FLOAT16 if product_type(dtype, args.precision).itemsize == 2 else dtype
        weights = (2, rows, rows) if rows < TUNING.barlow_gram_rows_per_column * width else (1, width, width)
        wide = _wide_type(dtype)
        return [
            Spec((_FIELDS, width), wide),
            Spec((_TOTALS,), wide),
            Spec((2, rows, width), work),
            Spec(weights, work),
        ]

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        if args.z1.size == 0:
            if request.value:
                record_assign(plan, request.value, 0)
            return
        views = _with_dense_rows(plan, args.z1, args.z2)
        if not request.resumed:
            self._forward(plan, args, views, request)
        for name, gradient in request.gradients.items():
            self._backward(plan, args, views, request, self.gradients.index(name), gradient)

    def _forward(self, plan: Plan, args: Arguments, views: list[View], request: Request) -> None:
        statistics, totals, standardised, weights = request.state
        rows, gram = args.z1.shape[0], weights.shape[0] == 2
        _standardise(plan, views[0], views[1], args.eps, args.lambda_param * gram, statistics, standardised)
        reduce(plan, "sum", statistics[range(_FIELDS - _TOTALS, _FIELDS)], (1,), totals, tuned=True)
        products = plan.empty(weights.shape, compute_type(views[0].dtype))
        if gram:
            blas.record_gemm(plan, standardised, standardised.mT, products)
        else:
            blas.record_gemm(plan, standardised[0].mT, standardised[1], products[0])

        columns = _Columns(plan, products[0], products[0], totals.dtype)
        shares = plan.empty(columns.grid, totals.dtype)
        scales = args.lambda_param * rows**-2, _weight_scale(args, gram)
        kept = weights if request.differentiated else None
        columns.launch("redundancy", (weights.dtype, gram), products, totals, *scales, kept, shares, sums=1)
        if request.value:
            reduce(plan, "sum", shares, (0, 1), request.value, tuned=True)

    def _backward(
        self, plan: Plan, args: Arguments, views: list[View], request: Request, view: int, out: View
    ) -> None:
        """The gradient of one view, with one product."""
        statistics, totals, standardised, weights = request.state
        (rows, width), gram, grad = out.shape, weights.shape[0] == 2, request.grad
        product = plan.empty(out.shape, compute_type(views[0].dtype))
        if gram:
            blas.record_gemm(plan, weights[1 - view], standardised[view], product)
        else:
            blas.record_gemm(plan, standardised[1 - view], weights[0] if view else weights[0].mT, product)

        columns, own, other = _Columns(plan, views[0], views[1], totals.dtype), views[view], views[1 - view]
        splits = plan.empty((columns.grid[1], width), totals.dtype)
        columns.launch(
            "column_projections", (), own, statistics, product, splits, sums=columns.items, view=view
        )
        if isinstance(grad, View) and grad.dtype != product.dtype:
            grad = record_copy(plan, grad, product.dtype)
        columns.launch(
            "gradient",
            (out.dtype,),
            *(own, other, statistics, totals, product, _merged(plan, splits)),
            *(
                args.eps,
                args.lambda_param * gram,
                args.lambda_param * (1 / (rows * _weight_scale(args, gram))),
            ),
            *((0.0, grad) if isinstance(grad, View) else (grad, None)),
            out,
            view=view,
        )


class _CrossCorrelation(Op):
    capturable = False

    def check(self, call: Call, args: Arguments) -> None:
        _check_matrices(call, args)
        if (rows := args.z1.shape[0]) != args.z2.shape[0]:
            raise ValueError(call.message("z2", f"have {rows} rows like z1", args.z2.shape[0]))

    def result(self, args: Arguments) -> Spec:
        return Spec((*args.z1.shape[1:], *args.z2.shape[1:]), _common_type(args))

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        result, views = request.value, [args.z1, args.z2]
        assert result
        if args.z1.size == 0 or args.z2.size == 0:
            record_assign(plan, result, math.nan)
            return

        def standardised(x: View, y: View) -> View:
            both = plan.empty((2, *x.shape), result.dtype)
            statistics = plan.empty((_FIELDS, x.shape[1]), _wide_type(result.dtype))
            _standardise(plan, x, y, args.eps, 0.0, statistics, both)
            return both

        if args.standardize:
            x, y = _with_dense_rows(plan, *views)
            both = standardised(x, y) if x.shape == y.shape else None
            x, y = (both[0], both[1]) if both else (standardised(x, x)[0], standardised(y, y)[0])
        else:
            x, y = (
                z
                if z.dtype == result.dtype and blas.matrix_form(z.layout)
                else record_copy(plan, z, result.dtype)
                for z in views
            )
        blas.record_gemm(plan, x.mT, y, result, alpha=1 / x.shape[0])


def _check_matrices(call: Call, args: Arguments) -> None:
    for name, z in (("z1", args.z1), ("z2", args.z2)):
        if z.ndim != 2:
            raise ValueError(call.message(name, "have shape (rows, width)", z.shape))
        if max(z.shape) > blas.MAX_SIZE:
            raise ValueError(call.message(name, "have fewer than 2^31 rows and columns", z.shape))


def _common_type(args: Arguments) -> DType:
    return promote([args.z1.dtype, args.z2.dtype])


def _wide_type(dtype: DType) -> DType:
    return FLOAT32 if dtype.itemsize == 2 else FLOAT64


def _weight_scale(args: Arguments, gram: bool) -> float:
    """An entry of AAᵀ is at most n d, and one of AᵀB at most n."""
    return float(_LARGEST_WEIGHT / (args.z1.size if gram else args.z1.shape[0]))


def _with_dense_rows(plan: Plan, *views: View) -> list[View]:
    """Both in their common type."""
    dtype = promote(z.dtype for z in views)
    return [
        z if z.dtype == dtype and z.layout.byte_strides[1] == dtype.itemsize else record_copy(plan, z, dtype)
        for z in views
    ]


def _standardise(
    plan: Plan,
    x: View,
    y: View,
    eps: HostFloat,
    surplus: HostFloat | float,
    statistics: View,
    standardised: View,
) -> None:
    columns = _Columns(plan, x, y, statistics.dtype)
    moments = plan.empty((columns.grid[1], _MOMENTS, x.shape[1]), statistics.dtype)
    columns.launch("column_moments", (), x, y, moments, sums=_MOMENTS * columns.items)
    columns.launch_per_column("column_statistics", _merged(plan, moments), eps, surplus, statistics)
    columns.launch("standardise", (standardised.dtype,), x, y, statistics, standardised, depth=2)


def _merged(plan: Plan, splits: View) -> View:
    if splits.shape[0] == 1:
        return splits
    return reduce(plan, "sum", splits, (0,), plan.empty(splits.shape[1:], splits.dtype), tuned=True)


BARLOW_TWINS = _BarlowTwins(gradients=("z1", "z2"))
CROSS_CORRELATION = _CrossCorrelation()


@BARLOW_TWINS.declares
def barlow_twins_loss(
    z1: Array,
    z2: Array,
    *,
    lambda_param: NonNegative = 5e-3,
    eps: NonNegative = 1e-5,
    precision: Precision = "highest",
) -> cupy.ndarray:
    """Σ (1 - Cᵢᵢ)² + lambda_param · Σᵢ≠ⱼ Cᵢⱼ², where C = cross_correlation(z1, z2, standardize=True).

    For (rows, width) views with at least two rows. Where the rows are fewer than three quarters of the
    width, two rows × rows matrices stand in for C, which is never formed. With precision="high", float32
    views' standardised columns are rounded to float16 for their products alone.
    """
    return BARLOW_TWINS.forward(z1, z2, lambda_param, eps, precision)


def barlow_twins_loss_backward(
    grad: Operand,
    z1: Array,
    z2: Array,
    *,
    lambda_param: NonNegative = 5e-3,
    eps: NonNegative = 1e-5,
    precision: Precision = "highest",
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `barlow_twins_loss` with respect to z1 and z2."""
    return BARLOW_TWINS.backward(grad, z1, z2, lambda_param, eps, precision)


@CROSS_CORRELATION.declares
def cross_correlation(
    z1: Array, z2: Array, *, standardize: bool = False, eps: NonNegative = 1e-5
) -> cupy.ndarray:
    """z1ᵀ z2 / rows, for two (rows, width) views whose widths may differ.

    With `standardize`, each column first becomes (z - mean) / sqrt(biased variance + eps).
    """
    return CROSS_CORRELATION.forward(z1, z2, standardize, eps)
