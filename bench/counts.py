"""Counts launches, bytes and peak memory beside plain CuPy, and writes counts.md and counts.png to a folder.

It needs no GPU: python -m cupysim -m bench.counts FOLDER
"""

import argparse
import warnings
from dataclasses import replace
from pathlib import Path

import torch

import cupysim
from bench import contenders, figures
from bench.names import COPY, CUPY, OURS
from bench.workloads import WORKLOADS, nt_xent
from tests.support import traffic

ROWS, WIDTH = 8192, 128  # a small size, because the kernels must run for their bytes to be counted
BATCHES = [1024, 2048, 4096, 8192, 16384, 32768]
# Each workload that is left out is counted at another size.
COUNTED = [workload for workload in WORKLOADS if not workload.name.endswith("-1024")]
COUNTED.append(replace(nt_xent(16384, types=("float32",), precision="high"), name="nt_xent-16384-high"))
TITLES = {
    "nt_xent-16384": "NT-Xent",
    "nt_xent-4096": "NT-Xent",
    "nt_xent-256": "NT-Xent",
    "nt_xent-16384-high": 'NT-Xent, precision="high"',
    "moco": "MoCo",
    "clip": "CLIP",
    "barlow": "Barlow Twins",
    "gelu": "GELU",
    "swiglu": "SwiGLU",
    "swiglu_backward": "SwiGLU's gradient",
    "softmax": "Softmax",
    "ema": "EMA update of ViT-L",
    "add-row": "Add a broadcast row",
    "add-column": "Add a broadcast column",
    "add-transposed": "Add a transposed array",
    "sum-all": "Sum of all elements",
    "sum-rows": "Sum of each row",
    "sum-columns": "Sum of each column",
    "sum-middle": "Sum over a middle axis",
    "sum-triples": "Sum of rows of three",
    "gather": "Gather rows",
    "matmul": "Batched matmul",
    "triplet-128": "Triplet loss",
    "cosine-128": "Cosine embedding loss",
    "byol-128": "BYOL loss",
    "add": "Add",
    "silu": "SiLU",
}
BOTH = (OURS, CUPY)
CAPTION = "Counted on the simulator, not measured on a GPU"


def bytes_over_floor(workload, contender):
    """The bytes read and written, divided by the least that the workload needs."""
    tensors = contenders.inputs(workload, "float32", (ROWS, WIDTH))
    call = contenders.prepare(workload, contender, tensors)
    with cupysim.trace() as trace:
        results = call()
    return traffic(trace) / contenders.floor_bytes(tensors, results)


def launches_and_peak(workload, contender, dtype, size):
    """The number of launches and the peak memory, results included. No kernel runs."""
    meta_tensors = contenders.inputs(workload, dtype, size, "meta")
    uninitialised = contenders.tree_map(
        lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype), meta_tensors
    )
    call = contenders.prepare(workload, contender, uninitialised)
    with cupysim.trace(execute=False) as trace:
        call()
    return len(trace.launches), trace.peak_bytes


def main():
    parser = argparse.ArgumentParser(prog="python -m cupysim -m bench.counts", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not cupysim.installed():
        parser.error("the counters are the simulator's: start this as the usage shows")
    folder.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "ema_update: a 16-bit target")

    rows, ratios = [], {contender: {} for contender in BOTH}
    for workload in COUNTED:
        title = TITLES.get(workload.name, workload.name)
        bandwidth_bound = any(COPY in target.peers for target in workload.targets)
        launches, peaks = zip(
            *(launches_and_peak(workload, x, workload.types[0], workload.size) for x in BOTH), strict=True
        )
        if bandwidth_bound:
            for contender in BOTH:
                ratios[contender][title] = bytes_over_floor(workload, contender)
        over_floor = [f"{ratios[x][title]:.2f}" if bandwidth_bound else "" for x in BOTH]
        size = " × ".join(map(str, workload.size))
        rows.append([title, size, workload.types[0], *launches, *map(figures.mebibytes, peaks), *over_floor])
    columns = [f"{what}: {x}" for what in ("Launches", "Peak MiB", "Bytes / floor") for x in ("ours", "CuPy")]
    text = f"{CAPTION}.\n\n{figures.table(['Workload', 'Size', 'Type', *columns], rows)}"
    print(text)
    (folder / "counts.md").write_text(text, encoding="utf-8")

    peaks = {
        x: {n: launches_and_peak(nt_xent(n), x, "bfloat16", (n, 128))[1] / 2**20 for n in BATCHES}
        for x in BOTH
    }
    panels = [
        figures.bars(f"bytes moved over the floor, float32, {ROWS} × {WIDTH}", ratios),
        figures.curves("pairs of width 128, bfloat16", "NT-Xent with gradients: peak MiB", peaks),
    ]
    figures.plot(folder / "counts.png", CAPTION, panels, 7)


if __name__ == "__main__":
    main()
