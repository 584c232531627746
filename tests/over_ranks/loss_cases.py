"""The losses' arguments on each rank, and their check against the formulas. Every rank knows those of all."""

import torch
import torch.distributed as dist

import cupyops.torch as layer
from tests.over_ranks import formulas
from tests.ranks import DEVICE

EVEN = (16, 16, 16)
UNEVEN = (23, 7, 0)
EMPTY_FIRST = (0, 9, 20)
FORMS = ("nt_xent", "info_nce", "mined", "moco", "clip", "open_clip", "siglip", "supcon")


def arguments(form, rank, rows, width, dtype, classes=(11, 0, 26)):
    """The loss's name, and the rank's arguments, on the host. Floats that are tensors have gradients."""
    generator = torch.Generator().manual_seed(rank)

    def normal(count, like=0):
        return (like + torch.randn(count, width, generator=generator, dtype=torch.float64)).to(dtype)

    def integers(count, below):
        return torch.randint(max(below, 1), (count,), generator=generator, dtype=torch.int32)

    def learnt(value):
        return torch.tensor(value, dtype=torch.promote_types(dtype, torch.float32))

    a = normal(rows)
    b = normal(rows, a / 3)
    if form == "nt_xent":
        return "nt_xent_loss", {"z1": a, "z2": b, "temperature": learnt(0.25)}
    if form == "info_nce":
        return "info_nce_loss", {"query": a, "key": b, "temperature": 0.25}
    if form == "mined":  # the negatives have no ids, and the ranks' keys share theirs
        more = {"targets": integers(rows, rows), "key_ids": integers(rows, 9), "max_negative_gap": 0.0625}
        more |= {"negatives": normal(2 * rows + rank), "gather_negatives": True, "hardness": 1.5}
        return "info_nce_loss", {"query": a, "key": b, "temperature": learnt(0.25), **more}
    if form == "moco":
        more = {"negatives": normal(12), "in_batch_negatives": False}
        return "info_nce_loss", {"query": a, "key": b, "temperature": 0.25, **more}
    if form == "clip":
        return "clip_loss", {"image": a, "text": b, "logit_scale": learnt(5.0)}
    if form == "open_clip":  # each rank's rows have another length
        image, text = ((x * (1 + 2 * rank) / width**0.5).to(dtype) for x in (a, b))
        return "clip_loss", {"image": image, "text": text, "logit_scale": learnt(1.0), "normalize": False}
    if form == "siglip":
        return "siglip_loss", {"image": a, "text": b, "logit_scale": learnt(5.0), "logit_bias": learnt(-2.0)}
    if form == "supcon":  # some rows have positives on other ranks alone, and some have none
        return "supcon_loss", {"z": a, "labels": integers(rows, 20), "temperature": learnt(0.25)}
    more = {"labels": integers(rows, sum(classes[: dist.get_world_size()])), "scale": 8.0, "arc_margin": 0.25}
    return "margin_softmax_loss", {"z": a, "weight": normal(classes[rank]), **more}


def _leaves(named, frozen, **conversion):
    def moved(name, x):
        if not isinstance(x, torch.Tensor):
            return x
        if not x.is_floating_point():
            return x.to(conversion.get("device", "cpu"))
        return x.to(copy=True, **conversion).requires_grad_(name not in frozen)

    named = {name: moved(name, x) for name, x in named.items()}
    return named, [x for x in named.values() if getattr(x, "requires_grad", False)]


def check(
    form, rows, width=8, dtype=torch.float64, *, changes=None, grads=None, frozen=(), prepare=None, **more
):
    """`changes` has further arguments for each rank, and `grads` its incoming gradient."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    made = [arguments(form, i, rows[i], width, dtype) for i in range(ranks)]
    name = made[0][0]
    every = [named | more | (changes[i] if changes else {}) for i, (_, named) in enumerate(made)]
    exact = [_leaves(named, frozen, dtype=torch.float64) for named in every]
    expected = formulas.losses(name, [named for named, _ in exact])
    incoming = [
        (grads[i] if grads else 1) * torch.linspace(1, 2, x.numel(), dtype=torch.float64).view(x.shape)
        for i, x in enumerate(expected)
    ]
    gradients = torch.autograd.grad(expected, exact[rank][1], incoming, materialize_grads=True)

    named, leaves = _leaves(every[rank], frozen, device=DEVICE)
    function = getattr(layer, name)
    value = (prepare(function) if prepare else function)(**named, group=dist.group.WORLD)
    if form != "arcface":
        with torch.no_grad():
            for x in leaves:  # nothing that a contrastive loss has read is needed again
                x.zero_()
    got = torch.autograd.grad(value, leaves, incoming[rank].to(value))
    rounded = dtype == torch.float32 and any(each.get("precision") == "high" for each in every)
    bound = BOUNDS[torch.float16 if rounded else dtype]
    case = form, rows, width, dtype, changes, grads, frozen, more
    for x, y in zip((value, *got), (expected[rank], *gradients), strict=True):
        assert x.shape == y.shape and torch.dist(x.cpu().double(), y) <= bound * y.norm(), (case, x, y)
    assert [x.dtype for x in got] == [x.dtype for x in leaves]


# Of an error's norm over the result's: about three times the largest at widths of 8 and 21.
BOUNDS = {torch.float64: 4e-15, torch.float32: 1.1e-6, torch.float16: 1.7e-3, torch.bfloat16: 8.5e-3}
