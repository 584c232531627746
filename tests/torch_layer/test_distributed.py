"""Two gloo processes on loopback against the textbook formulas on the whole batch."""

import pytest
import torch

import cupyops
import cupyops.torch as layer
from tests import accuracy
from tests.ranks import on_ranks
from tests.table.contrastive import FORMULAS, info_nce, nt_xent
from tests.torch_layer.rank import LOSSES, RANKS, ROWS, Model, batch, findings
from tests.torch_layer.tensors import array, normal


@pytest.mark.parametrize("mode", ["eager", pytest.param("compile", marks=pytest.mark.full)])
def test_two_ranks_equal_one_process(mode, tmp_path):
    """One test, so that the processes start once however the suite is spread over workers."""
    ranks = on_ranks(findings, RANKS, tmp_path, mode)
    for name in LOSSES:
        check_loss_and_averaged_gradients(name, ranks)
    for rank, found in enumerate(ranks):
        check_own_terms(rank, found)
        check_bfloat16_gradients(rank, found)
        check_queue(found)
        check_refusals(found)


def check_loss_and_averaged_gradients(name, ranks):
    whole = Model(name, FORMULAS[getattr(cupyops, LOSSES[name])])
    value = whole(*batch())
    value.backward()
    accuracy.loss_value(array(sum(found[name][0] for found in ranks) / RANKS), array(value))
    for found in ranks:
        for got, parameter in zip(found[name][1], whole.parameters(), strict=True):
            accuracy.close(array(got), array(parameter.grad), accuracy.PAIRS)


def check_own_terms(rank, found):
    a, b, _ = batch()
    own = slice(rank * ROWS, (rank + 1) * ROWS)
    terms = nt_xent(a, b, reduction="none").view(2, -1)[:, own].flatten()
    accuracy.loss_value(array(found["terms"]), array(terms))
    accuracy.loss_value(array(found["offset"]), array(info_nce(a, b, reduction="none")[own][2:].sum()))


def check_bfloat16_gradients(rank, found):
    """An embedding's gradient is that of the ranks' sum."""
    views = [x.bfloat16().double().requires_grad_() for x in batch()[:2]]
    for got, whole in zip(
        found["bfloat16"], torch.autograd.grad(RANKS * nt_xent(*views), views), strict=True
    ):
        assert got.dtype == torch.bfloat16
        accuracy.close(array(got), array(whole.chunk(RANKS)[rank]), accuracy.PAIRS)


def check_queue(found):
    position, queue = found["queue"]
    keys = batch()[0]
    assert position == 2
    assert torch.equal(queue, torch.cat([keys[8:], torch.zeros_like(keys[:2]), keys[:8]]))


def check_refusals(found):
    for start, message in found["refusals"].items():
        assert message.startswith(f"{start} must have the same rows, width and type on every rank")
    assert found["refusals"]["enqueue: keys"].endswith(
        "got 5 rows of 8 torch.float64 on rank 0, 4 rows of 8 torch.float64 on rank 1"
    )
    assert "on every rank" in found["ids on one rank"]
    assert "on every rank" in found["negatives on one rank"]


@pytest.mark.parametrize("group", [True, "world", -100])
def test_what_is_no_group_is_refused(group):
    with pytest.raises(TypeError, match=r"^clip_loss: group must be None or a process group"):
        layer.clip_loss(normal(4, 8), normal(4, 8), 2.0, group=group)
