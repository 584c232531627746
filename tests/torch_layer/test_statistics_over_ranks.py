"""Barlow Twins, VICReg, SIGReg and Sinkhorn on two and three gloo ranks, against one process in float64."""

import pytest
import torch
import torch.distributed as dist

import cupyops.torch as layer
from tests import accuracy
from tests.ranks import on_ranks
from tests.selection import ESSENTIAL, full
from tests.table import batch_statistics, blocks
from tests.torch_layer.statistics_rank import (
    CASES,
    GROUPS,
    SINKHORN_ROWS,
    Model,
    apply,
    batch,
    findings,
    logits,
)
from tests.torch_layer.tensors import Recorded, array, normal, opcheck

FORMULAS = {
    "barlow_twins_loss": (blocks.barlow_twins, blocks.check_barlow_gradient),
    "vicreg_loss": (batch_statistics.vicreg, batch_statistics.check_vicreg_gradient),
    "sigreg_loss": (batch_statistics.sigreg, batch_statistics.check_sigreg_gradient),
}
REFUSALS = [
    "barlow_twins_loss: z2 must have the rows of z1 on each rank",
    "vicreg_loss: z2 must have the same width and type on every rank",
    "sigreg_loss: the number of directions must be the same on every rank, got 6 on rank 0, 5 on rank 1",
    "sigreg_loss: the number of views must be the same on every rank",
    "sigreg_loss: knots must be the same on every rank",
    "sinkhorn_center: the number of prototypes must be the same on every rank",
    "sinkhorn_center: iterations must be the same on every rank",
    "sinkhorn_center: the bits of the result's type must be the same on every rank",
]


@pytest.mark.parametrize("mode", [pytest.param("eager", marks=ESSENTIAL), full("inductor")])
def test_two_and_three_ranks_equal_one_process(mode, tmp_path):
    """One test, so that the processes start once however the suite is spread over workers."""
    world = on_ranks(findings, len(GROUPS[0]), tmp_path, mode)
    for members in GROUPS:
        ranks = [world[rank][members] for rank in members]
        for case in CASES:
            check_loss(*case, [found[case] for found in ranks])
        for rows in SINKHORN_ROWS:
            whole = batch_statistics.sinkhorn(logits(rows, slice(len(ranks))).double())
            batch_statistics.check_centre(array(ranks[0][rows]), array(whole))
            assert all(torch.equal(found[rows], ranks[0][rows]) for found in ranks)
        for found in ranks:
            for message, start in zip(found["refusals"], REFUSALS, strict=True):
                assert message.startswith(start)


def check_loss(name, width, rows, ranks):
    (formula, check_gradient), count = FORMULAS[name], len(ranks)
    whole, views = Model(name, formula, width).double(), batch(rows, slice(count))
    value = whole(*(x.double() for x in views))
    value.backward()
    for got, averaged, _ in ranks:
        accuracy.loss_value(array(got), array(value))
        accuracy.close(array(averaged), array(whole.towers.grad), accuracy.PAIRS)

    z1, z2 = (x.bfloat16().double() for x in views)
    weighted = sum(range(1, count + 1)) * apply(name, formula, z1, z2.requires_grad_())
    own = [gradient for *_, gradient in ranks]
    assert [len(gradient) for gradient in own] == list(rows[:count])
    assert {gradient.dtype for gradient in own} == {torch.bfloat16}
    check_gradient(array(torch.cat(own)), array(*torch.autograd.grad(weighted, z2)))


@pytest.fixture
def group_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


each_function = pytest.mark.parametrize("name", [*FORMULAS, "sinkhorn_center"])


def outcome(name, **more):
    arrays = [normal(8, 8, grad=True), normal(8, 8, seed=1)]
    result = getattr(layer, name)(*arrays[: 2 if name in FORMULAS else 1], **more)
    assert result.requires_grad == (name in FORMULAS)
    return [result, *(torch.autograd.grad(result, arrays[0]) if result.requires_grad else ())]


@each_function
def test_a_group_of_one_changes_no_bit_and_stays_out_of_cuda_graphs(name, group_of_one):
    with Recorded() as recorded:
        grouped = outcome(name, group=group_of_one)
        assert all(torch.Tag.cudagraph_unsafe in operator.tags for operator, _ in recorded.calls)
        torch.testing.assert_close(grouped, outcome(name), rtol=0, atol=0)
    opcheck(recorded, ("test_faketensor",))


@each_function
def test_what_is_no_group_is_refused(name):
    with pytest.raises(TypeError, match=f"^{name}: group must be None or a process group"):
        outcome(name, group="world")
