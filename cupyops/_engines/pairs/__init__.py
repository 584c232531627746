"""The Pairs engine: losses over all pairs of rows, in memory that is linear in the rows.

`problem` says what a loss asks for, and `table` where its rows lie and which of them meet. `consumers` are
its passes on the matmul engine. `resident` drives them for narrow rows, and `blocks`, with `cuts`, for all
others. `guide` marks the pairs that another model leaves out. `steps` has the launches around them, and `run`
orders it all.
"""

from .problem import MAX_SIZE, Epilogue, Gradients, Objective, Problem
from .run import run_pairs

__all__ = ["MAX_SIZE", "Epilogue", "Gradients", "Objective", "Problem", "run_pairs"]
