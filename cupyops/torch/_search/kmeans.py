"""k-means."""

from torch import Tensor

from ..._op.arguments import Precision
from ..._ops.search.kmeans import KMEANS
from ..._ops.search.neighbours import Distance
from .._binder import Binding
from .._interop.docs import with_shared_docs
from .retrieval import detached

_kmeans = Binding(KMEANS)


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
) -> tuple[Tensor, Tensor]:
    """The (centroids, labels) that Lloyd's k-means finds for the (N, D) points.

    The matrix of all distances is never made, and every run gives the same bits. The inputs may require grad,
    and need no `detach()`.

    Example:
        >>> x = torch.tensor([[0.0, 0.0], [0.0, 2.0], [9.0, 0.0], [9.0, 4.0]], device="cuda")
        >>> centroids, labels = cupyops.torch.kmeans(x, 2, init=x[1:3])
        >>> centroids.tolist(), labels.tolist()
        ([[0.0, 1.0], [9.0, 2.0]], [0, 0, 1, 1])
    """
    centroids, labels = _kmeans.value_and_state(
        detached(x), k, iterations, metric, detached(init), seed, precision
    )
    return centroids, labels
