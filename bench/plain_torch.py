"""The torch peers: each workload as it is usually written, for eager mode and torch.compile alike."""

import math

import torch
from torch.nn import functional as F

CHUNK_ROWS = 4096


def add(x1, x2):
    return x1 + x2


def gelu(x, approximate):
    return F.gelu(x, approximate=approximate)


def silu(x):
    return F.silu(x)


def swiglu(gate, up):
    return F.silu(gate) * up


def swiglu_backward(grad, gate, up):
    return torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)


def sum(x, axis):
    return x.sum(axis)


def softmax(x):
    return x.softmax(-1)


def matmul(a, b):
    return torch.bmm(a, b)


def ema_update(target, online, momentum):
    torch._foreach_lerp_(target, online, 1 - momentum)


def gather_rows(table, indices, check):
    return table.index_select(0, indices)


def cosine_embedding_loss(x1, x2, target):
    return F.cosine_embedding_loss(x1, x2, target)


def byol_loss(prediction, target):
    return (2 - 2 * (F.normalize(prediction) * F.normalize(target)).sum(-1)).mean()


def triplet_margin_loss(anchor, positive, negative):
    return F.triplet_margin_loss(anchor, positive, negative)


def _nt_xent_chunk(z, first, count, temperature):
    """The mean loss of the rows z[first : first + count]. The rows of z are normalised."""
    logits = z[first : first + count] / temperature @ z.T
    columns = torch.arange(len(z), device=z.device)
    rows = columns[first : first + count]
    if torch.compiler.is_compiling():  # each mode's cheapest way to leave the diagonal out
        logits = logits.masked_fill(rows[:, None] == columns, -torch.inf)
    else:
        logits.detach().diagonal(first).fill_(-torch.inf)
    return F.cross_entropy(logits, (rows + len(z) // 2) % len(z))


def nt_xent_loss(z1, z2, temperature):
    return _nt_xent_chunk(F.normalize(torch.cat([z1, z2])), 0, 2 * len(z1), temperature)


def nt_xent_in_chunks(z1, z2, temperature):
    """The value and both gradients. Each chunk of rows runs its backward pass at once, so none is redone."""
    z = F.normalize(torch.cat([z1, z2]))
    leaf, value = z.detach().requires_grad_(), 0
    for first in range(0, len(z), CHUNK_ROWS):
        part = _nt_xent_chunk(leaf, first, CHUNK_ROWS, temperature) * (
            min(CHUNK_ROWS, len(z) - first) / len(z)
        )
        part.backward()
        value += part.detach().float()
    return value, *torch.autograd.grad(z, (z1, z2), leaf.grad)


def info_nce_loss(
    query, key, temperature, negatives=None, in_batch_negatives=True, targets=None, max_negative_gap=None
):
    """The negatives are the other keys, as in MoCo the rows of `negatives`, or with `targets` both."""
    if targets is not None:
        s = F.normalize(query) @ F.normalize(torch.cat([key, negatives])).T
        false = (s > s.gather(1, targets[:, None]) + max_negative_gap).scatter(1, targets[:, None], False)
        return F.cross_entropy(s.masked_fill(false, -torch.inf) / temperature, targets)
    if in_batch_negatives:
        logits = F.normalize(query) / temperature @ F.normalize(key).T
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))
    q, k, n = map(F.normalize, (query, key, negatives))
    logits = torch.cat([(q * k).sum(1, keepdim=True), q @ n.T], 1) / temperature
    return F.cross_entropy(logits, torch.zeros(len(q), dtype=torch.int64, device=q.device))


def clip_loss(image, text, logit_scale):
    logits = logit_scale * F.normalize(image) @ F.normalize(text).T
    labels = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def siglip_loss(image, text, logit_scale, logit_bias):
    logits = logit_scale * F.normalize(image) @ F.normalize(text).T + logit_bias
    signs = 2 * torch.eye(len(logits), dtype=logits.dtype, device=logits.device) - 1
    return -F.logsigmoid(signs * logits).sum() / len(logits)


def margin_softmax_loss(z, weight, labels, scale=64.0, arc_margin=0.5):
    """Only the labels' cosines go through the margin, as in InsightFace."""
    cosines = F.linear(F.normalize(z), F.normalize(weight))
    own = cosines.gather(1, labels[:, None])
    lowered = own * math.cos(arc_margin) - (1 - own * own).sqrt() * math.sin(arc_margin)
    return F.cross_entropy(scale * cosines.scatter(1, labels[:, None], lowered.to(own.dtype)), labels)


def multi_similarity_loss(z, labels, alpha=2.0, beta=50.0, base=0.5):
    def soft_maximum(logits, kept):
        return F.softplus(logits.masked_fill(~kept, -1e4).logsumexp(1))

    z, same = F.normalize(z), labels[:, None] == labels
    s, others = z @ z.T - base, ~torch.eye(len(z), dtype=torch.bool, device=z.device)
    return (soft_maximum(-alpha * s, same & others) / alpha + soft_maximum(beta * s, ~same) / beta).mean()


def _standardised(*views):
    return [F.batch_norm(z, None, None, training=True) for z in views]


def _barlow_twins(diagonal, squared_norm, lambda_param):
    return (1 - diagonal).square().sum() + lambda_param * (squared_norm - diagonal.square().sum())


def barlow_twins_loss(z1, z2, lambda_param):
    a, b = _standardised(z1, z2)
    correlation = a.T @ (b / len(a))
    return _barlow_twins(correlation.diagonal(), correlation.square().sum(), lambda_param)


def barlow_twins_gram(z1, z2, lambda_param):
    """The value and both gradients, from N × N Gram matrices instead of the D × D correlation."""
    a, b = _standardised(z1, z2)
    value = _barlow_twins((a * b).mean(0), ((a @ a.T) * (b @ b.T)).mean(), lambda_param)
    return value, *torch.autograd.grad(value, (z1, z2))
