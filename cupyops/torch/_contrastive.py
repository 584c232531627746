"""The contrastive losses.

s is the dot product of two rows, after each is divided by max(‖row‖, 1e-8) unless `normalize` is False.
`temperature`, `logit_scale` and `logit_bias` are host floats or one-element tensors, which can be learnt.
With precision="high", float32 rows are rounded to float16 for their products alone. "auto" does that under
autocast, or where TF32 is allowed.

With `group`, a rank scores its own rows against the rows of all ranks. The ranks' average of a mean loss,
and of its parameters' gradients, is then that of one process on the whole batch.
"""

from typing import TYPE_CHECKING

from torch import Tensor

from .._ops import contrastive
from .._ops.arguments import Precision, Reduction
from .._runtime.call import Call, Real
from ._binder import Binding

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_ADDED = ("precision", "save")
_nt_xent_loss = Binding(contrastive.NT_XENT, added=_ADDED)
_info_nce_loss = Binding(
    contrastive.INFO_NCE,
    added=(*_ADDED, "targets", "max_negative_gap", "gathered_negatives", "gathered_negative_ids"),
)
_clip_loss = Binding(contrastive.CLIP, added=_ADDED)
_siglip_loss = Binding(contrastive.SIGLIP, added=_ADDED)
_supcon_loss = Binding(contrastive.SUPCON, added=(*_ADDED, "gathered_z", "gathered_labels"))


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
    """SimCLR's loss. Each of the 2N rows, z1's first, must pick its partner out of all the others."""
    return _nt_xent_loss(z1, z2, temperature, normalize, reduction, precision, group=group)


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
    max_negative_gap: Real | None = None,
    normalize: bool = True,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
    group: "ProcessGroup | None" = None,
    gather_negatives: bool = False,
) -> Tensor:
    """The cross-entropy of query i for key[i + key_offset] or key[targets[i]], among keys and `negatives`.

    Without `in_batch_negatives` the other keys take no part, as in MoCo. Other keys and negatives whose
    integer id is the positive's are left out, as are those whose s is above the positive's by more than
    `max_negative_gap`. `negatives` may be written as soon as the call returns.

    With `group`, `key` and `key_ids` are gathered in rank order, and `key_offset` and `targets` count within
    this rank's keys. `negatives` and their ids stay this rank's own, unless `gather_negatives`.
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
        group=group,
        local=() if gathers else ("negatives", "negative_ids"),
    )


def clip_loss(
    image: Tensor,
    text: Tensor,
    logit_scale: Tensor | Real,
    *,
    normalize: bool = True,
    precision: Precision = "highest",
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """The mean of the row-wise and the column-wise cross-entropy of logit_scale · s.

    `logit_scale` is the multiplier itself, not its logarithm.
    """
    return _clip_loss(image, text, logit_scale, normalize, precision, group=group)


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
    """Σ softplus(−y (logit_scale · s + logit_bias)) / N over all pairs; y is 1 on the diagonal, else −1."""
    return _siglip_loss(image, text, logit_scale, logit_bias, normalize, precision, group=group)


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
    """Supervised contrast: a row's positives are the other rows with its integer label.

    A row without positives has the term 0, and the mean does not count it. With `group`, the mean
    divides by the ranks' average count.
    """
    return _supcon_loss(z, labels, temperature, normalize, reduction, precision, group=group)
