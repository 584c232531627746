"""The Search engine: chooses among all pairs of queries and corpus rows, in bounded memory.

`problem` says what is searched, and `stage` prepares chunks of rows. `run` sweeps the queries past them on
the matmul engine, for a selector that keeps what it wants of the scores in a `target`. `streamed` does so for
a few queries, without staging the corpus. `topk` with its `filters`, `ranks` and `nearest` are the searches.
"""

from .filters import Filters
from .nearest import find_hardest, find_nearest
from .problem import MAX_K, MAX_PER_QUERY, Problem, common_type
from .ranks import find_ranks
from .rows import TEAM_THREADS, RowTeams
from .topk import find_topk, rescore

__all__ = [
    "MAX_K",
    "MAX_PER_QUERY",
    "TEAM_THREADS",
    "Filters",
    "Problem",
    "RowTeams",
    "common_type",
    "find_hardest",
    "find_nearest",
    "find_ranks",
    "find_topk",
    "rescore",
]
