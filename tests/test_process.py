"""Importing, forking, threads, and what a broken installation is told."""

import re
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest
from cuda.pathfinder import DynamicLibNotFoundError

import cupyops as ops
from cupyops import __main__ as report
from cupyops._runtime import diagnosis
from tests.process import python
from tests.support import device, host

IMPORT_THEN_FORK = """
import os
import cupy, cupyops
from cupyops._runtime import launch, sources

assert launch._compiled.cache_info().misses == sources.source.cache_info().misses == 0
if os.fork() == 0:
    print(cupyops.softmax(cupy.asarray([1.0, 1.0])).get(), flush=True)
    os._exit(0)
os.wait()
"""


def test_the_first_op_may_come_in_a_forked_child(tmp_path):
    (tmp_path / "fork.py").write_text(IMPORT_THEN_FORK)
    assert python(tmp_path / "fork.py").stdout == "[0.5 0.5]\n"


def test_importing_needs_no_device_and_no_torch():
    script = "import sys, cupyops; print({'torch', 'cupysim'} & sys.modules.keys())"
    assert python("-c", script, simulate=False, CUDA_VISIBLE_DEVICES="").stdout == "set()\n"


def test_threads_on_their_own_streams():
    def work(seed):
        values = np.random.default_rng(seed).integers(-2, 3, (260, 256))
        with cupy.cuda.Stream(non_blocking=True):
            x = device(values)
            for _ in range(3):
                got = ops.sum(ops.relu(ops.matmul(x, x, transpose_b=True)), axis=0)
            np.testing.assert_array_equal(host(got), np.maximum(values @ values.T, 0).sum(0))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_without_cupy_the_error_has_the_command():
    script = "import sys; sys.modules['cupy'] = None; import cupyops"
    errors = python("-c", script, simulate=False, check=False).stderr
    assert re.findall(r'pip install "cupy-cuda(\d+)x', errors)[-2:] == ["13", "12"]


def test_without_a_driver_the_report_says_so():
    result = python("-m", "cupyops", simulate=False, check=False, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert "problem: No GPU answers" in result.stdout


def test_the_report_of_a_working_installation(capsys):
    assert report.main() == 0
    printed = capsys.readouterr().out
    for fact in (ops.__version__, cupy.__version__, str(diagnosis.cache_folder()), "device 0", "is right"):
        assert fact in printed


@pytest.mark.parametrize("part", ["nvrtc", "cudart", "cublas"])
def test_the_report_names_the_cure_for_a_missing_part(part, monkeypatch, capsys):
    def load(name):
        if name == part:
            raise DynamicLibNotFoundError(name)
        return object()

    monkeypatch.setattr(diagnosis, "load_nvidia_dynamic_lib", load)
    monkeypatch.setattr(diagnosis, "find_nvidia_header_directory", lambda name: name != part or None)
    assert report.main() == 1
    (problem,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("problem"))
    major = diagnosis.cuda_major()
    package = "nvidia-cublas" if (part, major) == ("cublas", 13) else f"cuda-toolkit[{part}]"
    assert f'pip install "{package}=={major}.*"' in problem


def test_a_cache_folder_that_cannot_be_made_is_explained(tmp_path):
    (tmp_path / "file").touch()
    result = python("-m", "cupyops", simulate=False, check=False, CUPY_CACHE_DIR=str(tmp_path / "file/cache"))
    assert "export CUPY_CACHE_DIR=" in result.stderr


READ_ONLY_CACHE = """
import tempfile, cupy, cupyops

def read_only(*arguments, **options):  # file modes would not stop root
    raise PermissionError("read-only file system")

tempfile.TemporaryFile = tempfile.NamedTemporaryFile = read_only
for op in (cupyops.softmax, cupyops.cosh, cupyops.min):
    try:
        op(cupy.asarray([1.0, 2.0]))
    except PermissionError as error:
        print(*error.__notes__)
"""


def test_ops_that_cannot_write_the_cache_name_the_cure(tmp_path):
    (tmp_path / "ops.py").write_text(READ_ONLY_CACHE)
    printed = python(tmp_path / "ops.py", CUPY_CACHE_DIR=str(tmp_path / "cache")).stdout
    assert printed.count("export CUPY_CACHE_DIR=") == 3
