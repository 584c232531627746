"""ShardedArcFaceLoss beside ArcFaceLoss, and format 2 of the states. Never write the stored sample again."""

import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy, normalize, one_hot

from cupyops.torch import nn
from tests.over_ranks.counting import as_one_of
from tests.ranks import DEVICE, on_ranks, prepared

WIDTH, CLASSES = 8, 4  # three ranks have 2, 2 and 0 of them
SAMPLE = Path(__file__).parents[1] / "modules/format2"  # two ranks saved STORED
STORED = torch.arange(WIDTH * CLASSES, dtype=torch.float32).view(WIDTH, CLASSES).sin()
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def loaded(module, folder):
    state = module.state_dict()
    checkpoint.load(state, checkpoint_id=folder)
    module.load_state_dict(state)
    return module


def check_one_processs_gradients(module, rank, mode):
    whole = nn.ArcFaceLoss(CLASSES, WIDTH).to(DEVICE)
    whole.load_state_dict({"W": STORED})
    z = torch.randn(9, WIDTH, generator=torch.Generator().manual_seed(0)).to(DEVICE).requires_grad_()
    labels = torch.arange(9) % CLASSES
    expected = whole(z, labels)
    dz, dweight = torch.autograd.grad(expected, [z, whole.W])
    own = [slice(0, 0), slice(0, 7), slice(7, 9)][rank]
    value = prepared(module, mode)(z[own], labels[own])
    got = torch.autograd.grad(value, [z, module.W])
    dist.all_reduce(value := value.detach())
    torch.testing.assert_close(value / 3, expected)
    torch.testing.assert_close(got[0][own] / 3, dz[own])  # as after DDP's averaging
    torch.testing.assert_close(got[1], dweight[:, 2 * rank : 2 * rank + 2])


def findings(rank, folder, mode):
    torch.manual_seed(0)
    module = nn.ShardedArcFaceLoss(CLASSES, WIDTH).to(DEVICE)
    found = {"start": module.W.detach().clone(), "next draw": torch.rand(())}
    state = module.state_dict()["W"]
    assert isinstance(state, DTensor) and state.shape == (WIDTH, CLASSES)

    assert torch.equal(loaded(module, SAMPLE).W.cpu(), STORED[:, 2 * rank : 2 * rank + 2])
    check_one_processs_gradients(module, rank, mode)
    checkpoint.save(module.state_dict(), checkpoint_id=folder)

    other = nn.ShardedArcFaceLoss(CLASSES, WIDTH).to(DEVICE)
    other.load_state_dict({"W": STORED})  # format 1
    with pytest.raises(RuntimeError, match="size mismatch for W"):
        other.load_state_dict({"W": torch.zeros_like(other.W)})
    assert torch.equal(other.W, module.W)

    even = torch.nn.parallel.DistributedDataParallel(nn.ShardedArcFaceLoss(6, WIDTH).to(DEVICE))
    with pytest.raises(ValueError, match="must stay outside DistributedDataParallel"):
        even(torch.ones(1, WIDTH, device=DEVICE), torch.zeros(1, dtype=torch.int64))
    return found


@pytest.mark.parametrize("mode", ["eager", pytest.param("aot_eager", marks=pytest.mark.extended)])
def test_three_ranks(mode, tmp_path):
    first, second, third = on_ranks(findings, 3, tmp_path, tmp_path / "saved", mode)
    assert not torch.equal(first["start"], second["start"]) and third["start"].shape == (WIDTH, 0)
    assert first["next draw"] == second["next draw"] == third["next draw"]
    assert torch.equal(loaded(nn.ArcFaceLoss(CLASSES, WIDTH), tmp_path / "saved").W, STORED)


@pytest.mark.parametrize("kind", [nn.ArcFaceLoss, nn.ShardedArcFaceLoss])
def test_the_stored_sample_loads_in_one_process(kind):
    assert torch.equal(loaded(kind(CLASSES, WIDTH), SAMPLE).W, STORED)


def test_the_margins_and_the_scale_reach_the_loss():
    module = nn.ShardedArcFaceLoss(CLASSES, WIDTH, margin=10, scale=3, cos_margin=0.25).to(DEVICE)
    module.load_state_dict({"W": STORED})
    z = torch.randn(9, WIDTH, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(9) % CLASSES
    cosines = normalize(z.double()) @ normalize(STORED.double(), dim=0)
    own = (cosines.acos() + math.radians(10)).cos() - 0.25
    expected = cross_entropy(3 * own.where(one_hot(labels).bool(), cosines), labels)
    assert module(z.to(DEVICE), labels).item() == pytest.approx(expected.item(), rel=1e-6)


def test_a_module_that_is_older_than_its_group_is_refused():
    module = nn.ShardedArcFaceLoss(CLASSES, WIDTH)
    with (
        as_one_of(2),
        pytest.raises(ValueError, match="the default process group must have the rank and size"),
    ):
        module(torch.ones(1, WIDTH), torch.zeros(1, dtype=torch.int64))
