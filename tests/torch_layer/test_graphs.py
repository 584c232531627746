"""What torch's CUDA graphs need of the layer, as far as the simulator shows it."""

from contextlib import contextmanager
from unittest import mock

import cupy
import pytest
import torch

from tests.graphs import captured, is_loss_or_search, no_collection
from tests.torch_layer.tensors import both_passes, each_record, operator_calls, tensors_for


@each_record(is_loss_or_search)
def test_no_operator_of_a_call_without_a_group_is_left_out_of_graphs(op):
    operators = [operator for operator, _ in operator_calls(op).calls]
    assert operators and not [each for each in operators if torch.Tag.cudagraph_unsafe in each.tags]


@contextmanager
def graphs_pool():
    """Keeps what torch allocates, as its pool does for a graph."""
    kept = []

    def keeping(allocate):
        return lambda *arguments, **options: kept.append(x := allocate(*arguments, **options)) or x

    names = "empty", "empty_strided", "ones_like", "clone"
    with mock.patch.multiple(torch, **{name: keeping(getattr(torch, name)) for name in names}):
        yield


@pytest.mark.sim
@each_record(is_loss_or_search)
def test_both_passes_replay_from_a_strict_capture_in_torchs_memory(op):
    """torch's mode refuses every cudaMalloc. Its own copies run at once here, so the inputs stay the same."""
    tensors, stream = tensors_for(op), torch.cuda.Stream()
    expected = both_passes(op, tensors)
    with graphs_pool(), no_collection():
        with torch.cuda.stream(stream):
            mode = cupy.cuda.runtime.streamCaptureModeGlobal
            graph, results = captured(stream.inner, lambda: both_passes(op, tensors), mode)
        for x in results:
            x.fill_(-7)
        graph.launch()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
