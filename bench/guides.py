"""The workloads of info_nce_loss with hardness weights and with a guide, and their torch peers."""

import torch
import torch.nn.functional as F

from bench.workloads import NEVER_BEHIND, Workload, pairs, under_autocast

SIZE = (8192, 768)
WRT = ("query", "key", "negatives")


def cosines(query, key, negatives):
    return F.normalize(query) @ F.normalize(torch.cat([key, negatives])).T


def picks_the_diagonal(logits):
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def hardened(query, key, negatives, temperature, hardness):
    s = cosines(query, key, negatives)
    addends = (hardness * s.detach()).diagonal_scatter(s.new_zeros(len(s)))
    return picks_the_diagonal(s / temperature + addends)


def guided(query, key, negatives, guide_query, guide_key, guide_negatives, temperature, max_negative_gap):
    judged = cosines(guide_query, guide_key, guide_negatives)
    false = judged > judged.diagonal()[:, None] + max_negative_gap
    false = false.diagonal_scatter(false.new_zeros(len(false)))
    return picks_the_diagonal(cosines(query, key, negatives).masked_fill(false, -torch.inf) / temperature)


def triplets(rows, width):
    """Each query has a hard negative, which is like its positive."""
    batch = pairs("query", "key")(rows, width)
    return batch | {"negatives": batch["key"] + 2 * torch.randn(rows, width)}


def guided_triplets(rows, width):
    """The guide is half as wide. It takes every fourth hard negative for an answer, and by far."""
    guide = triplets(rows, width // 2)
    guide["negatives"][::4] = guide["query"][::4]
    return triplets(rows, width) | {f"guide_{name}": x for name, x in guide.items()}


def step(name, arrays, plain, **options):
    options["temperature"] = 0.05
    return under_autocast(
        Workload(f"{name}-{SIZE[0]}", "info_nce_loss", arrays, SIZE, NEVER_BEHIND, options, WRT, plain=plain)
    )


GUIDE_STEPS = [
    step("hardness", triplets, hardened, hardness=5.0),
    step("guided", guided_triplets, guided, max_negative_gap=0.0),
]
