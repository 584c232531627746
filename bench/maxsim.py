"""The workloads of maxsim, with their torch peer."""

import torch

from bench.workloads import TWICE_EAGER, Workload, under_autocast

QUERY_TOKENS, DOC_TOKENS = 32, 180


def maxsim(query, docs, doc_mask):
    """As ColBERT writes it."""
    products = torch.einsum("asd,btd->abst", query, docs)
    return products.masked_fill(~doc_mask[:, None], -9999).max(3).values.sum(2)


def padded_batch(queries, width):
    """Two documents for each query. bfloat16 holds the tokens exactly, so rounding changes no winner."""

    def tokens(*shape):
        return torch.randn(*shape, width).bfloat16().to(torch.get_default_dtype())

    lengths = torch.randint(DOC_TOKENS // 2, DOC_TOKENS + 1, (2 * queries, 1))
    return {
        "query": tokens(queries, QUERY_TOKENS),
        "docs": tokens(2 * queries, DOC_TOKENS),
        "doc_mask": torch.arange(DOC_TOKENS) < lengths,
    }


def workload(name, targets, **more):
    return Workload(name, "maxsim", padded_batch, (256, 128), targets, plain=maxsim, tiny=(3, 128), **more)


MAXSIM_STEP = under_autocast(workload("maxsim", TWICE_EAGER, wrt=("query", "docs")))
MAXSIM_SCORES = workload("maxsim-scores", [], types=("bfloat16",), tensor_cores=True)
