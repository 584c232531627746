"""What each of the two processes of test_distributed.py does."""

import torch
import torch.distributed as dist

import cupyops.torch as layer
from tests.ranks import DEVICE

RANKS, ROWS, WIDTH = 2, 5, 8
# By case, the loss.
LOSSES = {
    **{name: name for name in ("nt_xent_loss", "info_nce_loss", "clip_loss", "siglip_loss", "supcon_loss")},
    "hard negatives": "info_nce_loss",
}


def random(*shape, seed):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def batch(rank=None):
    """Two views and their ids: the whole batch, or a rank's rows."""
    rows = slice(None) if rank is None else slice(rank * ROWS, (rank + 1) * ROWS)
    ids = torch.tensor([0, 1, 2, 3, 4, 5, 0, 7, 2, 9], dtype=torch.int16)
    return [x[rows] for x in (random(RANKS * ROWS, WIDTH, seed=1), random(RANKS * ROWS, WIDTH, seed=2), ids)]


class Model(torch.nn.Module):
    """Every kind of argument that has a gradient depends on a parameter."""

    def __init__(self, name, loss):
        super().__init__()
        self.name, self.loss = name, loss
        self.towers = torch.nn.Parameter(random(3, WIDTH, WIDTH, seed=3))
        self.numbers = torch.nn.Parameter(torch.tensor([0.4, -1.0], dtype=torch.float64))

    def forward(self, a, b, ids, **more):
        (scale, bias), first, second = self.numbers, a @ self.towers[0], b @ self.towers[1]
        if self.name == "supcon_loss":  # the first rank has three rows with a positive, and the second two
            return self.loss(first, ids.where(ids != 1, 0), temperature=scale, **more)
        if self.name == "hard negatives":  # each two queries of a rank share a key
            own = torch.arange(len(a), device=a.device)
            mined = {
                "targets": own - own % ROWS % 2,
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
    short, queue = a[: ROWS - rank], a.new_zeros(12, WIDTH)
    found["refusals"] = {
        "nt_xent_loss: z1": refusal(layer.nt_xent_loss, short, short),
        "nt_xent_loss: z2": refusal(layer.nt_xent_loss, a, short),
        "info_nce_loss: query": refusal(layer.info_nce_loss, short, b),
        "clip_loss: image": refusal(layer.clip_loss, a[: ROWS * rank], b[: ROWS * rank], 2.0),
        "clip_loss: text": refusal(layer.clip_loss, a, b.float() if rank else b, 2.0),
        "siglip_loss: text": refusal(layer.siglip_loss, short, short, 2.0, 0.0),
        "enqueue: keys": refusal(layer.enqueue, queue, short, 0),
    }
    found["ids on one rank"] = refusal(layer.info_nce_loss, a, b, key_ids=ids if rank else None)
    found["queue"] = layer.enqueue(queue, a, 4, group=group), queue
    found["negatives on one rank"] = refusal(
        layer.info_nce_loss, a, b, negatives=a if rank else None, gather_negatives=True
    )

    for name, function in LOSSES.items():
        loss = getattr(layer, function)
        if mode == "compile":
            loss = torch.compile(loss, fullgraph=True, backend="aot_eager")
        model = torch.nn.parallel.DistributedDataParallel(Model(name, loss).to(DEVICE))
        value = model(a, b, ids, group=group)
        value.backward()
        found[name] = value.detach(), [parameter.grad for parameter in model.parameters()]

    found["terms"] = layer.nt_xent_loss(a, b, reduction="none", group=group)
    found["offset"] = layer.info_nce_loss(a[2:], b, key_offset=2, reduction="sum", group=group)
    narrow = [x.bfloat16().requires_grad_() for x in (a, b)]
    found["bfloat16"] = torch.autograd.grad(layer.nt_xent_loss(*narrow, group=group), narrow)
    return found
