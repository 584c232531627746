"""Chooses what the tests and benchmarks run on: a GPU if there is one, else the simulator."""

import atexit
import gc
import os
import random
import re
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest

import cupysim

# The workers of pytest-xdist already fill the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# At its default, the garbage collector takes a third of the time to import torch or to translate PTX.
gc.set_threshold(100_000)
pytest.register_assert_rewrite(
    "tests.support", "tests.accuracy", "tests.table", "tests.toolchain", "tests.peers"
)
collect_ignore = ["tests/peers"]  # unless it is named: `make test-peers` has the packages that it needs


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if there is no GPU")
    parser.addoption("--simulator", action="store_true", help="run on cupysim even if there is a GPU")
    parser.addoption("--share", type=float, help="keep the essential cases, and this share of the others")
    parser.addoption("--seed", default="", help="the text that draws that share, such as a commit's hash")
    parser.addoption("--profile", help="the card's profile to use; by default an empty one")


def pytest_configure(config):
    # Never the user's own. Child processes inherit this.
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    os.environ["CUPYOPS_PROFILE"] = config.option.profile or str(Path(folder.name) / "profile.json")
    if config.option.simulator or not cupysim.gpu_available():
        if config.option.require_gpu:
            raise pytest.UsageError("--require-gpu: no GPU is in use")
        cupysim.install(devices=2)


def pytest_report_header(config):
    import cupy

    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    lines = [f"device: {name}, {'no' if cupysim.installed() else 'a'} GPU, CuPy {cupy.__version__}"]
    if config.option.share is not None:
        lines.append(f"drawn with: --share {config.option.share} --seed {config.option.seed!r}")
    return lines


def pytest_generate_tests(metafunc):
    """A test with the mark `each_mainloop` also runs with Hopper's as the default, in both block orders."""
    if metafunc.definition.get_closest_marker("each_mainloop"):
        marks = pytest.mark.full, pytest.mark.sm90
        cases = [
            pytest.param(None, id=pytest.HIDDEN_PARAM),
            pytest.param("forward", id="sm90", marks=marks),
            pytest.param("reverse", id="sm90-reverse", marks=(*marks, pytest.mark.sim)),
        ]
        metafunc.parametrize("sm90_by_default", cases, indirect=True)


@pytest.fixture(autouse=True)
def sm90_by_default(request):
    if not (order := getattr(request, "param", None)):
        yield False
        return
    from cupyops._runtime import launch, tuning

    if launch.hardware(0).capability != (9, 0):
        pytest.skip("needs capability 9.0")
    with (
        tuning.override(passed=("sm90",)),
        cupysim.block_order(order) if cupysim.installed() else nullcontext(),
    ):
        yield True


def _gains_from_sm90(item):
    """Not if its path is cuBLAS's, or if it is a `full` case anyway: test_sm90.py has that cross."""
    path = item.callspec.params.get("path", "tiles")
    return len(list(item.iter_markers("full"))) == 1 and re.search("tiles|resident|k_loop", path)


def pytest_collection_modifyitems(config, items):
    share = config.option.share
    kept = []
    others = []
    for item in items:
        drawn = share is None or random.Random(config.option.seed + item.nodeid).random() < share
        wanted = not item.get_closest_marker("sm90") or _gains_from_sm90(item)
        (kept if wanted and (drawn or item.get_closest_marker("essential")) else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = kept


def pytest_collection_finish():
    gc.freeze()  # or the garbage collector would walk all the cases, and torch, again and again
    atexit.register(gc.unfreeze)  # or triton would report leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and cupysim.installed():
        pytest.skip("only hardware can show this")
    if item.get_closest_marker("sim") and not cupysim.installed():
        pytest.skip("needs the simulator: run with --simulator")
