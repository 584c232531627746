"""Contrastive losses on (rows, width) arrays, in memory that is linear in the rows in both passes.

s is the dot product of two rows, after each is divided by max(‖row‖, 1e-8) unless `normalize` is False.
`temperature`, `logit_scale` and `logit_bias` are host floats or one-element device arrays, and
`value_and_grad` can differentiate by them. _core/pairs has the engine, and its interface for autograd.
"""

from collections.abc import Callable
from typing import Any

import cupy

from ._core.call import Array, Call, Operand
from ._core.loss import Answer, Reduction, Request, differentiable
from ._core.pairs import Problem, answer, problems


def _evaluator(check: Callable[..., Problem]) -> Callable[..., Answer]:
    def evaluate(request: Request, *arguments: Any) -> Answer:
        return answer(request, check(Call(request.name), *arguments))

    return evaluate


_nt_xent = _evaluator(problems.nt_xent_loss)
_info_nce = _evaluator(problems.info_nce_loss)
_clip = _evaluator(problems.clip_loss)
_siglip = _evaluator(problems.siglip_loss)
_supcon = _evaluator(problems.supcon_loss)


@differentiable(_nt_xent, ("z1", "z2"), ("temperature",))
def nt_xent_loss(
    z1: Array, z2: Array, *, temperature: Operand = 0.5, normalize: bool = True, reduction: Reduction = "mean"
) -> cupy.ndarray:
    """SimCLR's loss. Each of the 2N rows, z1's first, must pick its partner out of all the others.

    A term is the logsumexp of s / temperature over the other rows, minus the partner's s / temperature.
    """
    return _nt_xent(Request("nt_xent_loss"), z1, z2, temperature, normalize, reduction).value


def nt_xent_loss_backward(
    grad: Operand,
    z1: Array,
    z2: Array,
    *,
    temperature: Operand = 0.5,
    normalize: bool = True,
    reduction: Reduction = "mean",
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `nt_xent_loss` by z1 and z2."""
    request = Request("nt_xent_loss_backward", False, ("z1", "z2"), grad)
    return _nt_xent(request, z1, z2, temperature, normalize, reduction).gradients


@differentiable(_info_nce, ("query", "key"), ("negatives", "temperature"))
def info_nce_loss(
    query: Array,
    key: Array,
    *,
    temperature: Operand = 0.07,
    negatives: Array | None = None,
    in_batch_negatives: bool = True,
    key_offset: int = 0,
    key_ids: Array | None = None,
    negative_ids: Array | None = None,
    normalize: bool = True,
    reduction: Reduction = "mean",
) -> cupy.ndarray:
    """The cross-entropy of query i for key[i + key_offset], among all keys and the rows of `negatives`.

    Without `in_batch_negatives` the other keys take no part, as in MoCo. `key` may have more rows than
    `query`. Other keys and negatives whose integer id is the positive's are left out.
    """
    candidates = (negatives, in_batch_negatives, key_offset, key_ids, negative_ids)
    return _info_nce(
        Request("info_nce_loss"), query, key, temperature, *candidates, normalize, reduction
    ).value


def info_nce_loss_backward(
    grad: Operand,
    query: Array,
    key: Array,
    *,
    temperature: Operand = 0.07,
    negatives: Array | None = None,
    in_batch_negatives: bool = True,
    key_offset: int = 0,
    key_ids: Array | None = None,
    negative_ids: Array | None = None,
    normalize: bool = True,
    reduction: Reduction = "mean",
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `info_nce_loss` by query and key."""
    request = Request("info_nce_loss_backward", False, ("query", "key"), grad)
    candidates = (negatives, in_batch_negatives, key_offset, key_ids, negative_ids)
    return _info_nce(request, query, key, temperature, *candidates, normalize, reduction).gradients


@differentiable(_clip, ("image", "text"), ("logit_scale",))
def clip_loss(image: Array, text: Array, logit_scale: Operand, *, normalize: bool = True) -> cupy.ndarray:
    """The mean of the row-wise and the column-wise cross-entropy of logit_scale · s.

    `logit_scale` is the multiplier itself, not its logarithm.
    """
    return _clip(Request("clip_loss"), image, text, logit_scale, normalize).value


def clip_loss_backward(
    grad: Operand, image: Array, text: Array, logit_scale: Operand, *, normalize: bool = True
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `clip_loss` by image and text."""
    request = Request("clip_loss_backward", False, ("image", "text"), grad)
    return _clip(request, image, text, logit_scale, normalize).gradients


@differentiable(_siglip, ("image", "text"), ("logit_scale", "logit_bias"))
def siglip_loss(
    image: Array, text: Array, logit_scale: Operand, logit_bias: Operand, *, normalize: bool = True
) -> cupy.ndarray:
    """Σ softplus(−y (logit_scale · s + logit_bias)) / N over all pairs; y is 1 on the diagonal, else −1."""
    return _siglip(Request("siglip_loss"), image, text, logit_scale, logit_bias, normalize).value


def siglip_loss_backward(
    grad: Operand,
    image: Array,
    text: Array,
    logit_scale: Operand,
    logit_bias: Operand,
    *,
    normalize: bool = True,
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `siglip_loss` by image and text."""
    request = Request("siglip_loss_backward", False, ("image", "text"), grad)
    return _siglip(request, image, text, logit_scale, logit_bias, normalize).gradients


@differentiable(_supcon, ("z",), ("temperature",))
def supcon_loss(
    z: Array,
    labels: Array,
    *,
    temperature: Operand = 0.1,
    normalize: bool = True,
    reduction: Reduction = "mean",
) -> cupy.ndarray:
    """Supervised contrast: a row's positives are the other rows with its integer label.

    A term is the logsumexp of s / temperature over the other rows, minus its mean over the positives.
    A row without positives has the term 0, and the mean does not count it.
    """
    return _supcon(Request("supcon_loss"), z, labels, temperature, normalize, reduction).value


def supcon_loss_backward(
    grad: Operand,
    z: Array,
    labels: Array,
    *,
    temperature: Operand = 0.1,
    normalize: bool = True,
    reduction: Reduction = "mean",
) -> cupy.ndarray:
    """The gradient of `supcon_loss` by z."""
    request = Request("supcon_loss_backward", False, ("z",), grad)
    return _supcon(request, z, labels, temperature, normalize, reduction).gradients[0]
