"""open_clip's losses. They take the features as they are, since its models normalise them."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._op.arguments import Precision
from ..._runtime.call import Call
from .._interop.roll_call import refusing_together
from .._losses.contrastive import clip_loss, siglip_loss
from ._shared import call_of, checked_precision, sum_over_ranks, world

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class _ImageTextLoss(torch.nn.Module):
    def __init__(self, cache_labels: bool, rank: int, world_size: int, precision: Precision) -> None:
        super().__init__()
        call = Call(type(self).__name__)
        self.cache_labels = cache_labels
        self.rank = call.integer("rank", rank)
        self.world_size = call.integer("world_size", world_size)
        self.precision = checked_precision(call, precision)

    def _group(self) -> "ProcessGroup | None":
        if self.world_size <= 1:
            return None
        group = world()
        actual = (0, 1) if group is None else (group.rank(), group.size())
        if (self.rank, self.world_size) != actual:
            needed = f"be {actual[0]} and {actual[1]}, as in torch.distributed"
            got = f"{self.rank} and {self.world_size}"
            raise ValueError(call_of(self).message("rank and world_size", needed, got))
        return group


def _result(loss: Tensor, output_dict: bool) -> Tensor | dict[str, Tensor]:
    return {"contrastive_loss": loss} if output_dict else loss


class ClipLoss(_ImageTextLoss):
    """CLIP's loss. It replaces `open_clip.loss.ClipLoss`.

    The mean of the row-wise and the column-wise cross-entropy of logit_scale · image · textᵀ, whose diagonal
    holds the positives.

    Args:
        local_loss: with several ranks, return the mean of this rank's terms rather than of all terms.
            The work, and the gradients after DDP's averaging, are the same either way.
        gather_with_grad: must be True with several ranks.
        cache_labels: accepted. There are no labels to cache.
        rank, world_size: those of the default process group. A `world_size` of 1 means no communication.
        precision: "high" rounds float32 rows for their products; "auto" does so under autocast or TF32.

    Call:
        image_features, text_features: (N, D) each, used as they are.
        logit_scale: the multiplier, not its logarithm: a number or a one-element tensor.
        logit_bias: a number, a one-element tensor or None. It cancels, so its gradient is 0.

    Returns:
        A scalar: float32, or float64 for float64 input. With `output_dict`, {"contrastive_loss": that}.

    Example:
        >>> features = torch.eye(2, device=device)
        >>> round(ClipLoss()(features, features, logit_scale=2.0).item(), 4)  # log(1 + exp(−2))
        0.1269

    Radford et al., "Learning Transferable Visual Models From Natural Language Supervision", 2021.
    """

    def __init__(
        self,
        local_loss: bool = False,
        gather_with_grad: bool = False,
        cache_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
        *,
        precision: Precision = "auto",
    ) -> None:
        super().__init__(cache_labels, rank, world_size, precision)
        if world_size > 1 and not gather_with_grad:
            needed = "be True if world_size > 1, since False drops the gradients from the other ranks' terms"
            raise ValueError(call_of(self).message("gather_with_grad", needed, gather_with_grad))
        self.local_loss = local_loss
        self.gather_with_grad = gather_with_grad

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float,
        logit_bias: Tensor | float | None = None,
        output_dict: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        group = self._group()
        with refusing_together(group, image_features):
            if isinstance(logit_bias, Tensor) and logit_bias.numel() != 1:
                got = f"shape {tuple(logit_bias.shape)}"
                raise ValueError(call_of(self).message("logit_bias", "have one element", got))
        loss = clip_loss(
            image_features, text_features, logit_scale, normalize=False, precision=self.precision, group=group
        )
        if isinstance(logit_bias, Tensor):  # DDP waits for a gradient of every parameter
            loss = loss + 0 * logit_bias.sum(dtype=loss.dtype)
        if group is not None and not self.local_loss:
            loss = sum_over_ranks(loss, group) / group.size() + (loss - loss.detach())
        return _result(loss, output_dict)


class SigLipLoss(_ImageTextLoss):
    """SigLIP's loss. It replaces `open_clip.loss.SigLipLoss`.

    Σ softplus(−y (logit_scale · imageᵢ · textⱼ + logit_bias)) / N over all pairs; y is 1 if i = j, else −1.
    A rank has the terms of its own images, against the text of all ranks.

    Args:
        cache_labels: accepted. There are no labels to cache.
        rank, world_size: those of the default process group. A `world_size` of 1 means no communication.
        dist_impl: None, "bidir", "shift", "reduce" or "gather". All give one value, and all gather the text.
        chunk_size: accepted. Memory is linear in the rows in any case.
        precision: "high" rounds float32 rows for their products; "auto" does so under autocast or TF32.

    Call:
        image_features, text_features: (N, D) each, used as they are.
        logit_scale: the multiplier, not its logarithm: a number or a one-element tensor.
        logit_bias: a number or a one-element tensor. None is 0.

    Returns:
        A scalar: float32, or float64 for float64 input. With `output_dict`, {"contrastive_loss": that}.

    Example:
        >>> features = torch.eye(2, device=device)
        >>> loss = SigLipLoss()(features, features, logit_scale=2.0, logit_bias=-1.0)
        >>> round(loss.item(), 4)  # 2 softplus(−1)
        0.6265

    Zhai et al., "Sigmoid Loss for Language Image Pre-Training", 2023.
    """

    def __init__(
        self,
        cache_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
        dist_impl: str | None = None,
        chunk_size: int = 0,
        *,
        precision: Precision = "auto",
    ) -> None:
        super().__init__(cache_labels, rank, world_size, precision)
        kinds = ("bidir", "shift", "reduce", "gather")
        self.dist_impl = call_of(self).choice("dist_impl", dist_impl or "gather", kinds)
        self.chunk_size = chunk_size

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float,
        logit_bias: Tensor | float | None,
        output_dict: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        loss = siglip_loss(
            image_features,
            text_features,
            logit_scale,
            0.0 if logit_bias is None else logit_bias,
            normalize=False,
            precision=self.precision,
            group=self._group(),
        )
        return _result(loss, output_dict)
