"""Building blocks that read tensors: nt_xent_softmax, cross_correlation and gather_rows."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import _barlow, _gather, _softmax
from .._core.call import Real
from ._bridge import promoted, to_cupy, to_torch
from ._checks import TorchCall
from ._operator import differentiable, in_c_order, register_bridged


def _run_softmax(similarity: Tensor, temperature: float) -> Tensor:
    return to_torch(_softmax.nt_xent_softmax(to_cupy(similarity), temperature=temperature))


def _run_correlation(z1: Tensor, z2: Tensor, standardize: bool, eps: float) -> Tensor:
    return to_torch(_barlow.cross_correlation(to_cupy(z1), to_cupy(z2), standardize=standardize, eps=eps))


def _run_gather(table: Tensor, indices: Tensor, check: bool) -> Tensor:
    return to_torch(_gather.gather_rows(to_cupy(table), to_cupy(indices), check=check))


def _run_scatter(arguments: Sequence[Any], grad: Tensor, saved: object, wrt: object) -> list[Tensor]:
    table, indices, _ = arguments  # the forward pass has checked, if it was asked to
    return [to_torch(_gather.gather_rows_backward(*map(to_cupy, (grad, table, indices)), check=False))]


_nt_xent_softmax = register_bridged(
    "nt_xent_softmax",
    "Tensor similarity, float temperature",
    _run_softmax,
    lambda similarity, temperature: in_c_order(similarity),
)
_cross_correlation = register_bridged(
    "cross_correlation",
    "Tensor z1, Tensor z2, bool standardize, float eps",
    _run_correlation,
    lambda z1, z2, *_: z1.new_empty((*z1.shape[1:], *z2.shape[1:]), dtype=promoted(z1, z2)),
    capturable=False,
)
_gather_rows = differentiable(
    "gather_rows",
    "Tensor table, Tensor indices, bool check",
    _run_gather,
    lambda table, indices, check: table.new_empty((*indices.shape, *table.shape[-1:])),
    _run_scatter,
    capturable=False,  # with `check` it waits for the device
)


def nt_xent_softmax(similarity: Tensor, *, temperature: Real = 0.5) -> Tensor:
    """The row softmax of a square matrix over `temperature`, with the diagonal left out. No gradient."""
    call = TorchCall("nt_xent_softmax")
    return _nt_xent_softmax(call.constant("similarity", similarity), call.real("temperature", temperature))


def cross_correlation(z1: Tensor, z2: Tensor, *, standardize: bool = False, eps: Real = 1e-5) -> Tensor:
    """z1ᵀ z2 / rows. `standardize` first gives each column mean 0 and variance 1. No gradient."""
    call = TorchCall("cross_correlation")
    views = call.constant("z1", z1), call.constant("z2", z2)
    return _cross_correlation(*views, call.flag("standardize", standardize), call.real("eps", eps))


def gather_rows(table: Tensor, indices: Tensor, *, check: bool = False) -> Tensor:
    """The rows of `table` at `indices`: (n, d) with (k,) gives (k, d); (b, n, d) with (b, k) gives (b, k, d).

    An index outside [0, n) gives a row of NaN, or of 0 for integers. With `check` it is an IndexError, for
    which the call waits for the device.
    """
    call = TorchCall("gather_rows")
    return _gather_rows(
        call.tensor("table", table), call.tensor("indices", indices), call.flag("check", check)
    )
