"""Who is timed, and what is asked of cupyops against them. A saved run holds these words."""

from typing import NamedTuple

OURS, OURS_BY_TORCH, OURS_BY_CUBLAS = "cupyops", "cupyops.torch", "cupyops-cublas"
CUPY, EAGER, COMPILED = PEERS = "plain-cupy", "torch-eager", "torch-compile"
CHUNKED, BY_ROWS = "torch-chunked", "torch-NxN"
COPY = "copy"  # no contender: the work's floor of bytes at the run's copy bandwidth


class Target(NamedTuple):
    """The least `quantity` among the rivals must be at least `ratio` times that of cupyops."""

    ratio: float
    rivals: tuple[str, ...]
    quantity: str = "seconds"
