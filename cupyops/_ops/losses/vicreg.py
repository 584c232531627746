"""VICReg. kernels_cu/ops/vicreg.cu has the maths."""

import math

import cupy

from ..._engines.columns import typed_scalar
from ..._engines.reduce import reduce
from ..._op.arguments import NonNegative, Precision
from ..._op.declaration import Arguments, Request, Spec
from ..._op.sizes import smaller
from ..._op.two_views import TOTALS, TwoViewKernels, TwoViewLoss, own_rows
from ..._runtime import blas
from ..._runtime.call import Array, Operand
from ..._runtime.dtypes import compute_type
from ..._runtime.plan import Plan, View

_FIELDS = 7


class _Kernels(TwoViewKernels):
    file = "ops/vicreg.cu"
    fields = _FIELDS


class _VICReg(TwoViewLoss):
    saved_arrays = 5
    value_of_no_columns = math.nan  # an empty mean

    def state(self, args: Arguments) -> list[Spec]:
        """The statistics, their totals, and each view's centred columns, sums of squares and weights."""
        (rows, width), stats_type, operand_type = self.shape_and_types(args)
        side = smaller(rows, width)
        return [
            Spec((_FIELDS, width), stats_type),
            Spec((TOTALS,), stats_type),
            Spec((2, rows, width), operand_type),
            Spec((2, width), stats_type),
            Spec((2, side, side), operand_type),
        ]

    def record_forward(self, plan: Plan, args: Arguments, views: list[View], request: Request) -> None:
        statistics, totals, centred, diagonals, weights = request.state
        rows, width = views[0].shape
        stats_type = totals.dtype
        kernels = _Kernels(plan, views[0], views[1], stats_type)
        kernels.record_statistics(True, args.lambda_param, args.mu_param, args.eps, statistics)
        reduce(plan, "sum", statistics[range(_FIELDS - TOTALS, _FIELDS)], (1,), totals, tuned=True)
        with kernels.summed_into(diagonals) as splits:
            arrays = *views, statistics, totals, centred, splits
            kernels.launch("centre", (centred.dtype,), *arrays, sums=kernels.items, depth=2)

        gram = rows < width
        products = plan.empty(weights.shape, compute_type(views[0].dtype))
        left = centred if gram else centred.mT
        blas.record_gemm(plan, left, left.mT, products)
        kernels = _Kernels(plan, products[0], products[0], stats_type)
        partial_losses = plan.empty((2, *kernels.grid), stats_type)
        saved_weights = weights if request.differentiated else None
        arguments = products, totals, diagonals, width, args.nu_param, saved_weights, partial_losses
        kernels.launch("covariance", (weights.dtype, gram), *arguments, sums=1, depth=2)
        if request.value:
            reduce(plan, "sum", partial_losses, (0, 1, 2), request.value, tuned=True)

    def record_gradient(
        self, plan: Plan, args: Arguments, views: list[View], request: Request, view: int, out: View
    ) -> None:
        statistics, totals, centred, diagonals, weights = request.state
        rows, width = views[0].shape
        local_rows = own_rows(request, args)
        gram = rows < width
        product = plan.empty(out.shape, compute_type(views[0].dtype))
        left, right = (weights, centred) if gram else (centred, weights)
        blas.record_gemm(plan, left[view][local_rows], right[view], product)
        _Kernels(plan, views[0], views[1], totals.dtype, view, local_rows).launch(
            "gradient",
            (centred.dtype, gram, out.dtype),
            *(views[view], views[1 - view], statistics, totals, diagonals, product),
            *(args.lambda_param, args.nu_param, *typed_scalar(plan, request.grad, product.dtype)),
            out,
        )


VICREG = _VICReg(gradients=("z1", "z2"))


@VICREG.declares
def vicreg_loss(
    z1: Array,
    z2: Array,
    *,
    lambda_param: NonNegative = 25.0,
    mu_param: NonNegative = 25.0,
    nu_param: NonNegative = 1.0,
    eps: NonNegative = 1e-4,
    precision: Precision = "highest",
) -> cupy.ndarray:
    """λ mean (z1 − z2)² + μ/2 Σ_views mean relu(1 − √(var + eps)) + ν Σ_views ‖offdiag cov‖² / D.

    var and cov are those of the columns, with N − 1 as the divisor. Where N < D, two N × N matrices stand
    in for the covariances, which are never formed.

    Args:
        z1, z2: (N, D), the embeddings of two views, with N ≥ 2.
        lambda_param, mu_param, nu_param: λ, μ and ν, the weights of invariance, variance and covariance.
        eps: added to each variance.
        precision: "high" rounds the centred columns of float32 views to float16 for their products alone. So
            does "auto" where TF32 is allowed, and on tensors under autocast.

    Returns:
        A scalar: float32, or float64 for float64 input.

    Example:
        >>> z = cupy.asarray([[1, 1], [-1, -1]], np.float32)
        >>> round(float(cupyops.vicreg_loss(z, z)), 4)  # only the covariances cost: (2² + 2²) / 2 a view
        8.0

    Bardes, Ponce and LeCun, "VICReg: Variance-Invariance-Covariance Regularization for Self-Supervised
    Learning", 2022.
    """
    return VICREG.forward(z1, z2, lambda_param, mu_param, nu_param, eps, precision)


def vicreg_loss_backward(
    grad: Operand,
    z1: Array,
    z2: Array,
    *,
    lambda_param: NonNegative = 25.0,
    mu_param: NonNegative = 25.0,
    nu_param: NonNegative = 1.0,
    eps: NonNegative = 1e-4,
    precision: Precision = "highest",
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `vicreg_loss` with respect to z1 and z2."""
    return VICREG.backward(grad, z1, z2, lambda_param, mu_param, nu_param, eps, precision)
