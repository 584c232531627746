"""Takes the queries, in chunks, past the corpus, in windows. Both are bounded, so memory is too."""

from collections.abc import Iterator

from ..._runtime.plan import Plan
from ..._runtime.splitting import parts
from ..._runtime.tuning import TUNING
from .paths import Blocks, Target, Tiles, takes_tiles
from .problem import CORPUS_STEP, Problem, Selector
from .stage import Stage, Staged


class Search:
    """There is at least one query and one row. A selector needs a State for `chunk` queries and `splits`."""

    def __init__(self, plan: Plan, problem: Problem, selector: Selector) -> None:
        query, corpus, has_ids = problem.query, problem.corpus, selector.has_ids
        self._queries = Stage(plan, problem, query, problem.query_ids, has_ids=has_ids)
        self._corpus = Stage(
            plan,
            problem,
            corpus,
            problem.corpus_ids,
            has_ids=has_ids,
            fingerprints=selector.fingerprints,
            negated=not problem.largest,
        )
        most_queries = min(
            TUNING.search_window_bytes // self._queries.row_bytes,
            TUNING.search_state_bytes // max(selector.state_bytes, 1),
        )
        self._chunks = parts(range(query.shape[0]), most_queries)
        self._windows = parts(
            range(corpus.shape[0]), TUNING.search_window_bytes // self._corpus.row_bytes, CORPUS_STEP
        )
        if query is corpus and problem.largest and len(self._chunks) == len(self._windows) == 1:
            self._queries = self._corpus  # a batch that searches itself is staged once
        self._path = (Tiles if takes_tiles(plan, problem) else Blocks)(plan, problem, selector)
        self.chunk = len(self._chunks[0])
        self.splits = self._path.prepare(self.chunk, len(self._windows[0]))

    def chunks(self) -> Iterator[Staged]:
        return map(self._queries.window, self._chunks)

    def sweep(self, queries: Staged, target: Target) -> None:
        for window in self._windows:
            self._path.sweep(queries, self._corpus.window(window), target)
