"""Cosine similarity, the losses with one term for each row, and Barlow Twins."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _barlow, _cosine, _triplet
from .._core import barlow
from .._core.call import Call, Real
from .._core.loss import LOSSES, Reduction, Request
from ._bridge import CUPY_TYPES, TORCH_TYPES, all_to_cupy, loss_type, promoted, to_cupy, to_torch
from ._checks import TorchCall
from ._operator import Operator, differentiable, names_of


def _row_op(loss: Callable[..., Any], parameters: str, fake: Callable[..., Tensor]) -> Operator:
    """Nothing is saved but the inputs: the backward pass must read them, and finds the rest on the way."""
    name, names, evaluate = loss.__name__, names_of(parameters), LOSSES[loss].evaluate
    value_alone = Request(name)

    def forward(*arguments: Any) -> Tensor:
        return to_torch(evaluate(value_alone, *all_to_cupy(arguments)).value)

    def backward(arguments: Sequence[Any], grad: Tensor, saved: object, wrt: list[int]) -> list[Tensor]:
        request = Request(name, False, tuple(names[position] for position in wrt), to_cupy(grad))
        return list(map(to_torch, evaluate(request, *all_to_cupy(arguments)).gradients))

    return differentiable(name, parameters, forward, fake, backward)


def _empty_similarity(x1: Tensor, x2: Tensor, axis: int, eps: float) -> Tensor:
    shape = torch.broadcast_shapes(x1.shape, x2.shape)
    return x1.new_empty((*shape[:axis], *shape[axis + 1 :]), dtype=promoted(x1, x2))


def _empty_loss(embeddings: int) -> Callable[..., Tensor]:
    """For an op that starts with that many embeddings and ends with the reduction."""

    def empty(*arguments: Any) -> Tensor:
        shape = arguments[0].shape[:-1] if arguments[-1] == "none" else ()
        return arguments[0].new_empty(shape, dtype=loss_type(*arguments[:embeddings]))

    return empty


_similarity = _row_op(
    _cosine.cosine_similarity, "Tensor x1, Tensor x2, int axis, float eps", _empty_similarity
)
_embedding = _row_op(
    _cosine.cosine_embedding_loss,
    "Tensor x1, Tensor x2, Tensor target, float margin, float eps, str reduction",
    _empty_loss(2),
)
_triplet_margin = _row_op(
    _triplet.triplet_margin_loss,
    "Tensor anchor, Tensor positive, Tensor negative, float margin, float eps, bool swap, str reduction",
    _empty_loss(3),
)
_byol = _row_op(
    _cosine.byol_loss, "Tensor prediction, Tensor target, float eps, str reduction", _empty_loss(2)
)


def _barlow_forward(
    z1: Tensor, z2: Tensor, lambda_param: float, eps: float, save: bool
) -> tuple[Tensor, ...]:
    checked = _barlow._checked(Call("barlow_twins_loss"), to_cupy(z1), to_cupy(z2), lambda_param, eps)
    value, saved = barlow.forward(*checked, save=save)
    return to_torch(value), *(to_torch(x) if save else z1.new_empty(0) for x in saved)


def _empty_barlow(z1: Tensor, z2: Tensor, lambda_param: float, eps: float, save: bool) -> tuple[Tensor, ...]:
    value = z1.new_empty((), dtype=loss_type(z1, z2))
    if not save or z1.ndim != 2:
        return value, *(z1.new_empty(0) for _ in barlow.Saved._fields)
    forms = barlow.saved_forms(z1.shape, CUPY_TYPES[promoted(z1, z2)])
    return value, *(z1.new_empty(shape, dtype=TORCH_TYPES[dtype]) for shape, dtype in forms)


def _barlow_backward(
    arguments: Sequence[Any], grad: Tensor, saved: list[Tensor], wrt: list[int]
) -> list[Tensor]:
    z1, z2, lambda_param, eps, _ = all_to_cupy(arguments)
    state = barlow.Saved(*all_to_cupy(saved))
    return list(map(to_torch, barlow.backward(to_cupy(grad), z1, z2, state, lambda_param, eps, wrt)))


_barlow_twins = differentiable(
    "barlow_twins_loss",
    "Tensor z1, Tensor z2, float lambda_param, float eps, bool save",
    _barlow_forward,
    _empty_barlow,
    _barlow_backward,
    saved=len(barlow.Saved._fields),
    capturable=False,
)


def cosine_similarity(x1: Tensor, x2: Tensor, *, dim: int = -1, eps: Real = 1e-8) -> Tensor:
    """The cosine along `dim`, in the inputs' type. They broadcast, so one query can meet a bank."""
    call = TorchCall("cosine_similarity")
    x1, x2 = call.tensor("x1", x1), call.tensor("x2", x2)
    return _similarity(x1, x2, call.axis(dim, max(x1.ndim, x2.ndim), "dim"), call.real("eps", eps))


def cosine_embedding_loss(
    x1: Tensor,
    x2: Tensor,
    target: Tensor,
    *,
    margin: Real = 0.0,
    eps: Real = 1e-8,
    reduction: Reduction = "mean",
) -> Tensor:
    """1 - cos for the rows whose target is positive, and max(0, cos - margin) for the others."""
    call = TorchCall("cosine_embedding_loss")
    return _embedding(
        call.tensor("x1", x1),
        call.tensor("x2", x2),
        call.tensor("target", target).detach(),
        call.real("margin", margin),
        call.real("eps", eps),
        call.text("reduction", reduction),
    )


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    margin: Real = 1.0,
    eps: Real = 1e-6,
    swap: bool = False,
    reduction: Reduction = "mean",
) -> Tensor:
    """max(0, d(anchor, positive) - d(anchor, negative) + margin), with d(u, v) = sqrt(‖u - v‖² + eps).

    With `swap`, d(positive, negative) stands in for d(anchor, negative) where it is smaller.
    """
    call = TorchCall("triplet_margin_loss")
    return _triplet_margin(
        call.tensor("anchor", anchor),
        call.tensor("positive", positive),
        call.tensor("negative", negative),
        call.real("margin", margin),
        call.real("eps", eps),
        call.flag("swap", swap),
        call.text("reduction", reduction),
    )


def byol_loss(
    prediction: Tensor, target: Tensor, *, eps: Real = 1e-8, reduction: Reduction = "mean"
) -> Tensor:
    """2 - 2 cos, the squared distance of the unit rows. The target gets no gradient."""
    call = TorchCall("byol_loss")
    return _byol(
        call.tensor("prediction", prediction),
        call.tensor("target", target).detach(),
        call.real("eps", eps),
        call.text("reduction", reduction),
    )


def barlow_twins_loss(z1: Tensor, z2: Tensor, *, lambda_param: Real = 5e-3, eps: Real = 1e-5) -> Tensor:
    """Σ (1 - Cᵢᵢ)² + lambda_param · Σᵢ≠ⱼ Cᵢⱼ², where C = cross_correlation(z1, z2, standardize=True)."""
    call = TorchCall("barlow_twins_loss")
    z1, z2 = call.tensor("z1", z1), call.tensor("z2", z2)
    save = torch.is_grad_enabled() and (z1.requires_grad or z2.requires_grad)
    return _barlow_twins(z1, z2, call.real("lambda_param", lambda_param), call.real("eps", eps), save)[0]
