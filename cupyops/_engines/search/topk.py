"""The best k rows for each query: among all by a sweep, or among its own candidates."""

import math

from ..._runtime.dtypes import INT32
from ..._runtime.launch import template
from ..._runtime.layout import ceil_log2, round_up
from ..._runtime.plan import Plan, View
from ..._runtime.tuning import TUNING
from ..map import record_assign
from ..matmul import Kind, matrix, vector
from .filters import BOUNDS_ITEMS, Filters, record_bounds, record_excluded
from .problem import CORPUS_STEP, MATCHES, MAX_K, ListShape, Problem, Selector
from .rows import RowTeams
from .run import Search, scores_per_turn
from .streamed import StreamedSearch, streams
from .target import Target


def _record_no_rows(plan: Plan, problem: Problem, scores: View, indices: View) -> None:
    record_assign(plan, scores, -math.inf if problem.largest else math.inf)
    record_assign(plan, indices, -1)


def find_topk(plan: Plan, problem: Problem, filters: Filters, scores: View, indices: View) -> None:
    if not (scores.size and problem.corpus.shape[0]):
        return _record_no_rows(plan, problem, scores, indices)
    compute = problem.compute
    k = scores.shape[1]
    has_ids = problem.query_ids is not None
    kept = k + TUNING.search_spare_candidates
    candidate_bytes = 2 * compute.itemsize
    streamed = streams(plan, problem)
    turn = CORPUS_STEP if streamed else scores_per_turn(plan, problem)
    # A pruning leaves 1.25 kept at most, and kept more if many nearly tie. It must free room for many.
    capacity = 9 * kept // 4 + TUNING.search_list_room + turn
    lists = ListShape(kept, round_up(capacity, 4))
    filtered = filters.has_bounds or bool(filters.exclude) or problem.match != "other"
    filter_bytes = filters.per_query * INT32.itemsize + filters.has_bounds * BOUNDS_ITEMS * compute.itemsize
    selector = Selector(
        "lists.cuh",
        template("TopK", compute, has_ids),
        has_ids,
        state_bytes=(1 + lists.capacity) * candidate_bytes + filter_bytes,
        split_cost=TUNING.search_split_cost_in_lists * lists.capacity,
        kind=Kind.FILTERED if filtered else Kind.SEARCH,
        match=problem.match,
        lists=lists,
        per_query=filters.per_query,
    )
    search = (StreamedSearch if streamed else Search)(plan, problem, selector)
    heads = plan.empty((search.chunk, search.splits, 2), compute)
    candidates = plan.empty((search.chunk, search.splits, lists.capacity, 2), compute)
    for queries in search.chunks():
        place = queries.place
        bounds = record_bounds(plan, search.problem, filters, place)
        target = Target(heads, candidates, bounds, record_excluded(plan, problem, filters, place))
        search.sweep(queries, target)
        query = problem.query[place]
        fields = {
            "queries": problem.matrix(query),
            "corpus": problem.matrix(problem.corpus),
            "lists": lists,
            "splits": search.splits,
            "group": target.merge_groups(plan, lists, len(place)),
            "k": k,
            "metric": problem.metric_code,
            "largest": problem.largest,
        }
        launch = RowTeams.of(problem).launch(
            "search/topk.cu",
            template("finish_topk", problem.input_type, problem.row_type),
            fields,
            blocks=len(place),
            shared=2 * kept * candidate_bytes,
            assumes=[
                f"sizeof({template(name, compute)}) == {candidate_bytes}"
                for name in ("Candidate", "ListHead")
            ],
        )
        plan.launch(launch, query, problem.corpus, heads, candidates, bounds, scores[place], indices[place])


def rescore(
    plan: Plan, problem: Problem, filters: Filters, candidates: View, scores: View, indices: View
) -> None:
    """As `find_topk`, among each query's own `candidates` (kernels_cu/search/candidates.cu)."""
    if not (candidates.size and problem.corpus.shape[0]):
        return _record_no_rows(plan, problem, scores, indices)
    queries, k = scores.shape
    count = candidates.shape[1]
    places = 1 << ceil_log2(max(k + 1, min(count, 2 * MAX_K)))
    fields = {
        "queries": problem.matrix(problem.query),
        "corpus": problem.matrix(problem.corpus),
        "candidates": matrix(candidates),
        "excluded": matrix(filters.exclude),
        **filters.bound_fields,
        "mask": vector(problem.mask),
        "query_ids": vector(problem.query_ids),
        "corpus_ids": vector(problem.corpus_ids),
        "count": count,
        "excluded_count": filters.per_query,
        "places": places,
        "k": k,
        "metric": problem.metric_code,
        "largest": problem.largest,
        "match": MATCHES.index(problem.match),
    }
    launch = RowTeams.of(problem).launch(
        "search/candidates.cu",
        template("score_candidates", problem.input_type, problem.row_type),
        fields,
        blocks=queries,
        shared=places * 2 * problem.compute.itemsize,
    )
    rows = problem.query, problem.corpus, candidates, filters.exclude
    ids = problem.mask, problem.query_ids, problem.corpus_ids
    plan.launch(launch, *rows, *filters.bound_arguments, *ids, scores, indices)
