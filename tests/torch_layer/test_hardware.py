"""What only a GPU can show: work that is really asynchronous, torch's caching allocator, and CUDA graphs."""

from unittest import mock

import cupy
import pytest
import torch

import cupyops.torch as layer
import cupysim
from cupyops._runtime.plan import Plan
from tests.graphs import is_loss_or_search
from tests.process import python
from tests.table.contrastive import FORMULAS
from tests.torch_layer.tensors import (
    both_passes,
    call,
    each_record,
    gradients,
    is_differentiable,
    normal,
    tensors_for,
)

SLOW_CYCLES = 400_000_000  # about a fifth of a second
# The functions that call cuBLAS in float32, and that precision="high" fuses at the tests' width.
FUSED_IF_HIGH = {
    *(loss.__name__ for loss in FORMULAS),
    *("maxsim", "splade_pool", "topk_similarity", "positive_rank", "kmeans"),
    *("batch_hard_triplet_loss", "koleo_loss"),
}


def blank(op):
    return {name: torch.zeros_like(x, requires_grad=x.requires_grad) for name, x in tensors_for(op).items()}


@torch.no_grad()
def fill(tensors, values):
    for name, x in tensors.items():
        x.copy_(values[name])


@pytest.mark.gpu
@each_record(lambda op: not op.waits)
def test_a_side_stream_behind_slow_work(op):
    """The inputs are zero until the slow work ends, so a launch on any other stream reads zeros."""
    expected, values, stream = both_passes(op, tensors_for(op)), tensors_for(op), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        both_passes(op, tensors_for(op))  # what is done once for a stream, such as a cudaMalloc, may wait
        tensors = blank(op)
        fill(blank(op), values)
        torch.cuda._sleep(SLOW_CYCLES)
        fill(tensors, values)
        results = both_passes(op, tensors)
        assert not stream.query(), "the host waited"
    stream.synchronize()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.sim
@each_record(lambda op: op.name in FUSED_IF_HIGH)
def test_the_graphs_below_cover_both_paths(op):
    def calls_cublas(**options):
        with cupysim.trace(execute=False) as trace:
            both_passes(op, tensors_for(op), **options)
        return any(launch.name == "cublas_gemm" for launch in trace.launches)

    assert calls_cublas() and not calls_cublas(precision="high")


def assert_replays(op, **options):
    expected = both_passes(op, tensors_for(op), **options)  # compiles, too
    tensors, graph = blank(op), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both_passes(op, tensors, **options)
    fill(tensors, tensors_for(op))
    torch.cuda.empty_cache()  # which must take nothing from the graph
    cupy.get_default_memory_pool().free_all_blocks()
    graph.replay()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.gpu
@each_record(lambda op: not op.waits)
def test_a_cuda_graph_replays_both_passes_on_new_values(op):
    assert_replays(op)


@pytest.mark.gpu
@each_record(lambda op: op.name in FUSED_IF_HIGH)
def test_a_cuda_graph_replays_the_fused_path(op):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs sm_80")
    assert_replays(op, precision="high")


@pytest.mark.gpu
@each_record(is_loss_or_search)
def test_inductor_replays_the_whole_call(op):
    """Once both graphs are recorded, no plan runs on the host."""

    def step(function):
        torch.compiler.cudagraph_mark_step_begin()
        tensors = tensors_for(op)
        results = function(tensors)
        return [*results, *(gradients(results[0], tensors) if is_differentiable(op) else ())]

    torch.compiler.reset()
    compiled = torch.compile(lambda tensors: call(op, tensors), fullgraph=True, mode="reduce-overhead")
    expected = both_passes(op, tensors_for(op))
    for _ in range(3):  # to warm up, and to record
        torch.testing.assert_close(step(compiled), expected)
    with mock.patch.object(Plan, "run", side_effect=AssertionError("a pass ran outside the graph")):
        torch.testing.assert_close(step(compiled), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_inductors_cuda_graphs_take_new_values(precision):
    def loss(a, b):
        return layer.nt_xent_loss(layer.silu(a), b, precision=precision) + layer.byol_loss(a, b)

    compiled = torch.compile(loss, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):  # to warm up, to record, and twice to replay
        a, b = normal(64, 32, seed=seed, grad=True), normal(64, 32, seed=9)
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(*(torch.autograd.grad(f(a, b), a) for f in (compiled, loss)))


@pytest.mark.gpu
def test_memory_is_torchs_and_linear_in_the_rows():
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    z1, z2 = (normal(16384, 128, seed=seed, grad=True) for seed in range(2))
    cupys, torchs = pool.total_bytes(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    layer.nt_xent_loss(z1, z2).backward()
    assert pool.total_bytes() <= cupys
    assert 2 * z1.nbytes < torch.cuda.max_memory_allocated() - torchs <= (256 << 20) + 2 * 20 * z1.numel()


@pytest.mark.gpu
@each_record()
def test_tensors_on_a_second_gpu(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    results = both_passes(op, tensors_for(op, index=1), **({} if op.arrays else {"device": 1}))
    assert ({x.get_device() for x in results}, torch.cuda.current_device()) == ({1}, 0)
    torch.testing.assert_close(results, both_passes(op, tensors_for(op)), check_device=False)


FIRST_CALLS_ON_THE_SECOND_GPU = """
import torch, cupyops.torch as layer
x = torch.ones(8, 16, device="cuda:1")
layer.nt_xent_loss(layer.silu(x), x)
print([torch._C._cuda_hasPrimaryContext(index) for index in range(2)])
"""


@pytest.mark.gpu
def test_first_calls_on_a_second_gpu_start_no_context_on_the_first():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert python("-c", FIRST_CALLS_ON_THE_SECOND_GPU).stdout == "[False, True]\n"
