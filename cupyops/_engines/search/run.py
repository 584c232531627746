"""Takes the queries, in chunks, past the corpus, in windows. Both are bounded, so memory is too."""

import itertools
import math
from collections.abc import Iterator

from ..._runtime.layout import PACK_BYTES, round_up
from ..._runtime.plan import Plan
from ..._runtime.splitting import Parts, parts
from ..._runtime.tuning import TUNING
from ..matmul import Consumer, Kind, Matmul, Operand, Pass, fuses
from ..matmul.config import SLICE
from .filters import record_id_ranges
from .problem import CORPUS_STEP, MATCH_CODES, Problem, Selector
from .stage import Stage
from .target import Target


def scores_per_turn(plan: Plan, problem: Problem) -> int:
    """The most scores of one query that a selector absorbs at once."""
    return SLICE if fuses(problem.dtype, problem.width, plan.hardware) else CORPUS_STEP


class Search:
    """There is at least one query and one row. A selector needs a State for `chunk` queries and `splits`."""

    def __init__(self, plan: Plan, problem: Problem, selector: Selector) -> None:
        self._plan = plan
        self.problem = problem
        self._selector = selector
        query = problem.query
        corpus = problem.corpus
        self._queries = Stage(plan, problem, query, problem.query_ids, has_ids=selector.has_ids)
        self._corpus = Stage(
            plan,
            problem,
            corpus,
            problem.corpus_ids,
            has_ids=selector.has_ids,
            fingerprints=selector.fingerprints,
            negated=not problem.largest,
            mask=problem.mask,
            shifts=problem.shifts,
        )
        most_queries = TUNING.search_state_bytes // max(selector.state_bytes, 1)
        if most_queries < query.shape[0]:  # smaller chunks leave room for the splits that fill a wave
            most_queries = min(most_queries, TUNING.search_split_chunk)
        most_queries = min(most_queries, TUNING.search_window_bytes // self._queries.row_bytes)
        most_rows = TUNING.search_window_bytes // self._corpus.row_bytes
        self._chunks = _query_parts(query.shape[0], most_queries)
        self._windows = parts(range(corpus.shape[0]), most_rows, CORPUS_STEP)
        if query is corpus and problem.largest and len(self._chunks) == len(self._windows) == 1:
            self._queries = self._corpus  # a batch that searches itself is staged once
        self.chunk = len(self._chunks[0])

        self._height, self._length = _launch_size(plan, problem, self.chunk, len(self._windows[0]))
        column_bytes = problem.column_bytes(selector.has_ids)
        sizes = self._height, self._length, problem.width
        self._matmul = Matmul(plan, "search", Pass(selector.kind, *sizes, problem.dtype, column_bytes))
        assert self._matmul.config.slice_columns <= scores_per_turn(plan, problem)
        affordable = TUNING.search_state_bytes // max(
            self.chunk * selector.state_bytes * selector.states_by_split, 1
        )
        self.splits = self._matmul.split(
            most=min(self._length // selector.split_cost, affordable),
            overhead=selector.split_cost / CORPUS_STEP,
            step=CORPUS_STEP,
        )
        self._samples = self._sample_sizes(corpus.shape[0])
        self._consumer = Consumer(
            *selector.consumer,
            (selector.struct, problem.metric == "euclidean"),
            assumes=(f"kCorpusStep == {CORPUS_STEP}", MATCH_CODES),
        )

    def chunks(self) -> Iterator[Operand]:
        return map(self._queries.chunk, self._plan.loop(self._chunks, unroll=self._chunks.period))

    def sweep(self, queries: Operand, target: Target) -> None:
        windows = self._plan.loop(self._windows, peeled=self._windows.holding(*self._samples))
        for window in map(self._corpus.chunk, windows):
            start = window.place.start
            stop = window.place.stop
            cuts = sorted({start, stop, *(size for size in self._samples if size in window.place)})
            for first, end in itertools.pairwise(cuts):
                if first in self._samples:
                    target.share_thresholds(self._plan, self._selector.lists, len(queries.place))
                self._sweep_rows(queries, window.part(range(first - start, end - start)), target)

    def _sample_sizes(self, rows: int) -> list[int]:
        """The numbers of rows after which the splits share their thresholds.

        A split alone sees too few rows to raise its threshold far. The samples are the corpus's first rows,
        and keep their candidates, so no product is made twice.
        """
        selector = self._selector
        sizes = []
        if selector.lists.kept and self._matmul.config.fused:
            while (rows := rows // TUNING.search_sample_growth) >= self.splits * selector.split_cost:
                sizes.append(round_up(rows, self.splits * CORPUS_STEP))
        return sizes

    def _sweep_rows(self, queries: Operand, rows: Operand, target: Target) -> None:
        loop = self._plan.loop
        query_parts = _query_parts(len(queries.place), self._height)
        for some_rows in loop(parts(range(len(rows.place)), self._length, CORPUS_STEP)):
            for some in loop(query_parts, unroll=query_parts.period):
                self._launch(queries.part(some), rows.part(some_rows), target.part(some))

    def _launch(self, queries: Operand, rows: Operand, target: Target) -> None:
        sweep = self._selector.sweep(queries.place, rows.place, self.splits)
        arguments = [queries.scales, queries.ids, rows.scales, rows.ids, target.states, target.output]
        if self._selector.kind is Kind.FILTERED:
            skips = self._selector.match != "other" and self._matmul.config.fused
            arguments += [
                target.bounds,
                target.excluded,
                record_id_ranges(self._plan, rows) if skips else None,
            ]
        self._matmul.record(self._consumer, queries.rows, rows.rows, sweep, arguments)


def _query_parts(queries: int, most: int) -> Parts:
    """Large parts all have one alignment, so that a plan's loop over them need not be unrolled."""
    aligned = 16 * PACK_BYTES <= most < queries
    return parts(range(queries), most, PACK_BYTES if aligned else 1)


def _launch_size(plan: Plan, problem: Problem, queries: int, rows: int) -> tuple[int, int]:
    """The most queries and rows in one launch. cuBLAS's blocks are near squares, since thin ones are slow."""
    if not fuses(problem.dtype, problem.width, plan.hardware):
        items = TUNING.search_block_bytes // problem.compute.itemsize
        queries = len(_query_parts(queries, max(math.isqrt(items), items // round_up(rows, CORPUS_STEP)))[0])
        rows = len(parts(range(rows), items // queries, CORPUS_STEP)[0])
    return queries, round_up(rows, CORPUS_STEP)
