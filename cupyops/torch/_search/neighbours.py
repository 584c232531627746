"""The losses that search their own batch."""

from torch import Tensor

from ..._op.arguments import Precision
from ..._ops.search.neighbours import BATCH_HARD, KOLEO, Distance, MinedReduction
from ..._runtime.call import Real
from .._binder import Binding
from .._interop.docs import with_shared_docs

_batch_hard_triplet_loss = Binding(BATCH_HARD, alias="batch_hard_triplet_loss_capturable")
_koleo_loss = Binding(KOLEO, alias="koleo_loss_capturable")


@with_shared_docs
def batch_hard_triplet_loss(
    z: Tensor,
    labels: Tensor,
    *,
    margin: Real = 0.3,
    metric: Distance = "euclidean",
    soft: bool = False,
    reduction: MinedReduction = "mean",
    precision: Precision = "highest",
) -> Tensor:
    """relu(d(row, its farthest positive) − d(row, its nearest negative) + margin), for each row of z (N, D).

    Example:
        >>> z = torch.tensor([[0.0, 0.0], [3.0, 0.0], [4.0, 0.0]], device="cuda")
        >>> labels = torch.tensor([7, 7, 1], device="cuda")
        >>> terms = cupyops.torch.batch_hard_triplet_loss(z, labels, margin=0.5, reduction="none")
        >>> [round(term, 4) for term in terms.tolist()]  # relu(3 − 4 + 0.5), relu(3 − 1 + 0.5), no positive
        [0.0, 2.5, 0.0]
    """
    return _batch_hard_triplet_loss(z, labels, margin, metric, soft, reduction, precision)


@with_shared_docs
def koleo_loss(z: Tensor, *, eps: Real = 1e-8, precision: Precision = "highest") -> Tensor:
    """−mean log(d + eps), where d is the distance from each normalised row of z (N, D) to the nearest other.

    It spreads a batch over the sphere. The gradient goes to both rows of a pair.

    Example:
        >>> z = torch.tensor([[3.0, 0.0], [-1.0, 0.0]], device="cuda")
        >>> round(cupyops.torch.koleo_loss(z).item(), 4)  # −log 2
        -0.6931
    """
    return _koleo_loss(z, eps, precision)
