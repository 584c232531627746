"""Real training loops, run once with our loss and once with the peer's."""

import re

import pytest

from tests.torch_layer import test_examples

run = test_examples.run  # the fixture


def numbers(label, output):
    return [float(number) for number in re.findall(rf"{label} ([\d.]+)", output)]


@pytest.mark.parametrize(
    ("name", "steps", "more"),
    [
        ("simclr_lightly.py", 10, ["--batch=32"]),
        ("finetune_embeddings.py", 5, ["--batch=16", "--held-out=32"]),
    ],
    ids=["lightly", "sentence-transformers"],
)
def test_the_losses_follow_the_peers_step_by_step(run, name, steps, more):
    ours, theirs = (numbers("loss", run(name, f"--steps={steps}", *more, *peer)) for peer in ([], ["--peer"]))
    assert len(set(ours)) == steps
    assert ours == pytest.approx(theirs, rel=1e-4, abs=2e-6)


@pytest.mark.slow
def test_simclr_beats_raw_pixels(run):
    assert numbers("accuracy after:", run("simclr_lightly.py"))[0] > 85.8


@pytest.mark.slow
def test_fine_tuning_raises_recall(run):
    before, after = numbers("recall@1", run("finetune_embeddings.py"))
    assert after > before + 0.1
