"""torch.compile takes every function into one graph, and changes no bit."""

import math

import pytest
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import cupyops.torch as layer
from tests.selection import INDUCTOR
from tests.torch_layer.tensors import (
    DEVICE,
    FIRST_RECORDS,
    Recorded,
    gradients,
    normal,
    options_of,
    tensors_for,
)


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()


@pytest.mark.extended
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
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


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_ema_of_modules_follows_a_schedule_without_recompiling(backend):
    target, online = (torch.nn.Linear(2, 2, device=DEVICE).double() for _ in range(2))
    torch.nn.init.zeros_(target.weight), torch.nn.init.ones_(online.weight)
    update = torch.compile(layer.ema_update, fullgraph=True, backend=backend)
    schedule = [0.99 + step * 1e-4 for step in range(12)]
    for step, momentum in enumerate(schedule):
        with torch.compiler.set_stance("default" if step < 2 else "fail_on_recompile"):
            update(target=target, online=online, momentum=momentum)
    assert target.weight.flatten().tolist() == pytest.approx([1 - math.prod(schedule)] * 4, rel=1e-12)


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_a_temperature_on_a_schedule_makes_two_graphs(precision, backend):
    def loss(a, b, temperature):
        return layer.nt_xent_loss(a, b, temperature=temperature, precision=precision)

    compiled, a, b = (
        torch.compile(loss, fullgraph=True, backend=backend),
        normal(6, 8, grad=True),
        normal(6, 8, seed=1),
    )
    for step in range(12):
        with torch.compiler.set_stance("default" if step < 2 else "fail_on_recompile"):
            values = [function(a, b, 0.1 + step / 70) for function in (compiled, loss)]
        torch.testing.assert_close(*([x, *torch.autograd.grad(x, a)] for x in values), rtol=0, atol=0)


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
        *((name, True) for name in ("nt_xent_loss", "nt_xent_loss_backward", "barlow_twins_loss")),  # group
        *((name, True) for name in ("random_mask", "random_token_mask", "enqueue", "ema_update")),
        ("gather_rows", True),
        ("silu", False),
        ("koleo_loss_capturable", False),
        ("byol_loss_backward", False),
    ],
)
def test_what_inductor_leaves_out_of_cuda_graphs(name, left_out):
    assert (torch.Tag.cudagraph_unsafe in getattr(torch.ops.cupyops, name).default.tags) == left_out


CONTRASTIVE = {
    "nt_xent": layer.nt_xent_loss,
    "info_nce": lambda a, b, **more: layer.info_nce_loss(a, a, negatives=b, **more),
    "clip": lambda a, b, **more: layer.clip_loss(a, b, 2.0, **more),
    "siglip": lambda a, b, **more: layer.siglip_loss(a, b, 2.0, -1.0, **more),
    "supcon": lambda a, b, **more: layer.supcon_loss(a, torch.arange(len(a), device=DEVICE) // 2, **more),
}


def marked_unsafe(loss, *arguments, dynamic=False, **options):
    """For the loss's operator in the forward graph, and in the backward graph if that has one."""
    marks = []

    def compiler(graph, example):
        own = [
            node.target for node in graph.graph.nodes if getattr(node.target, "namespace", "") == "cupyops"
        ]
        marks.extend(torch.Tag.cudagraph_unsafe in each.tags for each in own if "loss" in each.name())
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=compiler)
    torch.compile(loss, fullgraph=True, dynamic=dynamic, backend=backend)(*arguments, **options).backward()
    return marks


@pytest.mark.extended
@pytest.mark.parametrize("name", CONTRASTIVE)
def test_a_fused_loss_may_be_captured(name):
    a, b = normal(8, 128, grad=True), normal(8, 128, seed=1)
    assert marked_unsafe(CONTRASTIVE[name], a, b, precision="high") == [False]


def test_both_passes_of_a_fused_loss_of_each_row_may_be_captured():
    def loss(a):
        return layer.nt_xent_loss(a, -a, precision="high", reduction="none").sum()

    assert marked_unsafe(loss, normal(8, 128, grad=True)) == [False, False]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loss_on_cublas_may_be_captured(dynamic):
    a, b = normal(8, 257, grad=True), normal(8, 257, seed=1)
    assert marked_unsafe(CONTRASTIVE["info_nce"], a, b, dynamic=dynamic) == [False]


def test_a_loss_with_a_group_stays_out_of_cuda_graphs(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        a = normal(8, 128, dtype=torch.bfloat16, grad=True)
        with Recorded() as recorded:
            layer.nt_xent_loss(a, a, group=dist.group.WORLD).backward()
            layer.vicreg_loss(a, a, group=dist.group.WORLD).backward()
    finally:
        dist.destroy_process_group()
    assert {operator.name().removeprefix("cupyops::") for operator, _ in recorded.calls} == {
        *("nt_xent_loss_over_ranks", "nt_xent_loss_over_ranks_backward"),
        *("gather_and_count", "vicreg_loss", "vicreg_loss_backward"),
    }
    assert all(torch.Tag.cudagraph_unsafe in operator.tags for operator, _ in recorded.calls)
