"""How many rows score above a query's positive, or above each of its answers."""

from ..._runtime import params
from ..._runtime.dtypes import INT32, INT64
from ..._runtime.launch import Kernel, Launch, template
from ..._runtime.layout import PACK_BYTES, ceil_div, round_up
from ..._runtime.plan import Plan, View
from ..map import record_assign
from ..matmul import Kind, matrix
from .problem import CORPUS_STEP, MAX_PER_QUERY, Problem, Selector
from .rows import TEAM_THREADS, RowTeams
from .run import Search
from .streamed import StreamedSearch, streams
from .target import Target


def find_ranks(plan: Plan, problem: Problem, targets: View | None, ranks: View, *, by_index: bool) -> None:
    """`targets` has the shape of `ranks`. With `by_index`, an equal score at a lower index counts too."""
    if not (ranks.size and problem.corpus.shape[0]):
        record_assign(plan, ranks, 0)
    elif targets and targets.size > targets.shape[0]:
        _rank_answers(plan, problem, targets, ranks, by_index)
    elif streams(plan, problem):
        _stream_ranks(plan, problem, targets, ranks, by_index)
    else:
        struct = template("Rank", problem.compute, True, by_index)
        selector = Selector(
            "rank.cuh", struct, True, state_bytes=0, split_cost=CORPUS_STEP, fingerprints=True
        )
        search = Search(plan, problem, selector)
        positives = plan.empty((search.chunk, 2), problem.compute)
        for queries in search.chunks():
            place = queries.place
            _score_positives(plan, problem, place, targets, positives, ranks[place], fingerprints=queries.ids)
            search.sweep(queries, Target(positives, ranks[place]))


def _stream_ranks(plan: Plan, problem: Problem, targets: View | None, ranks: View, by_index: bool) -> None:
    """The stream scores the positives too. A copy of one then ties with it, and needs no fingerprint."""
    struct = template("Rank", problem.compute, False, by_index)
    selector = Selector("rank.cuh", struct, False, state_bytes=0, split_cost=CORPUS_STEP)
    search = StreamedSearch(plan, problem, selector)
    (queries,) = search.chunks()
    target = Target(plan.empty((search.chunk, 2), problem.compute), ranks)
    dtype = problem.corpus.dtype
    items = problem.corpus.shape[1]
    padded = plan.empty((search.chunk, round_up(items, PACK_BYTES // dtype.itemsize)), dtype)
    copies = padded.strided(problem.query.shape, padded.layout.byte_strides)
    _score_positives(plan, search.problem, queries.place, targets, target.states, ranks, copies=copies)
    rescore = selector._replace(struct=template("RescorePositive", problem.compute))
    search.sweep_copies(rescore, queries, copies, target)
    search.sweep(queries, target)


def _rank_answers(plan: Plan, problem: Problem, targets: View, ranks: View, by_index: bool) -> None:
    compute = problem.compute
    count = targets.shape[1]
    answer_words = 4 if compute.itemsize == 4 else 6
    selector = Selector(
        "answers.cuh",
        template("Answers", compute),
        True,
        state_bytes=count * (8 * answer_words + 2 * compute.itemsize + INT64.itemsize + INT32.itemsize),
        split_cost=CORPUS_STEP,
        kind=Kind.HARDEST,
        fingerprints=True,
        per_query=count,
        ties_by_index=by_index,
        states_by_split=False,
    )
    search = Search(plan, problem, selector)
    shape = search.chunk, count
    positives = plan.empty((*shape, 2), compute)
    fingerprints = plan.empty(shape, INT64)
    target = Target(plan.empty((*shape, answer_words), INT64), plan.empty(shape, INT32))
    assumes = (
        f"kTeamThreads == {TEAM_THREADS} && kMaxPerQuery == {MAX_PER_QUERY}",
        f"sizeof({template('Answer', compute)}) == {8 * answer_words}",
    )
    sort, total = (
        Kernel(("search/answers.cu",), template(name, compute), assumes=assumes)
        for name in ("sort_answers", "total_ranks")
    )
    for queries in search.chunks():
        place = queries.place
        packed = params.pack(queries=len(place), count=count)
        _score_positives(plan, problem, place, targets, positives, ranks[place], fingerprints=fingerprints)
        launch = Launch(sort, len(place), TEAM_THREADS, packed)
        plan.launch(launch, positives, fingerprints, target.states, target.output, queries.ids)
        search.sweep(queries, target)
        launch = Launch(total, ceil_div(len(place), TEAM_THREADS), TEAM_THREADS, packed)
        plan.launch(launch, target.states, target.output, ranks[place])


def _score_positives(
    plan: Plan,
    problem: Problem,
    place: range,
    targets: View | None,
    positives: View,
    ranks: View,
    *,
    fingerprints: View | None = None,
    copies: View | None = None,
) -> None:
    """It leaves either the positives' `fingerprints`, or `copies` of their rows."""
    query = problem.query[place]
    own_targets = targets and targets[place]
    per_query = ranks.size // len(place)
    keys = (
        problem.answers[range(place.start * per_query, place.stop * per_query)]
        if problem.answers
        else problem.corpus
    )
    fields = {
        "queries": problem.matrix(query),
        "keys": problem.matrix(keys),
        "copies": matrix(copies),
        "targets": matrix(own_targets),
        "per_query": per_query,
        "first_query": place.start,
        "metric": problem.metric_code,
        "key_rows": problem.corpus.shape[0],
        "are_given": problem.answers is not None,
    }
    expression = template(
        "score_positives", problem.input_type, problem.dtype, problem.row_type, copies is not None
    )
    launch = RowTeams.of(problem).launch("search/rank.cu", expression, fields, teams=ranks.size)
    plan.launch(launch, query, keys, own_targets, positives, ranks, fingerprints, copies)
