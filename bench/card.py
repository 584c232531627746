"""Tunes this card, and prints its table of cupyops beside eager torch and torch.compile, as Markdown."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import cupysim
from bench import figures, report
from bench.gpu import ROOT
from bench.names import COMPILED, EAGER
from cupyops._runtime import profile


def python(*arguments, simulator=False):
    """Progress goes to stderr, so that stdout holds only what is to be pasted."""
    command = [sys.executable, *(("-m", "cupysim") if simulator else ()), *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, stdout=sys.stderr)


def tune(simulator):
    """Whether nothing was refused."""
    return python("-m", "cupyops", "tune", simulator=simulator).returncode == 0


def row(name, workload):
    ours = report.subject(workload)
    lines = [ours, workload.get(EAGER), workload.get(COMPILED)]
    speeds = (report.ratio(workload, [peer]) for peer in (EAGER, COMPILED))
    return [
        name,
        *(f"{1e3 * line['seconds']:,.3f}" if line else "" for line in lines),
        *(f"{speed:.2f}×" if speed else "" for speed in speeds),
        *(figures.mebibytes(line["peak_bytes"]) if line else "" for line in lines),
    ]


def table(run):
    """A cell is empty where that case failed, or did not fit the card."""
    names = "cupyops", "eager", "compiled"
    header = [
        "Workload",
        *(f"ms: {name}" for name in names),
        *(f"Speed over {name}" for name in names[1:]),
        *(f"Peak MiB: {name}" for name in names),
    ]
    rows = figures.table(header, (row(*each) for each in run.items()))
    return f"{report.caption(run)}\n\n{report.versions(run)}\n\n{rows}"


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m bench.card", description=__doc__)
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="pytest's choice of benchmarks")
    parser.add_argument("--simulator", action="store_true", help="a rehearsal on cupysim")
    options = parser.parse_args(arguments)
    if not (options.simulator or cupysim.gpu_available()):
        sys.exit("CUDA finds no GPU. This environment has CUDA 13, which needs driver 580 or later.")
    problems = [] if tune(options.simulator) else ["`python -m cupyops tune` failed, or refused a kernel."]
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder) / "run.jsonl"
        choice = "-m", "headline", "-k", options.k, "--simulator" if options.simulator else "--require-gpu"
        files = f"--record={record}", f"--profile={profile.path()}"
        if python(
            "-m", "pytest", "bench/test_speed.py", "-v", "--benchmark-quiet", *choice, *files
        ).returncode:
            problems.append("A benchmark failed.")
        try:
            print(table(report.load(record)))
        except (OSError, ValueError):
            problems.append("No benchmark ran.")
    if problems:
        print(*problems, sep="\n")
        sys.exit(1)


if __name__ == "__main__":
    main()
