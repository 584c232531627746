"""Two gloo processes on loopback, each with our losses and the peers'."""

from itertools import product

import open_clip
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from cupyops.torch.nn import ClipLoss
from tests.over_ranks.counting import MIB, count_clip_module
from tests.peers import encoders, guides
from tests.peers import rank as script
from tests.peers.comparison import BOUNDS, FLOAT32, assert_agree, step
from tests.peers.rank import RANKS, STEPS
from tests.ranks import on_ranks

CASES = script.cases(0) | script.eager_cases(0)
# A rank's own share differs from the peer's. The ranks' average, which DDP takes, does not.
AVERAGED = {"VICRegLoss": "loss", "global ClipLoss": "gradient of logit_scale"}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(script.findings, RANKS, tmp_path_factory.mktemp("ranks"))


def by_rank(ranks, name, run, index):
    steps = [found["modules"][name][run][index] for found in ranks]
    if key := AVERAGED.get(name):
        return [each | {key: sum(x[key] for x in steps) / RANKS} for each in steps]
    return steps


def peer_alone(case):
    options = {name: x for name, x in case.options.items() if name not in ("rank", "world_size")}
    return case._replace(options=options).modules()[1]


def assert_is_the_whole_batch(steps, peer, parts, bound=FLOAT32):
    """What DDP makes of the ranks' steps is the peer's step on all their rows, in one process."""
    whole = tree_map(lambda *each: torch.cat(each) if getattr(each[0], "ndim", 0) else each[0], *parts)
    expected = {name: x.cpu() for name, x in step(peer, whole).items()}
    averaged = {}
    for name in expected.keys() - dict(peer.named_buffers()):
        each = [x[name] for x in steps]
        averaged[name] = (torch.cat(each, 1) if each[0].ndim == 3 else sum(each)) / RANKS
    for own in steps:  # each rank has all of a buffer
        assert_agree(own | averaged, expected, bound)


@pytest.mark.parametrize("name", CASES)
def test_modules(ranks, name):
    for index, run in product(range(STEPS), ranks[0]["modules"][name].keys() - {"peer"}):
        steps, bound = by_rank(ranks, name, run, index), BOUNDS.get(run, FLOAT32)
        if name == "BarlowTwinsLoss":  # lightly standardises each rank's rows on their own
            parts = [CASES[name].inputs(script.seed(rank, index)) for rank in range(RANKS)]
            assert_is_the_whole_batch(steps, peer_alone(CASES[name]), parts, bound)
        else:
            for got, peers in zip(steps, by_rank(ranks, name, "peer", index), strict=True):
                assert_agree(got, peers, bound)


@pytest.mark.parametrize("name", script.cases(0))
@pytest.mark.parametrize("split", script.SPLITS)
def test_a_last_batch_that_differs_between_the_ranks(ranks, name, split):
    parts = [script.last_batch(CASES[name].inputs, rank, split) for rank in range(RANKS)]
    for steps in zip(*(found["last batch"][name, split] for found in ranks), strict=True):
        assert_is_the_whole_batch(steps, peer_alone(CASES[name]), parts)


@pytest.mark.parametrize("name", encoders.NAMES)
@pytest.mark.parametrize("label", [*encoders.DIRECTIONS, "matryoshka", "alone"])
def test_ranking_losses(ranks, name, label):
    for found in ranks:
        assert_agree(*found["ranking"][name, label])


@pytest.mark.parametrize("name", encoders.NAMES)
@pytest.mark.parametrize("label", script.RANKINGS)
@pytest.mark.parametrize("run", ["compiled", "autocast"])
def test_ranking_losses_compiled_and_under_autocast(ranks, name, label, run):
    for found in ranks:
        runs = found["embeddings"][name, label]
        assert_agree(runs[run], runs["peer"], BOUNDS.get(run, FLOAT32))


@pytest.mark.parametrize("name", encoders.NAMES)
@pytest.mark.parametrize("label", script.RANKINGS)
@pytest.mark.parametrize("split", script.SPLITS)
def test_ranking_losses_on_a_last_batch(ranks, name, label, split):
    parts = [script.last_batch(script.embeddings, rank, split) for rank in range(RANKS)]
    _, peer = script.rankings(name, label)
    assert_is_the_whole_batch([found["embeddings"][name, label][split] for found in ranks], peer, parts)


@pytest.mark.parametrize("label", [*guides.NAMES, *encoders.HARDNESS_MODES])
def test_guides_and_hardness(ranks, label):
    for found in ranks:
        assert_agree(*found["options"][label])


def test_a_world_size_that_is_not_the_groups_is_refused(ranks):
    for rank, found in enumerate(ranks):
        assert f"rank and world_size must be {rank} and 2, as in torch.distributed" in found["refusal"]


class Traffic(TorchDispatchMode):
    """The larger array of each functional collective, which is what open_clip calls."""

    moved = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if (
            function.namespace == "_c10d_functional"
            and "wait" not in function.name()
            and "wrap" not in function.name()
        ):
            self.moved += max(result.nbytes, arguments[0].nbytes)
        return result


@pytest.mark.sim
@pytest.mark.parametrize(("rows", "ranks", "share"), [(256, 8, 1), (512, 64, 1 / 2)])
def test_clip_beside_open_clip_in_a_large_group(rows, ranks, share):
    """It prints the figures of docs/distributed.md."""
    ours = count_clip_module(ClipLoss, rows, ranks, precision="high")
    theirs = count_clip_module(open_clip.ClipLoss, rows, ranks)
    with Traffic() as traffic:
        count_clip_module(open_clip.ClipLoss, rows, ranks)
    theirs = theirs._replace(sent=traffic.moved * (ranks - 1) / ranks)
    print(
        *(f"peak {each.peak / MIB:.0f} MiB, sent {each.sent / MIB:.1f}" for each in (ours, theirs)), sep="\n"
    )
    assert ours.peak <= share * theirs.peak and ours.sent <= 0.55 * theirs.sent
