"""Everything that needs a GPU, by a deadline: the tests, the benchmarks, their report, compute-sanitizer.

It installs nothing, and writes to the folder as it goes. It fails if a stage fails or runs out of time.
"""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The time left when a stage starts is divided by these weights, so unused time goes to the later stages.
SHARES = {"gpu-tests": 12, "tests": 10, "benchmarks": 61, "report": 3, "memcheck": 7, "racecheck": 7}
SANITIZERS = ("memcheck", "racecheck")
# The simulator runs the others, so the tests that only a card can run have the first stage to themselves.
MARKS = {"gpu-tests": "gpu and not full and not slow", "tests": "not (gpu or sim or full or slow)"}
LOGS = dict.fromkeys(MARKS, "tests.log") | dict.fromkeys(SANITIZERS, "sanitizer.log")
NO_TESTS_SELECTED = 5  # pytest's status
GRACE_SECONDS = 5  # for an interrupted pytest to print its failures


def files_with_gpu_tests():
    """The files that use the mark, also through `NCCL`. Collecting all files would take much of the stage."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    marked = [file for file in files if re.search(r"mark\.gpu|\bNCCL\b", file.read_text(encoding="utf-8"))]
    return [str(file.relative_to(ROOT)) for file in marked if file.parent.name != "peers"]


def command(stage, folder, pytest_options):
    pytest = [sys.executable, "-m", "pytest", "--tb=short", "-ra", *pytest_options]
    record = folder / "benchmarks.jsonl"
    if stage in MARKS:
        paths = files_with_gpu_tests() if stage == "gpu-tests" else ["tests"]
        return [*pytest, "-nauto", "-m", MARKS[stage], *paths]
    if stage == "benchmarks":
        files = "bench/test_graphs.py", "bench/test_speed.py"
        return [*pytest, "-v", *files, f"--record={record}", "--benchmark-quiet"]
    if stage == "report":
        return [sys.executable, "-m", "bench.report", str(record)]
    return [
        *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"),  # a pool would hide overruns
        *("compute-sanitizer", "--tool", stage, "--target-processes", "all", "--error-exitcode", "1"),
        *("--kernel-name", "kns=cupyops", "--report-api-errors", "no"),
        *(*pytest, "-nauto", "--maxprocesses=8", "bench/test_speed.py", "--tiny", "-m", "ours"),
    ]


def run(arguments, log, seconds):
    """Runs a command and says how it ended. It and its children are stopped within `seconds`."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    process = subprocess.Popen(arguments, stdout=log, stderr=log, cwd=ROOT, env=environment, process_group=0)
    try:
        status = process.wait(max(seconds - GRACE_SECONDS, seconds / 2))
        endings = {0: "passed", NO_TESTS_SELECTED: "selected nothing"}
        return endings.get(status, f"failed with status {status}")
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(min(GRACE_SECONDS, seconds / 2))
        return "stopped at its deadline"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.poll()


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the results; it must be empty or new")
    parser.add_argument("--seconds", type=float, default=530, help="for everything (default: 530)")
    parser.add_argument("--stages", nargs="+", choices=SHARES, default=list(SHARES), help="(default: all)")
    parser.add_argument(
        "-k", default="", metavar="EXPRESSION", help="pytest's choice of tests and benchmarks"
    )
    parser.add_argument("--simulator", action="store_true", help="a rehearsal on cupysim")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    folder = options.folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} must be an empty or a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    pytest_options = ["--simulator" if options.simulator else "--require-gpu", "-k", options.k]

    def note(text):
        print(text, flush=True)
        with (folder / "summary.txt").open("a") as summary:
            print(text, file=summary)

    stages = [stage for stage in SHARES if stage in options.stages]
    if set(stages) & set(SANITIZERS) and not shutil.which("compute-sanitizer"):
        note("compute-sanitizer is not on the PATH, so memcheck and racecheck are left out")
        stages = [stage for stage in stages if stage not in SANITIZERS]
    outcomes = set()
    for i, stage in enumerate(stages):
        start = time.monotonic()
        seconds = (deadline - start) * SHARES[stage] / sum(SHARES[later] for later in stages[i:])
        name = LOGS.get(stage, "benchmarks.log")
        with (folder / name).open("a") as log:
            outcome = run(command(stage, folder, pytest_options), log, seconds)
        note(f"{stage}: {outcome} after {time.monotonic() - start:.0f} s; see {name}")
        outcomes.add(outcome)
    sys.exit(outcomes - {"selected nothing"} != {"passed"})


if __name__ == "__main__":
    main()
