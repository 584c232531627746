"""The workloads of maxsim and splade_pool, with their torch peers."""

import torch

from bench.workloads import NEVER_BEHIND, TWICE_EAGER, Workload, under_autocast

QUERY_TOKENS, DOC_TOKENS = 32, 180
OWN_DOCS = 32
TEXTS, TEXT_TOKENS, WORDS = 64, 256, 30522


def maxsim(query, docs, doc_mask):
    """As ColBERT writes it."""
    products = torch.einsum("asd,btd->abst", query, docs)
    return products.masked_fill(~doc_mask[:, None], -9999).max(3).values.sum(2)


def maxsim_of_own_docs(query, docs, doc_mask):
    products = torch.einsum("asd,aktd->akst", query, docs)
    return products.masked_fill(~doc_mask[:, :, None], -9999).max(3).values.sum(2)


def splade_pool(hidden, weight, bias, mask):
    """The maximum comes first, which spares the usual code's activations of all logits."""
    logits = torch.nn.functional.linear(hidden, weight, bias)
    return logits.masked_fill(~mask[..., None], 0).max(1).values.relu().log1p()


def tokens(*shape):
    """bfloat16 holds them exactly, so rounding the inputs changes no winner."""
    return torch.randn(*shape).bfloat16().to(torch.get_default_dtype())


def padding_mask(*texts, length):
    return torch.arange(length) < torch.randint(length // 2, length + 1, (*texts, 1))


def padded_batch(queries, width):
    """Two documents for each query."""
    mask = padding_mask(2 * queries, length=DOC_TOKENS)
    return {
        "query": tokens(queries, QUERY_TOKENS, width),
        "docs": tokens(*mask.shape, width),
        "doc_mask": mask,
    }


def candidates(queries, width):
    """As a teacher has scored them for distillation."""
    mask = padding_mask(queries, min(queries, OWN_DOCS), length=DOC_TOKENS)
    return {
        "query": tokens(queries, QUERY_TOKENS, width),
        "docs": tokens(*mask.shape, width),
        "doc_mask": mask,
    }


def language_model_head(words, width):
    """Nearly every word is above 0, as before training, which is the backward pass's most work."""
    mask = padding_mask(max(TEXTS * words // WORDS, 2), length=TEXT_TOKENS)
    weight = tokens(words, width) / 32
    return {"hidden": tokens(*mask.shape, width), "weight": weight, "bias": tokens(words) / 32, "mask": mask}


def workload(name, targets, **more):
    return Workload(name, "maxsim", padded_batch, (256, 128), targets, plain=maxsim, tiny=(3, 128), **more)


MAXSIM_STEP = under_autocast(workload("maxsim", TWICE_EAGER, wrt=("query", "docs")))
MAXSIM_SCORES = workload("maxsim-scores", [], types=("bfloat16",))
OWN_DOCS_STEP = under_autocast(
    Workload(
        "maxsim-own",
        "maxsim",
        candidates,
        (128, 128),
        NEVER_BEHIND,
        wrt=("query", "docs"),
        plain=maxsim_of_own_docs,
        tiny=(3, 128),
    )
)
SPLADE_STEP = under_autocast(
    Workload(
        "splade_pool",
        "splade_pool",
        language_model_head,
        (WORDS, 768),
        TWICE_EAGER,
        wrt=("hidden", "weight", "bias"),
        plain=splade_pool,
        tiny=(136, 264),
    )
)
