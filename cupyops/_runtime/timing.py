"""Times two ways to do the same work against each other, on the current device and stream."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import cupy

_ROUNDS = 7
_LEAST_GAIN = 0.02  # clocks drift by about this much between one run and the next
_TOLERANCE = 0.02  # two right ways differ by a few roundings to bfloat16, and a wrong one by far more


def is_simulated(device: int) -> bool:
    return b"cupysim" in cupy.cuda.runtime.getDeviceProperties(device)["name"]


def can_time(device: int) -> bool:
    return not is_simulated(device)


def seconds(run: Callable[[], object]) -> float:
    start = cupy.cuda.Event()
    end = cupy.cuda.Event()
    start.record()
    run()
    end.record()
    end.synchronize()
    return float(cupy.cuda.get_elapsed_time(start, end)) / 1000


class Race(NamedTuple):
    champion: float  # the median seconds
    challenger: float
    upset: bool  # whether the challenger won by more than the noise


def race(champion: Callable[[], float], challenger: Callable[[], float]) -> Race:
    """Each runs once and gives its seconds. They take turns, so that a warming card slows both."""
    times = [(champion(), challenger()) for _ in range(_ROUNDS)]
    (fast, usual, _), (_, other, slow) = (statistics.quantiles(each) for each in zip(*times, strict=True))
    return Race(usual, other, slow < fast * (1 - _LEAST_GAIN))


def agree(got: cupy.ndarray, expected: cupy.ndarray) -> bool:
    """In norm. What is not finite must be so in both."""
    got, expected = (x.astype("float64" if x.itemsize == 8 else "float32") for x in (got, expected))
    finite = cupy.isfinite(expected)
    if not (cupy.isfinite(got) == finite).all():
        return False
    error, size = (
        cupy.square(cupy.where(finite, x, 0), dtype="float64").sum() for x in (got - expected, expected)
    )
    return bool(error <= _TOLERANCE**2 * size)
