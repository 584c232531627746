"""Gradients that the forward pass makes, and the queue that may be written between the passes."""

from contextlib import nullcontext

import pytest
import torch

import cupyops.torch as layer
import cupysim
from cupyops._runtime import tuning
from tests import accuracy
from tests.selection import INDUCTOR
from tests.table import pair_formulas
from tests.torch_layer.tensors import DEVICE, array, normal


def compiled(function, backend):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend) if backend else function


def flops(trace):
    return sum(launch.flops for launch in trace.launches)


@pytest.mark.extended
@pytest.mark.sim
@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(
    ("loss", "rows"),
    [
        (layer.info_nce_loss, 32768),
        (lambda a, b: layer.siglip_loss(a, b, 10.0, -10.0), 16384),
        (lambda a, b: layer.clip_loss(a, b, 10.0), 4096),
    ],
    ids=["info_nce", "siglip", "clip"],
)
def test_wide_rows_take_three_gemms_and_one_without_gradients(loss, rows, backend):
    a, b = (torch.empty(rows, 384, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    loss, gemm = compiled(loss, backend), 2 * rows * rows * 384
    with tuning.override(mainloop="cublas"):  # tests/engine counts the fused kernels' products
        with cupysim.trace(execute=False) as both:
            loss(a, b).backward()
        with cupysim.trace(execute=False) as alone, torch.no_grad():
            loss(a, b)
    assert (flops(both), flops(alone)) == (3 * gemm, gemm)


@pytest.mark.sim
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_the_backward_pass_keeps_only_the_gradients_and_makes_one_launch(precision):
    a, b, saved = normal(40, 16, grad=True), normal(40, 16, seed=1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        loss = layer.info_nce_loss(a, b, precision=precision)
    with cupysim.trace() as trace:
        loss.backward()
    assert len(trace.launches) == 1 and len(saved) == 1 and torch.equal(saved[0], a.grad)


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.bfloat16, torch.float16, torch.float64, torch.float32),
        (torch.float64, torch.float32, torch.bfloat16, torch.float16),
    ],
    ids=["float32", "float64"],
)
@pytest.mark.parametrize("unpack", [lambda x: x, lambda x: x.t().contiguous().t()], ids=["dense", "columns"])
def test_the_one_launch_gives_the_bits_of_torchs_ops(unpack, dtypes):
    """Four gradients, of several blocks, of a ragged size and of one element."""
    shapes, kept = [(7, 301), (7, 301), (3, 301), (1,)], []
    query, key, negatives, temperature = leaves = [
        normal(*shape, seed=seed, dtype=dtype).abs().requires_grad_()
        for seed, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
    ]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, unpack):
        loss = layer.info_nce_loss(query, key, negatives=negatives, temperature=temperature)
    factor = torch.full_like(loss, -1234.567)
    for x, leaf, unscaled in zip(torch.autograd.grad(loss, leaves, factor), leaves, kept, strict=True):
        assert x.dtype == leaf.dtype and x.any() and torch.equal(x, (unscaled * factor).to(leaf.dtype))


@pytest.mark.sim
def test_large_class_weights_get_no_float32_gradient():
    z, weight = (
        normal(8, 300, dtype=torch.bfloat16, grad=True),
        torch.empty(2**25 // 300 + 1, 300, dtype=torch.bfloat16, requires_grad=True),
    )
    saved = []
    with (
        cupysim.trace(execute=False),
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
    ):
        layer.margin_softmax_loss(z, weight, torch.arange(8))
    assert [x.shape for x in saved if x.dtype == torch.float32] == [(8, 9)]


def test_strips_of_float16_follow_a_scale_that_must_shrink():
    """The first rows are trained and the last are not, so their dlogits differ by many orders."""
    key, noise = normal(120, 264, seed=1), normal(120, 264, seed=2)
    query = torch.cat([(key + 0.1 * noise)[:80], noise[80:]])
    leaves = [(x / 64).half().requires_grad_() for x in (query, key)]
    exact = [x.detach().cpu().double().requires_grad_() for x in leaves]
    with tuning.override(pairs_block_bytes=40 * 120 * 4):
        got = torch.autograd.grad(256 * layer.info_nce_loss(*leaves, temperature=0.1), leaves)
    expected = torch.autograd.grad(256 * pair_formulas.info_nce(*exact, temperature=0.1), exact)
    for x, reference in zip(got, expected, strict=True):
        accuracy.close(array(x), array(reference), accuracy.PAIRS)


@pytest.mark.parametrize("backend", [None, "aot_eager", INDUCTOR])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("cloned", [False, True])
def test_a_queue_may_be_written_before_the_backward_pass(cloned, precision, reduction, backend):
    def step(query, key, queue, ids, queued_ids, write):
        options = {"in_batch_negatives": False, "reduction": reduction, "precision": precision}
        negatives = queue.clone() if cloned else queue
        loss = layer.info_nce_loss(
            query, key, negatives=negatives, key_ids=ids, negative_ids=queued_ids, **options
        )
        if write:
            layer.enqueue(queue, key, 0)
            queued_ids[:8] = ids
        return loss.sum()

    def gradient(function, write):
        query, ids = normal(8, 12, grad=True), torch.arange(24, device=DEVICE)
        arguments = normal(8, 12, seed=1), normal(16, 12, seed=2), ids[:8].clone(), ids[8:].clone()
        return torch.autograd.grad(function(query, *arguments, write), query)[0]

    assert torch.equal(gradient(compiled(step, backend), True), gradient(step, False))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("blocks", [nullcontext, lambda: tuning.override(pairs_block_bytes=6400)])
def test_each_gradient_takes_the_incoming_factor_and_its_inputs_type(blocks, backend):
    a, b = normal(70, 16, dtype=torch.bfloat16, grad=True), normal(70, 16, seed=1, grad=True)
    scale, bias = (torch.tensor(x, device=DEVICE, requires_grad=True) for x in ([3.0], -2.0))
    leaves = a, b, scale, bias
    exact = [x.detach().cpu().double().requires_grad_() for x in leaves]
    with blocks():
        got = torch.autograd.grad(-2.5 * compiled(layer.siglip_loss, backend)(*leaves), leaves)
    expected = torch.autograd.grad(-2.5 * pair_formulas.siglip(*exact), exact)
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in leaves]
    for x, reference in zip(got, expected, strict=True):
        accuracy.close(array(x), array(reference), accuracy.PAIRS, held_to="float32")
