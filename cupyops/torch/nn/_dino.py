"""lightly's losses for DINO and DINOv2."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._op.arguments import Precision
from ..._runtime.call import Call
from .._interop.call import TracedCall
from .._losses.distillation import dino_loss
from .._search.neighbours import koleo_loss
from ._shared import call_of, check_memory_budget, checked_precision, sum_over_ranks, weighted_by_rows, world


def _stacked(call: TracedCall, argument: str, views: Sequence[Tensor] | Tensor) -> Tensor:
    if isinstance(views, Tensor):
        return views
    shapes = [tuple(call.tensor(argument, view).shape) for view in views]
    if not shapes or any(shape != shapes[0] for shape in shapes):
        raise ValueError(call.message(argument, "be a list of views of one shape", f"shapes {shapes}"))
    return torch.stack(list(views))


class DINOLoss(torch.nn.Module):
    """DINO's loss, with its running centre. It replaces `lightly.loss.DINOLoss`.

    The mean of −Σ softmax((teacher[g] − center) / Tₜ) · log_softmax(student[v] / Tₛ) over the batch and all
    views v ≠ g. Every call then moves the buffer `center` (1, 1, K) towards the teacher's mean logits.

    Args:
        output_dim: K, the number of prototypes.
        warmup_teacher_temp: Tₜ in epoch 0.
        teacher_temp: Tₜ from the warm-up's last epoch on, and in a call that gives no epoch.
        warmup_teacher_temp_epochs: the length of the linear warm-up.
        student_temp: Tₛ.
        center_momentum: the share of the old centre in the new one.
        center_mode: only "mean".

    Call:
        teacher_out, student_out: lists of (B, K) logits, or stacked (views, B, K) tensors, which save a copy.
            The student's first views are the teacher's. The teacher gets no gradient.
        teacher_temp: Tₜ for this call, in place of the warm-up's.
        epoch: chooses Tₜ from the warm-up.

    Returns:
        A scalar: float32, or float64 for float64 input.

    Example:
        >>> criterion, views = DINOLoss(output_dim=4).to(device), list(torch.ones(2, 3, 4, device=device))
        >>> round(criterion(views, views, epoch=0).item(), 4)  # log 4
        1.3863
        >>> round(criterion.center.mean().item(), 4)
        0.1

    Caron et al., "Emerging Properties in Self-Supervised Vision Transformers", 2021.
    """

    center: Tensor

    def __init__(
        self,
        output_dim: int = 65536,
        warmup_teacher_temp: float = 0.04,
        teacher_temp: float = 0.04,
        warmup_teacher_temp_epochs: int = 30,
        student_temp: float = 0.1,
        center_momentum: float = 0.9,
        center_mode: str = "mean",
    ) -> None:
        super().__init__()
        call = Call(type(self).__name__)
        call.choice("center_mode", center_mode, ("mean",))
        self.teacher_temp = call.positive("teacher_temp", teacher_temp)
        self.student_temp = call.positive("student_temp", student_temp)
        self.center_momentum = call.finite("center_momentum", center_momentum, 0, 1)
        epochs = call.integer("warmup_teacher_temp_epochs", warmup_teacher_temp_epochs, 0)
        first = call.positive("warmup_teacher_temp", warmup_teacher_temp)
        self.warmup_teacher_temp_epochs = epochs
        self.teacher_temp_schedule = torch.linspace(first, self.teacher_temp, epochs, device="cpu")
        self.register_buffer("center", torch.zeros(1, 1, call.integer("output_dim", output_dim, 1)))

    def forward(
        self,
        teacher_out: Sequence[Tensor] | Tensor,
        student_out: Sequence[Tensor] | Tensor,
        teacher_temp: float | Tensor | None = None,
        epoch: int | None = None,
    ) -> Tensor:
        temperature = self._temperature(epoch) if teacher_temp is None else teacher_temp
        teacher = _stacked(call_of(self), "teacher_out", teacher_out).detach()
        if isinstance(temperature, Tensor) and temperature.is_cpu:
            # A copy would wait for the device, and float() would break a compiled graph.
            temperature = teacher.new_ones((), dtype=temperature.dtype) * temperature.squeeze()
        loss = dino_loss(
            _stacked(call_of(self), "student_out", student_out),
            teacher,
            student_temperature=self.student_temp,
            teacher_temperature=temperature,
            center=self.center.view(-1),
        )
        if loss.requires_grad:
            check_memory_budget(call_of(self))
        self.update_center(teacher)
        return weighted_by_rows(loss, teacher.shape[1], world())

    def _temperature(self, epoch: int | None) -> float | Tensor:
        if epoch is not None and epoch < self.warmup_teacher_temp_epochs:
            return self.teacher_temp_schedule[epoch]
        return self.teacher_temp

    @torch.no_grad()
    def update_center(self, teacher_out: Tensor) -> None:
        """Moves the centre towards the mean of all ranks' (views, B, K) logits, if they have any rows."""
        call = call_of(self)
        old = self.center.to(torch.promote_types(self.center.dtype, torch.float32))
        shape = tuple(call.tensor("teacher_out", teacher_out).shape)
        if len(shape) != 3 or shape[2] != old.shape[2]:
            needed = f"have shape (views, B, {old.shape[2]})"
            raise ValueError(call.message("teacher_out", needed, f"shape {shape}"))
        # The count travels with the sums, since the ranks' batches may differ in size.
        sums = torch.cat([teacher_out.sum((0, 1), dtype=old.dtype), old.new_full((1,), shape[0] * shape[1])])
        if (group := world()) is not None:
            sums = sum_over_ranks(sums, group)
        moved = torch.lerp(sums[:-1] / sums[-1], old, self.center_momentum)
        self.center.copy_(torch.where(sums[-1] > 0, moved, old))


class KoLeoLoss(torch.nn.Module):
    """DINOv2's regulariser, which spreads a batch over the sphere. It replaces `lightly.loss.KoLeoLoss`.

    −mean log(d + eps), where d is the distance from a normalised row to the nearest other.

    Args:
        p: the distance's norm. Only 2.
        eps: added to the distance.
        precision: "high" rounds float32 rows to choose the nearest; "auto" does so under autocast or TF32.

    Call:
        x: (N, D), with N ≥ 2.

    Returns:
        A scalar: float32, or float64 for float64 input.

    Example:
        >>> round(KoLeoLoss()(torch.tensor([[3.0, 0.0], [-1.0, 0.0]], device=device)).item(), 4)  # −log 2
        -0.6931

    Sablayrolles et al., "Spreading Vectors for Similarity Search", 2019; Oquab et al., "DINOv2", 2023.
    """

    def __init__(self, p: float = 2, eps: float = 1e-8, *, precision: Precision = "auto") -> None:
        super().__init__()
        call = call_of(self)
        if p != 2:
            raise ValueError(call.message("p", "be 2, the only norm that is offered", p))
        self.p = p
        self.eps = eps
        self.precision = checked_precision(call, precision)

    def forward(self, x: Tensor) -> Tensor:
        return koleo_loss(x, eps=self.eps, precision=self.precision)
