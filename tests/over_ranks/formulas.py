"""Each rank's loss by the textbook, from the float64 arguments of all ranks."""

import torch
from torch.nn.functional import normalize, softplus


def _of_all(every, name):
    return torch.cat([each[name] for each in every])


def _products(own, rows, columns):
    return normalize(rows) @ normalize(columns).T if own.get("normalize", True) else rows @ columns.T


def _cross_entropy(logits, positives, left_out=False):
    places = torch.arange(logits.shape[1]) == positives[:, None]
    return logits.masked_fill(left_out & ~places, -torch.inf).logsumexp(1) - logits[places]


def _places(every, rank, name):
    first = sum(len(each[name]) for each in every[:rank])
    return first + torch.arange(len(every[rank][name]))


def nt_xent_loss(every, rank):
    own, places = every[rank], _places(every, rank, "z1")
    z = torch.cat([_of_all(every, "z1"), _of_all(every, "z2")])
    rows = torch.cat([places, places + len(z) // 2])
    logits = _products(own, z[rows], z) / own["temperature"]
    return _cross_entropy(logits, (rows + len(z) // 2) % len(z), torch.arange(len(z)) == rows[:, None])


def info_nce_loss(every, rank):
    own = every[rank]
    keys = _of_all(every, "key")
    sharing = every if own.get("gather_negatives") else [own]
    columns = torch.cat([keys, _of_all(sharing, "negatives")]) if "negatives" in own else keys
    positives = _places(every, rank, "key")[own.get("targets", slice(len(own["query"])))]
    scores = _products(own, own["query"], columns)
    left_out = torch.zeros_like(scores, dtype=torch.bool)
    left_out[:, : len(keys)] = not own.get("in_batch_negatives", True)
    if "key_ids" in own:
        ids = _of_all(every, "key_ids")
        ids = torch.cat([ids, _of_all(sharing, "negative_ids")]) if "negative_ids" in own else ids
        left_out[:, : len(ids)] |= ids == ids[positives, None]
    if "max_negative_gap" in own:
        left_out |= scores > scores.gather(1, positives[:, None]) + own["max_negative_gap"]
    is_negative = torch.arange(len(columns)) != positives[:, None]
    logits = scores / own["temperature"] + own.get("hardness", 0) * scores.detach() * is_negative
    return _cross_entropy(logits, positives, left_out)


def clip_loss(every, rank):
    own, places = every[rank], _places(every, rank, "image")
    logits = own["logit_scale"] * _products(own, _of_all(every, "image"), _of_all(every, "text"))
    nobody = torch.tensor(False)
    return torch.cat([_cross_entropy(x[places], places, nobody) for x in (logits, logits.T)])


def siglip_loss(every, rank):
    own, texts = every[rank], _of_all(every, "text")
    logits = own["logit_scale"] * _products(own, own["image"], texts) + own["logit_bias"]
    is_positive = torch.arange(len(texts)) == _places(every, rank, "text")[:, None]
    return softplus(logits.where(~is_positive, -logits), threshold=100).sum(1)


def supcon_loss(every, rank):
    """Only the terms that a mean counts."""
    own, labels = every[rank], _of_all(every, "labels")
    is_itself = torch.arange(len(labels)) == _places(every, rank, "z")[:, None]
    logits = _products(own, own["z"], _of_all(every, "z")) / own["temperature"]
    positive = (own["labels"][:, None] == labels) & ~is_itself
    means = (logits * positive).sum(1) / positive.sum(1).clamp(min=1)
    return (logits.masked_fill(is_itself, -torch.inf).logsumexp(1) - means)[positive.any(1)]


def margin_softmax_loss(every, rank):
    own = every[rank]
    cosines = _products(own, own["z"], _of_all(every, "weight"))
    is_label = torch.arange(cosines.shape[1]) == own["labels"][:, None]
    logits = own["scale"] * cosines.where(~is_label, (cosines.acos() + own["arc_margin"]).cos())
    return _cross_entropy(logits, own["labels"].long(), torch.tensor(False))


def losses(name, every):
    """A mean divides by the ranks' average count."""
    terms = [globals()[name](every, rank) for rank in range(len(every))]
    average = sum(map(len, terms)) / len(every)
    reductions = [own.get("reduction", "mean") for own in every]
    return [
        x if reduction == "none" else x.sum() / (average if reduction == "mean" else 1)
        for x, reduction in zip(terms, reductions, strict=True)
    ]
