"""Options and fixtures. CuPy is imported late, once the root's conftest.py has chosen the device."""

import json
import statistics
from pathlib import Path

import pytest

import cupysim


def pytest_addoption(parser):
    parser.addoption("--tiny", action="store_true", help="tiny sizes on a GPU too, as on the simulator")
    parser.addoption("--record", type=Path, metavar="FILE", help="add a line of JSON after each benchmark")


def pytest_configure(config):
    config.addinivalue_line("markers", "ours: a benchmark of cupyops itself, not of a peer")
    config.addinivalue_line("markers", "headline: a cell of the table that `make bench` prints")


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed")
    if lines := [text for report in reports for key, text in report.user_properties if key == "host_ratio"]:
        terminalreporter.section("host time of a loss and its backward()")
        for line in lines:
            terminalreporter.line(line)


@pytest.fixture(scope="session")
def tiny(pytestconfig):
    """Whether sizes are tiny. If so, the tuned kernels still run, and no memory pool hides an overrun."""
    import cupy

    from tests.support import tuned_paths

    if not (pytestconfig.option.tiny or cupysim.installed()):
        yield False
        return
    with tuned_paths(), cupy.cuda.using_allocator(None):
        yield True


@pytest.fixture(scope="session")
def meter(tiny):
    from bench.measure import Meter

    return Meter(tiny)


@pytest.fixture(scope="session")
def machine():
    import cupy
    import torch

    import cupyops

    return {
        "device": cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(),
        "simulated": cupysim.installed(),
        "versions": {
            "CUDA driver": cupy.cuda.runtime.driverGetVersion(),
            **{module.__name__: str(module.__version__) for module in (cupy, torch, cupyops)},
        },
    }


@pytest.fixture
def case(benchmark, machine, tiny, pytestconfig):
    """Names the benchmark, and records it as soon as it ends, so an interrupted run keeps its results."""
    import cupy
    import torch

    peer_seconds = {}

    def name(workload, contender, targets=(), **fields):
        """Returns a dict for the rounds of any peer that is timed in the same benchmark."""
        benchmark.group = workload
        benchmark.extra_info.update(machine, tiny=tiny, contender=contender, targets=targets, **fields)
        return peer_seconds

    yield name
    if pytestconfig.option.record and benchmark.stats and not benchmark.has_error:
        stats = benchmark.stats.stats
        line = {"work": benchmark.group, "seconds": stats.median, "quartiles": [stats.q1, stats.q3]}
        with pytestconfig.option.record.open("a") as file:
            print(json.dumps(line | benchmark.extra_info), file=file)
            for peer, seconds in peer_seconds.items():
                low, median, high = statistics.quantiles(seconds)
                times = {"contender": peer, "seconds": median, "quartiles": [low, high]}
                print(json.dumps(line | benchmark.extra_info | times), file=file)
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()
