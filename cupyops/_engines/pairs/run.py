"""Records a Problem: stage the rows, make the logits and the terms, total them, and the way back."""

from ..._runtime.plan import Plan, View
from .blocks import Blocks
from .plan import finish, make_terms, stage, total_terms
from .problem import Gradients, Problem
from .table import arrange
from .tiles import Tiles, widest_tile


def run_pairs(
    plan: Plan, problem: Problem, value: View | None, state: View, resumed: bool, gradients: Gradients
) -> None:
    """`value` is a scalar or has each term. The forward pass writes `state`, and is left out if `resumed`."""
    # A later backward pass may want the gradient of any scalar that is on the device.
    on_device = any(isinstance(x, View) for x in problem.scalars)
    table = arrange(problem, parameter_grads=on_device or any(gradients.scalars))
    path = (Tiles if table.params.pitch <= widest_tile(table.dtype, plan.hardware) else Blocks)(plan, table)
    table = path.table
    staged = stage(plan, problem, table)

    each_term, total = (value, None) if value and value.shape else (None, value)
    if not resumed and table.params.terms:
        make_terms(plan, problem, table, staged.stats, path.forward(staged), state, each_term)
    wanted = [i for i, x in enumerate(gradients.inputs) if x and x.size]
    if total or wanted or any(gradients.scalars):
        total_terms(plan, problem, table, staged.stats, state, total, gradients)
    if wanted:
        for done, sums, places in path.backward(staged, wanted):
            outputs = [x if i in done else None for i, x in enumerate(gradients.inputs)]
            finish(plan, problem, table, staged.stats, sums, places, path.sums_have_descale, outputs)
