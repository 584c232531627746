"""k-means, on the search for the nearest row and the scatter sum."""

from typing import Annotated, Any, TypeAlias

import cupy

from ..._engines import search
from ..._engines.map import record_assign
from ..._engines.matmul import matrix
from ..._engines.pairs import MAX_SIZE
from ..._engines.scatter import scatter_sum
from ..._op.arguments import Precision, Rule
from ..._op.declaration import Arguments, Op, Request, Spec
from ..._runtime.call import Array, Call
from ..._runtime.dtypes import INT64, compute_type, promote
from ..._runtime.launch import Launch, template
from ..._runtime.layout import ceil_div
from ..._runtime.plan import Plan, View
from ..._runtime.ranks import Ranks
from .neighbours import Distance
from .retrieval import check_rows

_FILE = "ops/kmeans.cu"


def _count(least: int, most: int) -> Rule:
    def check(call: Call, name: str, value: Any) -> int:
        return call.integer(name, value, least, most)

    return Rule("count", check)


Clusters: TypeAlias = Annotated[int, _count(1, MAX_SIZE)]
Iterations: TypeAlias = Annotated[int, _count(0, 2**31 - 1)]
Seed: TypeAlias = Annotated[int, _count(0, 2**63 - 1)]


class _KMeans(Op):
    saved_arrays = 1  # the labels

    def check(self, call: Call, args: Arguments) -> None:
        check_rows(call, **self.arrays(args))
        if args.init:
            call.shape("init", args.init.shape, (args.k, args.x.shape[1]))

    def result(self, args: Arguments) -> Spec:
        dtype = compute_type(promote(x.dtype for x in self.arrays(args).values()))
        return Spec((args.k, *args.x.shape[1:2]), dtype)

    def state(self, args: Arguments) -> list[Spec]:
        return [Spec(args.x.shape[:1], INT64)]

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        x = args.x
        centroids = request.value
        (labels,) = request.state
        assert centroids
        ranks = request.ranks
        self._start(plan, args, ranks, centroids)
        if not (labels.size or ranks):
            return
        weights = (
            _inverse_norms(plan, x) if args.metric == "cosine" and args.iterations and labels.size else None
        )

        origin = None
        if args.metric == "euclidean" and x.size:
            origin = plan.empty(x.shape[1:], centroids.dtype)
            blocks = ceil_div(origin.size, search.TEAM_THREADS)
            plan.launch(_launch("find_origin", args, centroids, centroids, blocks=blocks), centroids, origin)

        def assign() -> None:
            problem = search.Problem(x, centroids, args.metric, args.precision)
            if origin:
                centred, shifts = (
                    plan.empty(shape, centroids.dtype) for shape in (centroids.shape, (args.k,))
                )
                plan.launch(
                    _launch("centre_centroids", args, centroids, centroids),
                    centroids,
                    origin,
                    centred,
                    shifts,
                )
                problem = problem._replace(corpus=centred, shifts=shifts)
            if labels.size:
                search.find_nearest(plan, problem, labels)

        assign()
        for _ in plan.loop(range(args.iterations if centroids.size else 0)):
            sums = plan.empty(centroids.shape, centroids.dtype)
            starts = scatter_sum(plan, x[None], labels[None], sums[None], weights)
            starts = starts or record_assign(plan, plan.empty((1, args.k + 1), INT64), 0)
            if ranks:
                ranks.record_all_reduce(plan, sums, "sum")
                ranks.record_all_reduce(plan, starts, "sum")  # running counts add up as counts do
            plan.launch(_launch("move_centroids", args, sums, centroids), sums, starts, centroids)
            assign()

    def _start(self, plan: Plan, args: Arguments, ranks: Ranks | None, centroids: View) -> None:
        """With a group, each rank brings the rows that it has, and the first rank any `init`."""
        counts = ranks.rows["x"] if ranks else args.x.shape[:1]
        rank = ranks.rank if ranks else 0
        call = Call(self.name)
        if not args.init and args.k > sum(counts):
            raise ValueError(
                call.message("k", f"be at most the {sum(counts)} rows of x, unless init is given", args.k)
            )
        if not args.init and sum(counts) >= 2**32:
            raise ValueError(call.message("init", "be given if all ranks have 2^32 rows or more", None))
        if ranks:
            record_assign(plan, centroids, 0.0)
        source = args.init or args.x
        if source.shape[0] and not (args.init and rank):
            first_row = 0 if args.init else sum(counts[:rank])
            plan.launch(
                _launch("start_centroids", args, source, centroids, first_row, sum(counts)), source, centroids
            )
        if ranks and centroids.size:
            ranks.record_all_reduce(plan, centroids, "sum")


def _launch(
    name: str,
    args: Arguments,
    source: View,
    centroids: View,
    first_row: int = 0,
    all_rows: int = 0,
    blocks: int = 0,
) -> Launch:
    fields = {
        "source": matrix(source),
        "centroids": matrix(centroids),
        "unit": args.metric == "cosine",
        "draws": args.init is None,
        "seed": args.seed,
        "first_row": first_row,
        "all_rows": all_rows,
    }
    teams = search.RowTeams(centroids.shape[1], centroids.dtype, centroids.dtype)
    return teams.launch(_FILE, template(name, centroids.dtype), fields, teams=args.k, blocks=blocks)


def _inverse_norms(plan: Plan, x: View) -> View:
    rows, width = x.shape
    inverses = plan.empty((rows,), compute_type(x.dtype))
    teams = search.RowTeams(width, x.dtype, x.dtype)
    plan.launch(
        teams.launch(_FILE, template("inverse_norms", x.dtype), {"points": matrix(x)}, teams=rows),
        x,
        inverses,
    )
    return inverses


KMEANS = _KMeans()


@KMEANS.declares
def kmeans(
    x: Array,
    k: Clusters,
    *,
    iterations: Iterations = 20,
    metric: Distance = "euclidean",
    init: Array | None = None,
    seed: Seed = 0,
    precision: Precision = "highest",
) -> tuple[cupy.ndarray, cupy.ndarray]:
    """Lloyd's k-means, without the matrix of all distances, and with the same bits on every run.

    Args:
        x: (N, D) points.
        k: the number of clusters; at most N, unless `init` is given.
        iterations: the rounds, each of which moves every centroid to its points' mean. It never stops early.
        metric: "cosine" averages the points' unit rows, and normalises the centroids.
        init: (k, D) centroids to start from. By default they are the rows at k different indices.
        seed: draws those indices.
        precision: "high" rounds the points and the float32 centroids to float16 for the choice of the nearest
            alone. So does "auto" where TF32 is allowed, and on tensors under autocast.

    Returns:
        (centroids, labels): (k, D) float32, or float64 for float64 input, and (N,) int64, each point's
        nearest of those centroids. A tie goes to the lower index. An empty cluster keeps its centroid. A
        point that is not finite gets −1, and moves nothing. There is no gradient.

    Example:
        >>> x = cupy.asarray([[0, 0], [0, 2], [9, 0], [9, 4]], np.float32)
        >>> centroids, labels = cupyops.kmeans(x, 2, init=x[1:3])
        >>> centroids.tolist(), labels.tolist()
        ([[0.0, 1.0], [9.0, 2.0]], [0, 0, 1, 1])
    """
    centroids, labels = KMEANS.value_and_state(x, k, iterations, metric, init, seed, precision)
    return centroids, labels
