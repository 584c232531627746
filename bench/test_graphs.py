"""A loss and its backward() of 256 rows replayed as a CUDA graph, beside the eager code replayed likewise."""

import json
from dataclasses import replace

import pytest
import torch

import cupysim
from bench import contenders
from bench.measure import manual_clock
from bench.names import EAGER, OURS_TORCH, PLANNED
from bench.workloads import autocast_step, faster

LARGEST_ERROR = 0.02  # as in test_speed.py
WIDTHS = {"nt_xent": 128, "clip": 512, "info_nce": 768, "triplet": 256}
STEPS = [
    replace(autocast_step(loss, (256, width), faster(2, EAGER)), name=f"graph-{loss}-256")
    for loss, width in WIDTHS.items()
]


@pytest.fixture(scope="module", autouse=True)
def record_the_targets(pytestconfig):
    """So the report also lists those whose benchmarks never ran."""
    if record := pytestconfig.option.record:
        with record.open("a") as file:
            print(json.dumps({PLANNED: {step.name: step.targets for step in STEPS}}), file=file)


def as_graph(step):
    """What replays the step, and the tensors that it writes. The simulator cannot capture torch's own ops."""
    if cupysim.installed():
        return step, step()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = step()
    graph.replay()
    return graph.replay, results


@pytest.mark.benchmark(timer=manual_clock)
@pytest.mark.parametrize("contender", [pytest.param(OURS_TORCH, marks=pytest.mark.ours), EAGER])
@pytest.mark.parametrize("workload", STEPS, ids=lambda workload: workload.name)
def test_replay(benchmark, case, meter, tiny, workload, contender):
    size = tuple(map(min, workload.size, workload.tiny)) if tiny else workload.size
    tensors = contenders.inputs(workload, "float32", size)
    expected = contenders.expected(workload, tensors)
    replay, results = as_graph(contenders.training_step(workload, contender, tensors))
    error = contenders.largest_error(results, expected)
    assert error <= LARGEST_ERROR or contender == EAGER  # which adds in 16 bits
    case(workload.name, contender, workload.targets, subject=OURS_TORCH, error=error)
    meter.run_by_wall_clock(benchmark, replay)
