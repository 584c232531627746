"""The workloads of the searches and of the losses that search their batch, each with its torch peer."""

from functools import partial

import torch
from torch import randn
from torch.nn import functional as F

from bench.names import COPY, EAGER, Target
from bench.workloads import (
    NEVER_BEHIND,
    TINY_WIDTH,
    TWICE_EAGER,
    Workload,
    dense,
    faster,
    four_of_a_class,
    under_autocast,
)

QUERIES, CORPUS_ROWS, CHUNK_ROWS = 4096, 10**6, 65536


def chunks_of_scores(query, corpus):
    """The first row of each chunk of the corpus, and the chunk's cosines with the normalised queries."""
    for first in range(0, len(corpus), CHUNK_ROWS):
        yield first, query @ F.normalize(corpus[first : first + CHUNK_ROWS]).T


def best_of_chunks(chunks, k):
    scores, indices = [], []
    for first, chunk in chunks:
        best, places = chunk.topk(k, sorted=False)
        scores.append(best)
        indices.append(places + first)
    best, places = torch.cat(scores, 1).topk(k)
    return best, torch.cat(indices, 1).gather(1, places)


def topk_similarity(query, corpus, k):
    return best_of_chunks(chunks_of_scores(F.normalize(query), corpus), k)


def topk_of_unit_rows(query, corpus, k):
    """As an index searches, whose corpus was normalised beforehand."""
    return (F.normalize(query) @ corpus.T).topk(k)


def positive_rank(query, key):
    """The positives are all in the first chunk."""
    ranks = 0
    for first, chunk in chunks_of_scores(F.normalize(query), key):
        if first == 0:
            positives = chunk.diagonal()[:, None].clone()
        ranks = ranks + (chunk > positives).sum(1)
    return ranks


def batch_hard_triplet_loss(z, labels):
    squares, same = z.square().sum(1), labels[:, None] == labels
    distances = (squares[:, None] + squares - 2 * z @ z.T).clamp(min=1e-12).sqrt()
    farthest = distances.masked_fill(~same, 0).max(1).values
    nearest = distances.masked_fill(same, torch.inf).min(1).values
    return F.relu(farthest - nearest + 0.3).mean()


def koleo_loss(z):
    z = F.normalize(z)
    with torch.no_grad():
        nearest = (z @ z.T).fill_diagonal_(-1).argmax(1)
    return -((z - z[nearest]).norm(dim=1) + 1e-8).log().mean()


def searched(name):
    return lambda rows, width: {"query": randn(min(rows // 8, QUERIES), width), name: randn(rows, width)}


def unit_corpus(queries, rows, width):
    """Normalised in place, since a card may not hold it twice."""
    corpus = randn(rows, width)
    return {"query": randn(queries, width), "corpus": F.normalize(corpus, out=corpus)}


def few_queries(queries):
    """Every contender gets unit rows, but only the peer may count on that."""
    return Workload(
        f"topk-{queries}-of-10M",
        "topk_similarity",
        partial(unit_corpus, queries),
        (10 * CORPUS_ROWS, 768),
        [Target(0.85, (COPY,))],
        {"k": 10},
        tiny=(296, TINY_WIDTH),
        plain=topk_of_unit_rows,
        checked=1,
    )


def step(name, peer, arrays, size, targets, **more):
    return under_autocast(
        Workload(name, peer.__name__, arrays, size, targets, tiny=(296, TINY_WIDTH), plain=peer, **more)
    )


def topk(width, k):
    """Only scores are checked, since those within rounding of each other may swap their indices."""
    targets = TWICE_EAGER if width == 128 else NEVER_BEHIND
    arrays, size = searched("corpus"), (CORPUS_ROWS, width)
    return step(f"topk-{width}-{k}", topk_similarity, arrays, size, targets, options={"k": k}, checked=1)


TOPK_STEPS = [topk(width, k) for width in (128, 768) for k in (10, 200)]
FEW_QUERIES = [few_queries(1), few_queries(16)]
SEARCH_STEPS = [
    *(
        step(f"rank-{width}", positive_rank, searched("key"), (CORPUS_ROWS, width), NEVER_BEHIND)
        for width in (128, 768)
    ),
    *(
        step(f"{name}-{size[0]}", peer, arrays, size, [faster(1, EAGER)], wrt=("z",))
        for name, peer, arrays in [
            ("batch_hard", batch_hard_triplet_loss, four_of_a_class),
            ("koleo", koleo_loss, dense("z")),
        ]
        for size in [(256, 768), (16384, 128)]
    ),
]
