"""A compiled graph makes the collectives of an eager call, even where all of its results are empty."""

import pytest
import torch
import torch._inductor.config

import cupyops.torch as layer
from tests.over_ranks.counting import as_one_of, count
from tests.selection import cross

pytestmark = pytest.mark.sim

ROWS = torch.zeros(6, 8)
STEPS = {
    "nt_xent": lambda z, **group: layer.nt_xent_loss(z, z + 1, **group),
    "classes": lambda z, **group: layer.margin_softmax_loss(z, ROWS, z[:, 0].long(), **group),
    "sigreg": lambda z, **group: layer.sigreg_loss(z, ROWS.T, **group),
    "topk": lambda z, **group: layer.topk_similarity(z, ROWS, **group)[0].sum() + z.sum(),
    "rank": lambda z, **group: (layer.positive_rank(z, ROWS, **group) < 10).sum() + z.sum(),
}


@pytest.mark.parametrize(
    ("name", "rows", "backend"),
    cross(
        STEPS,
        (0, 4),
        ("aot_eager", "inductor"),
        usual=[("nt_xent", 0, "aot_eager"), ("classes", 4, "aot_eager")],
        essential=(["nt_xent", "topk"], [0], ["inductor"]),
    ),
)
def test_none_is_dropped_or_repeated(name, rows, backend):
    x, weight = torch.zeros(rows, 8), torch.eye(8, requires_grad=True)
    with as_one_of(2) as group, torch._inductor.config.patch(force_disable_caches=True):

        def step(x, weight):
            return STEPS[name](x @ weight, group=group)

        torch.compiler.reset()
        compiled = torch.compile(step, fullgraph=True, backend=backend)
        count(lambda: compiled(x, weight).backward())
        eager, got = (
            count(lambda each=each: each(x, weight).backward()).collectives for each in (step, compiled)
        )
    assert got == eager and eager
