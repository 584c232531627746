"""Records a Problem: stage the rows, make the logits and the terms, total them, and the way back."""

from ..._runtime.plan import Plan, View
from ..matmul import fuses, resident_width
from .blocks import Blocks, allows_one_sweep
from .guide import stage_guide
from .problem import Gradients, Problem
from .resident import Resident
from .steps import Steps
from .table import Partials, arrange


def run_pairs(
    plan: Plan, problem: Problem, value: View | None, state: View, resumed: bool, gradients: Gradients
) -> None:
    """`value` is a scalar or has each term. The forward pass writes `state`, and is left out if `resumed`."""
    card = plan.hardware
    table = arrange(problem, card, gradients.of_parameters(problem))
    each_term, total = (value, None) if problem.reduction == "none" else (None, value)
    wanted = gradients.wanted

    resident = bool(resident_width(table.dtype, table.loop_width, card))
    one_sweep = not resident and allows_one_sweep(table, card)
    keeps = one_sweep and bool(wanted) and fuses(table.dtype, table.loop_width, card)
    if keeps and resumed:
        # The logits must be made again in any case. This way gives the bits of a single call.
        state = plan.empty(state.shape, state.dtype)
    steps = Steps(plan, problem, table, state, gradients)
    guide = stage_guide(plan, problem, state) if table.guided else None
    path = (
        Resident(plan, steps.staged, problem.normalize)
        if resident
        else Blocks(plan, steps.staged, guide, one_sweep=one_sweep, keeps=keeps)
    )

    steps.stage(table.windows[0], forward=not resumed)
    if table.has_limits:
        steps.find_limits()

    if keeps or (one_sweep and wanted and not resumed and problem.reduction != "none"):

        def between(partials: Partials) -> None:
            steps.make_terms(partials, each_term)
            steps.make_coefficients(partials.rows)

        assert isinstance(path, Blocks)
        (window,) = table.windows
        (sums,) = path.backward(window, wanted, between)
        steps.total(total, coefficients=False)
        steps.finish(window, *sums, path.sums_have_row_scale)
        return

    if not resumed and table.params.terms:
        for window in plan.loop(table.windows):
            steps.stage(window, forward=True)
            for partials in path.forward(window):
                steps.make_terms(partials, each_term)
        for region in table.regions:
            if not region.columns:
                steps.make_terms(Partials(region.with_terms, 0, None), each_term)
    if total or wanted or any(gradients.scalars):
        # Only the resident kernel is bound by the rate of ex2, and only where a logit enters two terms.
        steps.total(total, coefficients=bool(wanted), share_max=resident and table.regions[0].mutual)
    for window in plan.loop(table.windows) if wanted else ():
        steps.stage(window, forward=False)
        for sums in path.backward(window, wanted):
            steps.finish(window, *sums, path.sums_have_row_scale)
