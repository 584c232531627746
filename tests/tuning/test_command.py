"""`python -m cupyops tune`, with mainloops that are wrong, fault or hang."""

import json
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest

from cupyops._runtime import profile, timing
from cupyops._tune import command
from tests.contrastive.cases import make
from tests.process import ROOT, python
from tests.search import cases as search
from tests.selection import essential
from tests.support import bfloat16
from tests.tuning.scripted import as_a_new_process, key_of_another_card
from tests.tuning.test_profile import CHECKED, cards, mainloop_of_a_loss, save_as

pytestmark = pytest.mark.sim

# What a child runs in place of its module. It has one check for each path, and tiny workloads.
CHILD = """
import os, signal, sys, time
from functools import partial
import cupyops as ops
from cupyops._op import tuner
from cupyops._runtime import launch, timing, tuning
from cupyops._tune import checks, child, workloads

checks.CHECKS.update({path: each[:1] for path, each in checks.CHECKS.items()})
workloads.PRODUCTS = {f"CLIP {n}": partial(workloads._loss, ops.clip_loss, n, 120, 8.0) for n in (20, 80)}
workloads.LAUNCHES = {"map_packs_per_thread": lambda: partial(ops.silu, workloads._normal(256, 256))}
timing.can_time = lambda device: True


def plant(old, new):
    source = launch.source
    launch.source = lambda *files: source(*files).replace(old, new)


def hang(*arguments):
    open(sys.argv[0] + ".pid", "w").write(str(os.getpid()))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    time.sleep(10**6)


%s
child.main()
"""


def children_with(tmp_path, planted):
    """The patch that makes children of that script, and the file in which one that hangs leaves its pid."""
    script = tmp_path / "child.py"
    script.write_text(CHILD % planted)
    real = command.child_command

    def child_command(device, job):
        *simulator, _, _, argument = real(device, job)
        return [*simulator, str(script), argument]

    return mock.patch.object(command, "child_command", child_command), tmp_path / "child.py.pid"


def is_running(pid_file):
    try:
        os.kill(int(pid_file.read_text()), 0)
    except ProcessLookupError:
        return False
    return True


@essential
def test_on_the_simulator_every_path_passes_and_nothing_is_timed(profile_file):
    output = python("-m", "cupyops", "tune").stdout
    assert "checking sm90: maxsim" in output and "nothing is timed" in output
    assert "passed: captured cublas, cublas, sm80, sm90, stream" in output
    assert mainloop_of_a_loss() == "sm90"
    report = python("-m", "cupyops").stdout
    assert f"profile: {profile_file}" in report and "products: sm90 (checked)" in report


@essential
def test_a_wrong_a_faulting_and_a_hanging_mainloop_are_each_refused(tmp_path, capsys):
    children, pid_file = children_with(
        tmp_path,
        """
plant("tiles.stages[at.stage].as_factor(0, k)", "tiles.stages[at.stage].as_factor(0, k / 2)")
plant("if constexpr (F == kPacked) stride = Width;", "stride = 1 << 20;")
if "stream" in sys.argv[1]:
    launch.Launch.__call__ = hang
""",
    )
    run_child = command.run_child

    def impatient(arguments, hear, seconds):
        return run_child(arguments, hear, 20 if "stream" in arguments[-1] else seconds)

    with children, mock.patch.object(command, "run_child", impatient):
        assert command.tune(0, quick=True) == 1
    sm80, sm90, stream = (line for line in capsys.readouterr().out.splitlines() if "REFUSED" in line)
    assert sm80.startswith("REFUSED: sm80 (clip") and "KernelFault: global read" in sm80
    assert sm90.startswith("REFUSED: sm90 (clip") and "is off by" in sm90
    assert stream.startswith("REFUSED: stream (search") and "no answer within 20 s" in stream
    assert not is_running(pid_file)

    assert mainloop_of_a_loss() == "cublas"
    make("clip", 40, 72, bfloat16).check()
    with mock.patch("cupyops._engines.search.streamed.Stream", side_effect=AssertionError):
        search.verify_topk(search.normal(5, 72, bfloat16), search.normal(300, 72, bfloat16, 1), k=3)


@essential
def test_timing_goes_on_past_a_candidate_that_kills_its_process(tmp_path, capsys):
    children, _ = children_with(
        tmp_path,
        """
checks.CHECKS.update(dict.fromkeys(checks.CHECKS, ()), sm90=[checks.Check("planted", lambda: 1 / 0)])
def seconds(run):
    if not isinstance(run, tuner._Trial):
        return 0.001 * abs(tuning.TUNING.map_packs_per_thread - 5)
    return 0.002 if run.plan.configs[next(iter(run.plan.configs))].fused else 0.001
timing.seconds = seconds
trying = child._Reporter.trying
child._Reporter.trying = lambda self, name: (trying(self, name), "256x64" in name and os.abort())
from cupyops._engines.matmul import choice, tiles
choice.sm80_tiles = lambda *of: [(first := tiles.sm80_tiles(*of)[0]), first._replace(rows=256, columns=64)]
""",
    )
    with children, mock.patch.object(timing, "can_time", lambda device: True):
        assert command.tune(0, quick=False) == 1
    output = capsys.readouterr().out
    table = [line.split() for line in output[output.index("default, ms") :].splitlines()[1:4]]
    assert table == [
        ["CLIP", "20", "2.000", "1.000", "cublas"],
        ["CLIP", "80", "2.000", "1.000", "cublas"],
        ["map_packs_per_thread", "3.000", "1.000", "4"],
    ]
    assert "REFUSED: sm80 resident, tile=256x64" in output and "its process died" in output
    as_a_new_process()
    entry = profile.entry_of(0)
    assert entry.launch_sizes == (("map_packs_per_thread", 4),)
    assert sum(each.winner == "cublas" for each in entry.timings) == 2


def test_a_child_that_cannot_start_refuses_nothing(profile_file, capsys):
    dying = [sys.executable, "-c", "raise SystemExit('all CUDA-capable devices are busy')"]
    with mock.patch.object(command, "child_command", lambda device, job: dying):
        assert command.tune(0, quick=True) == 1
    assert "FAILED: starting: its process died, after printing: all CUDA" in capsys.readouterr().out
    assert mainloop_of_a_loss() == "sm80"


def test_ctrl_c_stops_the_children_and_keeps_the_profile(tmp_path, profile_file):
    save_as(key_of_another_card(0), CHECKED)
    before = cards(profile_file)
    pid_file = tmp_path / "pid"
    waiting = [
        sys.executable,
        "-c",
        f"import os, time; open({str(pid_file)!r}, 'w').write(str(os.getpid())); time.sleep(999)",
    ]
    parent = tmp_path / "parent.py"
    parent.write_text(
        "import signal, sys, cupyops.__main__ as main, cupyops._tune.command as command\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"command.child_command = lambda device, job: {json.dumps(waiting)}\n"
        "sys.exit(main.main(sys.argv[1:]))"
    )
    arguments = [sys.executable, "-m", "cupysim", parent, "tune"]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    ) as process:
        while process.poll() is None and not (pid_file.exists() and pid_file.read_text()):
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert "Interrupted" in process.communicate(timeout=60)[0]
    assert process.returncode == 130 and not is_running(pid_file)
    assert cards(profile_file) == before


def test_a_device_that_is_not_there_is_a_usage_error():
    result = python("-m", "cupyops", "tune", "--device", "7", check=False)
    assert result.returncode == 2 and "--device must be from 0 to 0, got 7" in result.stderr
