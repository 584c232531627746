"""The demo, run as a user runs it."""

import re

import numpy as np
import pytest

import cupysim
from cupyops._runtime import tuning
from tests.process import python

pytest.importorskip("matplotlib")
pytest.importorskip("tqdm")


def demo(*arguments):
    """The accuracy before training, after it, and on raw pixels."""
    printed = python("-m", "cupyops.demo", *arguments, simulate=False).stdout
    assert "device: " in printed and "the loss runs on " in printed
    return map(float, re.findall(r"([\d.]+)%", re.search(".*accuracy.*", printed)[0]))


@pytest.mark.sim
@pytest.mark.parametrize(("tiles", "path"), [(True, "the tensor-core kernel"), (False, "cuBLAS")])
def test_the_demo_says_which_path_its_loss_took(tiles, path):
    from cupyops.demo import digits, training
    from cupyops.demo.__main__ import loss_path

    rng = np.random.default_rng(0)
    with tuning.override(pairs_tiles=tiles), cupysim.trace(execute=False) as trace:
        training.simclr(training.Network(rng), digits.load()[0], rng)
        assert loss_path("simclr") == path
    assert sum("tiles_" in launch.name for launch in trace.launches) == 2 * tiles


def test_simclr_beats_raw_pixels():
    before, after, raw = demo()
    assert raw == pytest.approx(85.8, abs=1)
    assert before < raw < after


@pytest.mark.full
def test_triplets_beat_raw_pixels_and_are_drawn(tmp_path):
    before, after, raw = demo("--loss", "triplet", "--plot", tmp_path / "digits.png")
    assert before < raw < after
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_longer_run_reaches_89_percent():
    _, after, _ = demo("--steps", 1000)
    assert after >= 89


def test_a_plot_that_cannot_be_saved_is_refused_before_training(tmp_path):
    result = python("-m", "cupyops.demo", "--plot", tmp_path / "no" / "a.png", simulate=False, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert "a folder that exists" in result.stderr
