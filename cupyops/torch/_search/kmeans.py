"""k-means."""

from typing import TYPE_CHECKING

from torch import Tensor

from ..._op.arguments import Precision
from ..._ops.search.kmeans import KMEANS
from ..._ops.search.neighbours import Distance
from .._binder import Binding
from .._interop.docs import with_shared_docs
from .._ranks.search import ShardedKMeans
from .retrieval import detached

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_kmeans = Binding(KMEANS, over_ranks=ShardedKMeans)


@with_shared_docs
def kmeans(
    x: Tensor,
    k: int,
    *,
    iterations: int = 20,
    metric: Distance = "euclidean",
    init: Tensor | None = None,
    seed: int = 0,
    precision: Precision = "highest",
    group: "ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor]:
    """The (centroids, labels) that Lloyd's k-means finds for the (N, D) points.

    The matrix of all distances is never made, and every run gives the same bits. The inputs may require grad,
    and need no `detach()`.

    Args:
        group: a process group, over which the points are sharded. Every rank gets the same centroids, and its
            own points' labels. The default `init` is drawn from all points. A given one is rank 0's.

    Example:
        >>> x = torch.tensor([[0.0, 0.0], [0.0, 2.0], [9.0, 0.0], [9.0, 4.0]], device="cuda")
        >>> centroids, labels = cupyops.torch.kmeans(x, 2, init=x[1:3])
        >>> centroids.tolist(), labels.tolist()
        ([[0.0, 1.0], [9.0, 2.0]], [0, 0, 1, 1])
    """
    centroids, labels = _kmeans.value_and_state(
        detached(x), k, iterations, metric, detached(init), seed, precision, group=group
    )
    return centroids, labels
