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
        ("finetune_embeddings.py", 5, ["--batch=16", "--held-out=32", "--precision=highest"]),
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


def test_fine_tuning_says_that_it_takes_the_k_loop(run):
    printed = run("finetune_embeddings.py", "--steps=1", "--batch=16", "--held-out=8")
    assert re.search(r"path: info_nce_loss\(query=float32\[16, 384\].*sm80 K loop", printed)


@pytest.mark.slow
def test_fine_tuning_raises_recall_as_the_peers_loss_does(run):
    ours, theirs = (numbers("recall@1", run("finetune_embeddings.py", *peer)) for peer in ([], ["--peer"]))
    assert ours[1] > ours[0] + 0.1
    assert ours[1] == pytest.approx(theirs[1], abs=0.02)


def retrievers_scores(printed):
    return dict(re.findall(r"nDCG@10 (.*): ([\d.]+)", printed))


def test_the_retriever_goes_through_every_stage(run):
    printed = run("retriever.py", "--pairs=80", "--clusters=3", "--steps=2", "--batch=8")
    assert numbers("mined:", printed)[0] > 50
    scores = {name: float(score) for name, score in retrievers_scores(printed).items()}
    assert len(scores) == 5 and scores["in float"] > 0.5
    assert scores["in int8"] == pytest.approx(scores["in float"], abs=0.03)


@pytest.mark.slow
def test_the_retriever_learns_and_keeps_that_in_codes(run):
    printed = run("retriever.py")
    assert 1500 < numbers("de-duplicated:", printed)[0] < 2000
    before, after, int8, bits, rescored = map(float, retrievers_scores(printed).values())
    assert after > before + 0.05 and abs(int8 - after) < 0.01 and bits < rescored and rescored > after - 0.03
