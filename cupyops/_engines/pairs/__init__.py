"""The Pairs engine: losses over all pairs of rows, in memory that is linear in the rows.

`problem` says what a loss asks for, and `table` where its rows lie and which of them meet. `consumers` are
its passes on the matmul engine. `resident` drives them for narrow rows, and `blocks`, with `cuts`, for all
others. `guide` marks the pairs that another model leaves out. `steps` has the launches around them, and `run`
orders it all.

With a process group, `exchange` sends `slices` of rows to be the other ranks' `guests`, and `shards` merges
the statistics of sharded classes. `home` is a rank's own part in both.
"""

from .exchange import Exchange, kept_bytes, slices_of
from .problem import MAX_SIZE, Epilogue, Gradients, Objective, Problem
from .run import run_pairs
from .shards import run_sharded
from .slices import Slices, fits_one_slice

__all__ = [
    "MAX_SIZE",
    "Epilogue",
    "Exchange",
    "Gradients",
    "Objective",
    "Problem",
    "Slices",
    "fits_one_slice",
    "kept_bytes",
    "run_pairs",
    "run_sharded",
    "slices_of",
]
