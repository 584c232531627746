"""What each of the two processes of test_distributed.py does."""

import torch
import torch.distributed as dist

import cupyops.torch as layer
from tests.ranks import DEVICE, prepared

RANKS, ROWS, WIDTH = 2, 5, 8
SPLITS = [(5, 5), (7, 3), (0, 10), (10, 0)]  # the rows of each rank
# By case, the loss.
LOSSES = {
    **{name: name for name in ("nt_xent_loss", "info_nce_loss", "clip_loss", "siglip_loss", "supcon_loss")},
    "hard negatives": "info_nce_loss",
}


def random(*shape, seed):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def batch(rank=None, split=SPLITS[0]):
    """Two views and their ids: the whole batch, or a rank's rows."""
    rows = slice(None) if rank is None else slice(sum(split[:rank]), sum(split[: rank + 1]))
    ids = torch.tensor([0, 1, 2, 3, 4, 5, 0, 7, 2, 9], dtype=torch.int16)
    return [x[rows] for x in (random(RANKS * ROWS, WIDTH, seed=1), random(RANKS * ROWS, WIDTH, seed=2), ids)]


class Model(torch.nn.Module):
    """Every kind of argument that has a gradient depends on a parameter."""

    def __init__(self, name, loss, split):
        super().__init__()
        self.name, self.loss, self.split = name, loss, split
        self.towers = torch.nn.Parameter(random(3, WIDTH, WIDTH, seed=3))
        self.numbers = torch.nn.Parameter(torch.tensor([0.4, -1.0], dtype=torch.float64))

    def forward(self, a, b, ids, **more):
        (scale, bias), first, second = self.numbers, a @ self.towers[0], b @ self.towers[1]
        if (
            self.name == "supcon_loss"
        ):  # of five rows each, the first rank has three with a positive, the second two
            return self.loss(first, ids.where(ids != 1, 0), temperature=scale, **more)
        if self.name == "hard negatives":  # each two queries of a rank share a key
            places = torch.cat([torch.arange(n) for n in ([len(a)] if more else self.split)]).to(a.device)
            mined = {
                "targets": torch.arange(len(a), device=a.device) - places % 2,
                "negatives": b @ self.towers[2],
                "negative_ids": ids + 1,
            }
            more |= {"gather_negatives": True} if more else {}
            return self.loss(
                first, second, temperature=scale, key_ids=ids, max_negative_gap=0.3, **mined, **more
            )
        arguments = {
            "nt_xent_loss": {"temperature": scale},
            "info_nce_loss": {"temperature": scale, "negatives": self.towers[2], "key_ids": ids},
            "clip_loss": {"logit_scale": 1 / scale},
            "siglip_loss": {"logit_scale": 1 / scale, "logit_bias": bias},
        }
        return self.loss(first, second, **arguments[self.name], **more)


def refusal(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords, group=dist.group.WORLD)
    except ValueError as error:
        return str(error)


def findings(rank, mode):
    group, found = dist.group.WORLD, {}
    a, b, ids = (x.to(DEVICE) for x in batch(rank))

    # These come first, to show that the ranks are still in step afterwards.
    short, narrow, queue = a[: ROWS - rank], a[:, rank:], a.new_zeros(12, WIDTH)
    found["refusals"] = [
        refusal(layer.nt_xent_loss, narrow, narrow),
        refusal(layer.info_nce_loss, narrow, b),
        refusal(layer.clip_loss, a, b.float() if rank else b, 2.0),
        refusal(layer.enqueue, queue, narrow, 0),
        refusal(layer.nt_xent_loss, a, short),
        refusal(layer.siglip_loss, short, b, 2.0, 0.0),
        refusal(layer.supcon_loss, short, ids),
        refusal(layer.info_nce_loss, a, b, key_ids=ids[rank:]),
    ]
    found["ids on one rank"] = refusal(layer.info_nce_loss, a, b, key_ids=ids if rank else None)
    found["negatives on one rank"] = refusal(
        layer.info_nce_loss, a, b, negatives=a if rank else None, gather_negatives=True
    )

    # One graph meets every split, in which a rank's own rows say nothing of the other's.
    for name, function in LOSSES.items():
        loss = prepared(getattr(layer, function), mode)
        for split in SPLITS:
            model = torch.nn.parallel.DistributedDataParallel(Model(name, loss, split).to(DEVICE))
            value = model(*(x.to(DEVICE) for x in batch(rank, split)), group=group)
            value.backward()
            found[name, split] = value.detach(), [parameter.grad for parameter in model.parameters()]

    enqueue = prepared(layer.enqueue, mode)
    for split in SPLITS:
        own, queue = [x.to(DEVICE) for x in batch(rank, split)[:2]], a.new_zeros(12, WIDTH)
        found["queue", split] = enqueue(queue, own[0], 4, group=group), queue
        found["terms", split] = layer.nt_xent_loss(*own, reduction="none", group=group)
        for name in ("nt_xent_loss", "info_nce_loss"):  # on tensor cores
            views = [x.bfloat16().requires_grad_() for x in own]
            found["bfloat16", name, split] = torch.autograd.grad(
                getattr(layer, name)(*views, group=group), views
            )
    found["no rows"] = [
        layer.nt_xent_loss(a[:0], b[:0], group=group),
        layer.supcon_loss(a[:0], ids[:0], group=group),
    ]
    found["offset"] = layer.info_nce_loss(a[2:], b, key_offset=2, reduction="sum", group=group)
    found["first release"] = graph_of_the_first_release(a, b, group)
    return found


def graph_of_the_first_release(a, b, group):
    """NT-Xent's value and gradients, spelled as that release traced them, and its answer to unequal rows."""
    ops, name = torch.ops.cupyops, group.group_name

    def gathered(*views, group=None):
        return ops.gather_ranks(list(views), 2, "nt_xent_loss", "z1 z2", name, RANKS)

    arguments = a, b, None, *gathered(a, b), 0.5, True, "mean", name
    value, state = ops.nt_xent_loss(*arguments)
    gradients = ops.nt_xent_loss_backward(*arguments, a.new_ones(()), [state], [0, 1])
    return value, gradients, refusal(gathered, a[group.rank() :], b[group.rank() :])
