"""lightly's losses on two views of each sample."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._op.arguments import Precision
from ..._runtime.call import Call
from .._interop import distributed
from .._interop.roll_call import refusing_together
from .._losses.barlow import barlow_twins_loss
from .._losses.contrastive import info_nce_loss, nt_xent_loss
from .._losses.cosine import normalize
from .._losses.vicreg import vicreg_loss
from ._memory_bank import MemoryBank
from ._shared import (
    call_of,
    check_memory_budget,
    checked_precision,
    checked_temperature,
    follow,
    weighted_by_rows,
    world,
)


class NTXentLoss(torch.nn.Module):
    """SimCLR's loss, or with a memory bank MoCo's. It replaces `lightly.loss.NTXentLoss`.

    The mean of −log(exp(s₊ / t) / Σ exp(s / t)), where s is a cosine and s₊ that of a sample's two views.
    Each of the 2N rows sums over all the others. With a bank, each row of `out0` sums over its partner and
    the bank. If `out0` requires grad, the call then writes the normalised `out1` to the bank.

    Args:
        temperature: t, a positive number or a one-element tensor, which can be learnt.
        memory_bank_size: (rows, D), or 0 for no bank.
        gather_distributed: score against the rows of all ranks, or with a bank write those of all ranks.
        precision: "high" rounds float32 rows for their products; "auto" does so under autocast or TF32.

    Call:
        out0, out1: the two views, each (N, D). With a bank they are the queries and the keys.

    Returns:
        A scalar: float32, or float64 for float64 input.

    Example:
        >>> views = torch.eye(2, device=device)
        >>> round(NTXentLoss(temperature=0.5)(views, views).item(), 4)  # log(1 + 2 exp(−2))
        0.2395

    Chen et al., "A Simple Framework for Contrastive Learning of Visual Representations", 2020;
    He et al., "Momentum Contrast for Unsupervised Visual Representation Learning", 2020.
    """

    def __init__(
        self,
        temperature: float | Tensor = 0.5,
        memory_bank_size: int | Sequence[int] = 0,
        gather_distributed: bool = False,
        *,
        precision: Precision = "auto",
    ) -> None:
        super().__init__()
        call = Call(type(self).__name__)
        self.temperature = checked_temperature(call, temperature)
        self.memory_bank = MemoryBank(call, memory_bank_size)
        self.gather_distributed = gather_distributed
        self.precision = checked_precision(call, precision)

    def forward(self, out0: Tensor, out1: Tensor) -> Tensor:
        call = call_of(self)
        group = world(self.gather_distributed)
        memory = self.memory_bank
        if not memory.size[0]:
            return nt_xent_loss(
                out0, out1, temperature=self.temperature, precision=self.precision, group=group
            )
        shape = tuple(call.tensor("out0", out0).shape)
        call.shape("out0", shape, (*shape[:1], memory.size[1]), like="the rows of the memory bank")
        call.shape("out1", tuple(call.tensor("out1", out1).shape), shape, like="out0")
        follow(memory, memory.bank, out0)
        loss = info_nce_loss(
            out0,
            out1,
            temperature=self.temperature,
            negatives=memory.bank,
            in_batch_negatives=False,
            precision=self.precision,
        )
        # Under no_grad lightly writes nothing, even for an input that requires grad.
        if out0.requires_grad and torch.is_grad_enabled():
            check_memory_budget(call)
            keys = normalize(out1.detach().to(memory.bank.dtype))
            if group is not None:
                (keys,), _ = distributed.gather(call, group, {"out1": keys}, 1)
            memory.write(keys)
        # One rank may validate alone, so a call without a gradient does not communicate.
        return weighted_by_rows(loss, shape[0], group) if loss.requires_grad else loss


class BarlowTwinsLoss(torch.nn.Module):
    """Barlow Twins' loss. It replaces `lightly.loss.BarlowTwinsLoss`.

    Σ (1 − Cᵢᵢ)² + λ Σᵢ≠ⱼ Cᵢⱼ², where C is the (D, D) correlation of the two views' columns over the batch.

    Args:
        lambda_param: λ.
        gather_distributed: the batch is the rows of all ranks, also for each column's mean and variance.
        precision: "high" rounds float32 columns for their products; "auto" does so under autocast or TF32.

    Call:
        z_a, z_b: the two views, each (N, D), with N ≥ 2.

    Returns:
        A scalar: float32, or float64 for float64 input.

    Example:
        >>> z = torch.tensor([[1.0, 1.0], [-1.0, -1.0]], device=device)
        >>> round(BarlowTwinsLoss(lambda_param=0.25)(z, z).item(), 4)  # every Cᵢⱼ is 1
        0.5

    Zbontar et al., "Barlow Twins: Self-Supervised Learning via Redundancy Reduction", 2021.
    """

    def __init__(
        self, lambda_param: float = 5e-3, gather_distributed: bool = False, *, precision: Precision = "auto"
    ) -> None:
        super().__init__()
        self.lambda_param = lambda_param
        self.gather_distributed = gather_distributed
        self.precision = checked_precision(call_of(self), precision)

    def forward(self, z_a: Tensor, z_b: Tensor) -> Tensor:
        group = world(self.gather_distributed)
        return barlow_twins_loss(
            z_a, z_b, lambda_param=self.lambda_param, precision=self.precision, group=group
        )


class VICRegLoss(torch.nn.Module):
    """VICReg's loss. It replaces `lightly.loss.VICRegLoss`.

    λ mean (z_a − z_b)² + μ/2 Σ_views mean relu(1 − √(var + eps)) + ν Σ_views ‖offdiag cov‖² / D, where var
    and cov are those of a view's columns over the batch.

    Args:
        lambda_param, mu_param, nu_param: λ, μ and ν, the weights of invariance, variance and covariance.
        gather_distributed: the batch is the rows of all ranks.
        eps: added to each variance.
        precision: "high" rounds float32 columns for their products; "auto" does so under autocast or TF32.

    Call:
        z_a, z_b: the two views, each (N, D), with N ≥ 2. (N, ..., D) gives the mean over the positions.

    Returns:
        A scalar: float32, or float64 for float64 input.

    Example:
        >>> z = torch.tensor([[1.0, 1.0], [-1.0, -1.0]], device=device)
        >>> round(VICRegLoss()(z, z).item(), 4)  # covariances of 2, and nothing else
        8.0

    Bardes et al., "VICReg: Variance-Invariance-Covariance Regularization for Self-Supervised Learning", 2022.
    """

    def __init__(
        self,
        lambda_param: float = 25.0,
        mu_param: float = 25.0,
        nu_param: float = 1.0,
        gather_distributed: bool = False,
        eps: float = 1e-4,
        *,
        precision: Precision = "auto",
    ) -> None:
        super().__init__()
        self.lambda_param = lambda_param
        self.mu_param = mu_param
        self.nu_param = nu_param
        self.eps = eps
        self.gather_distributed = gather_distributed
        self.precision = checked_precision(call_of(self), precision)

    def forward(self, z_a: Tensor, z_b: Tensor) -> Tensor:
        call = call_of(self)
        with refusing_together(world(self.gather_distributed), z_a):
            shape = tuple(call.tensor("z_a", z_a).shape)
            call.shape("z_b", tuple(call.tensor("z_b", z_b).shape), shape, like="z_a")
        if len(shape) <= 2:
            return self._at_one_position(z_a, z_b)
        positions = zip(z_a.flatten(1, -2).unbind(1), z_b.flatten(1, -2).unbind(1), strict=True)
        return torch.stack([self._at_one_position(a, b) for a, b in positions]).mean()

    def _at_one_position(self, z_a: Tensor, z_b: Tensor) -> Tensor:
        return vicreg_loss(
            z_a,
            z_b,
            lambda_param=self.lambda_param,
            mu_param=self.mu_param,
            nu_param=self.nu_param,
            eps=self.eps,
            precision=self.precision,
            group=world(self.gather_distributed),
        )
