"""The Search engine: chooses among all pairs of queries and corpus rows, in bounded memory.

`problem` says what is searched, and `stage` prepares windows of rows. `paths` makes their scores on tensor
cores or with cuBLAS, for a selector that keeps what it wants of them, and `run` orders those sweeps.
`selectors` has the three searches: the best k, a positive's rank, and the hardest rows of a batch.
"""

from .problem import MAX_K, Problem
from .selectors import find_hardest, find_ranks, find_topk
from .stage import RowTeams

__all__ = ["MAX_K", "Problem", "RowTeams", "find_hardest", "find_ranks", "find_topk"]
