"""autotune(), on a scripted clock."""

import itertools
import logging
from unittest import mock

import cupy
import numpy as np
import pytest
import torch

import cupyops as ops
import cupyops.torch as layer
import cupysim
from cupyops._engines.matmul import Kind, Pass, choice
from cupyops._op import tuner
from cupyops._op.declaration import DECLARED
from cupyops._runtime import launch, profile, timing, tuning
from cupyops._runtime.profile import Entry, Timing
from tests.contrastive.cases import ALL_FORMS, make
from tests.counting import is_fused, kernel_names
from tests.process import python
from tests.search import cases as search
from tests.selection import cross
from tests.support import bfloat16, float32, host
from tests.torch_layer.tensors import tensor
from tests.tuning.scripted import as_a_new_process, clock, favouring

pytestmark = pytest.mark.sim

LARGEST = "sm80 K loop, tile=256x128"  # which the rules would never take for so few rows


def clip(rows=40):
    return make("clip", rows, 328, bfloat16)


def threads_of(case):
    """Of its fused launch, or None."""
    with cupysim.trace(execute=False) as trace:
        case.loss(**case.on_device())
    return next((each.block[0] for each in trace.launches if is_fused(each)), None)


@pytest.fixture(autouse=True)
def two_tiles():
    """Each further candidate would cost a compilation."""
    found = choice.candidates
    with mock.patch.object(
        choice, "candidates", lambda *problem: found(*problem)[:: 3 if problem[0].width > 256 else 1]
    ):
        yield


@pytest.mark.extended
def test_the_fastest_is_used_saved_and_dropped_when_the_kernels_change():
    assert threads_of(clip()) == 128
    with favouring(LARGEST), ops.autotune():
        clip().check(())
    assert threads_of(clip()) == threads_of(clip(60)) == 256
    assert threads_of(clip(10)) == 128  # too far from what was timed

    file = profile.path().with_name("script.py")
    script = """
from tests.tuning.test_autotune import *
print(threads_of(clip()))
as_a_new_process()
profile.card_key.cache_clear()
with mock.patch.object(profile, "_kernels_hash", lambda: "changed"):
    print(threads_of(clip()))
"""
    file.write_text(script)
    assert python(file).stdout.split() == ["256", "128"]


def test_a_refused_tile_is_not_used_or_timed_though_it_once_won():
    with favouring(LARGEST) as timed, ops.autotune():
        clip().check(())
    assert threads_of(clip()) == 256
    profile.save(0, Entry(refused=(next(tile for tile in timed if LARGEST in tile),)))
    as_a_new_process()
    assert threads_of(clip()) == 128
    with favouring(LARGEST) as timed, ops.autotune():
        clip(10).check(())
    assert timed and not any(LARGEST in tile for tile in timed)


def test_cublas_is_among_the_candidates():
    with favouring("cublas"), ops.autotune():
        clip().check(())
    as_a_new_process()
    assert threads_of(clip()) is None
    with tuning.override(mainloop="sm80"):
        assert threads_of(clip()) == 128


@pytest.mark.parametrize(
    ("times", "wins"), [([1.9], True), ([1.98], False), ([1.0, 1.0, 2.5], False), ([3.0], False)]
)
def test_a_candidate_must_win_by_more_than_the_noise(times, wins):
    noisy = itertools.cycle(times)
    with clock(lambda tiles: next(noisy) if LARGEST in tiles else 2.0), ops.autotune():
        clip().check(())
    assert threads_of(clip()) == (256 if wins else 128)


def test_a_candidate_that_disagrees_is_never_timed(caplog):
    run = tuner._Trial.__call__

    def with_a_slip(trial):
        run(trial)
        if any(LARGEST in each.tile for each in trial.plan.passes.values()):
            trial.result(0)[...] *= 1.05

    with (
        favouring(LARGEST) as timed,
        mock.patch.object(tuner._Trial, "__call__", with_a_slip),
        ops.autotune(),
    ):
        clip().check(())
    assert timed and not any(LARGEST in each for each in timed)
    assert threads_of(clip()) == 128
    assert any(each.levelno == logging.WARNING and LARGEST in each.message for each in caplog.records)


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_results_agree_only_if_the_same_items_are_not_finite(special):
    x = cupy.asarray([1, special, 3], float32)
    assert timing.agree(x, x.copy())
    assert not timing.agree(x, cupy.asarray([1, 2, 3], float32))
    assert not timing.agree(cupy.asarray([1, special, 3.2], float32), x)


def test_only_the_first_call_of_a_kind_is_timed_and_nothing_unasked(profile_file):
    with favouring(LARGEST) as timed:
        clip().check(())
        assert not timed and not profile_file.exists()
        with ops.autotune():
            clip().check(())
            count = len(timed)
            with cupysim.trace() as trace:
                clip(41).loss(**clip(41).on_device())
                make("clip", 40, 328, float32).loss(**make("clip", 40, 328, float32).on_device())
            assert len(timed) == count > 0 and not trace.syncs
        clip(10).check(())
        assert len(timed) == count


def test_on_the_simulator_it_times_nothing(profile_file):
    with ops.autotune():
        clip().check(())
    assert not profile_file.exists()


def test_out_is_written_once_and_the_inputs_never():
    case = clip()
    arguments = case.on_device()
    out = cupy.zeros((), float32)
    written = []
    trial = tuner._Trial.__call__
    with (
        favouring(LARGEST),
        mock.patch.object(tuner._Trial, "__call__", lambda self: (trial(self), written.append(out.item()))),
        ops.autotune(),
    ):
        DECLARED[ops.clip_loss].forward(*arguments.values(), True, "highest", out=out)
    assert set(written) == {0} and out == case.loss(**arguments)
    for name in case.embeddings:
        assert (host(arguments[name]) == case.arguments[name]).all()


def test_it_waits_while_a_graph_is_captured():
    case = clip()
    with favouring(LARGEST) as timed, ops.autotune(), cupy.cuda.Stream(non_blocking=True) as stream:
        arguments = case.on_device()
        stream.begin_capture()
        loss = case.loss(**arguments)
        graph = stream.end_capture()
        graph.launch()
        assert not timed
        case.verify(host(loss), [], ())
        case.check(())
        assert timed


def test_on_tensors_with_autograd():
    case = clip()
    with favouring(LARGEST) as timed, ops.autotune():
        value, gradients = case.run_in_torch(case.embeddings)
    assert {"gradients" in each.kind for each in profile.entry_of(0).timings if "path" in each.kind} == {True}
    again, same = case.run_in_torch(case.embeddings)
    assert timed and value == again and all(map(torch.equal, gradients, same))
    case.verify(
        value.detach().numpy(), [x.float().numpy().astype(bfloat16) for x in gradients], case.embeddings
    )


def test_a_search_of_few_queries_may_leave_the_stream():
    query, corpus = search.normal(5, 72, bfloat16), search.normal(300, 72, bfloat16, 1)
    with favouring("resident"), ops.autotune():
        search.on_device(ops.topk_similarity, query, corpus)
    with cupysim.trace() as trace:
        search.verify_topk(query, corpus, k=10)
    assert "Resident Select" in kernel_names(trace)


def test_only_usable_mainloops_are_tried():
    with clock(lambda tiles: 1.0) as timed, ops.autotune():
        clip().check(())
        assert not any("sm90" in each for each in timed)
        timed.clear()
        with tuning.override(mainloop="sm80"):
            clip().check(())
        assert timed and all("sm80" in each for each in timed)


def test_sm90_is_the_default_unless_it_was_timed_slower():
    card = launch.hardware(0)
    small, large = (Pass(Kind.FORWARD, rows, rows, 128, bfloat16, 4) for rows in (512, 16384))

    def mainloops(**found):
        with tuning.planning_for(0, **found):
            return [choice.default_config(of, card).mainloop for of in (small, large)]

    def timing_of(mainloop, of, **found):
        with tuning.planning_for(0, **found):
            tile = next(each.tile for each in choice.candidates(of, card) if each.mainloop == mainloop)
            return Timing(choice.timing_kind(of, card), of.rows, of.columns, of.width, tile)

    passed = {"passed": ("sm90",)}
    slower = timing_of("sm80", small, **passed)
    assert mainloops(**passed) == ["sm90", "sm90"]
    assert mainloops(**passed, timings=(slower,)) == ["sm80", "sm80"]
    assert mainloops(**passed, timings=(slower, timing_of("sm90", large, **passed))) == ["sm80", "sm90"]
    # It took no part in what was timed before its check.
    assert mainloops(**passed, timings=(timing_of("sm80", small),)) == ["sm90", "sm90"]


PROFILES = {"sm90": Entry(passed=("sm90",)), "sm80": Entry(), "cublas": Entry(refused=("sm80",))}


@pytest.mark.parametrize(
    ("form", "width", "change"),
    cross(
        [form for form in ALL_FORMS if form not in ("clip", "siglip")],
        (72, 328),
        [" to ".join(pair) for pair in itertools.permutations(PROFILES, 2)],
        usual=[
            ("nt_xent", 72, "sm80 to cublas"),
            ("nt_xent", 72, "cublas to sm90"),
            ("info_nce", 328, "cublas to sm80"),
        ],
    ),
)
def test_the_profile_may_change_between_a_forward_and_its_backward_pass(form, width, change):
    """Each row's term has its own gradient, so the backward pass resumes from the saved state."""
    case = make(form, 70, width, bfloat16).but(reduction="none")
    tensors = {
        name: tensor(x).requires_grad_(name in case.embeddings) if isinstance(x, np.ndarray) else x
        for name, x in case.arguments.items()
    }
    before, after = change.split(" to ")
    profile.save(0, PROFILES[before])
    terms = getattr(layer, case.loss.__name__)(**tensors)
    profile.save(0, PROFILES[after], replace=True)
    as_a_new_process()
    gradients = torch.autograd.grad(terms.sum(), [tensors[name] for name in case.embeddings])
    case.verify(
        terms.detach().numpy(), [x.float().numpy().astype(bfloat16) for x in gradients], case.embeddings
    )
