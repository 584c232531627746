"""The contrastive losses."""

from typing import TYPE_CHECKING

from torch import Tensor

from ..._op.arguments import Precision, Reduction
from ..._ops.losses import contrastive
from ..._runtime.call import Call, Real
from .._binder import Binding
from .._interop.docs import with_shared_docs
from .._ranks.contrastive import Contrastive

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_ADDED = ("precision", "save")
_nt_xent_loss = Binding(contrastive.NT_XENT, added=_ADDED, over_ranks=Contrastive)
_info_nce_loss = Binding(
    contrastive.INFO_NCE,
    added=(
        *(*_ADDED, "targets", "max_negative_gap", "gathered_negatives", "gathered_negative_ids", "rank_rows"),
        *("hardness", "max_negative_gap_array", "guide_query", "guide_key", "guide_negatives"),
        *("gathered_guide_key", "gathered_guide_negatives"),
    ),
    over_ranks=Contrastive,
)
_clip_loss = Binding(contrastive.CLIP, added=_ADDED, over_ranks=Contrastive)
_siglip_loss = Binding(contrastive.SIGLIP, added=_ADDED, over_ranks=Contrastive)
_supcon_loss = Binding(
    contrastive.SUPCON, added=(*_ADDED, "gathered_z", "gathered_labels"), over_ranks=Contrastive
)


@with_shared_docs
def nt_xent_loss(
    z1: Tensor,
    z2: Tensor,
    *,
    temperature: Tensor | Real = 0.5,
    normalize: bool = True,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """SimCLR's loss. Each row of two (N, D) views must pick its partner out of the 2N − 1 others.

    With s the cosine of two rows, row i has the term log Σⱼ≠ᵢ exp(sᵢⱼ / t) − s(i, its partner) / t. A
    temperature t that is a tensor can be learnt.

    Args:
        group: a process group, over which this rank's rows meet those of all ranks. After DDP's averaging, a
            mean loss has the gradients of one process on the whole batch.

    Example:
        >>> z = torch.eye(2, device="cuda")
        >>> round(cupyops.torch.nt_xent_loss(z, z, temperature=0.5).item(), 4)  # log(e² + 1 + 1) − 2
        0.2395
    """
    return _nt_xent_loss(z1, z2, temperature, normalize, reduction, precision, group=group)


@with_shared_docs
def info_nce_loss(
    query: Tensor,
    key: Tensor,
    *,
    temperature: Tensor | Real = 0.07,
    negatives: Tensor | None = None,
    in_batch_negatives: bool = True,
    key_offset: int = 0,
    key_ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    targets: Tensor | None = None,
    max_negative_gap: Tensor | Real | None = None,
    normalize: bool = True,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
    hardness: Real = 0.0,
    guide_query: Tensor | None = None,
    guide_key: Tensor | None = None,
    guide_negatives: Tensor | None = None,
    group: "ProcessGroup | None" = None,
    gather_negatives: bool = False,
) -> Tensor:
    """InfoNCE. Each of the (N, D) queries must pick its positive out of the (M, D) keys and the `negatives`.

    With s the cosine of the query and a row, a term is log Σ exp(s / t) − s(its positive) / t, summed over
    the positive and all the rows that are not left out. A temperature t that is a tensor can be learnt.
    `negatives`, their ids and their guide may be written as soon as the call returns, before the backward
    pass.

    Args:
        group: a process group, over which `key`, `key_ids` and `guide_key` are gathered in rank order.
            `key_offset` and `targets` count within this rank's keys. After DDP's averaging, a mean loss has
            the gradients of one process on the whole batch.
        gather_negatives: with `group`, gathers `negatives` too, with their gradients, ids and guide. By
            default they stay this rank's own, as a queue should.

    Example:
        >>> z, queue = torch.eye(2, device="cuda"), torch.tensor([[-1.0, 0.0]], device="cuda")
        >>> loss = cupyops.torch.info_nce_loss(z[:1], z, temperature=1.0, negatives=queue)
        >>> round(loss.item(), 4)  # log(e + 1 + 1/e) − 1
        0.4076
    """
    gathers = Call("info_nce_loss").flag("gather_negatives", gather_negatives)
    return _info_nce_loss(
        query,
        key,
        temperature,
        negatives,
        in_batch_negatives,
        key_offset,
        key_ids,
        negative_ids,
        targets,
        max_negative_gap,
        normalize,
        reduction,
        precision,
        hardness,
        guide_query,
        guide_key,
        guide_negatives,
        group=group,
        local=() if gathers else ("negatives", "negative_ids", "guide_negatives"),
    )


@with_shared_docs
def clip_loss(
    image: Tensor,
    text: Tensor,
    logit_scale: Tensor | Real,
    *,
    normalize: bool = True,
    precision: Precision = "highest",
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """CLIP's loss. Each of the (N, D) images must pick its text out of all N, and each text its image.

    With s the cosine of an image and a text, and L = logit_scale · s, it is the mean over i of
    (log Σⱼ exp Lᵢⱼ + log Σⱼ exp Lⱼᵢ) / 2 − Lᵢᵢ. A `logit_scale` that is a tensor can be learnt: pass the
    `exp()` of a parameter that holds its logarithm.

    Args:
        group: a process group, over which this rank's rows meet those of all ranks. After DDP's averaging, a
            mean loss has the gradients of one process on the whole batch.

    Example:
        >>> z, scale = torch.eye(2, device="cuda"), torch.tensor(2.0, device="cuda", requires_grad=True)
        >>> loss = cupyops.torch.clip_loss(z, z, scale)
        >>> loss.backward()
        >>> round(loss.item(), 4), round(scale.grad.item(), 4)  # log(e² + 1) − 2, and −1 / (e² + 1)
        (0.1269, -0.1192)
    """
    return _clip_loss(image, text, logit_scale, normalize, precision, group=group)


@with_shared_docs
def siglip_loss(
    image: Tensor,
    text: Tensor,
    logit_scale: Tensor | Real,
    logit_bias: Tensor | Real,
    *,
    normalize: bool = True,
    precision: Precision = "highest",
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """SigLIP's loss, which asks of each pair of the (N, D) images and texts whether they belong together.

    With s their cosine, it is Σᵢⱼ softplus(−yᵢⱼ (logit_scale · sᵢⱼ + logit_bias)) / N, where y is 1 on the
    diagonal and −1 elsewhere. A scale or a bias that is a tensor can be learnt.

    Args:
        group: a process group, over which this rank's images meet the texts of all ranks. After DDP's
            averaging, a mean loss has the gradients of one process on the whole batch.

    Example:
        >>> z = torch.eye(2, device="cuda")
        >>> round(cupyops.torch.siglip_loss(z, z, 3.0, -1.0).item(), 4)  # softplus(−2) + softplus(−1)
        0.4402
    """
    return _siglip_loss(image, text, logit_scale, logit_bias, normalize, precision, group=group)


@with_shared_docs
def supcon_loss(
    z: Tensor,
    labels: Tensor,
    *,
    temperature: Tensor | Real = 0.1,
    normalize: bool = True,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """The supervised contrastive loss, which draws together the rows of z (N, D) that share a label.

    With s the cosine of two rows, row i has the term log Σⱼ≠ᵢ exp(sᵢⱼ / t) − mean of s / t over positives.
    A temperature t that is a tensor can be learnt.

    Args:
        group: a process group, over which this rank's rows meet those of all ranks. The mean divides by the
            ranks' average count of rows with a positive. After DDP's averaging, a mean loss has the gradients
            of one process on the whole batch.

    Example:
        >>> z = torch.tensor([[1.0, 0.0], [2.0, 0.0], [0.0, 1.0]], device="cuda")
        >>> labels = torch.tensor([7, 7, 3], device="cuda")
        >>> round(cupyops.torch.supcon_loss(z, labels, temperature=0.5).item(), 4)  # log(e² + 1) − 2
        0.1269
    """
    return _supcon_loss(z, labels, temperature, normalize, reduction, precision, group=group)
