"""Chooses what the tests and benchmarks run on: a GPU if there is one, else the simulator."""

import os

import pytest

import cupysim

# The workers of pytest-xdist already fill the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
pytest.register_assert_rewrite("tests.support", "tests.accuracy", "tests.table")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if there is no GPU")
    parser.addoption("--simulator", action="store_true", help="run on cupysim even if there is a GPU")


def pytest_configure(config):
    if config.option.simulator or not cupysim.gpu_available():
        if config.option.require_gpu:
            raise pytest.UsageError("--require-gpu: no GPU is in use")
        cupysim.install(devices=2)


def pytest_report_header():
    import cupy

    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    return f"device: {name}, {'no' if cupysim.installed() else 'a'} GPU, CuPy {cupy.__version__}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and cupysim.installed():
        pytest.skip("only hardware can show this")
    if item.get_closest_marker("sim") and not cupysim.installed():
        pytest.skip("needs the simulator: run with --simulator")
