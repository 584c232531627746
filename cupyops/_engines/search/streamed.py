"""Takes a few queries past the corpus where it lies, and reads it once."""

from collections.abc import Iterator

from ..._runtime.layout import PACK_BYTES, round_up
from ..._runtime.plan import Plan, View
from ..._runtime.tuning import TUNING
from ..map import record_assign
from ..matmul import Consumer, Kind, Operand, Pass, vector
from ..matmul.stream import Stream, can_stream
from .problem import CORPUS_STEP, METRIC_CODES, Problem, Selector
from .stage import Stage
from .target import Target


def streams(plan: Plan, problem: Problem) -> bool:
    few = problem.query.shape[0] <= TUNING.search_max_streamed_queries
    return few and can_stream(_pass(problem), problem.corpus, plan.hardware)


class StreamedSearch:
    """As `Search`, for a problem that `streams`. Rounding would save no bytes, so nothing is rounded."""

    def __init__(self, plan: Plan, problem: Problem, selector: Selector) -> None:
        self._plan = plan
        self.problem = problem = problem._replace(precision="highest")
        self._selector = selector
        self._queries = Stage(plan, problem, problem.query, problem.query_ids, has_ids=selector.has_ids)
        self.chunk = problem.query.shape[0]
        affordable = TUNING.search_state_bytes // max(self.chunk * selector.state_bytes, 1)
        self._stream = Stream(plan, "search", _pass(problem), problem.corpus, affordable)
        self.splits = self._stream.config.splits

    def chunks(self) -> Iterator[Operand]:
        queries = self._queries.chunk(range(self.chunk))
        yield queries._replace(rows=self._padded_bits()) if self.problem.has_bits else queries

    def _padded_bits(self) -> View:
        """The queries as they are, in whole packs."""
        query = self.problem.query
        padded = self._plan.empty((self.chunk, round_up(query.shape[1], PACK_BYTES)), query.dtype)
        record_assign(self._plan, padded, 0)
        record_assign(self._plan, padded.strided(query.shape, padded.layout.byte_strides), query)
        return padded

    def sweep(self, queries: Operand, target: Target) -> None:
        """A selector with lists starts on a sample: one step of the corpus for each list of one merge."""
        problem = self.problem
        selector = self._selector
        rows = range(problem.corpus.shape[0])
        sampled = TUNING.search_merged_lists
        if selector.lists.kept and self.splits > sampled:
            self._launch(selector, queries, problem.corpus, rows[: sampled * CORPUS_STEP], target)
            target.share_thresholds(self._plan, selector.lists, self.chunk, filled=sampled)
            rows = rows[sampled * CORPUS_STEP :]
        self._launch(selector, queries, problem.corpus, rows, target)

    def sweep_copies(self, selector: Selector, queries: Operand, copies: View, target: Target) -> None:
        """Gives a selector the very scores that `sweep` makes for the rows of which these are copies."""
        self._launch(selector, queries, copies, range(copies.shape[0]), target)

    def _launch(self, selector: Selector, queries: Operand, x: View, rows: range, target: Target) -> None:
        problem = self.problem
        ids = problem.corpus_ids and problem.corpus_ids[rows]
        mask = problem.mask and problem.mask[rows]
        files, plain = selector.consumer
        consumer = Consumer(
            (*files, "search/streamed.cuh"),
            "SelectStreamed",
            (plain, selector.struct, problem.metric == "euclidean"),
            assumes=(f"kCorpusStep == {CORPUS_STEP}", METRIC_CODES),
        )
        fields = {
            "sweep": selector.sweep(queries.place, rows, self.splits),
            "ids": vector(ids),
            "mask": vector(mask),
            "metric": problem.metric_code,
            "negated": not problem.largest,
        }
        arguments = [queries.scales, queries.ids, ids, mask, target.states, target.output]
        if selector.kind is Kind.FILTERED:
            arguments += [target.bounds, target.excluded, None]
        self._stream.record(consumer, queries.rows, x[rows], fields, arguments)


def _pass(problem: Problem) -> Pass:
    sizes = problem.query.shape[0], problem.corpus.shape[0], problem.corpus.shape[1]
    dtype = problem.corpus.dtype if problem.has_bits else problem.input_type
    return Pass(Kind.SEARCH, *sizes, dtype, problem.column_bytes(problem.corpus_ids is not None))
