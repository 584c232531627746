"""Counts launches, bytes and peak memory, and writes counts.md and counts.png to a folder.

It needs no GPU: python -m cupysim -m bench.counts FOLDER
"""

import argparse
import warnings
from dataclasses import replace
from itertools import starmap
from pathlib import Path

import torch

import cupysim
from bench import catalogue, contenders, figures
from bench.names import COPY, CUPY, OURS
from bench.workloads import WORKLOADS, nt_xent
from cupyops._runtime import tuning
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
# These have no peer in plain CuPy.
TITLES_ALONE = {
    "autocast-info_nce-16384": "InfoNCE, 16,384 × 1,024",
    "autocast-siglip-16384": "SigLIP, 16,384 × 1,152",
    "autocast-arcface-1000000": "ArcFace, 512 rows, 1M classes × 512",
    "autocast-multi_similarity-1024": "Multi-similarity, 1,024 × 512",
    "autocast-batch_hard-16384": "Batch-hard triplets, 16,384 × 128",
    "autocast-koleo-16384": "KoLeo, 16,384 × 128",
    "autocast-maxsim": "MaxSim, 256 × 32 tokens by 512 × 180, width 128",
    "autocast-splade_pool": "SPLADE's head, 64 × 256 tokens × 768, 30,522 words",
    "autocast-vicreg-2048": "VICReg, 2,048 × 8,192",
    "autocast-sigreg-256": "SIGReg, 8 views of 256 × 512, 1,024 directions",
    "sinkhorn": "Sinkhorn-Knopp, 4,096 × 65,536",
    "autocast-dino_loss-65536": "DINO, 128 × (2 + 8) views × 65,536",
    "cross_entropy-256000": "Cross-entropy, 2,048 × 256,000",
    "layer_norm-1024-both": "Layer norm, 65,536 × 1,024",
    "rms_norm-4096-both": "RMS norm, 16,384 × 4,096",
    "adamw": "AdamW on ViT-L, in float32",
    "adamw-clipped": "The same with clipping",
}
BY_NAME = {workload.name: workload for workload in catalogue.ALL}
PAIRS = {
    **{f"NT-Xent, {rows:,} pairs × 128": nt_xent(rows) for rows in (256, 4096, 16384, 163840)},
    "MoCo, 256 × 128, queue of 65,536": BY_NAME["moco"],
    "CLIP, 32,768 × 768": BY_NAME["clip"],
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


def unexecuted(workload, contender, dtype):
    """The trace of a call in which no kernel runs, and its inputs."""
    meta_tensors = contenders.inputs(workload, dtype, workload.size, "meta")
    uninitialised = contenders.tree_map(
        lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype), meta_tensors
    )
    call = contenders.prepare(replace(workload, autocast=False), contender, uninitialised)
    with cupysim.trace(execute=False) as trace:
        call()
    return trace, uninitialised


def launches_and_peak(workload, contender, dtype):
    """The peak memory includes the results."""
    trace, _ = unexecuted(workload, contender, dtype)
    return len(trace.launches), trace.peak_bytes


def table_without_peers():
    def row(name, title):
        workload = BY_NAME[name]
        trace, inputs = unexecuted(workload, OURS, "bfloat16" if "bfloat16" in workload.types else "float32")
        sizes = contenders.floor_bytes(inputs), trace.peak_bytes
        return [title, len(trace.launches), *map(figures.mebibytes, sizes)]

    return figures.table(
        ["Workload", "Launches", "Inputs' MiB", "Peak MiB"], starmap(row, TITLES_ALONE.items())
    )


def table_of_paths():
    """For docs/contrastive.md: the peak MiB beyond the gradients, and in brackets the launches."""

    def cell(workload, dtype, precision, tiles):
        with tuning.override(mainloop="" if tiles else "cublas"):
            trace, inputs = unexecuted(replace(workload, precision=precision), OURS, dtype)
        extra = trace.peak_bytes - sum(inputs[name].nbytes for name in workload.wrt)
        return f"{figures.mebibytes(extra)} ({len(trace.launches):,})"

    ways = {
        "bfloat16": ("bfloat16", "highest", True),
        "The same on cuBLAS": ("bfloat16", "highest", False),
        'float32, `"high"`': ("float32", "high", True),
        "float32": ("float32", "highest", True),
    }
    rows = [[title, *(cell(workload, *way) for way in ways.values())] for title, workload in PAIRS.items()]
    return figures.table(["Loss", *ways], rows)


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
        launches, peaks = zip(*(launches_and_peak(workload, x, workload.types[0]) for x in BOTH), strict=True)
        if bandwidth_bound:
            for contender in BOTH:
                ratios[contender][title] = bytes_over_floor(workload, contender)
        over_floor = [f"{ratios[x][title]:.2f}" if bandwidth_bound else "" for x in BOTH]
        size = " × ".join(map(str, workload.size))
        rows.append([title, size, workload.types[0], *launches, *map(figures.mebibytes, peaks), *over_floor])
    columns = [f"{what}: {x}" for what in ("Launches", "Peak MiB", "Bytes / floor") for x in ("ours", "CuPy")]
    text = f"{CAPTION}.\n\n{figures.table(['Workload', 'Size', 'Type', *columns], rows)}"
    text = "\n".join([text, table_without_peers(), table_of_paths()])
    print(text)
    (folder / "counts.md").write_text(text, encoding="utf-8")

    peaks = {x: {n: launches_and_peak(nt_xent(n), x, "bfloat16")[1] / 2**20 for n in BATCHES} for x in BOTH}
    panels = [
        figures.bars(f"bytes moved over the floor, float32, {ROWS} × {WIDTH}", ratios),
        figures.curves("pairs of width 128, bfloat16", "NT-Xent with gradients: peak MiB", peaks),
    ]
    figures.plot(folder / "counts.png", CAPTION, panels, 7)


if __name__ == "__main__":
    main()
