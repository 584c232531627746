"""The profile's file: whatever state it is in, the library works and no other card's entry is lost."""

import json
import multiprocessing
import os
import warnings
from pathlib import Path
from unittest import mock

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from cupyops._runtime import profile, tuning
from cupyops._runtime.profile import Entry, Timing
from tests.contrastive.cases import make
from tests.counting import is_fused
from tests.support import bfloat16
from tests.tuning.scripted import as_a_new_process, key_of_another_card

CHECKED = Entry(passed=("sm90", "sm80"))


def save_as(key, entry):
    with mock.patch.object(profile, "card_key", lambda device: key):
        return profile.save(0, entry)


def cards(file):
    return json.loads(file.read_text())["cards"]


def mainloop_of_a_loss():
    case = make("clip", 40, 72, bfloat16)
    with cupysim.trace(execute=False) as trace:
        case.loss(**case.on_device())
    fused = [each.name for each in trace.launches if is_fused(each)]
    return "cublas" if not fused else "sm90" if "Sm90" in fused[0] else "sm80"


def warnings_of(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(each.message) for each in caught]


def test_the_suite_has_a_profile_of_its_own(monkeypatch, tmp_path):
    assert tmp_path in profile.path().parents
    monkeypatch.undo()
    assert Path.home() / ".cache" not in profile.path().parents
    monkeypatch.delenv("CUPYOPS_PROFILE")
    monkeypatch.setenv("XDG_CACHE_HOME", "/somewhere")
    assert profile.path() == Path("/somewhere/cupyops/profile.json")


@pytest.mark.sim
@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (Entry(), "sm80"),
        (CHECKED, "sm90"),
        (Entry(passed=("sm80",), refused=("sm90",)), "sm80"),
        (Entry(passed=("sm90",), refused=("sm80",)), "sm90"),
        (Entry(refused=("sm90", "sm80")), "cublas"),
    ],
)
def test_sm90_runs_unforced_only_where_it_has_passed(entry, expected):
    profile.save(0, entry)
    assert mainloop_of_a_loss() == expected


@pytest.mark.sim
def test_a_process_reads_it_once():
    assert mainloop_of_a_loss() == "sm80"
    profile.save(0, CHECKED)
    tuning.drop_plans()
    assert mainloop_of_a_loss() == "sm80"
    as_a_new_process()
    assert mainloop_of_a_loss() == "sm90"


@pytest.mark.sim
@pytest.mark.parametrize("part", ["kernels", "NVRTC", "cupysim", "x 132"])
def test_an_entry_holds_for_one_card_and_one_build(part):
    save_as(profile.card_key(0).replace(part, "other"), CHECKED)
    assert warnings_of(mainloop_of_a_loss) == []
    assert mainloop_of_a_loss() == "sm80"


def test_the_key_changes_with_any_kernel(tmp_path):
    (header := tmp_path / "matmul.cuh").write_text("one")
    with mock.patch.object(profile, "KERNELS", tmp_path):
        before = profile.card_key.__wrapped__(0)
        header.write_text("two")
        assert profile.card_key.__wrapped__(0) != before


@pytest.mark.sim
def test_thresholds_are_the_cards_own():
    def blocks_on(device):
        with cupy.cuda.Device(device), cupysim.trace(execute=False) as trace:
            x = cupy.ndarray((4096, 1024), np.float32)
            ops.silu(x)
            ops.sum(x.reshape(-1, 4), axis=1)
            ops.softmax(x[:, :64])
        return [each.grid[0] for each in trace.launches]

    sizes = (("map_packs_per_thread", 4), ("reduce_slab_packs_per_thread", 4), ("row_min_block", 256))
    with mock.patch.object(profile, "card_key", key_of_another_card):
        profile.save(1, Entry(launch_sizes=sizes))
        first, second = blocks_on(0), blocks_on(1)
    assert len(first) == 3 and first == pytest.approx([2 * blocks for blocks in second], abs=1)


def damaged(**changes):
    return lambda key: json.dumps({"cupyops profile": 1, "cards": {key: CHECKED._asdict() | changes}})


@pytest.mark.sim
@pytest.mark.parametrize(
    "text",
    [
        lambda key: damaged()(key)[:-20],
        lambda key: "",
        lambda key: "\udcff\0",
        lambda key: "[1, 2]",
        lambda key: '{"editor.fontSize": 12}',
        lambda key: '{"cupyops profile": 1, "cards": 3}',
        damaged(launch_sizes=[["map_packs_per_thread", "2>; evil<1"]]),
        damaged(launch_sizes=[["map_packs_per_thread", 0]]),
        damaged(launch_sizes=[["mainloop", 1]]),
        damaged(timings=[["kind", 1, 1, "wide", "sm80"]]),
        damaged(timings=[["kind", 1]]),
        damaged(refused=None),
        damaged(unknown=[]),
    ],
)
def test_a_damaged_or_foreign_file_gives_the_defaults_and_one_warning(profile_file, text):
    profile_file.parent.mkdir()
    profile_file.write_text(text(profile.card_key(0)), errors="surrogateescape")
    (warning,) = warnings_of(lambda: [mainloop_of_a_loss(), ops.relu(cupy.ones(3))])
    assert str(profile_file) in warning and "the defaults are in use" in warning
    assert mainloop_of_a_loss() == "sm80"


@pytest.mark.sim
def test_a_winner_that_is_no_candidate_is_ignored():
    kind = "forward, resident 128, among sm80"
    profile.save(0, Entry(timings=(Timing(kind, 40, 40, 72, "sm80 resident, tile=1x1>; evil<"),)))
    assert mainloop_of_a_loss() == "sm80"


def test_saving_mends_a_cut_off_file_and_keeps_its_whole_entries(profile_file):
    for number in range(3):
        save_as(key_of_another_card(number), CHECKED)
    profile_file.write_text(profile_file.read_text()[:-20])
    assert profile.save(0, CHECKED)
    assert list(cards(profile_file)) == [key_of_another_card(0), key_of_another_card(1), profile.card_key(0)]


def test_a_file_that_was_reformatted_keeps_its_entries(profile_file):
    save_as(key_of_another_card(0), CHECKED)
    profile_file.write_text(json.dumps(json.loads(profile_file.read_text()), indent=2))
    assert profile.save(0, CHECKED)
    assert len(cards(profile_file)) == 2


@pytest.mark.parametrize("state", ["foreign", "read-only", "below a file"])
def test_what_may_not_be_written_is_left_alone_with_one_warning(profile_file, monkeypatch, state):
    save_as(key_of_another_card(0), CHECKED)
    if state == "foreign":
        profile_file.write_text('{"editor.fontSize": 12}')
    elif state == "read-only":
        profile_file.chmod(0o444)
    else:
        monkeypatch.setenv("CUPYOPS_PROFILE", str(profile_file / "profile.json"))
    before = profile_file.read_bytes()
    saved = []
    (warning,) = warnings_of(lambda: saved.extend(profile.save(0, CHECKED) for _ in range(2)))
    assert saved == [False, False] and "cannot be written" in warning
    assert profile_file.read_bytes() == before


def test_an_interrupted_write_leaves_the_old_file(profile_file):
    save_as(key_of_another_card(0), CHECKED)
    before = profile_file.read_bytes()
    with mock.patch.object(Path, "replace", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        profile.save(0, CHECKED)
    assert profile_file.read_bytes() == before
    assert sorted(os.listdir(profile_file.parent)) in (
        ["profile.json"],
        ["profile.json", "profile.json.lock"],
    )


def _save_many(rank, start):
    start.wait()
    for i in range(10):
        assert save_as(
            key_of_another_card(rank % 4), Entry(timings=(Timing("kind", rank + 1, i + 1, 1, "sm80"),))
        )


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_processes_save_at_once(profile_file):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(8)
    ranks = [context.Process(target=_save_many, args=(rank, start)) for rank in range(8)]
    for each in ranks:
        each.start()
    while any(each.is_alive() for each in ranks):
        if profile_file.exists():
            cards(profile_file)  # a reader never meets half a file
        ranks[0].join(0.01)
    assert [each.exitcode for each in ranks] == [0] * 8
    assert [len(entry["timings"]) for entry in cards(profile_file).values()] == [20] * 4
