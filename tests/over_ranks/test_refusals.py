"""An argument that one rank refuses raises on all ranks, which are then still in step."""

import inspect
import math

import pytest
import torch
import torch.distributed as dist

import cupyops.torch as layer
from cupyops.torch import nn
from tests.ranks import DEVICE, on_ranks
from tests.torch_layer.tensors import tensors_for
from tests.torch_layer.test_one_rank import WITH_GROUP


def message_of(function, **arguments):
    with pytest.raises((TypeError, ValueError)) as caught:
        function(**arguments, group=dist.group.WORLD)
    return str(caught.value)


def mistakes(op):
    """Some are refused before the operator, and some in it."""
    function = getattr(layer, op.name)
    for name, parameter in inspect.signature(function).parameters.items():
        if name in op.arrays:
            yield name, "a text"
            yield name, torch.zeros(3, 3, dtype=torch.complex64, device=DEVICE)
        elif isinstance(parameter.default, str):
            yield name, "no such choice"
        elif name in ("temperature", "eps", "scale", "k", "iterations", "position", "key_offset"):
            yield name, -1


def findings(rank):
    found = {}
    for op in WITH_GROUP:
        right = tensors_for(op) | op.options
        for i, (name, wrong) in enumerate(mistakes(op)):
            arguments = right | {name: wrong} if rank == i % 2 else right
            found[op.name, name, i] = message_of(getattr(layer, op.name), **arguments)

    x, labels = torch.eye(4, device=DEVICE), torch.arange(4, device=DEVICE)
    found["differing"] = [
        message_of(layer.topk_similarity, query=x, corpus=x, k=2 + rank),
        message_of(layer.positive_rank, query=x, key=x, metric=("cosine", "euclidean")[rank]),
        message_of(layer.kmeans, x=x.double() if rank else x, k=2),
        message_of(layer.kmeans, x=x, k=9),
        message_of(layer.margin_softmax_loss, z=x, weight=x, labels=labels, scale=1.5 + rank),
        message_of(layer.vicreg_loss, z1=x[..., None] if rank else x, z2=x),
    ]
    clip = nn.ClipLoss(gather_with_grad=True, rank=rank, world_size=2)
    for module, arguments, wrong in [
        (nn.VICRegLoss(gather_distributed=True), (x, x), x[1:]),
        (clip, (x, x, 2.0, None), x),
        (nn.ShardedArcFaceLoss(4, 4), (x, labels), [0, 1, 2, 3]),
    ]:
        with pytest.raises(
            (TypeError, ValueError), match=f"{type(module).__name__}: (z_b|logit_bias|labels) must"
        ):
            module(*arguments[:-1], wrong if rank else arguments[-1])
    if rank == 0:  # as a validation step does
        with torch.no_grad():
            banked = nn.NTXentLoss(1.0, memory_bank_size=(3, 4), gather_distributed=True).to(DEVICE)
            banked.memory_bank.bank.fill_(0.5)
            assert banked(x, x).item() == pytest.approx(math.log(1 + 3 * math.exp(-0.5)))
    found["in step"] = layer.topk_similarity(x, x, 2, group=dist.group.WORLD)[1].tolist()
    return found


def test_two_ranks(tmp_path):
    ranks = on_ranks(findings, 2, tmp_path)
    for found in ranks:
        assert found.pop("in step") == [[i, 4 + i] for i in range(4)]
        assert found.pop("differing") == [
            "topk_similarity: k must be the same on every rank, got 2 on rank 0, 3 on rank 1",
            "positive_rank: metric must be the same on every rank, "
            "got 'cosine' on rank 0, 'euclidean' on rank 1",
            "kmeans: the centroids' type must be the same on every rank, "
            "got torch.float32 on rank 0, torch.float64 on rank 1",
            "kmeans: k must be at most the 8 rows of x, unless init is given, got 9",
            "margin_softmax_loss: scale must be the same on every rank, got 1.5 on rank 0, 2.5 on rank 1",
            "vicreg_loss: z1 must have the same width and type on every rank, "
            "got 4 rows of 4 torch.float32 on rank 0, 4 rows of 4 torch.float32 in 3 axes on rank 1",
        ]
    assert len(ranks[0]) > 80
    for function, name, i in ranks[0]:
        own, other = (ranks[rank][function, name, i] for rank in (i % 2, 1 - i % 2))
        assert own.startswith(f"{function}: {name} must")
        assert other == own.replace(": ", f": rank {i % 2} refused its arguments: ", 1)
