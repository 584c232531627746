"""Barlow Twins' two passes, on checked (n, d) arrays and the current device. barlow.cu has the maths."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from .blas import gemm
from .call import Shape
from .dtypes import FLOAT16, FLOAT32, FLOAT64, DType, compute_type, promote
from .geometry import PACK_BYTES, WARP, Team, ceil_div, ceil_log2
from .launch import Hardware, Kernel, by_value, hardware, template
from .map import assign, copied, empty
from .reduce import reduce
from .tuning import TUNING, plan_cache

_FILES = ("barlow.cu",)
_THREADS = 256  # kBarlowThreads
_MOMENTS, _FIELDS, _TOTALS = 5, 8, 3
_LARGEST_WEIGHT = 2.0**15  # so that small weights are still normal numbers in float16


class Saved(NamedTuple):
    """What the backward pass needs besides the inputs. `saved_forms` gives the shapes and types."""

    statistics: cupy.ndarray
    totals: cupy.ndarray
    standardised: cupy.ndarray
    weights: cupy.ndarray  # two n × n matrices, or one of d × d


def saved_forms(shape: Shape, dtype: DType) -> list[tuple[Shape, DType]]:
    """The shape and type of each member of Saved, for views of this shape and promoted type."""
    (rows, width), wide = shape, _wide_type(dtype)
    # Standardised values are at most √n, so bfloat16 too can have float16's three more bits.
    work = FLOAT16 if dtype.itemsize == 2 else dtype
    weights = (2, rows, rows) if rows < TUNING.barlow_gram_rows_per_column * width else (1, width, width)
    return [((_FIELDS, width), wide), ((_TOTALS,), wide), ((2, rows, width), work), (weights, work)]


def forward(
    z1: cupy.ndarray, z2: cupy.ndarray, lambda_param: float, eps: float, *, save: bool
) -> tuple[cupy.ndarray, Saved]:
    """The loss, and what `backward` needs. Without `save` the weights are None."""
    x, y = _common(z1, z2)
    *forms, (square, work) = saved_forms(x.shape, x.dtype)
    statistics, totals, standardised = (empty(*form) for form in forms)
    saved = Saved(statistics, totals, standardised, empty(square, work) if save else None)
    value, rows, gram = empty((), compute_type(x.dtype)), len(x), square[0] == 2
    if x.size == 0:
        return assign(value, 0), saved

    _standardise(x, y, eps, lambda_param * gram, statistics, standardised)
    reduce("sum", statistics[-_TOTALS:], (1,), totals)
    products = empty(square, value.dtype)
    if gram:
        gemm(standardised, standardised.swapaxes(1, 2), products)
    else:
        gemm(standardised[0].T, standardised[1], products[0])

    walk = _walk(square[1:], products.dtype, totals.dtype, hardware())
    shares = empty(walk.grid, totals.dtype)
    scales = lambda_param / rows**2, _weight_scale(x.shape, gram)
    walk.launch("redundancy", (work, gram), products, totals, *scales, saved.weights, shares, sums=1)
    return reduce("sum", shares, (0, 1), value), saved


def backward(
    grad: Any,
    z1: cupy.ndarray,
    z2: cupy.ndarray,
    saved: Saved,
    lambda_param: float,
    eps: float,
    views: Sequence[int],
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `views`, 0 for z1 and 1 for z2, with one product each. `grad` is a float or 0-d."""
    gradients = tuple(empty(z1.shape, (z1, z2)[view].dtype) for view in views)
    if z1.size == 0 or not views:
        return gradients
    inputs = _common(z1, z2)
    statistics, totals, standardised, weights = saved
    (rows, width), gram = z1.shape, len(weights) == 2
    pull = empty(z1.shape, compute_type(inputs[0].dtype))
    if isinstance(grad, cupy.ndarray):
        grads = 0.0, grad if grad.dtype == pull.dtype else copied(grad, pull.dtype)
    else:
        grads = float(grad), None
    gain = lambda_param / (rows * _weight_scale(z1.shape, gram))

    walk = _walk(z1.shape, inputs[0].dtype, totals.dtype, hardware())
    for view, out in zip(views, gradients, strict=True):
        if gram:
            gemm(weights[1 - view], standardised[view], pull)
        else:
            gemm(standardised[1 - view], weights[0] if view else weights[0].T, pull)
        own, other = _strided(inputs[view]), _strided(inputs[1 - view])
        pieces = empty((walk.grid[1], width), totals.dtype)
        walk.launch("column_projections", (), *own, view, statistics, pull, pieces, sums=walk.items)
        walk.launch(
            "gradient",
            (out.dtype,),
            *(*own, *other, view, statistics, totals, pull, _merged(pieces)),
            *(eps, lambda_param * gram, gain, *grads, out),
        )
    return gradients


def standardised_views(z1: cupy.ndarray, z2: cupy.ndarray, eps: float) -> cupy.ndarray:
    """Both views as one (2, n, d) array of their promoted type, each column standardised."""
    x, y = _common(z1, z2)
    standardised = empty((2, *x.shape), x.dtype)
    _standardise(x, y, eps, 0.0, empty((_FIELDS, x.shape[1]), _wide_type(x.dtype)), standardised)
    return standardised


def _standardise(
    x: cupy.ndarray,
    y: cupy.ndarray,
    eps: float,
    surplus: float,
    statistics: cupy.ndarray,
    standardised: cupy.ndarray,
) -> None:
    (rows, width), wide, views = x.shape, statistics.dtype, (*_strided(x), *_strided(y))
    walk = _walk(x.shape, x.dtype, wide, hardware())
    pieces = empty((walk.grid[1], _MOMENTS, width), wide)
    walk.launch("column_moments", (), *views, pieces, sums=_MOMENTS * walk.items)
    finish = Kernel(_FILES, template("column_statistics", wide), wide)
    finish(ceil_div(width, _THREADS), _THREADS, _merged(pieces), rows, width, eps, surplus, statistics)
    walk.launch("standardise", (standardised.dtype,), *views, statistics, standardised, depth=2)


def _wide_type(dtype: DType) -> DType:
    return FLOAT32 if dtype.itemsize == 2 else FLOAT64


def _weight_scale(shape: Shape, gram: bool) -> float:
    """An entry of AAᵀ is at most n d, and one of AᵀB at most n."""
    return _LARGEST_WEIGHT / (shape[0] * shape[1] if gram else shape[0])


def _common(z1: cupy.ndarray, z2: cupy.ndarray) -> list[cupy.ndarray]:
    """Both in one type and with dense rows."""
    dtype = promote([z1.dtype, z2.dtype])
    return [z if z.dtype == dtype and z.strides[1] == z.itemsize else copied(z, dtype) for z in (z1, z2)]


def _strided(x: cupy.ndarray) -> tuple[cupy.ndarray, int]:
    return x, x.strides[0] // x.itemsize


def _merged(pieces: cupy.ndarray) -> cupy.ndarray:
    return pieces if len(pieces) == 1 else reduce("sum", pieces, (0,), empty(pieces.shape[1:], pieces.dtype))


class _Walk(NamedTuple):
    """A ColumnWalk, with what its kernels have in common."""

    words: np.ndarray
    grid: tuple[int, int]
    dtype: DType
    wide: DType
    items: int

    def launch(
        self, name: str, variant: tuple[Any, ...], *arguments: Any, sums: int = 0, depth: int = 1
    ) -> None:
        """`sums` is how many values each thread gives to a team's reduction."""
        kernel = Kernel(_FILES, template(name, self.dtype, self.wide, self.items, *variant), self.wide)
        kernel(
            (*self.grid, depth), _THREADS, self.words, *arguments, shared=_THREADS * sums * self.wide.itemsize
        )


@plan_cache
def _walk(shape: Shape, dtype: DType, wide: DType, device: Hardware) -> _Walk:
    (rows, width), items = shape, PACK_BYTES // dtype.itemsize
    packs = ceil_div(width, items)
    spacing_bits = ceil_log2(min(packs, WARP))
    team = Team(ceil_log2(_THREADS) - spacing_bits, spacing_bits)
    across = ceil_div(packs, 1 << spacing_bits)
    pieces = ceil_div(device.multiprocessors * TUNING.blocks_per_multiprocessor, across)
    piece = max(ceil_div(rows, pieces), team.size * TUNING.barlow_min_rows_per_thread)
    return _Walk(by_value([*team, rows, width, piece]), (across, ceil_div(rows, piece)), dtype, wide, items)
