"""What the searches do on tensors, beyond the tests of every function of cupyops.torch."""

import pytest
import torch

import cupyops.torch as layer
import cupysim
from tests.torch_layer.tensors import DEVICE, normal

CALLS = {
    "topk_similarity": lambda z, **more: layer.topk_similarity(z, z, **more),
    "positive_rank": lambda z, **more: layer.positive_rank(z, z, **more),
    "batch_hard_triplet_loss": lambda z, **more: layer.batch_hard_triplet_loss(
        z, torch.arange(len(z), device=DEVICE) // 4, **more
    ),
    "koleo_loss": layer.koleo_loss,
    "kmeans": lambda z, **more: layer.kmeans(z, 2, iterations=1, **more),
}


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_a_search_takes_rows_that_require_grad_and_gives_no_gradient():
    z = normal(9, 24, grad=True)
    scores, indices = layer.topk_similarity(z, z, 3)
    assert not scores.requires_grad and indices[:, 0].tolist() == list(range(9))
    assert not layer.positive_rank(z, z).any()


@pytest.mark.extended
def test_one_graph_mines_and_trains_at_every_size_and_k():
    def step(query, corpus, k):
        ids = torch.arange(len(corpus), device=DEVICE)
        own = ids[: len(query)]
        scores, hard = layer.topk_similarity(query, corpus, k, query_ids=own, corpus_ids=ids, match="other")
        rows = torch.cat([query, corpus[hard.flatten()]])
        loss = layer.batch_hard_triplet_loss(rows, torch.cat([own, hard.flatten()])) + layer.koleo_loss(query)
        return loss, scores, hard, layer.positive_rank(query, corpus)

    def outcome(function, queries, k):
        query = normal(queries, 24, grad=True)
        results = function(query, normal(3 * queries + 1, 24, seed=1), k)
        return *results, *torch.autograd.grad(results[0], query)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    outcome(compiled, 5, 3)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(outcome(compiled, 7, 4), outcome(step, 7, 4))


@pytest.mark.extended
def test_one_graph_takes_every_filter_and_clusters():
    def step(query, corpus, floor):
        _, labels = layer.kmeans(corpus, 3, iterations=2, seed=5)
        own = torch.arange(len(query), device=DEVICE)[:, None]
        ceilings = 0.95 * torch.cosine_similarity(query, corpus[: len(query)])
        filters = {"exclude": own, "corpus_mask": labels > 0, "min_score": floor, "max_score": ceilings}
        mined = layer.topk_similarity(query, corpus, 4, **filters)
        bits = (corpus > 0).to(torch.uint8)
        _, near = layer.topk_similarity(bits[: len(query)], bits, 6, metric="hamming")
        rescored = layer.topk_similarity(query, (40 * corpus).to(torch.int8), 2, candidates=near)
        return labels, *mined, *rescored, layer.positive_rank(query, corpus, targets=near, ties="index")

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(normal(5, 24, grad=True), normal(31, 24, seed=1), -0.5)
    arguments = normal(7, 24, grad=True), normal(40, 24, seed=1), -0.5
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(*arguments), step(*arguments))


@pytest.mark.sim
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("autocast", [False, True])
def test_auto_takes_tensor_cores_under_autocast(name, autocast):
    z = normal(20, 72)  # up to 16 queries are streamed, and never rounded
    with torch.autocast(DEVICE, torch.bfloat16, autocast), cupysim.trace(execute=False) as trace:
        CALLS[name](z, precision="auto")
    assert any("Resident" in launch.name for launch in trace.launches) == autocast


@pytest.mark.sim
@pytest.mark.parametrize("name", ["batch_hard_triplet_loss", "koleo_loss"])
def test_the_backward_pass_does_not_search_again(name):
    loss = CALLS[name](normal(16, 24, grad=True))
    with cupysim.trace() as trace:
        loss.backward()
    assert trace.launches and not any(launch.flops for launch in trace.launches)


@pytest.mark.sim
@pytest.mark.parametrize("name", ["topk_similarity", "positive_rank"])
def test_tensors_take_one_gemm_and_the_memory_of_arrays(name):
    query, corpus = (torch.empty(rows, 128, device=DEVICE) for rows in (4096, 10**6))
    with torch.profiler.profile(profile_memory=True) as profile, cupysim.trace(execute=False) as trace:
        getattr(layer, name)(query, corpus)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 0 < allocated < 512 << 20
    assert sum(launch.flops for launch in trace.launches) == 2 * 4096 * 10**6 * 128


def test_a_bad_k_is_named_in_eager_mode_and_compiled():
    z = normal(4, 8)
    torch.compiler.reset()
    for function in (layer.topk_similarity, torch.compile(layer.topk_similarity, backend="aot_eager")):
        with pytest.raises(ValueError, match=r"^topk_similarity: k must be in \[1, 1024\], got 0"):
            function(z, z, 0)
