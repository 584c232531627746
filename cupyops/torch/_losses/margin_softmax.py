"""ArcFace and CosFace."""

from typing import TYPE_CHECKING

from torch import Tensor

from ..._op.arguments import Precision, Reduction
from ..._ops.losses.margin_softmax import MARGIN_SOFTMAX
from ..._runtime.call import Real
from .._binder import Binding
from .._interop.docs import with_shared_docs
from .._ranks.classes import ShardedClasses

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_margin_softmax_loss = Binding(MARGIN_SOFTMAX, over_ranks=ShardedClasses)


@with_shared_docs
def margin_softmax_loss(
    z: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    scale: Real = 64.0,
    arc_margin: Real = 0.5,
    cos_margin: Real = 0.0,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """ArcFace and CosFace: the cross-entropy of scale · cos θ, of z (N, D) against `weight` (classes, D).

    θ is the angle between two rows. The label's cos θ becomes cos(θ + m) − cos_margin, with m = arc_margin in
    radians. Both z and `weight` have gradients.

    Args:
        group: a process group, over which the classes are sharded in rank order. `weight` is this rank's, and
            `labels` count over all. A mean divides this rank's terms by the ranks' average count.

    Example:
        >>> weight, labels = torch.eye(2, device="cuda"), torch.tensor([0], device="cuda")
        >>> z = torch.tensor([[3.0, 0.0]], device="cuda")
        >>> loss = cupyops.torch.margin_softmax_loss(z, weight, labels, scale=2.0)
        >>> round(loss.item(), 4)  # log(1 + exp(−2 cos 0.5))
        0.1595
    """
    return _margin_softmax_loss(
        z, weight, labels, scale, arc_margin, cos_margin, reduction, precision, group=group
    )
