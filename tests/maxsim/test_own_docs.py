"""maxsim where each query has its own documents."""

import cupy
import numpy as np
import pytest
import torch

import cupyops as ops
import cupyops.torch as layer
import cupysim
from tests import accuracy
from tests.graphs import captured, no_collection
from tests.maxsim.cases import bits, each_way, make, on, run, verify
from tests.maxsim.test_torch import both_passes
from tests.selection import INDUCTOR
from tests.support import LAYOUTS, bfloat16, float32, host

pytestmark = pytest.mark.each_mainloop

both_paths = pytest.mark.parametrize(("path", "dtype"), [("tiles", bfloat16), ("blocks", float32)], ids=str)


@each_way
def test_queries_that_share_a_thread_block_or_span_several(path, dtype, precision):
    with on(path):
        for queries, query_tokens, docs, tokens in [(7, 43, 3, 50), (70, 1, 2, 64), (2, 150, 1, 115)]:
            inputs = make((queries, query_tokens), (queries, docs, tokens), 128, dtype, masked=docs > 1)
            verify(inputs, precision=precision)


@both_paths
def test_short_documents_and_a_width_that_is_padded(path, dtype):
    with on(path):
        verify(make((5, 9), (5, 7, 3), 61, dtype))


@both_paths
@pytest.mark.parametrize("chunk_bytes", [1, 600], ids=["one query", "two queries"])
def test_a_loop_over_chunks(path, dtype, chunk_bytes):
    with on(path, maxsim_chunk_bytes=chunk_bytes):
        verify(make((70, 20), (70, 3, 5), 64, dtype))


def test_the_gradient_of_a_query_with_many_documents_is_summed_in_splits():
    with on("tiles", maxsim_docs_per_thread=1):
        verify(make((2, 3), (2, 131, 4), 64, bfloat16))


@both_paths
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(path, dtype, layout):
    with on(path):
        verify(make((3, 5), (3, 4, 9), 64, dtype), layout)


@both_paths
def test_documents_that_all_queries_share_give_the_plain_scores(path, dtype):
    arrays = {name: cupy.asarray(x) for name, x in make((3, 5), (4, 9), 64, dtype).items()}
    shared = {
        name: cupy.broadcast_to(arrays[name], (3, *arrays[name].shape)) for name in ("docs", "doc_mask")
    }
    with on(path):
        accuracy.close(host(ops.maxsim(**arrays | shared)), host(ops.maxsim(**arrays)))


@both_paths
def test_a_nan_stays_with_its_query_and_padding_is_never_seen(path, dtype):
    inputs = make((4, 6), (4, 3, 50), 128, dtype)
    inputs["doc_mask"][0, 1] = False
    inputs["docs"][~inputs["doc_mask"]] = np.nan
    inputs["docs"][2, 0] = np.nan
    with on(path):
        scores, *_ = verify(inputs)
    assert np.argwhere(np.isnan(scores)).tolist() == [[2, 0]]
    assert scores[0, 1] == 0


@pytest.mark.sim
@both_paths
def test_block_order_changes_no_bit(path, dtype):
    inputs = make((7, 43), (7, 3, 50), 128, dtype)
    with on(path):
        expected = bits(run(inputs))
        with cupysim.block_order("reverse"):
            assert bits(run(inputs)) == expected


@pytest.mark.parametrize("empty", range(5))
def test_an_empty_axis_gives_zeros(empty):
    a, s, k, t, width = (0 if axis == empty else 2 + axis for axis in range(5))
    results = run(make((a, s), (a, k, t), width, float32))
    assert [x.shape for x in results] == [(a, k), (a, s, width), (a, k, t, width)]
    assert not any(x.any() for x in results)


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_tensors_give_the_bits_of_arrays_eagerly_and_in_one_graph(backend):
    torch.compiler.reset()
    compiled = torch.compile(layer.maxsim, fullgraph=True, dynamic=True, backend=backend)
    for step, (queries, docs) in enumerate([((3, 5), (3, 4, 9)), ((6, 2), (6, 7, 30))]):
        inputs = make(queries, docs, 64, float32)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert both_passes(compiled, inputs) == both_passes(layer.maxsim, inputs) == bits(run(inputs))


@both_paths
def test_a_cuda_graph_gives_the_bits_of_a_direct_call(path, dtype):
    inputs = make((3, 5), (3, 4, 9), 64, dtype)
    arrays = {name: cupy.asarray(np.zeros_like(x)) for name, x in inputs.items()}
    with on(path), no_collection(), cupy.cuda.Stream() as stream:
        expected = bits(run(inputs))
        graph, (scores, gradients) = captured(stream, lambda: ops.value_and_grad(ops.maxsim)(**arrays))
        for name, x in inputs.items():
            arrays[name].set(x)
        graph.launch()
        assert bits(map(host, (scores, *gradients))) == expected
