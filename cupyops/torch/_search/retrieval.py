"""Searching a corpus."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..._op.arguments import Precision
from ..._ops.search.retrieval import POSITIVE_RANK, TOPK, Match, Metric, Ties, split_bounds
from .._binder import Binding
from .._interop.docs import with_shared_docs
from .._ranks.search import ShardedRanks, ShardedTopK

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_topk_similarity = Binding(
    TOPK,
    added=("exclude", "corpus_mask", "candidates", "min_score", "max_score", "min_scores", "max_scores"),
    over_ranks=ShardedTopK,
)
_positive_rank = Binding(POSITIVE_RANK, added=("ties",), over_ranks=ShardedRanks)


def detached(x: Any) -> Any:
    """x without its gradient: a training step mines with the embeddings that it will differentiate."""
    return x.detach() if isinstance(x, Tensor) and x.requires_grad else x


@with_shared_docs
def topk_similarity(
    query: Tensor,
    corpus: Tensor,
    k: int = 10,
    *,
    metric: Metric = "cosine",
    query_ids: Tensor | None = None,
    corpus_ids: Tensor | None = None,
    match: Match = "all",
    largest: bool = True,
    precision: Precision = "highest",
    exclude: Tensor | None = None,
    corpus_mask: Tensor | None = None,
    candidates: Tensor | None = None,
    min_score: Tensor | float | None = None,
    max_score: Tensor | float | None = None,
    group: "ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor]:
    """The (scores, indices) of the k best rows of the (N, D) corpus for each of the (Q, D) queries.

    A score is the cosine, the dot product or −distance, and the matrix of all scores is never made. The
    inputs may require grad, and need no `detach()`.

    Args:
        group: a process group, over which the corpus is sharded in rank order, with its ids and mask. Each
            rank gets its own queries' results. Indices, `exclude` and `candidates` count over all shards.

    Example:
        >>> query = torch.tensor([[0.0, 1.0]], device="cuda")
        >>> corpus = torch.tensor([[1.0, 0.0], [0.0, 2.0], [3.0, 4.0]], device="cuda")
        >>> scores, indices = cupyops.torch.topk_similarity(query, corpus, 2)
        >>> [round(cos, 4) for cos in scores[0].tolist()], indices[0].tolist()  # of the cosines 0, 1 and 4/5
        ([1.0, 0.8], [1, 2])
    """
    choice = metric, query_ids, corpus_ids, match, largest, precision
    filters = exclude, corpus_mask, candidates, *split_bounds(detached(min_score), detached(max_score))
    scores, indices = _topk_similarity.value_and_state(
        detached(query), detached(corpus), k, *choice, *filters, group=group
    )
    return scores, indices


@with_shared_docs
def positive_rank(
    query: Tensor,
    key: Tensor,
    *,
    targets: Tensor | None = None,
    metric: Metric = "cosine",
    precision: Precision = "highest",
    ties: Ties = "best",
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """For each of the (Q, D) queries, how many of the (N, D) keys score strictly above its positive.

    A score is the cosine, the dot product or −distance, and the matrix of all scores is never made. The
    inputs may require grad, and need no `detach()`.

    Args:
        group: a process group, over which `key` is sharded in rank order. `targets` count over all shards,
            and by default query i has this rank's key i.

    Example:
        >>> query = torch.tensor([[0.0, 1.0], [0.0, 1.0]], device="cuda")
        >>> key = torch.tensor([[1.0, 0.0], [0.0, 2.0], [3.0, 4.0]], device="cuda")
        >>> cupyops.torch.positive_rank(query, key).tolist()  # the cosines are 0, 1 and 4/5 for both
        [2, 0]
    """
    return _positive_rank(detached(query), detached(key), targets, metric, precision, ties, group=group)
