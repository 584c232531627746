"""Code shared by Barlow Twins and VICReg: the column statistics and products of two (rows, width) views.

With a group, every rank gathers all rows and computes the same loss. Each rank then computes gradients for
its own rows only, so no gradient crosses the network.
"""

from typing import Any

from .._engines.columns import Columns, sum_splits, with_contiguous_rows
from .._engines.map import record_assign
from .._runtime import blas
from .._runtime.call import Call
from .._runtime.dtypes import FLOAT16, FLOAT32, FLOAT64, DType, compute_type, product_type, promote
from .._runtime.launch import Kernel, template
from .._runtime.layout import PACK_BYTES, Shape
from .._runtime.plan import Plan, View
from .declaration import Arguments, Op, Request, Spec
from .ranks import all_reduced_grad, first_own_row

TOTALS = 3  # the last fields of the statistics, summed over the columns: two variances and a loss
LARGEST_WEIGHT = 2.0**15  # so that small weights are still normal numbers in float16
_MOMENTS = 5


class TwoViewKernels(Columns):
    """Launches one `file`'s kernels on two matrices of one type. Gradients cover `view`'s `own` rows."""

    file: str
    fields: int  # rows of the statistics

    def __init__(
        self, plan: Plan, x: View, y: View, stats_type: DType, view: int = 0, own: range | None = None
    ) -> None:
        super().__init__(plan, x.shape, PACK_BYTES // x.dtype.itemsize, row_range=own)
        self._x = x
        self._y = y
        self._stats_type = stats_type
        self._params: dict[str, Any] = {
            "row_strides": [z.layout.strides(z.shape)[0] for z in (x, y)],
            "view": view,
        }

    def launch(
        self, name: str, variant: tuple[Any, ...], *arguments: Any, sums: int = 0, depth: int = 1
    ) -> None:
        kernel = self._kernel(template(name, self._x.dtype, self._stats_type, self.items, *variant))
        self.record(kernel, (*self.grid, depth), *arguments, sums=sums, **self._params)

    def record_statistics(self, distance: bool, *arguments: Any) -> None:
        """Records `column_moments`, then `column_statistics` with the moments and `arguments`."""
        moments = self.plan.empty((self.splits, _MOMENTS, self.width), self._stats_type)
        self.launch("column_moments", (distance,), self._x, self._y, moments, sums=_MOMENTS * self.items)
        kernel = self._kernel(template("column_statistics", self._stats_type))
        merged = sum_splits(self.plan, moments)
        self.record(kernel, (self.column_blocks,), merged, *arguments, **self._params)

    def _kernel(self, expression: str) -> Kernel:
        fields = f"kMoments == {_MOMENTS} && kFields == {self.fields} && kVariance == {self.fields - TOTALS}"
        return Kernel((self.file,), expression, self._stats_type, assumes=(fields,))


class TwoViewLoss(Op):
    """A scalar loss made of column statistics and of rows × rows or width × width products."""

    is_loss = True
    saves_always = False
    gathered = ("z1", "z2")
    own_gradients = True
    value_of_no_columns = 0.0

    def check(self, call: Call, args: Arguments) -> None:
        check_matrices(call, args)
        call.shape("z2", args.z2.shape, args.z1.shape, "z1")
        if (rows := _gathered(args, "z1").shape[0]) < 2:
            raise ValueError(call.message("z1", "have at least two rows to take a variance over", rows))

    def result(self, args: Arguments) -> Spec:
        return Spec((), compute_type(common_type(args)))

    def gradient(self, args: Arguments, name: str) -> Spec:
        z = getattr(args, name)
        return Spec(z.shape, z.dtype)

    def shape_and_types(self, args: Arguments) -> tuple[Shape, DType, DType]:
        """A view's gathered shape, the statistics' type, and the matmul operands' type."""
        dtype = common_type(args)
        # The operands are scaled to a known range, so bfloat16 inputs can use float16's 3 extra bits.
        operand_type = FLOAT16 if product_type(dtype, args.precision).itemsize == 2 else dtype
        return (*_gathered(args, "z1").shape, 0, 0)[:2], statistics_type(dtype), operand_type

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        if _gathered(args, "z1").size == 0:
            if request.value:
                record_assign(plan, request.value, self.value_of_no_columns)
            return
        views = with_contiguous_rows(plan, _gathered(args, "z1"), _gathered(args, "z2"))
        if not request.resumed:
            self.record_forward(plan, args, views, request)
        if request.gradients:
            grad = all_reduced_grad(plan, request.ranks, request.grad, self.result(args).dtype)
            request = request._replace(grad=grad)
        for name, gradient in request.gradients.items():
            self.record_gradient(plan, args, views, request, self.gradients.index(name), gradient)

    def record_forward(self, plan: Plan, args: Arguments, views: list[View], request: Request) -> None:
        raise NotImplementedError

    def record_gradient(
        self, plan: Plan, args: Arguments, views: list[View], request: Request, view: int, out: View
    ) -> None:
        """Records the gradient of this rank's rows of one view, which takes one matmul."""
        raise NotImplementedError


def _gathered(args: Arguments, name: str) -> Any:
    """A view with the rows of all ranks."""
    gathered = getattr(args, f"gathered_{name}", None)
    return getattr(args, name) if gathered is None else gathered


def own_rows(request: Request, args: Arguments) -> range:
    first = first_own_row(request.ranks, args, "z1")
    return range(first, first + args.z1.shape[0])


def check_matrices(call: Call, args: Arguments) -> None:
    for name, z in (("z1", args.z1), ("z2", args.z2)):
        if z.ndim != 2:
            raise ValueError(call.message(name, "have shape (rows, width)", z.shape))
        if max(z.shape) > blas.MAX_COUNT:
            raise ValueError(call.message(name, "have fewer than 2^31 rows and columns", z.shape))


def common_type(args: Arguments) -> DType:
    return promote([args.z1.dtype, args.z2.dtype])


def statistics_type(dtype: DType) -> DType:
    return FLOAT32 if dtype.itemsize == 2 else FLOAT64
