"""torch.compile takes every function into one graph, and changes no bit."""

import math

import pytest
import torch

import cupyops.torch as layer
from tests.torch_layer.tensors import DEVICE, FIRST_RECORDS, gradients, normal, options_of, tensors_for


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_every_function_in_one_graph(backend):
    calls = [(getattr(layer, op.name), options_of(op)) for op in FIRST_RECORDS]

    def everything(arguments):
        return [function(**arguments[i], **options) for i, (function, options) in enumerate(calls)]

    outcomes = []
    for function in (torch.compile(everything, fullgraph=True, backend=backend), everything):
        arguments = [tensors_for(op) for op in FIRST_RECORDS]
        results = function(arguments)
        total = sum(x.sum() for x in results if isinstance(x, torch.Tensor) and x.requires_grad)
        leaves = dict(enumerate(x for tensors in arguments for x in tensors.values()))
        outcomes.append([results, arguments, gradients(total, leaves)])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_one_graph_serves_every_batch_size_offset_position_and_temperature():
    def step(x, y, queue, temperature, offset, position):
        x = x * layer.random_mask(x.shape, 0.25, seed=2**64 - 1, offset=offset, device=x.device)
        loss = layer.nt_xent_loss(layer.silu(x), y, temperature=temperature) + layer.byol_loss(x, y)
        return loss, layer.enqueue(queue, y, position)

    def outcome(function, rows):
        x, y, queue = normal(rows, 8, grad=True), normal(rows, 8, seed=1), normal(16, 8, seed=2)
        loss, position = function(x, y, queue, torch.tensor(1 / rows, device=DEVICE), 100 * rows, rows + 1)
        return loss, position, queue, torch.autograd.grad(loss, x)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    outcome(compiled, 3)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (5, 9):
            torch.testing.assert_close(outcome(compiled, rows), outcome(step, rows), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_ema_of_modules_follows_a_schedule_without_recompiling(backend):
    target, online = (torch.nn.Linear(2, 2, device=DEVICE).double() for _ in range(2))
    torch.nn.init.zeros_(target.weight), torch.nn.init.ones_(online.weight)
    update = torch.compile(layer.ema_update, fullgraph=True, backend=backend)
    schedule = [0.99 + step * 1e-4 for step in range(12)]
    for step, momentum in enumerate(schedule):
        with torch.compiler.set_stance("default" if step < 2 else "fail_on_recompile"):
            update(target=target, online=online, momentum=momentum)
    assert target.weight.flatten().tolist() == pytest.approx([1 - math.prod(schedule)] * 4, rel=1e-12)


def test_one_graph_serves_every_length_of_a_token_mask():
    def draw(length):
        return layer.random_token_mask(2, length, 0.75, seed=3, num_prefix=1)

    compiled = torch.compile(draw, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(17)
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (20, 50):
            torch.testing.assert_close(compiled(length), draw(length))


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        *((name, True) for name in ("nt_xent_loss", "nt_xent_loss_backward", "barlow_twins_loss")),  # cuBLAS
        *((name, True) for name in ("random_mask", "random_token_mask", "enqueue", "ema_update")),
        ("gather_rows", True),
        ("silu", False),
        ("byol_loss_backward", False),
    ],
)
def test_what_inductor_leaves_out_of_cuda_graphs(name, left_out):
    assert (torch.Tag.cudagraph_unsafe in getattr(torch.ops.cupyops, name).default.tags) == left_out
