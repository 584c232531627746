"""maxsim and splade_pool. The references build the whole array of products."""

import numpy as np
import torch

import cupyops as ops
from tests import accuracy
from tests.table.record import Op, by_torch, loss_type, normal, with_backward

DOCS, QUERY_TOKENS, DOC_TOKENS, WORDS = 8, 9, 11, 13


def maxsim(query, docs, query_mask=None, doc_mask=None, chosen_by=None):
    """`chosen_by` is another query and docs, whose products pick the winners."""
    if docs.ndim == 4:
        return torch.cat(
            [_of_one_query(a, query, docs, query_mask, doc_mask, chosen_by) for a in range(len(query))]
        )
    if query_mask is None:
        query_mask = torch.ones(query.shape[:2], dtype=torch.bool)
    if doc_mask is None:
        doc_mask = torch.ones(docs.shape[:2], dtype=torch.bool)
    query_mask, doc_mask = query_mask != 0, doc_mask != 0
    products = torch.einsum("asd,btd->abst", *chosen_by or (query, docs)).detach()
    products = products.clamp(min=torch.finfo(products.dtype).min)  # so that padding loses even to -inf
    winners = products.masked_fill(~doc_mask[None, :, None], -torch.inf).argmax(3)
    # Only the pairs that count are multiplied under autograd, since 0 times a NaN elsewhere would be NaN.
    a, b, s = torch.nonzero(query_mask[:, None] & doc_mask.any(1)[:, None], as_tuple=True)
    terms = (query[a, s] * docs[b, winners[a, b, s]]).sum(1)
    return query.new_zeros(len(query), len(docs)).index_put((a, b), terms, accumulate=True)


def _of_one_query(a, query, docs, query_mask, doc_mask, chosen_by):
    query_mask = None if query_mask is None else query_mask[a, None]
    doc_mask = None if doc_mask is None else doc_mask[a]
    chosen_by = chosen_by and (chosen_by[0][a, None], chosen_by[1][a])
    return maxsim(query[a, None], docs[a], query_mask, doc_mask, chosen_by)


def splade_pool(hidden, weight, bias=None, mask=None):
    """Only the winners of the words above 0 are multiplied again, so a NaN elsewhere reaches no gradient."""
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    with torch.no_grad():
        products = hidden @ weight.T
        if mask is not None:
            products = products.masked_fill(mask[..., None] == 0, -torch.inf)
        best, winners = products.max(1)
    b, v = torch.nonzero(~(best + bias <= 0), as_tuple=True)
    logits = (hidden[b, winners[b, v]] * weight[v]).sum(1) + bias[v]
    return torch.zeros_like(best).index_put((b, v), logits.log1p())


def check_pooled(got, expected, hidden, weight, bias=0.0, mask=None):
    """A logit is a sum, and log1p does not widen its error."""
    products = accuracy.magnitude(hidden) @ accuracy.magnitude(weight).T
    accuracy.summed(got, expected, products.max(1, initial=0) + accuracy.magnitude(bias))
    accuracy.normwise(got, expected)


def check_scores(got, expected, query, docs, *masks):
    """Against the same score of absolute values."""
    sizes = map(accuracy.magnitude, (query, docs))
    magnitudes = by_torch(maxsim)(*sizes, *masks, chosen_by=(torch.tensor(query), torch.tensor(docs)))
    accuracy.summed(got, expected, magnitudes)


TOKENS = {
    "query": lambda rng, shape: normal(rng, (shape[0], QUERY_TOKENS, shape[1])),
    "docs": lambda rng, shape: normal(rng, (DOCS, DOC_TOKENS, shape[1])),
}
MASKS = {
    "query_mask": lambda rng, shape: rng.random((shape[0], QUERY_TOKENS)) < 0.8,
    "doc_mask": lambda rng, shape: (rng.random((DOCS, DOC_TOKENS)) < 0.7).astype(np.int64),
}

OPS = with_backward(
    Op(
        ops.maxsim,
        TOKENS | MASKS,
        by_torch(maxsim),
        check=check_scores,
        check_inputs=True,
        result_type=loss_type,
    ),
    ops.maxsim_backward,
    maxsim,
    lambda rng, shape: normal(rng, (shape[0], DOCS)),
    2,
)

HEAD = {
    "hidden": lambda rng, shape: normal(rng, (shape[0], DOC_TOKENS, shape[1])),
    "weight": lambda rng, shape: normal(rng, (WORDS, shape[1])) / max(shape[1], 1) ** 0.5,
    "bias": lambda rng, shape: normal(rng, WORDS) - 1,  # which shuts about half of the words
    "mask": lambda rng, shape: (rng.random((shape[0], DOC_TOKENS)) < 0.7).astype(np.int64),
}

OPS += with_backward(
    Op(
        ops.splade_pool,
        HEAD,
        by_torch(splade_pool),
        check=check_pooled,
        check_inputs=True,
        result_type=loss_type,
    ),
    ops.splade_pool_backward,
    splade_pool,
    lambda rng, shape: normal(rng, (shape[0], WORDS)),
    3,
)
