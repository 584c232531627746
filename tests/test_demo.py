"""The demo, run as a user runs it."""

import re

import numpy as np
import pytest
import torch

import cupysim
from cupyops._runtime import tuning
from tests.process import python
from tests.selection import essential
from tests.table.batch_statistics import sigreg

pytest.importorskip("matplotlib")
pytest.importorskip("tqdm")


def demo(*arguments):
    """The accuracy before training, after it, and on raw pixels."""
    printed = python("-m", "cupyops.demo", *arguments, simulate=False).stdout
    assert "device: " in printed and "the loss runs on " in printed
    return map(float, re.findall(r"([\d.]+)%", re.search(".*accuracy.*", printed)[0]))


@pytest.mark.sim
@pytest.mark.parametrize(("tiles", "path"), [(True, "the fused kernel"), (False, "cuBLAS")])
def test_the_demo_says_which_path_its_loss_took(tiles, path):
    from cupyops.demo import digits, training
    from cupyops.demo.__main__ import loss_path

    rng = np.random.default_rng(0)
    with tuning.override(mainloop="" if tiles else "cublas"), cupysim.trace(execute=False) as trace:
        training.simclr(training.Network(rng), digits.load()[0], rng)
        assert loss_path("simclr") == path
    assert sum("Resident" in launch.name for launch in trace.launches) == 2 * tiles


@pytest.mark.extended
@pytest.mark.sim
@pytest.mark.parametrize(
    ("loss", "path", "kernel", "gemms"),
    [
        ("vicreg", "cuBLAS and the column kernels", "covariance", 3),
        ("lejepa", "cuBLAS and the column kernels", "sum_characteristic", 2),
        ("triplet", "the fused row kernel", "rows", 0),
    ],
)
def test_the_other_losses_take_the_path_that_it_names(loss, path, kernel, gemms):
    from cupyops.demo import digits, training
    from cupyops.demo.__main__ import OBJECTIVES, loss_path

    rng = np.random.default_rng(0)
    with cupysim.trace(execute=False) as trace:
        OBJECTIVES[loss](training.Network(rng), digits.load()[0], rng)
    names = [launch.name for launch in trace.launches]
    assert loss_path(loss) == path
    assert names.count("cublas_gemm") == 3 + gemms  # the network has three layers
    assert any(kernel in name for name in names) and not any("Resident" in name for name in names)


def test_lejepas_own_backward_pass_is_that_of_autograd():
    from cupyops.demo import digits, training

    network, train = training.Network(np.random.default_rng(0)), digits.load()[0]
    loss, gradients = training.lejepa(network, train, np.random.default_rng(1))

    rng = np.random.default_rng(1)
    z = torch.tensor(training.two_views(network, train, rng).get(), dtype=torch.float64, requires_grad=True)
    directions = torch.tensor(rng.standard_normal((64, training.DIRECTIONS), np.float32)).double()
    regulariser, weight = sigreg(z, directions / directions.norm(dim=0)), training.SIGREG_WEIGHT
    expected = weight * regulariser + (1 - weight) * (z - z.mean(0)).square().mean()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=2e-6)
    assert np.linalg.norm(np.stack([x.get() for x in gradients]) - z.grad.numpy()) < 2e-6 * z.grad.norm()


@pytest.mark.extended
@pytest.mark.parametrize("loss", ["vicreg", "lejepa"])
def test_a_few_steps_without_labels_lower_the_loss(loss):
    from cupyops.demo import digits, training

    rng, unlabelled = np.random.default_rng(0), digits.load()[0]._replace(labels=None)
    first, *_, last = training.train(training.Network(rng), getattr(training, loss), unlabelled, 20, rng)
    assert last.item() < 0.9 * first.item()


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["vicreg", "lejepa"])
def test_the_losses_without_negatives_beat_the_untrained_network(loss):
    before, after, _ = demo("--loss", loss)
    assert after > before + 5


@essential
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


@pytest.mark.extended
def test_a_plot_that_cannot_be_saved_is_refused_before_training(tmp_path):
    result = python("-m", "cupyops.demo", "--plot", tmp_path / "no" / "a.png", simulate=False, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert "a folder that exists" in result.stderr
