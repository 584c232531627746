"""Runs one job of `tune` on the card. A line of JSON tells its parent of each step before it is taken."""

import json
import sys
from functools import partial
from typing import Any

import cupy

from .._op import tuner
from .._runtime import profile, timing
from .._runtime.profile import Entry
from .._runtime.tuning import TUNING, override
from . import checks, workloads
from .command import MARK


def _tell(**message: Any) -> None:
    print(MARK + json.dumps(message), flush=True)


def check(path: str) -> None:
    for each in checks.CHECKS[path]:
        _tell(step=each.name, blames=path)
        checks.run(path, each)


class _Reporter(tuner.Listener):
    def __init__(self, workload: str) -> None:
        self._workload = workload

    def trying(self, name: str) -> None:
        _tell(step=f"{self._workload}: {name}", blames=name)

    def wrong(self, name: str) -> None:
        _tell(refused=name, why=f"{self._workload}: its result differs from the default's")

    def found(self, device: int, news: Entry, default_seconds: float, best_seconds: float) -> None:
        path, *tiles = (each.winner for each in news.timings)
        winner = "; ".join(dict.fromkeys(tiles)) if path == "default" else path
        _tell(news=news._asdict(), row=[self._workload, default_seconds, best_seconds, winner])


def _time_launch_size(name: str) -> None:
    call = workloads.LAUNCHES[name]()
    default = best = getattr(TUNING, name)
    expected = call()

    def seconds_with(size: int) -> float:
        with override(**{name: size}):
            call()  # which makes the plan
            return timing.seconds(call)

    for size in (each for each in profile.LAUNCH_SIZES[name] if each != default):
        _tell(step=f"{name} = {size}", blames=f"{name} = {size}")
        with override(**{name: size}):
            right = timing.agree(call(), expected)
        if not right:
            _tell(refused=f"{name} = {size}", why="its result differs from the default's")
        elif timing.race(partial(seconds_with, best), partial(seconds_with, size)).upset:
            best = size
    final = timing.race(partial(seconds_with, default), partial(seconds_with, best))
    _tell(news=Entry(launch_sizes=((name, best),))._asdict(), row=[name, *final[:2], str(best)])


def time(device: int, entry: Entry, done: list[str]) -> None:
    profile.adopt(device, entry)
    for name in (each for each in (*workloads.PRODUCTS, *workloads.LAUNCHES) if each not in done):
        _tell(step=name, blames="", begins=name)
        try:
            if name in workloads.LAUNCHES:
                _time_launch_size(name)
            else:
                call = workloads.PRODUCTS[name]()
                with override(mainloop=""), tuner.listening(_Reporter(name)):
                    call()
        except cupy.cuda.memory.OutOfMemoryError:
            _tell(step=f"{name} does not fit the free memory", blames="")
        cupy.get_default_memory_pool().free_all_blocks()


def main() -> None:
    job = json.loads(sys.argv[1])
    cupy.cuda.Device(job["device"]).use()
    try:
        cupy.cuda.Device().synchronize()  # a busy or full card fails here, with no mainloop to blame
        if "check" in job:
            check(job["check"])
        else:
            time(job["device"], Entry.parse(job["entry"]), job["done"])
        cupy.cuda.Device().synchronize()
    except Exception as error:
        if isinstance(error, MemoryError):
            _tell(step="allocating", blames="")
        _tell(failed=f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
    else:
        _tell(ended=True)


if __name__ == "__main__":
    main()
