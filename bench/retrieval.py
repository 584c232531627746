"""The workloads of mining, de-duplicating, quantised search and k-means, each with its torch peer."""

from functools import partial

import torch
from torch import randint, randn
from torch.nn import functional as F

from bench.names import COPY, Target
from bench.search import CHUNK_ROWS, CORPUS_ROWS, best_of_chunks, chunks_of_scores, searched, step
from bench.workloads import NEVER_BEHIND, TWICE_EAGER, Workload, under_autocast

CLUSTERS, CANDIDATES, ANSWERS = 4096, 100, 8


def topk_similarity(query, corpus, k, max_score, exclude):
    """Mining. `exclude` holds each query's one positive."""

    def allowed(first, chunk):
        indices = torch.arange(first, first + chunk.shape[1], device=chunk.device)
        return first, chunk.masked_fill((chunk > max_score[:, None]) | (indices == exclude), -torch.inf)

    return best_of_chunks((allowed(*each) for each in chunks_of_scores(F.normalize(query), corpus)), k)


def nearest_earlier(query, corpus, k, query_ids, corpus_ids, match):
    """A chunk of queries meets only the rows up to its own. A cosine is at least −1."""
    unit = F.normalize(corpus)
    scores = []
    for first in range(0, len(query), 4096):
        rows = slice(first, first + 4096)
        chunk = unit[rows] @ unit[: rows.stop].T
        scores.append(
            chunk.masked_fill(corpus_ids[: rows.stop] >= query_ids[rows, None], -2).max(1, True).values
        )
    return torch.cat(scores)


def rescore(query, corpus, k, candidates):
    scores, places = torch.einsum(
        "qd,qcd->qc", F.normalize(query), F.normalize(corpus[candidates], dim=2)
    ).topk(k)
    return scores, candidates.gather(1, places)


def topk_of_codes(query, corpus, k, metric):
    firsts = range(0, len(corpus), 16 * CHUNK_ROWS)
    return best_of_chunks(((i, query @ corpus[i : i + firsts.step].to(query.dtype).T) for i in firsts), k)


def topk_of_bits(query, corpus, k, metric):
    """torch has no count of bits, so neighbouring ones are added in place."""
    bits = query[:, None] ^ corpus
    bits = bits - (bits >> 1 & 0x55)
    bits = (bits & 0x33) + (bits >> 2 & 0x33)
    return (-((bits + (bits >> 4)) & 0x0F).sum(2, dtype=torch.int32)).topk(k)


def positive_rank(query, key, targets):
    query = F.normalize(query)
    answers = torch.einsum("qd,qpd->qp", query, F.normalize(key[targets], dim=2))
    ranks = 0
    for _, chunk in chunks_of_scores(query, key):
        ranks = ranks + torch.stack([(chunk > answer[:, None]).sum(1) for answer in answers.T], 1)
    return ranks


def kmeans(x, init, k, iterations):
    def nearest(centroids):
        half_squares = centroids.square().sum(1) / 2
        return torch.cat([(chunk @ centroids.T - half_squares).argmax(1) for chunk in x.split(CHUNK_ROWS)])

    centroids = init.float()
    for _ in range(iterations):
        labels = nearest(centroids)
        sums = torch.zeros_like(centroids).index_add(0, labels, x.float())
        counts = centroids.new_zeros(k, 1).index_add(0, labels, centroids.new_ones(len(x), 1))
        centroids = torch.where(counts > 0, sums / counts, centroids)
    return centroids, nearest(centroids)


def with_lists(name, count, corpus="corpus"):
    """A query's indices differ, since cupyops gives a repeated candidate only once."""

    def arrays(rows, width):
        made = searched(corpus)(rows, width)
        firsts = randint(rows, (len(made["query"]), 1))
        return made | {name: (firsts + rows // count * torch.arange(count)) % rows}

    return arrays


def mined(rows, width):
    made = with_lists("exclude", 1)(rows, width)
    return made | {"max_score": torch.full((len(made["query"]),), 4 / width**0.5)}


def ordered(rows, width):
    """The first query comes after its own row, so that no score is −∞."""
    x = randn(rows, width)
    ids = torch.arange(rows)
    return {"query": x, "corpus": x, "query_ids": ids.clamp(min=1), "corpus_ids": ids}


def codes(queries, rows, width):
    return {"query": randn(queries, width), "corpus": randint(-128, 128, (rows, width), dtype=torch.int8)}


def bits(rows, width):
    return {
        name: randint(256, (n, width // 8), dtype=torch.uint8) for name, n in (("query", 1), ("corpus", rows))
    }


def clustered(rows, width):
    init = randn(CLUSTERS, width)
    return {"x": init[randint(CLUSTERS, (rows,))] + randn(rows, width) / 2, "init": init}


def filtered(name, peer, arrays, size, **options):
    options = {"k": 10} | options
    workload = Workload(name, "topk_similarity", arrays, size, NEVER_BEHIND, options, plain=peer, checked=1)
    return under_autocast(workload)


def quantised(name, peer, arrays, metric):
    size = 10 * CORPUS_ROWS, 768
    more = {"types": ("bfloat16",), "tiny": (296, 384), "plain": peer, "checked": 1}
    return Workload(
        name, "topk_similarity", arrays, size, [Target(0.85, (COPY,))], {"k": 10, "metric": metric}, **more
    )


QUANTISED = [
    *(quantised(f"int8-{n}-of-10M", topk_of_codes, partial(codes, n), "dot") for n in (1, 16)),
    quantised("bits-1-of-10M", topk_of_bits, bits, "hamming"),
]
KMEANS_STEP = under_autocast(
    Workload(
        "kmeans",
        "kmeans",
        clustered,
        (CORPUS_ROWS, 128),
        TWICE_EAGER,
        {"k": CLUSTERS, "iterations": 2},
        tiny=(136, 32),
        plain=kmeans,
        checked=1,
    )
)
RETRIEVAL_STEPS = [
    filtered("mine", topk_similarity, mined, (CORPUS_ROWS, 768)),
    filtered("deduplicate", nearest_earlier, ordered, (131072, 384), k=1, match="earlier"),
    filtered("rescore", rescore, with_lists("candidates", CANDIDATES), (CORPUS_ROWS, 768)),
    step(
        "rank-answers", positive_rank, with_lists("targets", ANSWERS, "key"), (CORPUS_ROWS, 768), NEVER_BEHIND
    ),
]
