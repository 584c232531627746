"""Two processes on loopback against the textbook formulas on the whole batch."""

import pytest
import torch

import cupyops
import cupyops.torch as layer
from tests import accuracy
from tests.ranks import MODES, NCCL, on_ranks
from tests.table.contrastive import FORMULAS
from tests.table.pair_formulas import info_nce, nt_xent
from tests.torch_layer.rank import LOSSES, RANKS, ROWS, SPLITS, Model, batch, findings
from tests.torch_layer.tensors import array, normal

WIDTHS = "must have the same width and type on every rank"
REFUSALS = [
    f"nt_xent_loss: z1 {WIDTHS}, got 5 rows of 8 torch.float64 on rank 0, 5 rows of 7 torch.float64",
    "info_nce_loss: key must have width 7 like query",
    f"clip_loss: text {WIDTHS}",
    "enqueue: keys must be rows of shape (8,)",
    "nt_xent_loss: z2 must have shape (5, 8) like z1, got (4, 8)",
    "siglip_loss: text must have shape (4, 8) like image",
    "supcon_loss: labels must have shape (4,)",
    "info_nce_loss: key_ids must have shape (5,)",
]


@pytest.mark.extended
@pytest.mark.parametrize("backend", ["gloo", NCCL])
@pytest.mark.parametrize("mode", MODES)
def test_two_ranks_equal_one_process(mode, backend, tmp_path):
    """One test, so that the processes start once however the suite is spread over workers."""
    ranks = on_ranks(findings, RANKS, tmp_path, mode, backend=backend)
    for split in SPLITS:
        for name in LOSSES:
            check_loss_and_averaged_gradients(name, split, ranks)
        for rank, found in enumerate(ranks):
            check_own_terms(rank, split, found)
            check_bfloat16_gradients(rank, split, found)
            check_queue(*found["queue", split])
    for rank, found in enumerate(ranks):
        check_refusals(found)
        check_first_release(rank, *found["first release"])
        own = info_nce(*batch()[:2], reduction="none").split(ROWS)[rank]
        accuracy.loss_value(array(found["offset"]), array(own[2:].sum()))
        assert found["no rows"][0].isnan() and found["no rows"][1] == 0


def check_loss_and_averaged_gradients(name, split, ranks):
    whole = Model(name, FORMULAS[getattr(cupyops, LOSSES[name])], split)
    value = whole(*batch())
    value.backward()
    accuracy.loss_value(array(sum(found[name, split][0] for found in ranks) / RANKS), array(value))
    for found in ranks:
        for got, parameter in zip(found[name, split][1], whole.parameters(), strict=True):
            accuracy.close(array(got), array(parameter.grad), accuracy.PAIRS)


def check_own_terms(rank, split, found):
    terms = nt_xent(*batch()[:2], reduction="none").view(2, -1).split(split, dim=1)[rank]
    accuracy.loss_value(array(found["terms", split]), array(terms.flatten()))


def check_gradients(rank, split, gradients, formula, views):
    """An embedding's gradient is that of the ranks' sum."""
    views = [x.double().requires_grad_() for x in views]
    for got, whole in zip(gradients, torch.autograd.grad(RANKS * formula(*views), views), strict=True):
        accuracy.close(array(got), array(whole.split(split)[rank]), accuracy.PAIRS)


def check_bfloat16_gradients(rank, split, found):
    for name, formula in {"nt_xent_loss": nt_xent, "info_nce_loss": info_nce}.items():
        gradients = found["bfloat16", name, split]
        assert {x.dtype for x in gradients} == {torch.bfloat16}
        check_gradients(rank, split, gradients, formula, [x.bfloat16() for x in batch()[:2]])


def check_first_release(rank, value, gradients, refusal):
    terms = nt_xent(*batch()[:2], reduction="none").view(2, RANKS, ROWS)
    accuracy.loss_value(array(value), array(terms[:, rank].mean()))
    check_gradients(rank, SPLITS[0], gradients, nt_xent, batch()[:2])
    assert "export it again" in refusal


def check_queue(position, queue):
    keys = batch()[0]
    assert position == 2
    assert torch.equal(queue, torch.cat([keys[8:], torch.zeros_like(keys[:2]), keys[:8]]))


def check_refusals(found):
    for message, start in zip(found["refusals"], REFUSALS, strict=True):
        assert message.replace("rank 1 refused its arguments: ", "").startswith(start)
    assert "on every rank" in found["ids on one rank"]
    assert "on every rank" in found["negatives on one rank"]


@pytest.mark.parametrize("group", [True, "world", -100])
def test_what_is_no_group_is_refused(group):
    with pytest.raises(TypeError, match=r"^clip_loss: group must be None or a process group"):
        layer.clip_loss(normal(4, 8), normal(4, 8), 2.0, group=group)
