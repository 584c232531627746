"""The contenders' names and the form of a target. Recorded runs hold these strings, so they must stay."""

from typing import NamedTuple

OURS, OURS_TORCH = "cupyops", "cupyops.torch"
FORCED = {f"cupyops-{mainloop}": mainloop for mainloop in ("sm90", "sm80", "cublas")}
CUPY, EAGER, COMPILED = PEERS = "plain-cupy", "torch-eager", "torch-compile"
CHUNKED, GRAM = "torch-chunked", "torch-NxN"
BARE = "bare-function"
COPY = "copy"  # not run: the time that the workload's least traffic takes at the run's copy bandwidth
PLANNED = "planned"  # the key of a record's line that has the targets of every workload


class Target(NamedTuple):
    """The least `quantity` among the peers must be at least `ratio` times that of cupyops."""

    ratio: float
    peers: tuple[str, ...]
    quantity: str = "seconds"
