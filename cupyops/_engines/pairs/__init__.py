"""The Pairs engine: losses over all pairs of rows, in memory that is linear in the rows.

`problem` says what a loss asks for, and `table` where its rows lie and which of them meet. `tiles` (tensor
cores) or `blocks` (cuBLAS) makes the logits, `plan` has the launches around them, and `run` orders them.
"""

from .mma import widest_tile
from .problem import MAX_SIZE, Epilogue, Gradients, Objective, Problem
from .run import run_pairs

__all__ = ["MAX_SIZE", "Epilogue", "Gradients", "Objective", "Problem", "run_pairs", "widest_tile"]
