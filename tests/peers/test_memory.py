"""The modules' peak memory beside their peers', on one GPU, as docs/performance.md has it."""

import lightly.loss
import open_clip
import pytest
import pytorch_metric_learning.losses
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cupyops.torch import nn
from tests.over_ranks.counting import MIB, as_one_of, count
from tests.peers import encoders
from tests.process import ROOT

pytestmark = [pytest.mark.sim, pytest.mark.full]


class WithoutProducts(TorchDispatchMode):
    """A CPU would take minutes over them. Their results take the same memory."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is torch.ops.aten.mm.default:
            return arguments[0].new_zeros(len(arguments[0]), arguments[1].shape[1])
        return function(*arguments, **options or {})


def rows(count, width):
    return torch.randn(count, width, requires_grad=True)


def nt_xent():
    return nn.NTXentLoss(precision="high"), lightly.loss.NTXentLoss(), [rows(4096, 128), rows(4096, 128)]


def clip():
    return nn.ClipLoss(precision="high"), open_clip.ClipLoss(), [rows(16384, 768), rows(16384, 768), 14.0]


def arcface():
    ours, theirs = (
        nn.ArcFaceLoss(10**5, 512, precision="high"),
        pytorch_metric_learning.losses.ArcFaceLoss(10**5, 512),
    )
    return ours, theirs, [rows(512, 512), torch.arange(512)]


def ranking():
    ours, theirs = map(encoders.FromEmbeddings, encoders.pair("MultipleNegativesRankingLoss"))
    ours.loss.precision = "high"
    return ours, theirs, [[rows(16384, 768), rows(16384, 768)]]


CASES = {
    "lightly's `NTXentLoss`, 4,096 pairs × 128": nt_xent,
    "open_clip's `ClipLoss`, 16,384 × 768": clip,
    "sentence-transformers' `MultipleNegativesRankingLoss`, 16,384 × 768": ranking,
    "pytorch-metric-learning's `ArcFaceLoss`, 512 rows, 100,000 classes × 512": arcface,
}


def peak(make, which):
    *losses, arguments = make()
    with as_one_of(1), WithoutProducts():
        return count(lambda: losses[which](*arguments).backward()).peak / MIB


@pytest.mark.parametrize("title", CASES, ids=lambda title: CASES[title].__name__)
def test_the_manual_has_the_counted_peaks(title):
    row = f"| {title} | {peak(CASES[title], 0):,.0f} | {peak(CASES[title], 1):,.0f} |"
    for page in ("README.md", "docs/performance.md"):
        assert row in (ROOT / page).read_text(encoding="utf-8"), row
