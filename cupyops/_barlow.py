"""Barlow Twins, and the cross-correlation matrix that it pushes towards the identity."""

import math

import cupy

from ._core import barlow, blas
from ._core.call import Array, Call, Operand, Real
from ._core.dtypes import FLOATS, promote
from ._core.geometry import Layout
from ._core.loss import Answer, Request, differentiable
from ._core.map import assign, copied, empty

_VIEWS = ("z1", "z2")


def _matrix(call: Call, argument: str, value: Array) -> cupy.ndarray:
    z = call.array(argument, value, FLOATS)
    if z.ndim != 2:
        raise ValueError(call.message(argument, "have shape (rows, width)", z.shape))
    if max(z.shape) > blas.MAX_SIZE:
        raise ValueError(call.message(argument, "have fewer than 2^31 rows and columns", z.shape))
    return z


def _checked(
    call: Call, z1: Array, z2: Array, lambda_param: Real, eps: Real
) -> tuple[cupy.ndarray, cupy.ndarray, float, float]:
    """The loss's arguments as `barlow.forward` takes them."""
    x, y = _matrix(call, "z1", z1), _matrix(call, "z2", z2)
    call.shape("z2", y.shape, x.shape, "z1")
    if len(x) < 2:
        raise ValueError(call.message("z1", "have at least two rows to take a variance over", len(x)))
    return x, y, call.finite("lambda_param", lambda_param, 0), call.finite("eps", eps, 0)


def _evaluate(request: Request, z1: Array, z2: Array, lambda_param: Real, eps: Real) -> Answer:
    call = Call(request.name)
    x, y, weight, floor = _checked(call, z1, z2, lambda_param, eps)
    grad, views = call.grad(request.grad, ()), [_VIEWS.index(name) for name in request.wrt]
    with call:
        value, saved = barlow.forward(x, y, weight, floor, save=bool(views))
        return Answer(value, barlow.backward(grad, x, y, saved, weight, floor, views))


@differentiable(_evaluate, _VIEWS)
def barlow_twins_loss(z1: Array, z2: Array, *, lambda_param: Real = 5e-3, eps: Real = 1e-5) -> cupy.ndarray:
    """Σ (1 - Cᵢᵢ)² + lambda_param · Σᵢ≠ⱼ Cᵢⱼ², where C = cross_correlation(z1, z2, standardize=True).

    For (rows, width) views with at least two rows. Where the rows are fewer than three quarters of the
    width, two rows × rows matrices stand in for C, which is never formed.
    """
    return _evaluate(Request("barlow_twins_loss"), z1, z2, lambda_param, eps).value


def barlow_twins_loss_backward(
    grad: Operand, z1: Array, z2: Array, *, lambda_param: Real = 5e-3, eps: Real = 1e-5
) -> tuple[cupy.ndarray, ...]:
    """The gradients of z1 and z2."""
    request = Request("barlow_twins_loss_backward", value=False, wrt=_VIEWS, grad=grad)
    return _evaluate(request, z1, z2, lambda_param, eps).gradients


def cross_correlation(z1: Array, z2: Array, *, standardize: bool = False, eps: Real = 1e-5) -> cupy.ndarray:
    """z1ᵀ z2 / rows, for two (rows, width) views whose widths may differ.

    With `standardize`, each column first becomes (z - mean) / sqrt(biased variance + eps).
    """
    call = Call("cross_correlation")
    x, y = _matrix(call, "z1", z1), _matrix(call, "z2", z2)
    if len(y) != len(x):
        raise ValueError(call.message("z2", f"have {len(x)} rows like z1", len(y)))
    standardize, eps = call.flag("standardize", standardize), call.finite("eps", eps, 0)
    dtype = promote([x.dtype, y.dtype])

    with call:
        result = empty((x.shape[1], y.shape[1]), dtype)
        if x.size == 0 or y.size == 0:
            return assign(result, math.nan)
        x, y = (
            z if z.dtype == dtype and blas.matrix_form(Layout.of(z)) else copied(z, dtype) for z in (x, y)
        )
        if standardize and x.shape == y.shape:
            x, y = barlow.standardised_views(x, y, eps)
        elif standardize:
            x, y = (barlow.standardised_views(z, z, eps)[0] for z in (x, y))
        blas.gemm(x.T, y, result, alpha=1 / len(x))
    return result
