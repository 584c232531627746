"""One rank's memory, traffic and products, with up to 256 ranks."""

from unittest import mock

import pytest
import torch

import cupyops.torch as layer
from cupyops._engines.matmul import Matmul
from cupyops._runtime import tuning
from cupyops.torch import nn
from tests.over_ranks.counting import MIB, as_one_of, count, count_clip_module
from tests.selection import cross

pytestmark = pytest.mark.sim

LOSSES = {
    "nt_xent_loss": (2, {}),
    "info_nce_loss": (2, {}),
    "clip_loss": (2, {"logit_scale": 10.0}),
    "siglip_loss": (2, {"logit_scale": 10.0, "logit_bias": -10.0}),
    "supcon_loss": (1, {}),
}


def count_loss(name, rows, ranks, width, dtype=torch.float32, **more):
    """Also gives the inputs."""
    views, options = LOSSES[name]
    inputs = [torch.empty(rows, width, dtype=dtype, requires_grad=True) for _ in range(views)]
    labels = [torch.empty(rows, dtype=torch.int64)] * (name == "supcon_loss")
    with as_one_of(ranks) as group:
        loss = getattr(layer, name)
        return count(
            lambda: loss(*inputs, *labels, **options, **more, precision="high", group=group).backward()
        ), inputs


@pytest.mark.parametrize(
    ("name", "rows", "ranks", "width", "dtype"),
    cross(
        *(LOSSES, (256, 4096), (2, 8, 30, 256), (128, 768, 1152), (torch.float32, torch.bfloat16)),
        usual=[(name, 4096, 30, 768, torch.float32) for name in LOSSES]
        + [("nt_xent_loss", 4096, 8, 128, torch.bfloat16)],
        essential=(LOSSES, (4096,), (256,), (768,), (torch.float32,)),
    ),
)
def test_memory_does_not_grow_with_the_other_ranks_elements(name, rows, ranks, width, dtype):
    counted, inputs = count_loss(name, rows, ranks, width, dtype)
    beyond = counted.peak - sum(x.nbytes for x in inputs)
    assert beyond <= 256 * MIB + 16 * sum(x.numel() for x in inputs) + 64 * rows * ranks


@pytest.mark.parametrize(("rows", "ranks", "most"), [(256, 8, 24), (512, 64, 451 / 2)])
def test_clip_takes_less_memory_than_open_clip(rows, ranks, most):
    """tests/peers counts open_clip's."""
    assert count_clip_module(nn.ClipLoss, rows, ranks, precision="high").peak <= most * MIB


def gemms_worth(name, rows, ranks):
    """A skipped kernel's products are not counted, so they come from a plan that folds no loop."""
    fused = []
    record = Matmul.record

    def noting(self, consumer, a, b, *others, **options):
        fused.append(2 * a.shape[0] * b.shape[0] * 768)
        return record(self, consumer, a, b, *others, **options)

    with (
        tuning.override(),
        mock.patch.object(Matmul, "record", noting),
        mock.patch("cupyops._runtime.plan.MIN_LOOP", 10**6),
    ):
        counted, _ = count_loss(name, rows, ranks, 768)
    return (sum(fused) + counted.flops) / (2 * rows * rows * ranks * 768), counted.sent / (
        rows * (ranks - 1) * 768
    )


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "rows", "ranks", "gemms", "bytes_an_element"),
    [
        ("clip_loss", 256, 8, 4, 2 + 4),  # one tower in 16 bits, and its sums
        ("clip_loss", 512, 64, 4, 2 + 2 + 4),  # which travels again for the backward pass
        ("info_nce_loss", 256, 8, 3, 4 + 4),
        ("info_nce_loss", 512, 64, 4, 2 + 2 + 4),
    ],
)
def test_products_and_traffic(name, rows, ranks, gemms, bytes_an_element):
    worth, sent = gemms_worth(name, rows, ranks)
    assert worth == gemms and bytes_an_element <= sent <= 1.04 * bytes_an_element


def test_the_next_slice_sets_out_before_the_present_one_is_used():
    steps = []
    with (
        tuning.override(),
        mock.patch(
            "cupyops.torch._binder.group._Start.__call__", lambda self, *_: steps.append(self.collective)
        ),
        mock.patch("cupyops.torch._binder.group._wait", lambda *_: steps.append("wait")),
        mock.patch(
            "cupyops._runtime.launch.Launch.call_with",
            lambda self, *_: steps.append(self.kernel.expression[:6]),
        ),
        mock.patch(
            "cupyops._runtime.launch.Launch.__call__",
            lambda self, *_: steps.append(self.kernel.expression[:6]),
        ),
    ):
        count_loss("siglip_loss", 512, 32, 768)
    order = " ".join(step for step in steps if step in ("gather", "scatter", "wait", "matmul"))
    forward = "gather matmul, wait gather matmul, wait gather matmul, wait matmul"
    backward = "gather matmul, wait gather matmul scatter, wait gather matmul wait scatter, "
    backward += "wait matmul wait scatter"
    assert order == f"{forward} {backward} wait".replace(",", "")


def sent_with_shard_of(rows, name):
    own, shard = torch.empty(64, 128, requires_grad=True), torch.empty(rows, 128, requires_grad=True)
    labels = torch.zeros(64, dtype=torch.int64)
    with as_one_of(8) as group:
        calls = {
            "classes": lambda: layer.margin_softmax_loss(own, shard, labels, group=group).backward(),
            "top-k": lambda: layer.topk_similarity(own, shard, group=group),
            "rank": lambda: layer.positive_rank(own, shard, targets=labels, group=group),
            "k-means": lambda: layer.kmeans(shard, 64, iterations=2, group=group),
        }
        return count(calls[name]).sent


@pytest.mark.parametrize("name", ["classes", "top-k", "rank", "k-means"])
def test_no_shard_leaves_its_rank(name):
    assert 0 < sent_with_shard_of(100_000, name) == sent_with_shard_of(200_000, name) < MIB
