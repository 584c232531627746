"""The commands of docs/performance.md, rehearsed on the simulator."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import cupysim
from bench import card, catalogue, contenders, counts, gpu, plain_torch, report
from bench.names import BARE, CHUNKED, COMPILED, COPY, CUPY, EAGER, OURS, OURS_TORCH
from bench.workloads import AUTOCAST_WORKLOADS, HOST_WORKLOADS, WORKLOADS, large_and_wide


def python(*arguments, path=os.environ["PATH"]):
    command = [sys.executable, *map(str, arguments)]
    # pytest-benchmark measures nothing in what it takes for a worker.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.run(
        command,
        cwd=gpu.ROOT,
        env=inherited | {"PATH": path, "PYTEST_XDIST_AUTO_NUM_WORKERS": "1"},
        capture_output=True,
        text=True,
    )


def sanitizer_on_the_path(folder, script):
    folder.mkdir()
    (folder / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "compute-sanitizer").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def test_the_gpu_command_runs_every_stage(tmp_path):
    # It skips its own options, which come in pairs, and runs the program. Once is enough.
    script = (
        'echo "$2"; [ "$2" = racecheck ] && exit; while [ "${1#--}" != "$1" ]; do shift 2; done; exec "$@"'
    )
    path, out = sanitizer_on_the_path(tmp_path / "bin", script), tmp_path / "out"
    tests = "test_pinned_masks or test_memory_is_torchs"
    choice = f"{tests} or (nt_xent-1024 or sum-all) and bfloat16 and not torch"
    result = python("-m", "bench.gpu", out, "--simulator", "--seconds", 3000, "-k", choice, path=path)
    assert result.returncode == 0, [file.read_text() for file in out.glob("*.log")]
    summary = (out / "summary.txt").read_text().splitlines()
    assert [line.split()[:2] for line in summary] == [[f"{stage}:", "passed"] for stage in gpu.SHARES]
    assert {"benchmarks.jsonl", "report.md", "ratios.png", "scaling.png"} < set(os.listdir(out))
    assert len(os.listdir(out)) <= 8
    # The first stage has the one test for a card alone, which the rehearsal skips.
    first, second = re.findall(r"^=+ (\d+ \w+).* in [\d.]+s", (out / "tests.log").read_text(), re.MULTILINE)
    assert first == "1 skipped" and second.endswith("passed")
    assert "| sum-all bfloat16 | 0.95× copy | seconds |  | unmeasured |" in (out / "report.md").read_text()
    assert all(word in (out / "sanitizer.log").read_text() for word in ("memcheck", " passed", "racecheck"))


def test_the_gpu_command_keeps_its_deadline(tmp_path):
    path = sanitizer_on_the_path(tmp_path / "bin", "trap '' INT; echo started; sleep 100")
    start, out = time.monotonic(), tmp_path / "out"
    result = python("-m", "bench.gpu", out, "--seconds", 2, "--stages", *gpu.SANITIZERS, path=path)
    assert time.monotonic() - start < 50
    assert (result.returncode, result.stdout.count("stopped at its deadline")) == (1, 2)
    assert (out / "sanitizer.log").read_text() == "started\nstarted\n"


def test_the_gpu_command_overwrites_nothing_and_says_what_it_leaves_out(tmp_path):
    arguments = "-m", "bench.gpu", tmp_path, "--stages", "memcheck"
    assert "compute-sanitizer is not on the PATH" in python(*arguments, path="").stdout
    assert "must be an empty or a new folder" in python(*arguments).stderr


def test_make_bench_says_at_once_that_it_has_no_gpu(tmp_path):
    """With nothing on the PATH, it could not install anything either."""
    made = subprocess.run(
        [shutil.which("make"), "bench"],
        cwd=gpu.ROOT,
        env={"PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert made.returncode and "needs an NVIDIA GPU" in made.stderr and not made.stdout


def test_the_cards_table_is_printed_even_if_tuning_refused_something(monkeypatch, capfd):
    monkeypatch.setattr(card, "tune", lambda simulator: False)
    for name in [name for name in os.environ if name.startswith("PYTEST_")]:
        monkeypatch.delenv(name)
    with pytest.raises(SystemExit, match="1"):
        card.main(["--simulator", "-k", "byol"])
    printed = capfd.readouterr().out
    assert "device times here are no speed figures" in printed and "refused a kernel" in printed
    (cells,) = (line.split(" | ") for line in printed.splitlines() if "byol" in line)
    assert cells[0] == "| autocast-byol-512 float32" and len(cells) == 9 and all(cells)


def test_the_cards_table_gives_each_peers_time_over_ours(tmp_path):
    run = report.load(Path(recorded(tmp_path / "run", 2, peak_bytes=3 << 20)))
    run["silu"][EAGER] = run["silu"].pop(CUPY)
    assert "| silu | 2,000.000 | 3,000.000 |  | 1.50× |  | 3.00 | 3.00 |  |" in card.table(run)


def test_the_host_time_ratio_is_printed_and_judged(tmp_path):
    run, choice = tmp_path / "run.jsonl", "host_time_ratio and triplet"
    result = python("-m", "pytest", "bench/test_speed.py", "--simulator", "-k", choice, f"--record={run}")
    assert result.returncode == 0, result.stdout
    printed = float(re.search(r"triplet +([\d.]+)× the bare Function", result.stdout)[1])
    (workload,) = report.load(run).values()
    assert 1 / report.ratio(workload, [BARE]) == pytest.approx(printed, abs=0.01)
    report.main([str(run)])
    row = r"\| 0.4× bare-function \| seconds \| [\d.]+ \| (met|\*\*missed\*\*) \|"
    text = (tmp_path / "report.md").read_text()
    assert re.search(row, text)
    # Every other target is listed too, though none of its benchmarks ran.
    assert "| autocast-maxsim float32 | 2× torch-eager | wall_seconds |  | unmeasured |" in text
    assert "| adamw float32 | 0.9× copy | seconds |  | unmeasured |" in text
    met, missed, unmeasured = map(int, re.findall(r"\d+", re.search("Targets: .*", text)[0]))
    assert (met + missed, unmeasured) == (1, text.count("| unmeasured |"))


@pytest.mark.sim
def test_the_bare_function_makes_seven_launches():
    workload = HOST_WORKLOADS[0]
    step = contenders.training_step(workload, BARE, contenders.inputs(workload, "float32", (4, 8)))
    with cupysim.trace(execute=False) as trace:
        results = step()
    assert len(trace.launches) == 7
    assert [x.shape for x in results] == [(), (4, 8), (4, 8)]


def test_the_counts(tmp_path):
    result = python("-m", "cupysim", "-m", "bench.counts", tmp_path)
    assert result.returncode == 0, result.stderr
    _, first, *others = (tmp_path / "counts.md").read_text().strip().split("\n\n")
    rows = {row[2:].split(" | ")[0]: row for row in first.splitlines()[2:]}
    assert set(rows) == {counts.TITLES.get(workload.name, workload.name) for workload in counts.COUNTED}
    assert "| 16384 × 128 | float32 |" in rows['NT-Xent, precision="high"']
    assert rows["SiLU"].endswith("| 1 | 4 | 512 | 1,024 | 1.00 | 4.50 |")  # negate, exp, add, divide
    assert (tmp_path / "counts.png").stat().st_size
    for table, page in zip(others, ("performance.md", "contrastive.md"), strict=True):
        assert table in (gpu.ROOT / "docs" / page).read_text(encoding="utf-8"), "count the page's table again"


def test_the_main_targets_come_first_and_their_slow_peers_before_the_other_targets():
    arcface, topk, adamw, silu = map(
        counts.BY_NAME.get, ("autocast-arcface-1000000", "autocast-topk-128-10", "adamw", "silu")
    )
    cases = [
        (adamw, "float32", OURS),
        (topk, "bfloat16", EAGER),
        (arcface, "float32", COMPILED),
        (arcface, "bfloat16", COMPILED),
        (silu, "bfloat16", OURS),
        (topk, "float32", COMPILED),
    ]
    assert all(catalogue.urgency(*a) < catalogue.urgency(*b) for a, b in pairwise(cases))
    assert len(counts.BY_NAME) == len(catalogue.ALL) - 1  # NT-Xent has one name for its two types


def test_the_chunked_peer_with_several_chunks(monkeypatch):
    monkeypatch.setattr(plain_torch, "CHUNK_ROWS", 7)
    workload = WORKLOADS[0]
    tensors = contenders.inputs(workload, "float32", (10, 4), "cpu")
    chunked, whole = (contenders.prepare(workload, contender, tensors)() for contender in (CHUNKED, EAGER))
    torch.testing.assert_close(chunked, whole)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_runs_under_autocast_and_accumulates_nothing(dtype):
    workload = next(workload for workload in AUTOCAST_WORKLOADS if workload.function == "siglip_loss")
    tensors = contenders.inputs(workload, dtype, (8, 16))
    step = contenders.prepare(workload, EAGER, tensors)
    first = [x.clone() for x in step()]
    torch.testing.assert_close(step(), first)
    assert 1e-4 < contenders.largest_error(first, contenders.expected(workload, tensors)) < 0.1


@pytest.mark.parametrize(
    ("tiny", "peak_bytes", "verdicts"),
    [(False, 100, ["3.00 | met", "0.80 | **missed**", "20.00 | met"]), (True, 0, [" | unmeasured"] * 3)],
)
def test_the_verdicts_of_a_step_under_autocast(tmp_path, tiny, peak_bytes, verdicts):
    """On the simulator torch's memory is not counted, so the peak is 0."""
    common = {"work": "step", "device": "a card", "simulated": tiny, "tiny": tiny, "versions": {}}
    common |= {"subject": OURS_TORCH, "targets": large_and_wide(10), "copy_bandwidth": 1e12}
    with (tmp_path / "run").open("w") as file:
        for contender, wall, peak in [(OURS_TORCH, 1, peak_bytes), (EAGER, 3, 2000), (COMPILED, 0.8, 900)]:
            times = {"seconds": wall, "wall_seconds": wall, "quartiles": [wall, wall]}
            print(json.dumps({**common, **times, "contender": contender, "peak_bytes": peak}), file=file)
    report.main([str(tmp_path / "run")])
    rows = [row for row in (tmp_path / "report.md").read_text().splitlines() if "× torch-" in row]
    assert [row.split(" | ", 3)[3].removesuffix(" |") for row in rows] == verdicts


def recorded(path, seconds, peak_bytes=100, device="a card", workload="silu"):
    """A run in which plain CuPy takes 3 s and a copy of the floor 1 s."""
    common = {"work": workload, "device": device, "simulated": False, "tiny": False, "versions": {}}
    common |= {"peak_bytes": peak_bytes, "floor_bytes": 1e12, "copy_bandwidth": 1e12}
    common["targets"] = [[0.9, [COPY], "seconds"], [2, [CUPY, EAGER], "seconds"], [1, [EAGER], "seconds"]]
    lines = [
        {**common, "contender": contender, "seconds": median, "quartiles": [0.95 * median, 1.05 * median]}
        for contender, median in [(OURS, seconds), (CUPY, 3)]
    ]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return str(path)


@pytest.mark.parametrize(
    ("seconds", "verdicts"),
    [
        (1, ["1.00 | met", "3.00 over the peers that ran | unmeasured", " | unmeasured"]),
        (2, ["0.50 | **missed**", "1.50 | **missed**", " | unmeasured"]),
    ],
)
def test_the_verdicts_also_without_matplotlib(tmp_path, monkeypatch, seconds, verdicts):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    report.main([recorded(tmp_path / "run", seconds)])
    rows = [row for row in (tmp_path / "report.md").read_text().splitlines() if "| seconds |" in row]
    assert [row.partition("| seconds | ")[2].removesuffix(" |") for row in rows] == verdicts
    assert not list(tmp_path.glob("*.png"))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"seconds": 0.5}, None),
        ({"seconds": 1.08}, None),  # within the spread
        ({"seconds": 1.2}, "silu, cupyops: seconds rose from 1 to 1.2"),
        ({"seconds": 1, "peak_bytes": 200}, "peak_bytes rose from 100 to 200"),
        ({"seconds": 1, "device": "another card"}, "differ in device"),
        ({"seconds": 1, "workload": "gelu"}, "no case in common"),
    ],
)
def test_a_regression_fails_the_comparison(tmp_path, changes, complaint):
    arguments = [recorded(tmp_path / "new", **changes), "--baseline", recorded(tmp_path / "old", 1)]
    if complaint is None:
        assert report.main(arguments) is None
    else:
        with pytest.raises(SystemExit, match=complaint):
            report.main(arguments)


@pytest.mark.parametrize("text", ["", "{", '{"benchmarks": []}', "[1]"])
def test_a_file_that_is_no_run(tmp_path, capsys, text):
    (tmp_path / "run").write_text(text)
    with pytest.raises(SystemExit):
        report.main([str(tmp_path / "run")])
    assert "is no recorded run" in capsys.readouterr().err
