"""Every module passes `precision` on, so that float32 rows reach the tensor cores under autocast."""

import inspect
from types import SimpleNamespace

import pytest
import torch

from cupyops.torch import _ranking, nn
from tests.torch_layer.tensors import DEVICE, Recorded, normal

MODULES = [name for name in nn.__all__ if "precision" in inspect.signature(getattr(nn, name)).parameters]


def precisions(work):
    """The `precision` of each operator that has one, under autocast."""
    with torch.autocast(DEVICE, torch.bfloat16), Recorded() as recorded:
        work()
    return {
        # torch leaves out the last arguments where they have their defaults.
        arguments[i] if i < len(arguments) else each.default_value
        for operator, arguments in recorded.calls
        for i, each in enumerate(operator._schema.arguments)
        if each.name == "precision"
    }


@pytest.mark.parametrize(("precision", "meant"), [({}, "high"), ({"precision": "highest"}, "highest")])
@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in MODULES), ("NTXentLoss", {"memory_bank_size": (6, 8)})]
)
def test_a_module(name, options, precision, meant):
    """The meta device runs no kernel. tests/torch_layer/test_hardware.py shows that "high" is fused."""
    sizes = (4, 8) if "Face" in name else ()
    module = getattr(nn, name)(*sizes, **options, **precision).to("meta")
    z = torch.empty(4, 8, device="meta")
    given = {"labels": torch.arange(4, device="meta"), "logit_scale": 2.0, "logit_bias": -1.0}
    parameters = inspect.signature(module.forward).parameters.values()
    arguments = [given.get(x.name, z) for x in parameters if x.default is x.empty or x.name in given]
    torch.set_autocast_enabled("cuda", True)  # torch.autocast("cuda") turns itself off without a GPU
    try:
        assert precisions(lambda: module(*arguments)) == {meant}
    finally:
        torch.set_autocast_enabled("cuda", False)


RANKING = {
    "directions": ("query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc"),
    "partition_mode": "joint",
    "hardness_mode": "hard_negatives",
    "hardness_strength": 1.0,
}
GIST = {"contrast_anchors": True, "contrast_positives": True}


@pytest.mark.parametrize(
    ("loss", "options", "guided"),
    [
        (_ranking.ranking_loss, RANKING, False),
        (_ranking.ranking_loss, RANKING | {"directions": ("query_to_doc",), "hardness_mode": None}, False),
        (_ranking.gist_loss, GIST, True),
    ],
)
def test_the_ranking_losses(loss, options, guided):
    scoring = _ranking.Scoring(0.1, True, 0.0 if guided else None, "auto", None)
    columns = [_ranking.Column(x, x if guided else None) for x in normal(3, 4, 8)]
    assert precisions(lambda: loss(SimpleNamespace(**options), scoring, columns)) == {"high"}
