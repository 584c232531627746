"""Every function that takes `group`, on one rank: all of plain NCCL that a single GPU can run."""

import inspect

import pytest
import torch
import torch.distributed as dist

import cupyops.torch as layer
from tests.ranks import NCCL, on_ranks
from tests.torch_layer.tensors import FIRST_RECORDS, both_passes, tensors_for

pytestmark = pytest.mark.extended
WITH_GROUP = [op for op in FIRST_RECORDS if "group" in inspect.signature(getattr(layer, op.name)).parameters]


def results_by_name(**options):
    return {op.name: both_passes(op, tensors_for(op), **options) for op in WITH_GROUP}


def results_in_the_world(rank):
    return results_by_name(group=dist.group.WORLD)


@pytest.mark.parametrize("backend", ["gloo", NCCL])
def test_a_group_of_one_rank_gives_the_results_of_none(backend, tmp_path):
    (got,) = on_ranks(results_in_the_world, 1, tmp_path, backend=backend)
    assert {"nt_xent_loss", "vicreg_loss", "sigreg_loss", "sinkhorn_center", "enqueue"} <= got.keys()
    torch.testing.assert_close(got, results_by_name(), check_device=False)
