"""Norms and cross-entropies."""

from torch import Tensor

from .._ops import distillation, norms
from .._ops.arguments import Reduction
from .._ops.cross_entropy import CROSS_ENTROPY
from .._runtime.call import Real
from ._binder import Binding

_layer_norm = Binding(norms.LAYER_NORM)
_rms_norm = Binding(norms.RMS_NORM)
_cross_entropy = Binding(CROSS_ENTROPY)
_soft_cross_entropy = Binding(distillation.SOFT_CROSS_ENTROPY)
_dino_loss = Binding(distillation.DINO)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: Real = 1e-5
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias over the last axis, in x's type."""
    return _layer_norm(x, weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: Real = 1e-6) -> Tensor:
    """x / sqrt(mean of x² + eps) * weight over the last axis, in x's type."""
    return _rms_norm(x, weight, eps)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    label_smoothing: Real = 0.0,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """torch's, for (rows, classes) and integer labels. A label that is out of range gives NaN."""
    return _cross_entropy(logits, labels, label_smoothing, ignore_index, reduction)


def soft_cross_entropy(
    student: Tensor,
    teacher: Tensor,
    *,
    student_temperature: Real = 0.1,
    teacher_temperature: Tensor | Real = 0.04,
    center: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """-Σ softmax((teacher - center) / Tₜ) · log_softmax(student / Tₛ). Only the student gets a gradient."""
    return _soft_cross_entropy(student, teacher, student_temperature, teacher_temperature, center, reduction)


def dino_loss(
    student: Tensor,
    teacher: Tensor,
    *,
    student_temperature: Real = 0.1,
    teacher_temperature: Tensor | Real = 0.04,
    center: Tensor | None = None,
) -> Tensor:
    """The mean of soft_cross_entropy(student[v], teacher[g]) over all v ≠ g, for (V, B, K) and (G, B, K)."""
    return _dino_loss(student, teacher, student_temperature, teacher_temperature, center)
