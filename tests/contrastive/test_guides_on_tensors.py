"""Hardness, gaps and guides through autograd, the operators, and a process group."""

import cupy
import numpy as np
import pytest
import torch
import torch.distributed as dist

import cupyops.torch as layer
from tests import accuracy
from tests.contrastive.cases import on
from tests.contrastive.guided import GUIDES, gaps_for, guided
from tests.graphs import captured, no_collection
from tests.ranks import on_ranks, prepared
from tests.selection import full
from tests.support import float32
from tests.torch_layer.tensors import Recorded, array, opcheck, tensor
from tests.torch_layer.test_graphs import graphs_pool

WRT = ("query", "key", "negatives")
SCHEDULES = [(0.0, 3.0, 1.0), (3.0, 0.0, 0)]


def every_option(rows=70):
    case = guided(rows, 72, float32, form="mined")
    return case.but(max_negative_gap=gaps_for(case), hardness=3.0)


def tensors_of(case):
    """Every float tensor requires a gradient, also those that get none."""
    tensors = {name: tensor(x) for name, x in case.arguments.items() if isinstance(x, np.ndarray)}
    return case.arguments | {name: x.requires_grad_(x.is_floating_point()) for name, x in tensors.items()}


def verify(case, value, tensors):
    case.verify(array(value), [array(tensors[name].grad) for name in WRT], WRT)
    assert all(tensors[name].grad is None for name in (*GUIDES, "max_negative_gap"))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("mode", ["eager", "aot_eager", full("inductor")])
def test_autograd_also_if_the_queue_and_its_guide_are_written_between_the_passes(mode, reduction):
    case = every_option().but(reduction=reduction)
    tensors = tensors_of(case)
    with on("blocks"):
        value = prepared(layer.info_nce_loss, mode)(**tensors)
        tensors["negatives"].detach().zero_()
        tensors["guide_negatives"].detach().zero_()
        value.sum().backward()
    verify(case, value, tensors)


@pytest.mark.parametrize(
    ("mode", "schedule"),
    [
        *(("eager", each) for each in (*SCHEDULES, np.float32([0, 3, 1]))),
        *(full("aot_eager", each) for each in SCHEDULES),
    ],
    ids=str,
)
def test_a_hardness_that_changes_from_call_to_call(mode, schedule):
    """0 has a plan of its own, and neither may serve the other."""
    case = every_option()
    tensors = tensors_of(case)
    loss = prepared(layer.info_nce_loss, mode)
    with on("blocks"), torch.no_grad():
        for hardness in schedule:
            value = loss(**tensors | {"hardness": hardness})
            accuracy.loss_value(array(value), case.but(hardness=float(hardness)).expected(())[0])


@pytest.mark.sim
def test_both_passes_replay_from_a_strict_capture():
    case = every_option()
    tensors = tensors_of(case)
    stream = torch.cuda.Stream()

    def step():
        value = layer.info_nce_loss(**tensors)
        return value.detach(), *torch.autograd.grad(value, [tensors[name] for name in WRT])

    with on("blocks"), graphs_pool(), no_collection():
        step()
        with torch.cuda.stream(stream):
            graph, results = captured(stream.inner, step, cupy.cuda.runtime.streamCaptureModeGlobal)
        for x in results:
            x.fill_(-7)
        graph.launch()
    value, *gradients = map(array, results)
    case.verify(value, gradients, WRT)


@pytest.mark.full
def test_the_operators_agree_with_their_schemas_and_fakes():
    with on("blocks"):
        with Recorded() as recorded:
            for reduction in ("mean", "none"):
                layer.info_nce_loss(**tensors_of(every_option()), reduction=reduction).sum().backward()
        assert len(recorded.calls) == 3
        opcheck(recorded, ("test_schema", "test_faketensor"))


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"hardness": -1.0}, ValueError),
        ({"guide_key": [1.0]}, TypeError),
        ({"max_negative_gap": "0"}, TypeError),
    ],
)
def test_errors_name_the_argument(changes, error):
    with pytest.raises(error, match=f"info_nce_loss: {next(iter(changes))} must"):
        layer.info_nce_loss(**tensors_of(every_option(4)) | changes)


ROWS_OF_RANKS = (slice(0, 25), slice(25, 70))


def of_all_ranks():
    case = every_option()
    return case.but(targets=None, negative_ids=case.arguments["key_ids"][::-1].copy(), reduction="sum")


def on_a_rank(rank):
    """All seven tensors that the ranks can compare. Without `gather_negatives`, each has the whole queue."""
    whole = of_all_ranks()
    found = {}
    for gathers in (True, False):
        kept = () if gathers else ("negatives", "negative_ids", "guide_negatives")
        arrays = {name: x for name, x in whole.arguments.items() if isinstance(x, np.ndarray)}
        own = {name: x[ROWS_OF_RANKS[rank]] for name, x in arrays.items() if name not in kept}
        tensors = tensors_of(whole.but(**own))
        with on("blocks"):
            value = layer.info_nce_loss(**tensors, group=dist.group.WORLD, gather_negatives=gathers)
            value.backward()
        found[gathers] = [value.detach(), *(tensors[name].grad for name in WRT)]
    try:
        layer.info_nce_loss(**tensors | {"guide_key": tensors["guide_key"][rank:]}, group=dist.group.WORLD)
    except ValueError as error:
        found["refusal"] = str(error)
    return found


@pytest.mark.full
def test_two_ranks_have_the_loss_of_the_whole_batch(tmp_path):
    ranks = on_ranks(on_a_rank, 2, tmp_path)
    for gathers in (True, False):
        values, query, key, negatives = zip(*(found[gathers] for found in ranks), strict=True)
        gradients = torch.cat(query), torch.cat(key), torch.cat(negatives) if gathers else sum(negatives)
        of_all_ranks().verify(array(sum(values)), list(map(array, gradients)), WRT)
    assert all("guide_key must have the 45 rows of key" in found["refusal"] for found in ranks)
