"""Barlow Twins, and the cross-correlation matrix that it pushes towards the identity.

kernels_cu/ops/barlow.cu has the maths.
"""

import math

import cupy

from ..._engines.columns import typed_scalar, with_contiguous_rows
from ..._engines.map import record_assign, record_copy
from ..._engines.reduce import reduce
from ..._op.arguments import NonNegative, Precision
from ..._op.declaration import Arguments, Op, Request, Spec
from ..._op.sizes import one_if_less
from ..._op.two_views import (
    LARGEST_WEIGHT,
    TOTALS,
    TwoViewKernels,
    TwoViewLoss,
    check_matrices,
    common_type,
    own_rows,
    statistics_type,
)
from ..._runtime import blas
from ..._runtime.call import Array, Call, Operand
from ..._runtime.dtypes import compute_type
from ..._runtime.plan import HostFloat, Plan, View

# Below it the n × n form's 8 n² d beat the other's 6 n d². It shapes the saved state, so no card may tune it.
_GRAM_ROWS_PER_COLUMN = 0.75
_FIELDS = 8


class _Kernels(TwoViewKernels):
    file = "ops/barlow.cu"
    fields = _FIELDS


class _BarlowTwins(TwoViewLoss):
    saved_arrays = 4

    def state(self, args: Arguments) -> list[Spec]:
        """The statistics, their totals, the standardised views, and two n × n matrices or one of d × d."""
        (rows, width), stats_type, operand_type = self.shape_and_types(args)
        numerator, denominator = _GRAM_ROWS_PER_COLUMN.as_integer_ratio()
        gram = one_if_less(denominator * rows, numerator * width)
        side = gram * rows + (1 - gram) * width
        return [
            Spec((_FIELDS, width), stats_type),
            Spec((TOTALS,), stats_type),
            Spec((2, rows, width), operand_type),
            Spec((1 + gram, side, side), operand_type),
        ]

    def record_forward(self, plan: Plan, args: Arguments, views: list[View], request: Request) -> None:
        statistics, totals, standardised, weights = request.state
        rows = views[0].shape[0]
        gram = weights.shape[0] == 2
        _standardise(plan, views[0], views[1], args.eps, args.lambda_param * gram, statistics, standardised)
        reduce(plan, "sum", statistics[range(_FIELDS - TOTALS, _FIELDS)], (1,), totals, tuned=True)
        products = plan.empty(weights.shape, compute_type(views[0].dtype))
        if gram:
            blas.record_gemm(plan, standardised, standardised.mT, products)
        else:
            blas.record_gemm(plan, standardised[0].mT, standardised[1], products[0])

        kernels = _Kernels(plan, products[0], products[0], totals.dtype)
        partial_losses = plan.empty(kernels.grid, totals.dtype)
        scales = args.lambda_param * rows**-2, _weight_scale(views[0], gram)
        saved_weights = weights if request.differentiated else None
        kernels.launch(
            "redundancy",
            (weights.dtype, gram),
            products,
            totals,
            *scales,
            saved_weights,
            partial_losses,
            sums=1,
        )
        if request.value:
            reduce(plan, "sum", partial_losses, (0, 1), request.value, tuned=True)

    def record_gradient(
        self, plan: Plan, args: Arguments, views: list[View], request: Request, view: int, out: View
    ) -> None:
        statistics, totals, standardised, weights = request.state
        rows, width = views[0].shape
        local_rows = own_rows(request, args)
        gram = weights.shape[0] == 2
        product = plan.empty(out.shape, compute_type(views[0].dtype))
        if gram:
            blas.record_gemm(plan, weights[1 - view][local_rows], standardised[view], product)
        else:
            blas.record_gemm(
                plan, standardised[1 - view][local_rows], weights[0] if view else weights[0].mT, product
            )

        kernels = _Kernels(plan, views[0], views[1], totals.dtype, view, local_rows)
        own = views[view]
        other = views[1 - view]
        projections = plan.empty((width,), totals.dtype)
        with kernels.summed_into(projections) as splits:
            kernels.launch("column_projections", (), own, statistics, product, splits, sums=kernels.items)
        if request.ranks:
            request.ranks.record_all_reduce(plan, projections, "sum")
        kernels.launch(
            "gradient",
            (out.dtype,),
            *(own, other, statistics, totals, product, projections),
            args.eps,
            args.lambda_param * gram,
            args.lambda_param * (1 / (rows * _weight_scale(own, gram))),
            *typed_scalar(plan, request.grad, product.dtype),
            out,
        )


class _CrossCorrelation(Op):
    def check(self, call: Call, args: Arguments) -> None:
        check_matrices(call, args)
        if (rows := args.z1.shape[0]) != args.z2.shape[0]:
            raise ValueError(call.message("z2", f"have {rows} rows like z1", args.z2.shape[0]))

    def result(self, args: Arguments) -> Spec:
        return Spec((*args.z1.shape[1:], *args.z2.shape[1:]), common_type(args))

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        result = request.value
        views = [args.z1, args.z2]
        assert result
        if args.z1.size == 0 or args.z2.size == 0:
            record_assign(plan, result, math.nan)
            return

        def standardised(x: View, y: View) -> View:
            both = plan.empty((2, *x.shape), result.dtype)
            statistics = plan.empty((_FIELDS, x.shape[1]), statistics_type(result.dtype))
            _standardise(plan, x, y, args.eps, 0.0, statistics, both)
            return both

        if args.standardize:
            x, y = with_contiguous_rows(plan, *views)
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


def _weight_scale(z: View, gram: bool) -> float:
    """The scale that fits the weights in float16. AAᵀ's entries are at most n d, and AᵀB's at most n."""
    return LARGEST_WEIGHT / (z.size if gram else z.shape[0])


def _standardise(
    plan: Plan,
    x: View,
    y: View,
    eps: HostFloat,
    diagonal_weight: HostFloat | float,
    statistics: View,
    standardised: View,
) -> None:
    """Records the statistics and the standardised views, which are at most √n and so fit float16."""
    kernels = _Kernels(plan, x, y, statistics.dtype)
    kernels.record_statistics(False, eps, diagonal_weight, statistics)
    kernels.launch("standardise", (standardised.dtype,), x, y, statistics, standardised, depth=2)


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
    """Σ (1 − Cᵢᵢ)² + lambda_param · Σᵢ≠ⱼ Cᵢⱼ², where Cᵢⱼ is the correlation of z1's column i and z2's j.

    C is cross_correlation(z1, z2, standardize=True). Where N < 0.75 D, two N × N matrices stand in for it,
    and it is never formed.

    Args:
        z1, z2: (N, D), the embeddings of two views, with N ≥ 2.
        lambda_param: the weight of the redundancy between columns.
        eps: added to each column's biased variance.
        precision: "high" rounds the standardised columns of float32 views to float16 for their products
            alone. So does "auto" where TF32 is allowed, and on tensors under autocast.

    Returns:
        A scalar: float32, or float64 for float64 input.

    Example:
        >>> z = cupy.asarray([[1, 1], [-1, -1]], np.float32)
        >>> round(float(cupyops.barlow_twins_loss(z, z)), 4)  # C is all 1, so 0.005 · 2
        0.01

    Zbontar et al., "Barlow Twins: Self-Supervised Learning via Redundancy Reduction", 2021.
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
