"""The simulator as a program: its command line, its cache, and other processes."""

import os
import stat
import subprocess
import sys

import cupy
import numpy as np
import pytest

import cupysim
from tests.process import ROOT, python
from tests.sim.kernels import load_ptx

pytestmark = pytest.mark.sim

INCREMENT = """.entry k(.param .u64 p) {
    .reg .b64 address; ld.param.u64 address, [p]; red.global.add.u32 [address], 1; }"""


def simulate(*arguments, **environment):
    result = python(*arguments, check=False, **environment)
    return result.returncode, result.stdout, result.stderr


@pytest.mark.extended
def test_script_runs_as_main_on_the_card_asked_for_and_a_fault_ends_it(tmp_path):
    (tmp_path / "neighbour.py").write_text("import sys\nARGUMENTS = sys.argv[1:]")
    (tmp_path / "script.py").write_text(
        "import cupy, neighbour\n"
        "print(__name__, neighbour.ARGUMENTS, cupy.cuda.runtime.getDeviceCount())\n"
        "print(cupy.cuda.Device().compute_capability, cupy.arange(4) * 2)\n"
        "cupy.empty(4) * 2"
    )
    options = ["--devices", "3", "--capability", "7.5"]
    status, output, errors = simulate(*options, tmp_path / "script.py", "--devices", "x")
    assert output == "__main__ ['--devices', 'x'] 3\n75 [0 2 4 6]\n"
    assert status == 1
    assert "KernelFault: global read of 8 bytes" in errors


@pytest.mark.extended
def test_module_runs_as_main_and_gives_its_exit_status(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, cupysim\nprint(__name__, sys.argv[1:], cupysim.installed())\nsys.exit(7)"
    )
    result = simulate("-m", "job", "-m", "x", PYTHONPATH=f"{ROOT}{os.pathsep}{tmp_path}")
    assert result == (7, "__main__ ['-m', 'x'] True\n", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "no such file: absent.py"),
        (["--capability", "6.1", "-m", "job"], "capability must be one of"),
        (["--devices", "0", "-m", "job"], "devices must be at least 1"),
        (["--multiprocessors", "0", "-m", "job"], "multiprocessors must be a positive"),
    ],
)
def test_mistakes_on_the_command_line(arguments, message):
    status, _, errors = simulate(*arguments)
    assert status == 2
    assert message in errors


def test_without_a_c_compiler(tmp_path):
    status, _, errors = simulate("-m", "job", CC="", PATH=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    assert status == 2
    assert "needs a C compiler and found no 'cc': install gcc" in errors
    assert "Traceback" not in errors


def test_installing_twice_or_too_late(monkeypatch):
    cupysim.install(devices=2)
    cupysim.install(devices=2, multiprocessors=132)
    with pytest.raises(RuntimeError, match="already installed"):
        cupysim.install(devices=2, multiprocessors=114)
    with pytest.raises(RuntimeError, match="already installed"):
        cupysim.install(devices=5)
    monkeypatch.setattr(cupysim, "_card", None)
    with pytest.raises(RuntimeError, match="must come before the first `import cupy`"):
        cupysim.install()
    with pytest.raises(RuntimeError, match="this needs the simulator"):
        cupysim.trace()


# Each process stops in the middle of making a file, until the test has seen both do so.
RACER = """
import ctypes
from cupysim.build import shared_library
from cupysim.cache import cached_file

def make(path):
    with path.open("w", buffering=1) as file:
        print("first half", file=file)
        print("halfway", flush=True)
        input()
        print("second half", file=file)

print(cached_file(b"key", ".txt", make).read_text().split("\\n"))
source = '__attribute__((visibility("default"))) int answer(void) { return 42; }'
print(ctypes.CDLL(str(shared_library({"answer.c": source}))).answer())
"""


@pytest.mark.extended
def test_two_processes_fill_the_users_cache_at_once(tmp_path):
    folder = tmp_path / ".cache" / "cupysim"
    environment = os.environ | {"HOME": str(tmp_path), "XDG_CACHE_HOME": "", "PYTHONPATH": str(ROOT)}
    options = {"env": environment, "text": True, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen([sys.executable, "-c", RACER], **options) for _ in range(2)]
    assert [racer.stdout.readline() for racer in racers] == ["halfway\n"] * 2
    assert not list(folder.glob("*.txt"))
    for racer in racers:
        print(file=racer.stdin, flush=True)
    printed = [racer.communicate(timeout=60)[0] for racer in racers]
    assert printed == ["['first half', 'second half', '']\n42\n"] * 2
    assert sorted(path.suffix for path in folder.iterdir()) == [".so", ".txt"]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_kernel_is_translated_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    total = cupy.zeros(1, np.uint32)
    load_ptx(INCREMENT, "k")((1,), (5,), (total,))
    load_ptx(INCREMENT.replace(", 1;", ", 100;"), "k")((1,), (5,), (total,))
    monkeypatch.delattr("cupysim.loader.lower")
    load_ptx(INCREMENT, "k")((1,), (5,), (total,))
    assert total.item() == 510


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_a_copy_of_the_device():
    total, increment = cupy.zeros(1, np.uint32), load_ptx(INCREMENT, "k")
    increment((1,), (3,), (total,))
    if not (child := os.fork()):
        status = 255
        try:
            increment((1,), (4,), (total,))
            status = total.item()
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert total.item() == 3
