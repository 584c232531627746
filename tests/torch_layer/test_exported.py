"""The graphs that torch.export saved from each release still load, and give values and gradients."""

import pytest
import torch
from torch.export.passes import move_to_device_pass

from cupyops._runtime import tuning
from tests.ranks import on_ranks
from tests.selection import essential
from tests.torch_layer.exported.program import FOLDER, PROGRAMS, WITH_GROUP, inputs
from tests.torch_layer.tensors import DEVICE, normal, on_device

ROWS = 12  # the graphs were exported with 9


def values_and_gradients(function):
    """Each result, with the gradients of a random weighting of it."""
    arguments = [on_device(x.detach()).requires_grad_(x.requires_grad) for x in inputs(ROWS, True)]
    leaves = [x for x in arguments if x.requires_grad]
    found = []
    for result in function(*arguments):
        gradients = ()
        if result.requires_grad:
            weights = normal(*result.shape, dtype=result.dtype, seed=1)
            gradients = torch.autograd.grad(
                result, leaves, weights, retain_graph=True, materialize_grads=True
            )
            assert any(x.any() for x in gradients)
        found.append((result, gradients))
    return found


@pytest.mark.extended
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_released_graph_gives_what_its_program_gives_today(name):
    program = torch.export.load(FOLDER / f"{name}.pt2")
    if DEVICE != "cpu":
        program = move_to_device_pass(program, DEVICE)
    with torch.set_grad_enabled(not name.endswith("writes")):
        torch.testing.assert_close(
            *map(values_and_gradients, (program.module(), (PROGRAMS | WITH_GROUP)[name]))
        )


def with_group(rank):
    """Today's program takes slices, where the graphs gather."""
    with tuning.override(pairs_slice_items=400):
        for name in WITH_GROUP:
            test_a_released_graph_gives_what_its_program_gives_today(name)
    return rank


@essential
@pytest.mark.sim
def test_released_graphs_with_a_group(tmp_path):
    assert on_ranks(with_group, 2, tmp_path) == [0, 1]
