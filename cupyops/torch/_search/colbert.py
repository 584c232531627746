"""sentence-transformers' two ColBERT scoring functions, on `maxsim`."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..._op.arguments import Precision
from .._interop.call import TracedCall
from .maxsim import maxsim

Batch: TypeAlias = Tensor | Sequence[Tensor]

_EMPTY_DOCUMENT_SCORE = -1e9  # the peer's, which ranks such a document last


class _Side(NamedTuple):
    tokens: Tensor
    mask: Tensor


def _side(call: TracedCall, side: str, axes: tuple[str, ...], tokens: Batch, mask: Batch | None) -> _Side:
    """Checked, and with a bool mask of the tokens' shape."""

    def stacked(name: str, x: Batch) -> Tensor:
        if isinstance(x, list | tuple) and x and all(isinstance(each, Tensor) for each in x):
            if any(each.shape != x[0].shape for each in x):
                raise ValueError(call.message(name, "be padded to one shape", [tuple(t.shape) for t in x]))
            return torch.stack(list(x))
        if not isinstance(x, Tensor):
            raise TypeError(call.message(name, "be a torch.Tensor or a list of them", type(x).__name__))
        return x

    name = f"{side}_embeddings"
    tokens = stacked(name, tokens)
    if tokens.ndim != len(axes):
        raise ValueError(call.message(name, f"have shape ({', '.join(axes)})", tuple(tokens.shape)))
    if not tokens.is_floating_point():
        raise TypeError(call.message(name, "be a float type", tokens.dtype))
    if mask is None:  # the peer takes a token of zeros for padding
        return _Side(tokens, tokens.detach().any(-1))
    mask = stacked(f"{side}_mask", mask)
    shape = tuple(tokens.shape[:-1])
    if mask.shape[:1] != (1,) or mask.shape[1:] != shape[1:]:  # one mask may serve the whole batch
        call.shape(f"{side}_mask", tuple(mask.shape), shape, f"the tokens of {name}")
    return _Side(tokens, mask.to(tokens.device, torch.bool).expand(shape))


def _sides(
    function: str, queries: Batch, documents: Batch, queries_mask: Batch | None, documents_mask: Batch | None
) -> tuple[_Side, _Side]:
    call = TracedCall(function)
    first = _side(call, "queries", ("queries", "tokens", "width"), queries, queries_mask)
    second = _side(call, "documents", ("groups", "documents", "tokens", "width"), documents, documents_mask)
    width = first.tokens.shape[-1]
    if second.tokens.shape[-1] != width:
        needed = f"have width {width} like queries_embeddings"
        raise ValueError(call.message("documents_embeddings", needed, second.tokens.shape[-1]))
    return first, second


def _scores(queries: _Side, docs: _Side, length_normalize: bool, precision: Precision) -> Tensor:
    scores = maxsim(
        queries.tokens, docs.tokens, query_mask=queries.mask, doc_mask=docs.mask, precision=precision
    )
    scores = torch.where(docs.mask.any(-1), scores, _EMPTY_DOCUMENT_SCORE)
    return scores / queries.mask.sum(1, keepdim=True).clamp(min=1) if length_normalize else scores


def colbert_scores(
    queries_embeddings: Batch,
    documents_embeddings: Batch,
    queries_mask: Batch | None = None,
    documents_mask: Batch | None = None,
    chunk_elements: int | None = None,
    length_normalize: bool = False,
    *,
    precision: Precision = "auto",
) -> Tensor:
    """MaxSim of every query with every group's documents: a `similarity_fct` for in-batch negatives.

    Args:
        queries_embeddings: (A, S, D).
        documents_embeddings: (B, K, T, D), which are B groups of K documents.
        queries_mask, documents_mask: (A, S) and (B, K, T). A token counts where its mask is not 0, or without
            a mask if it is not all zeros. A document in which no token counts scores −1e9.
        chunk_elements: not used, since no array of products is made.
        length_normalize: divide each score by the number of its query's tokens that count.
        precision: "high" rounds float32 tokens for their products; "auto" does so under autocast or TF32.

    Returns:
        (A, B K) scores, group by group: float32, or float64 for float64 input.

    Example:
        >>> queries = torch.eye(2, device="cuda")[None]
        >>> documents = torch.tensor([[[[3.0, 1.0], [2.0, 4.0]], [[-1.0, -2.0], [0.0, 0.0]]]], device="cuda")
        >>> colbert_scores(queries, documents).tolist()  # 3 + 4, −1 − 2
        [[7.0, -3.0]]
    """
    queries, docs = _sides(
        "colbert_scores", queries_embeddings, documents_embeddings, queries_mask, documents_mask
    )
    docs = _Side(docs.tokens.flatten(0, 1), docs.mask.flatten(0, 1))
    return _scores(queries, docs, length_normalize, precision)


def colbert_kd_scores(
    queries_embeddings: Batch,
    documents_embeddings: Batch,
    queries_mask: Batch | None = None,
    documents_mask: Batch | None = None,
    chunk_elements: int | None = None,
    length_normalize: bool = False,
    *,
    precision: Precision = "auto",
) -> Tensor:
    """MaxSim of each query with its own group's documents: a `similarity_fct` for distillation.

    The arguments are those of `colbert_scores`, with a group for each query. The scores are (A, K).

    Example:
        >>> queries = torch.eye(2, device="cuda")[:, None]
        >>> documents = torch.tensor([[[[3.0, 1.0]]], [[[2.0, 4.0]]]], device="cuda")
        >>> colbert_kd_scores(queries, documents).tolist()
        [[3.0], [4.0]]
    """
    queries, docs = _sides(
        "colbert_kd_scores", queries_embeddings, documents_embeddings, queries_mask, documents_mask
    )
    if len(docs.tokens) != len(queries.tokens):
        call = TracedCall("colbert_kd_scores")
        needed = f"have a group for each of the {len(queries.tokens)} queries"
        raise ValueError(call.message("documents_embeddings", needed, len(docs.tokens)))
    return _scores(queries, docs, length_normalize, precision)
