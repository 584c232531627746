"""Norms, log-softmax and cross-entropies. References are the textbook formulas on float64 torch tensors."""

from functools import partial

import numpy as np
import torch

import cupyops as ops
from tests import accuracy
from tests.support import float32, float64
from tests.table.record import Op, by_torch, normal, per_column, per_row, uniform, with_backward
from tests.table.rows import along, loss, reduced, transform

TERMS = {float64: 5e-15, float32: 2e-6}
COSINES = uniform(-1, 1)  # what DINO's head gives


def rms_norm(x, weight=1.0, eps=1e-6):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def layer_norm(x, weight=1.0, bias=0.0, eps=1e-5):
    return rms_norm(x - x.mean(-1, keepdim=True), weight, eps) + bias


def log_softmax(x, axis=-1):
    """The sum's largest term stays apart, since even float64 would lose the others of a confident row."""
    if x.numel() == 0:
        return x
    # Autograd through the shift would add a whole row's rounding to the largest element's gradient.
    x = x - x.gather(axis, top := x.argmax(axis, keepdim=True)).detach()
    return x - x.exp().scatter(axis, top, x.gather(axis, top).expm1()).sum(axis, keepdim=True).log1p()


def logsumexp(x, axis=-1, keepdims=False):
    return torch.logsumexp(x, axis, keepdims)


def cross_entropy(logits, labels, label_smoothing=0.0, ignore_index=-100, reduction="mean"):
    counted = labels != ignore_index
    log_p = log_softmax(torch.where(counted[:, None], logits, 0))
    terms = -log_p.gather(1, torch.where(counted, labels, 0).long()[:, None])[:, 0]
    if label_smoothing:
        terms = (1 - label_smoothing) * terms - label_smoothing * log_p.mean(1)
    terms = torch.where(counted, terms, 0)
    return terms.sum() / counted.sum() if reduction == "mean" else reduced(terms, reduction)


def soft_cross_entropy(
    student, teacher, center=0.0, student_temperature=0.1, teacher_temperature=0.04, reduction="mean"
):
    # torch.softmax adds in sequence, and is 2e-14 off on a row of 256,000.
    targets = log_softmax((teacher - center) / teacher_temperature).exp()
    return reduced(-(targets * log_softmax(student / student_temperature)).sum(-1), reduction)


def dino(student, teacher, center=0.0, **temperatures):
    pairs = [(s, t) for v, s in enumerate(student) for g, t in enumerate(teacher) if v != g]
    return sum(soft_cross_entropy(s, t, center, **temperatures) for s, t in pairs) / len(pairs)


def norm(function, backward, formula, *vectors):
    arrays = {"x": normal} | dict.fromkeys(vectors, per_column(normal))
    forward = Op(function, arrays, by_torch(formula))
    return with_backward(forward, backward, formula, normal, len(arrays))


def check_logsumexp(got, expected):
    """The maximum may cancel against the logarithm."""
    accuracy.normwise(got, expected, np.linalg.norm(np.maximum(accuracy.magnitude(expected), 1)))
    accuracy.elementwise(got, expected, np.maximum(accuracy.magnitude(expected), 1), accuracy.SUMS)


def logsumexps(grad, **options):
    forward = Op(ops.logsumexp, {"x": normal}, by_torch(logsumexp), options, check=check_logsumexp)
    return with_backward(forward, ops.logsumexp_backward, logsumexp, grad, 1, along(forward))


def labels(ignored, dtype=np.int64):
    """Every third is ignored."""

    def make(rng, shape):
        rows, classes = shape
        return np.where(np.arange(rows) % 3 == 1, ignored, rng.integers(0, classes, rows)).astype(dtype)

    return make


def views(count):
    return lambda rng, shape: COSINES(rng, (count, *shape))


check_term = partial(accuracy.loss_value, bounds=TERMS)
CHECKS = (check_term, accuracy.close)
CENTER = {"center": per_column(uniform(-0.2, 0.2))}
HARD = (ops.cross_entropy, ops.cross_entropy_backward, cross_entropy)
SOFT = (ops.soft_cross_entropy, ops.soft_cross_entropy_backward, soft_cross_entropy)
DINO = (ops.dino_loss, ops.dino_loss_backward, dino)
LOGITS = {"student": COSINES, "teacher": COSINES}

OPS = [
    *norm(ops.layer_norm, ops.layer_norm_backward, layer_norm, "weight", "bias"),
    *norm(ops.rms_norm, ops.rms_norm_backward, rms_norm, "weight"),
    *transform(ops.log_softmax, ops.log_softmax_backward, log_softmax, accuracy.close),
    *logsumexps(per_row(normal)),
    *logsumexps(lambda rng, shape: normal(rng, (1, shape[1])), axis=0, keepdims=True),
    *loss(*HARD, {"logits": normal, "labels": labels(-100)}, 1, checks=CHECKS),
    *loss(
        *HARD,
        {"logits": normal, "labels": labels(2, np.int32)},
        1,
        checks=CHECKS,
        label_smoothing=0.1,
        ignore_index=2,
        reduction="none",
    ),
    *loss(*SOFT, LOGITS | CENTER, 1, checks=CHECKS),
    *loss(*DINO, {"student": views(3), "teacher": views(2)} | CENTER, 1, checks=CHECKS),
]
