"""precision= on tensors: what decides "auto", and that both passes and both routes agree."""

from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode

import cupyops
import cupyops.torch as layer
from tests.support import device, host
from tests.torch_layer.tensors import (
    DEVICE,
    Recorded,
    array,
    both_passes,
    each_record,
    normal,
    tensors_for,
    tf32,
)

each_with_precision = each_record(lambda op: "precision" in (op.function.__kwdefaults__ or ()))
# Their rounded products only choose rows, so no bit need show the precision. tests/search has their test.
SEARCHES = ("topk_similarity", "positive_rank", "kmeans", "batch_hard_triplet_loss", "koleo_loss")


def autocast():
    return torch.autocast(DEVICE, torch.bfloat16)


def same(first, second):
    return all(map(torch.equal, first, second))


@each_with_precision
def test_auto_is_high_under_autocast_or_tf32_and_highest_never_is(op):
    def run(precision, context):
        with context:
            return both_passes(op, tensors_for(op), precision=precision)

    exact, rough = run("highest", nullcontext()), run("high", nullcontext())
    assert same(run("auto", nullcontext()), exact) and (op.name in SEARCHES or not same(exact, rough))
    for context in (autocast, lambda: tf32("old"), lambda: tf32("new")):
        assert same(run("auto", context()), rough) and same(run("highest", context()), exact)


@pytest.mark.parametrize("route", [nullcontext, Recorded])
@pytest.mark.parametrize("loss", [layer.nt_xent_loss, layer.barlow_twins_loss])
def test_the_forward_pass_decides_for_both(loss, route):
    a, b = normal(37, 24, grad=True), normal(37, 24, seed=1)
    for forward, backward, meant in ((autocast, nullcontext, "high"), (nullcontext, autocast, "highest")):
        with route(), forward():
            value = loss(a, b, precision="auto")
        with route(), backward():
            got = torch.autograd.grad(value, a)
        assert same(got, torch.autograd.grad(loss(a, b, precision=meant), a))


def test_a_compiled_function_follows_autocast_and_tf32():
    torch.compiler.reset()
    compiled = torch.compile(layer.nt_xent_loss, fullgraph=True, backend="aot_eager")
    a, b = normal(37, 24, grad=True), normal(37, 24, seed=1)
    for context, meant in [(nullcontext(), "highest"), (autocast(), "high"), (tf32("new"), "high")]:
        with context:
            value = compiled(a, b, precision="auto")
        expected = layer.nt_xent_loss(a, b, precision=meant)
        assert same(*([x, *torch.autograd.grad(x, a)] for x in (value, expected)))


@pytest.mark.parametrize(("kind", "meant"), [("cuda", "high"), ("cpu", "highest")])
def test_only_cuda_autocast_counts_for_cuda_tensors(kind, meant):
    torch.set_autocast_enabled(kind, True)  # torch.autocast("cuda") turns itself off without a GPU
    try:
        with FakeTensorMode(), Recorded() as recorded:
            z = torch.empty(8, 512, device="cuda")
            layer.clip_loss(z, z, 2.0, precision="auto")
    finally:
        torch.set_autocast_enabled(kind, False)
    ((_, arguments),) = recorded.calls
    assert ("high" in arguments) == (meant == "high")


def test_tensors_get_the_bits_of_arrays():
    a, b = normal(37, 24, grad=True), normal(37, 24, seed=1)
    value = layer.nt_xent_loss(a, b, precision="high")
    both = cupyops.value_and_grad(cupyops.nt_xent_loss, "z1")
    expected, (gradient,) = both(device(array(a)), device(array(b)), precision="high")
    assert array(value) == host(expected)
    assert (array(torch.autograd.grad(value, a)[0]) == host(gradient)).all()


@each_with_precision
@pytest.mark.parametrize("route", [nullcontext, Recorded])
def test_a_bad_value_is_told_the_three(op, route):
    with (
        route(),
        pytest.raises(ValueError, match=f"^{op.name}: precision must be one of 'highest', 'high', 'auto'"),
    ):
        both_passes(op, tensors_for(op), precision="medium")
