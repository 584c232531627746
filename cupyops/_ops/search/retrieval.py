"""Searching a corpus: the best rows for each query, and the rank of a given one."""

import warnings
from typing import Annotated, Any, Literal, TypeAlias

import cupy
import numpy as np

from ..._engines import search
from ..._engines.pairs import MAX_SIZE
from ..._op.arguments import Integers, Precision, Rule, array_rule
from ..._op.declaration import Arguments, Function, Op, Request, Spec
from ..._op.pairwise import check_one_width
from ..._runtime.call import Array, Call, Operand, host_scalar
from ..._runtime.dtypes import BOOLS, FLOATS, INT64, UINT8, TypeSet, compute_type
from ..._runtime.plan import Plan, View

_INT8 = np.dtype(np.int8)
_SEARCHED = TypeSet(f"int8, uint8, {FLOATS.description}", FLOATS.dtypes | {_INT8, UINT8})
_BOUNDS = ("min_score", "max_score")


def _k(call: Call, name: str, value: Any) -> int:
    return call.integer(name, value, 1, search.MAX_K)


K: TypeAlias = Annotated[int, Rule("count", _k)]
Rows: TypeAlias = Annotated[Array, array_rule(_SEARCHED)]
Mask: TypeAlias = Annotated[Array, array_rule(BOOLS)]
Metric: TypeAlias = Literal["cosine", "dot", "euclidean", "hamming"]
Match: TypeAlias = Literal["all", "other", "same", "earlier"]
Ties: TypeAlias = Literal["best", "index"]


def check_rows(call: Call, **arrays: View) -> None:
    check_one_width(call, arrays)
    for name, x in arrays.items():
        if max(x.shape) > MAX_SIZE:
            raise ValueError(call.message(name, f"have sizes of at most {MAX_SIZE}", f"shape {x.shape}"))


def _check_searched(call: Call, metric: str, **arrays: View) -> None:
    check_rows(call, **arrays)
    (first_name, first), (second_name, second) = arrays.items()
    for name, x in arrays.items():
        if metric == "hamming" and x.dtype in FLOATS:
            raise TypeError(
                call.message(name, "be packed bits, uint8 or int8, if metric is 'hamming'", x.dtype)
            )
        if metric != "hamming" and x.dtype == UINT8:
            needed = f"be int8, {FLOATS.description}, unless metric is 'hamming'"
            raise TypeError(call.message(name, needed, x.dtype))
    if metric == "hamming" and first.dtype != second.dtype:
        raise TypeError(call.message(second_name, f"be {first.dtype} like {first_name}", second.dtype))
    if metric == "hamming" and first.shape[1] > 2**20:  # float32 counts that many bits exactly
        raise ValueError(call.message(first_name, f"have at most {2**20} bytes a row", first.shape[1]))


def _check_lists(call: Call, name: str, x: View, queries: int, most: int) -> None:
    if x.ndim != 2 or x.shape[0] != queries or x.shape[1] > most:
        raise ValueError(call.message(name, f"have shape ({queries}, at most {most})", f"shape {x.shape}"))


def split_bounds(*bounds: Any) -> list[Any]:
    """The declared arguments for min_score and max_score: both as host floats, and then both as arrays."""
    on_host = [x is None or isinstance(x, float) or host_scalar(x) is not None for x in bounds]
    return [
        x if is_host == wanted else None
        for wanted in (True, False)
        for x, is_host in zip(bounds, on_host, strict=True)
    ]


def _host_bound(call: Call, name: str, value: Any) -> float:
    bound = call.real(name, value)
    if bound != bound:
        raise ValueError(call.message(name, "not be NaN", value))
    return bound


Bound: TypeAlias = Annotated[Operand, Rule("float", _host_bound)]


def _bounds_of_queries(call: Call, name: str, value: Any) -> Any:
    return call.array(name.removesuffix("s"), value, FLOATS)


class _TopK(Op):
    saved_arrays = 1  # the indices

    def declares(self, function: Function) -> Function:
        """A bound that is an array becomes a further argument, by `split_bounds`."""
        super().declares(function)
        self.rules |= {f"{name}s": Rule("array", _bounds_of_queries, optional=True) for name in _BOUNDS}
        return function

    def check(self, call: Call, args: Arguments) -> None:
        _check_searched(call, args.metric, query=args.query, corpus=args.corpus)
        queries = args.query.shape[0]
        for name, rows in (("query_ids", args.query), ("corpus_ids", args.corpus)):
            if ids := getattr(args, name):
                call.shape(name, ids.shape, rows.shape[:1])
            elif args.match != "all":
                raise ValueError(call.message(name, f"be given if match is {args.match!r}", None))
        for name in _BOUNDS:
            if bounds := getattr(args, f"{name}s"):
                call.broadcasts_to(name, bounds.shape, (queries,))
        for name, most in (("exclude", search.MAX_PER_QUERY), ("candidates", MAX_SIZE)):
            if lists := getattr(args, name):
                _check_lists(call, name, lists, queries, most)
        if args.corpus_mask:
            call.shape("corpus_mask", args.corpus_mask.shape, args.corpus.shape[:1])
        # Here a warning costs a cached call nothing, and breaks no compiled graph.
        if args.match == "all" and (args.query_ids or args.corpus_ids):
            hint = "match='other' leaves out the rows with the query's id"
            warnings.warn(f"{call.name}: the ids are ignored, since match is 'all'; {hint}", stacklevel=1)

    def result(self, args: Arguments) -> Spec:
        dtype = compute_type(search.common_type(args.query.dtype, args.corpus.dtype))
        return Spec((*args.query.shape[:1], args.k), dtype)

    def state(self, args: Arguments) -> list[Spec]:
        return [Spec(self.result(args).shape, INT64)]

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        assert request.value
        problem = search.Problem(
            args.query, args.corpus, args.metric, args.precision, largest=args.largest, mask=args.corpus_mask
        )
        if args.match != "all":
            problem = problem._replace(query_ids=args.query_ids, corpus_ids=args.corpus_ids, match=args.match)
        least, most = (x and x.broadcast_to(args.query.shape[:1]) for x in (args.min_scores, args.max_scores))
        exclude = args.exclude if args.exclude and args.exclude.size else None
        filters = search.Filters(least or args.min_score, most or args.max_score, exclude)
        if args.candidates:
            search.rescore(plan, problem, filters, args.candidates, request.value, request.state[0])
        else:
            search.find_topk(plan, problem, filters, request.value, request.state[0])


class _PositiveRank(Op):
    def check(self, call: Call, args: Arguments) -> None:
        _check_searched(call, args.metric, query=args.query, key=args.key)
        queries = args.query.shape[0]
        keys = args.key.shape[0]
        if args.targets and args.targets.ndim == 2:
            _check_lists(call, "targets", args.targets, queries, search.MAX_PER_QUERY)
        elif args.targets:
            call.shape("targets", args.targets.shape, (queries,))
        elif keys < queries:
            needed = f"have at least the {queries} rows of query, unless targets is given"
            raise ValueError(call.message("key", needed, keys))

    def result(self, args: Arguments) -> Spec:
        answers = () if args.targets is None else args.targets.shape[1:2]
        return Spec((*args.query.shape[:1], *answers), INT64)

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        assert request.value
        problem = search.Problem(
            args.query, args.key, args.metric, args.precision, answers=getattr(args, "answers", None)
        )
        search.find_ranks(plan, problem, args.targets, request.value, by_index=args.ties == "index")


TOPK = _TopK()
POSITIVE_RANK = _PositiveRank()


@TOPK.declares
def topk_similarity(
    query: Rows,
    corpus: Rows,
    k: K = 10,
    *,
    metric: Metric = "cosine",
    query_ids: Integers | None = None,
    corpus_ids: Integers | None = None,
    match: Match = "all",
    largest: bool = True,
    precision: Precision = "highest",
    exclude: Integers | None = None,
    corpus_mask: Mask | None = None,
    candidates: Integers | None = None,
    min_score: Bound | None = None,
    max_score: Bound | None = None,
) -> tuple[cupy.ndarray, cupy.ndarray]:
    """For each query, the k rows of the corpus that score highest, without the matrix of all scores.

    The products of all pairs choose a few more than k rows. Those are scored anew from the rows as given,
    which sets the result and its order.

    Args:
        query: (Q, D), of a float type or int8.
        corpus: (N, D), likewise. It is read where it lies.
        k: from 1 to 1024. It may exceed N.
        metric: the score is q · c / (‖q‖ ‖c‖) for "cosine", q · c for "dot" and −‖q − c‖ for "euclidean". For
            "hamming" both inputs are packed bits, uint8 or int8, and it is −(the bits that differ).
        query_ids, corpus_ids: (Q,) and (N,) integers, for `match`.
        match: "other" keeps the rows whose id differs from the query's, "same" those with its id, and
            "earlier" those with a lower one. "all" ignores the ids, and warns if any are given.
        largest: if False, the lowest scores, lowest first.
        precision: "high" rounds float32 rows to float16 for the choice alone. So does "auto" where TF32 is
            allowed, and on tensors under autocast.
        exclude: (Q, P) indices of rows that the query must not get, with P ≤ 1024.
        corpus_mask: (N,) bool. Only the rows where it is true are searched.
        candidates: (Q, C) indices of the only rows that are scored for the query. Here and in `exclude`, an
            index out of range, such as −1, is padding.
        min_score, max_score: floats, or (Q,) arrays. Every score that is returned lies within them. A row
            within the products' rounding of one may be missed.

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
    filters = exclude, corpus_mask, candidates, *split_bounds(min_score, max_score)
    scores, indices = TOPK.value_and_state(query, corpus, k, *choice, *filters)
    return scores, indices


@POSITIVE_RANK.declares
def positive_rank(
    query: Rows,
    key: Rows,
    *,
    targets: Integers | None = None,
    metric: Metric = "cosine",
    precision: Precision = "highest",
    ties: Ties = "best",
) -> cupy.ndarray:
    """For each query, how many keys score strictly above its positive, without the matrix of all scores.

    Args:
        query: (Q, D).
        key: (N, D). It is read where it lies.
        targets: (Q,) integers, each query's positive among the keys. By default query i has key i.
            With (Q, P) and P ≤ 1024, each query has several, and each is ranked among all the other keys.
        metric: "cosine", "dot", "euclidean" or "hamming", with the inputs' types as in `topk_similarity`.
        precision: "high" rounds float32 rows to float16 for every score but the positive's. So does "auto"
            where TF32 is allowed, and on tensors under autocast.
        ties: with "best" no equal score counts, and so no copy of the positive. With "index" one at a lower
            index does, which is the order of `topk_similarity`.

    Returns:
        int64, in the shape of `targets`. Recall@k is the mean of rank < k, and the mean reciprocal rank that
        of 1 / (rank + 1). A NaN key does not count. A target that is out of range, such as the padding −1, or
        a positive whose score is NaN, gives N.

    Example:
        >>> query = cupy.asarray([[0, 1], [0, 1]], np.float32)
        >>> key = cupy.asarray([[1, 0], [0, 2], [3, 4]], np.float32)
        >>> cupyops.positive_rank(query, key).tolist()  # the cosines are 0, 1 and 4/5 for both
        [2, 0]
    """
    return POSITIVE_RANK.forward(query, key, targets, metric, precision, ties)


# For one shard of the keys: the answers come as rows, since other ranks may have them.
RANK_OF_ROWS = _PositiveRank()
RANK_OF_ROWS.name = POSITIVE_RANK.name
RANK_OF_ROWS.rules = POSITIVE_RANK.rules | {"answers": POSITIVE_RANK.rules["key"]}
