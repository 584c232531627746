"""An empty profile for one test, and a clock that says what the test wants."""

from contextlib import contextmanager
from unittest import mock

from cupyops._op import tuner
from cupyops._runtime import profile, timing, tuning


def as_a_new_process():
    profile._entries.cache_clear()
    profile._warned.clear()
    tuning.drop_plans()


@contextmanager
def clock(seconds_of):
    """`seconds_of` gets the names of a trial's tiles. Yields the names of all trials that were timed."""
    timed = []

    def seconds(run):
        tiles = "; ".join(x.tile for x in run.plan.passes.values()) if isinstance(run, tuner._Trial) else ""
        timed.append(tiles or "cublas")
        return seconds_of(timed[-1])

    with mock.patch.multiple(timing, seconds=seconds, can_time=lambda device: True):
        yield timed


def favouring(name):
    return clock(lambda tiles: 1.0 if name in tiles else 2.0)


def key_of_another_card(number):
    return f"Some card {number}, sm_80 x 108, kernels 0123456789abcdef, NVRTC 12.9"
