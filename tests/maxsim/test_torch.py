"""maxsim on tensors, beyond what tests/torch_layer asks of every op."""

import pytest
import torch

import cupyops.torch as layer
import cupysim
from tests.maxsim.cases import make, run
from tests.selection import INDUCTOR
from tests.support import bfloat16, float32
from tests.torch_layer.tensors import DEVICE, array, tensor


def both_passes(function, inputs, **options):
    tensors = {name: tensor(x).requires_grad_(name in ("query", "docs")) for name, x in inputs.items()}
    scores = function(**tensors, **options)
    scores.sum().backward()
    return [array(x).tobytes() for x in (scores, tensors["query"].grad, tensors["docs"].grad)]


@pytest.mark.parametrize(("dtype", "precision"), [(bfloat16, "highest"), (float32, "high")], ids=str)
def test_tensors_under_autocast_give_the_bits_of_arrays(dtype, precision):
    inputs = make((3, 43), (5, 64), 128, dtype)
    function = torch.autocast(DEVICE, torch.bfloat16)(layer.maxsim)
    expected = [x.tobytes() for x in run(inputs, precision=precision)]
    assert both_passes(function, inputs, precision="auto") == expected


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_one_graph_serves_every_batch_and_length(backend):
    torch.compiler.reset()
    compiled = torch.compile(layer.maxsim, fullgraph=True, dynamic=True, backend=backend)
    for step, (queries, docs) in enumerate([((3, 5), (4, 9)), ((6, 2), (7, 30))]):
        inputs = make(queries, docs, 64, float32)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert both_passes(compiled, inputs) == both_passes(layer.maxsim, inputs)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_recomputes_the_winners_that_it_did_not_save():
    inputs = make((3, 5), (4, 9), 64, float32, masked=False)

    def mapped(query, docs):
        return torch.vmap(layer.maxsim)(query[None], docs[None])[0]

    assert both_passes(mapped, inputs) == both_passes(layer.maxsim, inputs)


@pytest.mark.sim
@pytest.mark.parametrize("docs", [512, 5120])
def test_autograd_keeps_the_winners_alone_and_multiplies_nothing_again(docs):
    query = torch.empty(256, 32, 128, dtype=torch.bfloat16, requires_grad=True)
    tokens = torch.empty(docs, 180, 128, dtype=torch.bfloat16)
    with cupysim.trace(execute=False):
        scores = layer.maxsim(query, tokens)
    *inputs, winners = scores.grad_fn.saved_tensors
    assert [x.data_ptr() for x in inputs] == [query.data_ptr(), tokens.data_ptr()]
    assert (winners.shape, winners.dtype) == ((docs, 256, 32), torch.int32)
    with cupysim.trace(execute=False) as trace:
        scores.backward(torch.empty_like(scores))
    first, *others = (launch.name for launch in trace.launches)
    assert "maxsim_query_gradient" in first and all("reduce" in name for name in others)
