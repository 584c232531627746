"""The ranking and GIST losses on embeddings, against one whole softmax. tests/peers has their classes."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import normalize

from cupyops.torch._ranking import Column, Scoring, gist_gap, gist_loss, ranking_loss
from tests.torch_layer.tensors import normal

ROWS, TEMPERATURE, STRENGTH, MARGIN = 9, 0.25, 1.5, 0.125
ALL_DIRECTIONS = ("query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc")


def texts(seed=0, grad=True):
    """The queries, their positives and two columns of hard negatives."""
    return [normal(ROWS, 8, seed=seed + i, dtype=torch.float64, grad=grad) for i in range(4)]


def cosines(columns):
    """Each direction's, and which of them are between the texts of one sample."""
    queries, *docs = (normalize(x.cpu()) for x in columns)
    docs = torch.cat(docs)
    positives = docs[:ROWS]
    pairs = (queries, docs), (queries, queries), (positives, queries), (positives, docs)
    scores = {name: a @ b.T for name, (a, b) in zip(ALL_DIRECTIONS, pairs, strict=True)}
    return scores, torch.eye(ROWS, dtype=torch.bool).repeat(1, len(columns) - 1)


def assert_same_with_gradients(value, expected, columns):
    got, wanted = ([x.cpu(), *torch.autograd.grad(x, columns)] for x in (value, expected))
    torch.testing.assert_close(got, wanted, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("hardness_mode", [None, "hard_negatives", "in_batch_negatives", "all_negatives"])
@pytest.mark.parametrize(
    ("directions", "partition_mode"),
    [
        (["query_to_doc"], "joint"),
        (["query_to_doc", "doc_to_doc"], "joint"),
        (["query_to_doc", "doc_to_query"], "per_direction"),
        (ALL_DIRECTIONS, "joint"),
    ],
    ids=["one", "docs", "both ways", "all"],
)
def test_the_ranking_loss(directions, partition_mode, hardness_mode):
    columns = texts()
    scores, own = cosines(columns)
    is_positive = own & (torch.arange(own.shape[1]) < ROWS)
    hardened = {"hard_negatives": own, "in_batch_negatives": ~own, "all_negatives": True, None: False}
    bonus = STRENGTH * scores["query_to_doc"].detach() * (~is_positive & hardened[hardness_mode])
    logits = {name: x / TEMPERATURE for name, x in scores.items()}
    logits["query_to_doc"] = logits["query_to_doc"] + bonus
    logits["query_to_query"] = logits["query_to_query"].masked_fill(own[:, :ROWS], -math.inf)
    logits["doc_to_doc"] = logits["doc_to_doc"].masked_fill(own, -math.inf)
    sums = torch.stack([logits[name].logsumexp(1) for name in directions])
    total = sums.logsumexp(0) if partition_mode == "joint" else sums.mean(0)
    expected = (total - logits["query_to_doc"].diagonal()).mean()

    options = SimpleNamespace(
        directions=directions,
        partition_mode=partition_mode,
        hardness_mode=hardness_mode,
        hardness_strength=STRENGTH,
    )
    scoring = Scoring(TEMPERATURE, True, None, "highest", None)
    assert_same_with_gradients(ranking_loss(options, scoring, list(map(Column, columns))), expected, columns)


@pytest.mark.parametrize("hardness_mode", [None, "hard_negatives"])  # the second scores a sample's own apart
def test_dot_products_and_a_gap(hardness_mode):
    queries, *docs = columns = texts()
    scores = (queries @ torch.cat(docs).T).cpu()
    left_out = (scores > scores.diagonal()[:, None] + MARGIN).fill_diagonal_(False)
    own = torch.eye(ROWS).repeat(1, len(docs)).fill_diagonal_(0)
    logits = scores / TEMPERATURE + bool(hardness_mode) * STRENGTH * scores.detach() * own
    expected = (logits.masked_fill(left_out, -math.inf).logsumexp(1) - logits.diagonal()).mean()

    options = SimpleNamespace(
        directions=["query_to_doc"],
        partition_mode="joint",
        hardness_mode=hardness_mode,
        hardness_strength=STRENGTH,
    )
    scoring = Scoring(TEMPERATURE, False, MARGIN, "highest", None)
    assert_same_with_gradients(ranking_loss(options, scoring, list(map(Column, columns))), expected, columns)


@pytest.mark.parametrize("strategy", ["absolute", "relative"])
@pytest.mark.parametrize(("anchors", "positives"), [(False, False), (True, False), (True, True)])
def test_the_gist_loss(anchors, positives, strategy):
    columns, guides = texts(), texts(seed=4, grad=False)

    def candidates(of):
        scores, _ = cosines(of)
        others = [scores["query_to_query"]] * anchors + [scores["doc_to_doc"][:, :ROWS]] * positives
        return torch.cat([scores["query_to_doc"], *others], 1)

    guided = candidates(guides)
    positive = guided.diagonal()[:, None]
    limit = positive - MARGIN * (positive.abs() if strategy == "relative" else 1)
    logits = candidates(columns) / TEMPERATURE
    left_out = (guided > limit).fill_diagonal_(False)
    expected = (logits.masked_fill(left_out, -math.inf).logsumexp(1) - logits.diagonal()).mean()

    options = SimpleNamespace(
        margin=MARGIN, margin_strategy=strategy, contrast_anchors=anchors, contrast_positives=positives
    )
    scoring = Scoring(TEMPERATURE, True, gist_gap(options, *guides[:2]), "highest", None)
    value = gist_loss(options, scoring, list(map(Column, columns, guides)))
    assert_same_with_gradients(value, expected, columns)
