"""No result and no saved state has a shape that branches on a size, which a graph may not know."""

from collections import defaultdict

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import cupyops.torch as layer
from tests.selection import INDUCTOR
from tests.torch_layer.tensors import DEVICE, both_passes, each_record, normal, tensors_for

each_statistic = pytest.mark.parametrize("loss", [layer.vicreg_loss, layer.barlow_twins_loss])


@pytest.mark.extended
@each_record(lambda op: op.arrays)
def test_both_passes_trace_with_sizes_that_depend_on_data(op):
    real = tensors_for(op)
    expected = [(x.ndim, x.dtype) for x in both_passes(op, real)]
    environment = ShapeEnv()

    def unknown():
        size = environment.create_unbacked_symint()
        torch._check(size >= 0)
        return size

    sizes = defaultdict(unknown, {1: 1})
    with FakeTensorMode(shape_env=environment):
        fakes = {
            name: torch.empty([sizes[n] for n in x.shape], dtype=x.dtype, requires_grad=x.requires_grad)
            for name, x in real.items()
        }
        assert [(x.ndim, x.dtype) for x in both_passes(op, fakes)] == expected


def assert_serves_both_forms(function, loss):
    """With few rows these losses save rows × rows matrices, and with many width × width ones."""
    a, b = normal(20, 8, grad=True), normal(20, 8, seed=1)
    for rows in (3, 20):
        mask = torch.arange(20, device=DEVICE) < rows
        values = function(a, b, mask), loss(a[mask], b[mask])
        torch.testing.assert_close(*([x, *torch.autograd.grad(x, a)] for x in values))


@each_statistic
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_rows_that_a_mask_picks_compile_to_one_graph(loss, backend):
    torch.compiler.reset()
    compiled = torch.compile(lambda a, b, mask: loss(a[mask], b[mask]), fullgraph=True, backend=backend)
    assert_serves_both_forms(compiled, loss)


@each_statistic
def test_an_exported_graph_serves_few_rows_and_many(loss):
    class Loss(torch.nn.Module):
        def forward(self, a, b):
            return loss(a, b)

    rows = {0: torch.export.Dim("rows")}
    example = normal(5, 8, grad=True), normal(5, 8)
    graph = torch.export.export(Loss(), example, dynamic_shapes=(rows, rows)).module()
    assert_serves_both_forms(lambda a, b, mask: graph(a[mask], b[mask]), loss)
