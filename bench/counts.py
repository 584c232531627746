"""Counts launches, bytes and peak memory beside plain CuPy, and writes counts.md and counts.png to a folder.

It needs no GPU: python -m cupysim -m bench.counts FOLDER
"""

import argparse
import warnings
from pathlib import Path

import torch

import cupysim
from bench import contenders, figures
from bench.names import COPY, CUPY, OURS
from bench.works import WORKS
from tests.support import traffic

ROWS, WIDTH = 8192, 128  # where bytes are counted, for which the kernels must run
BATCHES = [1024, 2048, 4096, 8192, 16384, 32768]
COUNTED = [work for work in WORKS if not work.name.endswith("-1024")]  # each has a twin of another size
BOTH = (OURS, CUPY)
CAPTION = "Counted on the simulator, not measured on a GPU"


def moved(work, contender):
    """The bytes, over the floor."""
    tensors = contenders.inputs(work, "float32", (ROWS, WIDTH))
    call = contenders.prepare(work, contender, tensors)
    with cupysim.trace() as trace:
        results = call()
    return traffic(trace) / contenders.floor_bytes(tensors, results)


def held(work, contender, dtype, size):
    """The launches, and the peak of memory with the results. No kernel runs."""
    forms = contenders.inputs(work, dtype, size, "meta")
    untouched = contenders.each(lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype), forms)
    call = contenders.prepare(work, contender, untouched)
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
    for work in COUNTED:
        streams = any(COPY in target.rivals for target in work.targets)
        launches, peaks = zip(*(held(work, x, work.types[0], work.size) for x in BOTH), strict=True)
        if streams:
            for contender in BOTH:
                ratios[contender][work.name] = moved(work, contender)
        over_floor = [f"{ratios[x][work.name]:.2f}" if streams else "" for x in BOTH]
        size = " × ".join(map(str, work.size))
        rows.append([work.name, size, work.types[0], *launches, *map(figures.mebibytes, peaks), *over_floor])
    columns = [f"{what}: {x}" for what in ("Launches", "Peak MiB", "Bytes / floor") for x in ("ours", "CuPy")]
    text = f"{CAPTION}.\n\n{figures.table(['Work', 'Size', 'Type', *columns], rows)}"
    print(text)
    (folder / "counts.md").write_text(text, encoding="utf-8")

    nt_xent = WORKS[0]
    peaks = {x: {n: held(nt_xent, x, "bfloat16", (n, 128))[1] / 2**20 for n in BATCHES} for x in BOTH}
    panels = [
        figures.bars(f"bytes moved over the floor, float32, {ROWS} × {WIDTH}", ratios),
        figures.curves("pairs of width 128, bfloat16", "NT-Xent with gradients: peak MiB", peaks),
    ]
    figures.plot(folder / "counts.png", CAPTION, panels, 7)


if __name__ == "__main__":
    main()
