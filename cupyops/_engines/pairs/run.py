"""Records a Problem: stage the rows, make the logits and the terms, total them, and the way back."""

from ..._runtime.plan import Plan, View
from .blocks import Blocks
from .mma import widest_tile
from .plan import Steps
from .problem import Gradients, Problem
from .table import Partials, arrange
from .tiles import Tiles, padded


def run_pairs(
    plan: Plan, problem: Problem, value: View | None, state: View, resumed: bool, gradients: Gradients
) -> None:
    """`value` is a scalar or has each term. The forward pass writes `state`, and is left out if `resumed`."""
    on_device = any(isinstance(x, View) for x in problem.scalars)
    table = arrange(problem, parameter_grads=any(gradients.scalars) or (gradients.later and on_device))
    tiled = table.params.pitch <= widest_tile(table.dtype, plan.hardware)
    table = padded(table) if tiled else table
    steps = Steps(plan, problem, table, state, gradients)
    path = (Tiles if tiled else Blocks)(plan, steps.staged)
    each_term, total = (value, None) if problem.reduction == "none" else (None, value)
    wanted = [i for i, x in enumerate(gradients.inputs) if x and x.size]

    steps.stage(table.windows[0])
    if table.has_limits:
        steps.find_limits()

    if isinstance(path, Blocks) and path.one_sweep and wanted and not resumed and problem.reduction != "none":

        def between(partials: Partials) -> None:
            steps.make_terms(partials, None)
            steps.make_coefficients(partials.rows)

        (window,) = table.windows
        (sums,) = path.backward(window, wanted, between)
        steps.total(total, coefficients=False)
        steps.finish(window, *sums, path.sums_have_descale)
        return

    if not resumed and table.params.terms:
        for window in table.windows:
            steps.stage(window)
            for partials in path.forward(window):
                steps.make_terms(partials, each_term)
        for region in table.regions:
            if not region.columns:
                steps.make_terms(Partials(region.with_terms, 0, None), each_term)
    if total or wanted or any(gradients.scalars):
        # Only tiles are short of exponentials, and only where a logit enters two terms.
        shares = tiled and table.regions[0].mutual and not table.epilogue.separable
        steps.total(total, coefficients=bool(wanted), share_shifts=shares)
    for window in table.windows if wanted else ():
        steps.stage(window)
        for sums in path.backward(window, wanted):
            steps.finish(window, *sums, path.sums_have_descale)
