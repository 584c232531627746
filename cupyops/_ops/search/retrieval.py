"""Searching a corpus: the best rows for each query, and the rank of a given one."""

from typing import Annotated, Any, Literal, TypeAlias

import cupy

from ..._engines import search
from ..._engines.pairs import MAX_SIZE
from ..._op.arguments import Integers, Precision, Rule
from ..._op.declaration import Arguments, Op, Request, Spec
from ..._op.pairwise import check_one_width
from ..._runtime.call import Array, Call
from ..._runtime.dtypes import INT64, compute_type, promote
from ..._runtime.plan import Plan, View


def _k(call: Call, name: str, value: Any) -> int:
    return call.integer(name, value, 1, search.MAX_K)


K: TypeAlias = Annotated[int, Rule("count", _k)]
Metric: TypeAlias = Literal["cosine", "dot", "euclidean"]
Match: TypeAlias = Literal["all", "other", "same"]


def check_rows(call: Call, **arrays: View) -> None:
    check_one_width(call, arrays)
    for name, x in arrays.items():
        if max(x.shape) > MAX_SIZE:
            raise ValueError(call.message(name, f"have sizes of at most {MAX_SIZE}", f"shape {x.shape}"))


class _TopK(Op):
    saved_arrays = 1  # the indices

    def check(self, call: Call, args: Arguments) -> None:
        check_rows(call, query=args.query, corpus=args.corpus)
        for name, rows in (("query_ids", args.query), ("corpus_ids", args.corpus)):
            if ids := getattr(args, name):
                call.shape(name, ids.shape, rows.shape[:1])
            elif args.match != "all":
                raise ValueError(call.message(name, f"be given if match is {args.match!r}", None))

    def result(self, args: Arguments) -> Spec:
        dtype = compute_type(promote([args.query.dtype, args.corpus.dtype]))
        return Spec((*args.query.shape[:1], args.k), dtype)

    def state(self, args: Arguments) -> list[Spec]:
        return [Spec(self.result(args).shape, INT64)]

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        assert request.value
        problem = search.Problem(args.query, args.corpus, args.metric, args.precision, largest=args.largest)
        if args.match != "all":
            problem = problem._replace(query_ids=args.query_ids, corpus_ids=args.corpus_ids)
        search.find_topk(plan, problem, args.match == "same", request.value, request.state[0])


class _PositiveRank(Op):
    def check(self, call: Call, args: Arguments) -> None:
        check_rows(call, query=args.query, key=args.key)
        queries = args.query.shape[0]
        keys = args.key.shape[0]
        if args.targets:
            call.shape("targets", args.targets.shape, (queries,))
        elif keys < queries:
            needed = f"have at least the {queries} rows of query, unless targets is given"
            raise ValueError(call.message("key", needed, keys))

    def result(self, args: Arguments) -> Spec:
        return Spec(args.query.shape[:1], INT64)

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        assert request.value
        problem = search.Problem(args.query, args.key, args.metric, args.precision)
        search.find_ranks(plan, problem, args.targets, request.value)


TOPK = _TopK()
POSITIVE_RANK = _PositiveRank()


@TOPK.declares
def topk_similarity(
    query: Array,
    corpus: Array,
    k: K = 10,
    *,
    metric: Metric = "cosine",
    query_ids: Integers | None = None,
    corpus_ids: Integers | None = None,
    match: Match = "all",
    largest: bool = True,
    precision: Precision = "highest",
) -> tuple[cupy.ndarray, cupy.ndarray]:
    """For each query, the k rows of the corpus that score highest, without the matrix of all scores.

    The products of all pairs choose a few more than k rows. Those are scored anew from the rows as given,
    which sets the result and its order.

    Args:
        query: (Q, D).
        corpus: (N, D). It is read where it lies.
        k: from 1 to 1024. It may exceed N.
        metric: the score is q · c / (‖q‖ ‖c‖) for "cosine", q · c for "dot" and −‖q − c‖ for "euclidean".
        query_ids, corpus_ids: (Q,) and (N,) integers, for `match`.
        match: "other" keeps the rows whose id differs from the query's, "same" those with its id, and "all"
            ignores the ids.
        largest: if False, the lowest scores, lowest first.
        precision: "high" rounds float32 rows to float16 for the choice alone. So does "auto" where TF32 is
            allowed, and on tensors under autocast.

    Returns:
        (scores, indices), each (Q, k): float32, or float64 for float64 input, and int64. The best comes
        first, and a tie goes to the lower index. A NaN score is never chosen. Places left empty hold the
        index −1 and the score −∞, or +∞ if not `largest`. There is no gradient.

    Example:
        >>> corpus = cupy.asarray([[1, 0], [0, 2], [3, 4]], np.float32)
        >>> scores, indices = cupyops.topk_similarity(cupy.asarray([[0, 1]], np.float32), corpus, 2)
        >>> [round(cos, 4) for cos in scores[0].tolist()], indices[0].tolist()  # of the cosines 0, 1 and 4/5
        ([1.0, 0.8], [1, 2])
    """
    choice = metric, query_ids, corpus_ids, match, largest, precision
    scores, indices = TOPK.value_and_state(query, corpus, k, *choice)
    return scores, indices


@POSITIVE_RANK.declares
def positive_rank(
    query: Array,
    key: Array,
    *,
    targets: Integers | None = None,
    metric: Metric = "cosine",
    precision: Precision = "highest",
) -> cupy.ndarray:
    """For each query, how many keys score strictly above its positive, without the matrix of all scores.

    Args:
        query: (Q, D).
        key: (N, D). It is read where it lies.
        targets: (Q,) integers, each query's positive among the keys. By default query i has key i.
        metric: "cosine", "dot" or "euclidean", as in `topk_similarity`.
        precision: "high" rounds float32 rows to float16 for every score but the positive's. So does "auto"
            where TF32 is allowed, and on tensors under autocast.

    Returns:
        (Q,) int64. Recall@k is the mean of rank < k, and the mean reciprocal rank that of 1 / (rank + 1).
        Neither a copy of the positive nor a NaN key counts. A target that is out of range, or a positive
        whose score is NaN, gives N.

    Example:
        >>> query = cupy.asarray([[0, 1], [0, 1]], np.float32)
        >>> key = cupy.asarray([[1, 0], [0, 2], [3, 4]], np.float32)
        >>> cupyops.positive_rank(query, key).tolist()  # the cosines are 0, 1 and 4/5 for both
        [2, 0]
    """
    return POSITIVE_RANK.forward(query, key, targets, metric, precision)
