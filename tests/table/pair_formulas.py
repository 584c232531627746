"""The textbook formulas of the losses over all pairs, on whole matrices of float64 logits."""

import math

import torch
from torch.nn.functional import logsigmoid

from tests.table import rows
from tests.table.rows import reduced


def similarities(x, y, normalize):
    return rows.normalize(x) @ rows.normalize(y).T if normalize else x @ y.T


def minus_log_softmax(logits):
    """Along rows. The largest logit's 1 stays out of the sum, where it would swallow a tiny loss."""
    if not logits.numel():
        return logits
    top = logits.argmax(1, keepdim=True)
    shifted = (logits - logits.gather(1, top)).scatter(1, top, 0.0)
    return shifted.exp().scatter(1, top, 0.0).sum(1, keepdim=True).log1p() - shifted


def cross_entropy(logits, targets, reduction="mean"):
    return reduced(minus_log_softmax(logits)[torch.arange(len(logits)), targets], reduction)


def nt_xent(z1, z2, temperature=0.5, normalize=True, reduction="mean"):
    z = torch.cat([z1, z2])
    logits = similarities(z, z, normalize) / temperature
    logits = logits.masked_fill(torch.eye(len(z), dtype=torch.bool), -torch.inf)
    return cross_entropy(logits, torch.arange(len(z)).roll(len(z1)), reduction=reduction)


def info_nce(
    query,
    key,
    negatives=None,
    key_ids=None,
    negative_ids=None,
    targets=None,
    temperature=0.07,
    in_batch_negatives=True,
    key_offset=0,
    max_negative_gap=None,
    normalize=True,
    reduction="mean",
    hardness=0.0,
    guide_query=None,
    guide_key=None,
    guide_negatives=None,
):
    columns = key if negatives is None else torch.cat([key, negatives])
    own = torch.arange(len(query))
    targets = own + key_offset if targets is None else targets.long()
    left_out = torch.zeros(len(query), len(columns), dtype=torch.bool)
    left_out[:, : len(key)] = not in_batch_negatives
    if key_ids is not None:
        left_out[:, : len(key)] |= key_ids[targets, None] == key_ids
    if negative_ids is not None:
        left_out[:, len(key) :] = key_ids[targets, None] == negative_ids
    s = similarities(query, columns, normalize)
    if max_negative_gap is not None:
        judged = s
        if guide_query is not None:
            guides = guide_key if negatives is None else torch.cat([guide_key, guide_negatives])
            judged = similarities(guide_query, guides, True)
        left_out |= judged > (judged[own, targets] + max_negative_gap)[:, None]
    left_out[own, targets] = False
    logits = s / temperature
    if hardness:
        logits = logits + hardness * s.detach().index_put((own, targets), s.new_zeros(()))
    return cross_entropy(logits.masked_fill(left_out, -torch.inf), targets, reduction=reduction)


def clip(image, text, logit_scale, normalize=True):
    logits, targets = logit_scale * similarities(image, text, normalize), torch.arange(len(image))
    return (cross_entropy(logits, targets) + cross_entropy(logits.T, targets)) / 2


def siglip(image, text, logit_scale, logit_bias, normalize=True):
    logits = logit_scale * similarities(image, text, normalize) + logit_bias
    return -logsigmoid((2 * torch.eye(len(image)) - 1) * logits).sum(1).mean()


def supcon(z, labels, temperature=0.1, normalize=True, reduction="mean"):
    logits, itself = similarities(z, z, normalize) / temperature, torch.eye(len(z), dtype=torch.bool)
    positive = (labels[:, None] == labels) & ~itself
    counts = positive.sum(1)
    terms = minus_log_softmax(logits.masked_fill(itself, -1e300))
    terms = torch.where(positive, terms, 0).sum(1) / counts.clamp(min=1)
    return reduced(terms[counts > 0] if reduction == "mean" and counts.any() else terms, reduction)


def zero_if_empty(terms, reduction):
    return reduced(terms, "sum" if reduction == "mean" and not len(terms) else reduction)


def margin_softmax(z, weight, labels, scale=64.0, arc_margin=0.5, cos_margin=0.0, reduction="mean"):
    cosines, own, m = similarities(z, weight, True), (torch.arange(len(z)), labels.long()), arc_margin
    lowered = cosines[own]
    if m:
        chords = (rows.normalize(z) - rows.normalize(weight)[own[1]]).norm(dim=1)
        # acos loses the digits of a small angle.
        angles = torch.where(lowered > 0.5, 2 * (chords / 2).asin(), lowered.acos())
        lowered = torch.where(angles > math.pi - m, lowered - m * math.sin(m), (angles + m).cos())
    logits = scale * cosines.index_put(own, lowered - cos_margin)
    return zero_if_empty(cross_entropy(logits, own[1], "none"), reduction)


def multi_similarity(z, labels, alpha=2.0, beta=50.0, base=0.5, reduction="mean"):
    s, same = similarities(z, z, True) - base, labels[:, None] == labels
    pull = ((-alpha * s).exp() * (same & ~torch.eye(len(z), dtype=torch.bool))).sum(1).log1p() / alpha
    push = ((beta * s).exp() * ~same).sum(1).log1p() / beta
    return zero_if_empty(pull + push, reduction)
