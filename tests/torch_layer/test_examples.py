"""The examples run, and those that train learn."""

import re
import runpy
import sys

import pytest
import torch

import cupysim
from tests.process import ROOT, python
from tests.selection import essential

EXAMPLES = ROOT / "examples"


def accuracies(output):
    return [float(number) for number in re.findall(r"accuracy \w+: ([\d.]+)%", output)]


@pytest.fixture
def run(monkeypatch, capsys):
    def run_here(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_here


def test_simclr_lowers_its_loss(run):
    output = run("simclr.py", "--steps", "15", "--batch", "32")
    first, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < first - 0.5


@pytest.mark.slow
def test_simclr_beats_raw_pixels(run):
    assert accuracies(run("simclr.py"))[1] > 85.8


@pytest.mark.extended
def test_dinos_teacher_follows_its_student(run):
    """Only the moving average changes the teacher, whose accuracy is the one printed."""
    output = run("dino.py", "--steps", "4", "--batch", "16")
    before, after = accuracies(output)
    assert after != before
    assert re.search(r"step 3: loss \d\.\d+\n", output)


@pytest.mark.slow
def test_dino_beats_the_untrained_network(run):
    before, after = accuracies(run("dino.py"))
    assert after > before + 5


def torchrun(name, ranks, *arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    program = [*(["-m", "cupysim"] if cupysim.installed() else []), EXAMPLES / name, *arguments]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return python(*launcher, f"--nproc-per-node={ranks}", *program, simulate=False, **loopback).stdout


def moco(*arguments):
    """Its output and the number of ranks. NCCL needs a GPU for each."""
    ranks = 2 if cupysim.installed() else min(torch.cuda.device_count(), 2)
    return torchrun("moco.py", ranks, *arguments), ranks


@essential
@pytest.mark.sim
def test_sharded_classes_resume_on_another_number_of_ranks_as_if_they_had_not_stopped(tmp_path):
    def last_loss(ranks, folder, steps):
        printed = torchrun(
            "sharded_classes.py", ranks, f"--checkpoint={tmp_path / folder}", f"--steps={steps}"
        )
        return float(re.findall(r"loss ([\d.]+)", printed)[-1])

    halfway = last_loss(2, "resumed", 5)  # the classes' start depends on the number of ranks
    assert halfway > last_loss(3, "resumed", 5) == pytest.approx(last_loss(2, "whole", 10), rel=1e-4)


@essential
def test_moco_runs_under_torchrun_and_queues_the_keys_of_all_ranks():
    output, ranks = moco("--steps", "3", "--batch", "16", "--queue", "80")
    assert re.search(rf"step 2: loss \d\.\d+, queue at {3 * 16 * ranks % 80}\n", output)


@pytest.mark.slow
def test_moco_learns():
    before, after = accuracies(moco()[0])
    assert after > before + 2


def test_host_time_prints_its_table(run):
    assert re.search(r"^nt_xent_loss( +\d+){3}$", run("host_time.py", "--rounds", "1"), re.MULTILINE)
