"""Losses made of each row's distances to its nearest or farthest rows in the batch.

The search chooses the rows. Distances and gradients come from differences of the rows as given, and the
backward pass needs only the chosen indices and one weight for each.
"""

from typing import Literal, NamedTuple, TypeAlias

import cupy
import numpy as np

from ..._engines import search
from ..._engines.matmul import matrix, vector
from ..._engines.scatter import scatter_sum
from ..._engines.search import RowTeams
from ..._op.arguments import Finite, Integers, NonNegative, Precision
from ..._op.declaration import Arguments, Op, Request, Spec
from ..._runtime import params
from ..._runtime.call import Array, Call, Operand
from ..._runtime.dtypes import compute_type
from ..._runtime.launch import Kernel, Launch, template
from ..._runtime.layout import Team
from ..._runtime.plan import HostFloat, Plan, View, host_and_device
from .retrieval import check_rows

Distance: TypeAlias = Literal["euclidean", "cosine"]
MinedReduction: TypeAlias = Literal["mean", "mean_nonzero", "sum", "none"]

_FILE = "ops/neighbours.cu"
_REDUCTIONS = ("sum", "mean", "mean_nonzero")  # as in the C++ enum
_TOTAL_TEAM = Team(10)


class _Term(NamedTuple):
    """A struct of kernels_cu/ops/neighbours.cuh."""

    name: str
    options: tuple[bool, ...]
    unit: bool
    parameter: HostFloat


class _NeighbourLoss(Op):
    """Its state is each row's neighbours, (rows, sides), and their weights."""

    is_loss = True
    saved_arrays = 2
    sides: int

    def __init__(self) -> None:
        super().__init__(("z",))

    def term(self, args: Arguments) -> _Term:
        raise NotImplementedError

    def result(self, args: Arguments) -> Spec:
        shape = args.z.shape[:1] if getattr(args, "reduction", "mean") == "none" else ()
        return Spec(shape, compute_type(args.z.dtype))

    def state(self, args: Arguments) -> list[Spec]:
        shape = (*args.z.shape[:1], self.sides)
        return [Spec(shape, np.dtype(np.int32)), Spec(shape, compute_type(args.z.dtype))]

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        if not request.resumed:
            self._record_forward(plan, args, request.value, *request.state)
        if request.gradients and args.z.size:
            self._record_backward(plan, args, request.grad, request.gradients["z"], *request.state)

    def _record_forward(
        self, plan: Plan, args: Arguments, value: View | None, neighbours: View, weights: View
    ) -> None:
        z = args.z
        labels = getattr(args, "labels", None)
        reduction = getattr(args, "reduction", "mean")
        term = self.term(args)
        rows = z.shape[0]
        compute = weights.dtype
        terms = value if value and reduction == "none" else plan.empty((rows,), compute)
        problem = search.Problem(z, z, "cosine" if term.unit else "euclidean", args.precision, labels, labels)
        loss = template(term.name, compute, *term.options)
        found = template("Extremes", compute, self.sides)
        for place, extremes in search.find_hardest(plan, problem) if rows else ():
            launch = RowTeams.of(problem).launch(
                _FILE,
                template("neighbour_terms", loss, z.dtype),
                {"z": matrix(z), "first": place.start, "count": len(place), "splits": extremes.shape[1]},
                teams=len(place),
                assumes=[
                    f"{loss}::kSides == {self.sides} && {loss}::kUnit == {int(term.unit)}",
                    f"sizeof({found}) == {extremes.layout.byte_strides[1]}",
                ],
            )
            plan.launch(launch, z, extremes, term.parameter, terms, neighbours, weights)
        if reduction == "none":
            return
        assumes = ("kSum == 0 && kMean == 1 && kMeanOfNonzero == 2",)
        kernel = Kernel((_FILE,), template("total_neighbour_terms", compute), assumes=assumes)
        team = _TOTAL_TEAM
        packed = params.pack(team=team, rows=rows, sides=self.sides, reduction=_REDUCTIONS.index(reduction))
        launch = Launch(kernel, 1, team.size, packed, team.shared_bytes(team.size, 16))
        plan.launch(launch, terms, neighbours, weights, value)

    def _record_backward(
        self,
        plan: Plan,
        args: Arguments,
        grad: View | HostFloat,
        gradient: View,
        neighbours: View,
        weights: View,
    ) -> None:
        z = args.z
        unit = self.term(args).unit
        rows, width = z.shape
        teams = RowTeams(width, z.dtype, z.dtype)
        edges = plan.empty((rows * self.sides, width), weights.dtype)
        arriving = gradient if gradient.dtype == edges.dtype else plan.empty(z.shape, edges.dtype)
        on_host, on_device = host_and_device(grad)
        fields = {"z": matrix(z), "edges": matrix(edges)}
        launch = teams.launch(
            _FILE,
            template("write_edges", unit, z.dtype),
            fields | {"grad": vector(on_device), "sides": self.sides},
            teams=rows * self.sides,
        )
        plan.launch(launch, z, neighbours, weights, on_device, on_host, edges)
        ends = neighbours.strided((neighbours.size,), (neighbours.dtype.itemsize,))
        scatter_sum(plan, edges[None], ends[None], arriving[None])
        launch = teams.launch(
            _FILE,
            template("neighbour_gradient", unit, self.sides, z.dtype),
            fields | {"arriving": matrix(arriving), "gradient": matrix(gradient)},
            teams=rows,
        )
        plan.launch(launch, z, edges, arriving, gradient)


class _BatchHard(_NeighbourLoss):
    sides = 2

    def check(self, call: Call, args: Arguments) -> None:
        check_rows(call, z=args.z)
        call.shape("labels", args.labels.shape, args.z.shape[:1])

    def term(self, args: Arguments) -> _Term:
        cosine = args.metric == "cosine"
        return _Term("BatchHard", (cosine, args.soft), cosine, args.margin)


class _KoLeo(_NeighbourLoss):
    sides = 1

    def check(self, call: Call, args: Arguments) -> None:
        check_rows(call, z=args.z)
        if args.z.shape[0] < 2:
            raise ValueError(call.message("z", "have at least 2 rows", f"shape {args.z.shape}"))

    def term(self, args: Arguments) -> _Term:
        return _Term("KoLeo", (), True, args.eps)


BATCH_HARD = _BatchHard()
KOLEO = _KoLeo()


@BATCH_HARD.declares
def batch_hard_triplet_loss(
    z: Array,
    labels: Integers,
    *,
    margin: Finite = 0.3,
    metric: Distance = "euclidean",
    soft: bool = False,
    reduction: MinedReduction = "mean",
    precision: Precision = "highest",
) -> cupy.ndarray:
    """relu(d(row, its farthest positive) − d(row, its nearest negative) + margin), for each row.

    Args:
        z: (N, D) embeddings.
        labels: (N,) integers. A row's positives are the other rows with its label, and its negatives the
            rest. Ties go to the lower index. A row that lacks either has the term 0, and no mean counts it.
        margin: unused if `soft`.
        metric: for "euclidean" d is ‖u − v‖ on the rows as given, with no eps, and for "cosine" 1 − cos.
        soft: if True, the softplus of the difference takes the place of the hinge.
        reduction: "mean", "sum", "none", or "mean_nonzero" over the terms above 0. A mean of no terms is 0.
        precision: "high" rounds float32 rows to float16 for the choice of the two rows alone. So does "auto"
            where TF32 is allowed, and on tensors under autocast.

    Returns:
        A scalar, or (N,) for "none": float32, or float64 for float64 input.

    Example:
        >>> z, labels = cupy.asarray([[0, 0], [3, 0], [4, 0]], np.float32), cupy.asarray([7, 7, 1])
        >>> terms = cupyops.batch_hard_triplet_loss(z, labels, margin=0.5, reduction="none")
        >>> [round(term, 4) for term in terms.tolist()]  # relu(3 − 4 + 0.5), relu(3 − 1 + 0.5), no positive
        [0.0, 2.5, 0.0]

    Hermans, Beyer and Leibe, "In Defense of the Triplet Loss for Person Re-Identification", 2017.
    """
    return BATCH_HARD.forward(z, labels, margin, metric, soft, reduction, precision)


def batch_hard_triplet_loss_backward(
    grad: Operand,
    z: Array,
    labels: Integers,
    *,
    margin: Finite = 0.3,
    metric: Distance = "euclidean",
    soft: bool = False,
    reduction: MinedReduction = "mean",
    precision: Precision = "highest",
) -> cupy.ndarray:
    """The gradient of `batch_hard_triplet_loss` with respect to z. That of a distance of 0 is 0."""
    return BATCH_HARD.backward(grad, z, labels, margin, metric, soft, reduction, precision)


@KOLEO.declares
def koleo_loss(z: Array, *, eps: NonNegative = 1e-8, precision: Precision = "highest") -> cupy.ndarray:
    """−mean log(‖ẑᵢ − ẑⱼ‖ + eps), where ẑ is a row over its norm and j is the nearest other row.

    It spreads a batch over the sphere.

    Args:
        z: (N, D), with N ≥ 2. The nearest row is that of the highest cosine; a tie goes to the lower index.
        eps: added to the distance alone.
        precision: "high" rounds float32 rows to float16 for the choice of the nearest row alone. So does
            "auto" where TF32 is allowed, and on tensors under autocast.

    Returns:
        A scalar: float32, or float64 for float64 input.

    Example:
        >>> z = cupy.asarray([[3, 0], [-1, 0]], np.float32)
        >>> round(float(cupyops.koleo_loss(z)), 4)  # −log 2
        -0.6931

    Sablayrolles et al., "Spreading Vectors for Similarity Search", 2019;
    Oquab et al., "DINOv2: Learning Robust Visual Features without Supervision", 2023.
    """
    return KOLEO.forward(z, eps, precision)


def koleo_loss_backward(
    grad: Operand, z: Array, *, eps: NonNegative = 1e-8, precision: Precision = "highest"
) -> cupy.ndarray:
    """The gradient of `koleo_loss` with respect to z, through both rows of a pair. It is 0 for equal rows."""
    return KOLEO.backward(grad, z, eps, precision)
