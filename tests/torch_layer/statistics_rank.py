"""What each of the three processes of test_statistics_over_ranks.py does.

It works in the group of all three, and in one of the last two, where its rank is not its rank in the world.
"""

from functools import partial

import torch
import torch.distributed as dist

import cupyops.torch as layer
from tests.ranks import DEVICE, PATIENCE, prepared
from tests.torch_layer.rank import random

GROUPS = ((0, 1, 2), (1, 2))
# The loss, the width, and the rows of each rank of a group. A width of 40 takes the n × n form.
CASES = [
    *(
        (name, width, rows)
        for name in ("barlow_twins_loss", "vicreg_loss")
        for width in (6, 40)
        for rows in ((5, 4, 6), (0, 8, 2))
    ),
    ("vicreg_loss", 6, (1, 1, 1)),
    ("sigreg_loss", 6, (5, 8, 2)),
    ("sigreg_loss", 6, (0, 8, 2)),
]
SINKHORN_ROWS = [(5, 8, 2), (0, 8, 2)]
FEATURES, PROTOTYPES = 7, 33


def rows_of(x, rows, rank):
    """Those of one rank, or for a slice of ranks all of theirs."""
    parts = x[: sum(rows)].split(rows)[rank]
    return torch.cat(parts) if isinstance(rank, slice) else parts


def batch(rows, rank):
    """Two views, whose means differ from rank to rank."""
    a = random(15, FEATURES, seed=1) + torch.arange(15)[:, None] / 5
    return [rows_of(x, rows, rank).float() for x in (a, a + random(15, FEATURES, seed=2))]


def logits(rows, rank):
    x = random(15, PROTOTYPES, seed=5) + 1e4
    x[:5, 3] = -torch.inf  # the whole column of a rank with five rows
    return rows_of(x, rows, rank).float()


def apply(name, loss, z1, z2, **more):
    if name != "sigreg_loss":
        return loss(z1, z2, **more)
    return loss(torch.stack([z1, z2]), (random(z1.shape[1], 9, seed=4) / 2).bfloat16().to(z1), **more)


class Model(torch.nn.Module):
    def __init__(self, name, loss, width):
        super().__init__()
        self.name, self.loss = name, loss
        self.towers = torch.nn.Parameter(random(2, FEATURES, width, seed=3).float() / 3)

    def forward(self, a, b, **more):
        return apply(self.name, self.loss, a @ self.towers[0], b @ self.towers[1], **more)


def refusals(group):
    def refusal(function, *arguments, **keywords):
        try:
            function(*arguments, **keywords, group=group)
        except ValueError as error:
            return str(error)

    x, more = random(6, 6, seed=0).to(DEVICE), min(group.rank(), 1)
    return [
        refusal(layer.barlow_twins_loss, x, x[more:]),
        refusal(layer.vicreg_loss, x, x[:, more:]),
        refusal(layer.sigreg_loss, x, x[:, more:]),
        refusal(layer.sigreg_loss, x.expand(1 + more, 6, 6), x),
        refusal(layer.sigreg_loss, x, x, knots=5 + more),
        refusal(layer.sinkhorn_center, x[:, : 6 * more]),
        refusal(layer.sinkhorn_center, x, iterations=1 + more),
        refusal(layer.sinkhorn_center, x.float() if more else x),
    ]


def findings_in(group, prepare):
    rank, found = group.rank(), {}
    found["refusals"] = refusals(group)  # first, to show that the ranks are still in step afterwards
    for case in CASES:
        name, width, rows = case
        loss, views = prepare(getattr(layer, name)), [x.to(DEVICE) for x in batch(rows, rank)]
        model = Model(name, loss, width).to(DEVICE)
        parallel = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
        value = parallel(*views, group=group)
        value.backward()
        # In 16 bits. Each rank's loss has a weight of its own, and only the second view has a gradient.
        z1, z2 = (x.bfloat16() for x in views)
        weighted = (rank + 1) * apply(name, loss, z1, z2.requires_grad_(), group=group)
        found[case] = value.detach(), model.towers.grad, *torch.autograd.grad(weighted, z2)
    for rows in SINKHORN_ROWS:
        found[rows] = prepare(layer.sinkhorn_center)(logits(rows, rank).to(DEVICE), group=group)
    return found


def findings(rank, mode):
    groups = {members: dist.new_group(members, timeout=PATIENCE) for members in GROUPS}
    prepare = partial(prepared, mode=mode)
    return {members: findings_in(group, prepare) for members, group in groups.items() if rank in members}
