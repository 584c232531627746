"""The Row engine's ops. References are the textbook formulas on float64 torch tensors."""

from functools import partial

import torch

import cupyops as ops
from tests import accuracy
from tests.table.record import Op, by_torch, loss_type, normal, per_column, per_row, scalar, with_backward


def reduced(terms, reduction):
    return terms if reduction == "none" else getattr(terms, reduction)()


def softmax(x, axis=-1):
    return torch.softmax(x, axis)


def normalize(x, axis=-1, eps=1e-8):
    return x / torch.linalg.vector_norm(x, dim=axis, keepdim=True).clamp(min=eps)


def cosine(x1, x2, axis=-1):
    x1, x2 = torch.broadcast_tensors(x1, x2)
    return (normalize(x1, axis) * normalize(x2, axis)).sum(axis)


def cosine_embedding(x1, x2, target, margin=0.0, reduction="mean"):
    cos = cosine(x1, x2)
    return reduced(torch.where(target > 0, 1 - cos, torch.relu(cos - margin)), reduction)


def byol(prediction, target, reduction="mean"):
    return reduced((normalize(prediction) - normalize(target)).square().sum(-1), reduction)


def triplet(anchor, positive, negative, margin=1.0, eps=1e-6, swap=False, reduction="mean"):
    def distance(u, v):
        return ((u - v).square().sum(-1) + eps).sqrt()

    apart = distance(anchor, negative)
    apart = torch.minimum(apart, distance(positive, negative)) if swap else apart
    return reduced(torch.relu(distance(anchor, positive) - apart + margin), reduction)


def nt_xent_softmax(similarity, temperature=0.5):
    diagonal = torch.eye(len(similarity), dtype=torch.bool)
    return torch.softmax((similarity / temperature).masked_fill(diagonal, -torch.inf), 1)


def along(op):
    return partial(accuracy.close, axis=0 if op.options.get("axis") == 0 else -1)


def check_cosine(got, expected):
    """A cosine is a sum of products whose absolute values add up to at most 1."""
    accuracy.normwise(got, expected)
    accuracy.elementwise(got, expected, 1.0, accuracy.SUMS)


# 1 - cos, 2 - 2 cos and the hinges are differences of terms of about 1.
check_difference = partial(accuracy.loss_value, bounds=accuracy.ROW_TERMS, cancelling=1.0)


def transform(function, backward, formula, check, **more):
    forward = Op(function, {"x": normal}, by_torch(formula), check=check, **more)
    return with_backward(forward, backward, formula, normal, 1, along(forward))


def similarity(x1, grad, **more):
    forward = Op(
        ops.cosine_similarity, {"x1": x1, "x2": normal}, by_torch(cosine), check=check_cosine, **more
    )
    return with_backward(forward, ops.cosine_similarity_backward, cosine, grad, 2, along(forward))


def loss(
    function,
    backward,
    formula,
    arrays,
    gradients,
    thorough=False,
    checks=(check_difference, accuracy.close),
    **options,
):
    """`checks` are those of the value and of a gradient."""
    forward = Op(
        function,
        arrays,
        by_torch(formula),
        options,
        check=checks[0],
        result_type=loss_type,
        thorough=thorough,
    )
    grad = per_row(normal) if options.get("reduction") == "none" else scalar
    return with_backward(forward, backward, formula, grad, gradients, checks[1])


def signs(rng, shape):
    return rng.choice([-1, 1], shape[:-1])


LABELLED = {"x1": normal, "x2": normal, "target": signs}
VIEWS = {"prediction": normal, "target": normal}
TRIPLETS = {"anchor": normal, "positive": normal, "negative": normal}
EMBEDDING_LOSS = (
    ops.cosine_embedding_loss,
    ops.cosine_embedding_loss_backward,
    cosine_embedding,
    LABELLED,
    2,
)
TRIPLET_LOSS = (ops.triplet_margin_loss, ops.triplet_margin_loss_backward, triplet, TRIPLETS, 3)

OPS = [
    *transform(ops.softmax, ops.softmax_backward, softmax, accuracy.activation, thorough=True),
    *transform(ops.softmax, ops.softmax_backward, softmax, accuracy.activation, options={"axis": 0}),
    *transform(ops.normalize, ops.normalize_backward, normalize, accuracy.activation),
    *transform(ops.normalize, ops.normalize_backward, normalize, accuracy.activation, options={"axis": 0}),
    *similarity(normal, per_row(normal)),
    *similarity(normal, per_column(normal), options={"axis": 0}),
    *similarity(per_column(normal), per_row(normal), options={"axis": 1}),  # one query against a bank
    *loss(*EMBEDDING_LOSS),
    *loss(*EMBEDDING_LOSS, margin=-0.05, reduction="none"),
    *loss(ops.byol_loss, ops.byol_loss_backward, byol, VIEWS, 1),
    *loss(*TRIPLET_LOSS, thorough=True, reduction="sum"),
    *loss(*TRIPLET_LOSS, margin=0.3, swap=True, reduction="none"),
    Op(
        ops.nt_xent_softmax,
        {"similarity": lambda rng, shape: normal(rng, (shape[1], shape[1]))},
        by_torch(nt_xent_softmax),
        {"temperature": 0.1},
        check=accuracy.activation,
        takes_empty=False,
    ),
]
