"""Records one op's passes over all rows."""

from collections.abc import Sequence

from ..._runtime.layout import Shape
from ..._runtime.plan import HostFloat, Plan, View
from .plan import RowOp, plan_rows


def run_rows(
    plan: Plan,
    op: RowOp,
    shape: Shape,
    axis: int,
    inputs: Sequence[View],
    outputs: Sequence[View | None],
    *,
    value: View | None = None,
    grad: View | HostFloat | None = None,
    grad_factor: float = 1.0,
    label: View | None = None,
) -> None:
    """`op` along `axis` of up to three inputs that broadcast to `shape`.

    `value`, `label` and `grad`, which may also be on the host, have one element for each row.
    """
    if 0 in shape[:axis] + shape[axis + 1 :]:
        return
    factor: HostFloat | float = grad * grad_factor if isinstance(grad, HostFloat) else grad_factor
    device_grad = grad if isinstance(grad, View) else None
    arrays = (*(*inputs, None, None)[:3], *(*outputs, None, None)[:3], value, device_grad, label)
    rows = plan_rows(op, shape, axis, tuple(x.layout if x else None for x in arrays), plan.hardware)
    partials = plan.empty((rows.partials,), rows.compute) if rows.partials else None
    parameters: tuple[HostFloat | float, ...] = (*op.parameters, 0.0, 0.0)
    for launch in rows.passes:
        plan.launch(launch, *arrays, partials, factor, *parameters[:2])
