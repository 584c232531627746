"""A rank's own part of a loss whose rows' logits lie on several ranks."""

from ..._runtime import params
from ..._runtime.launch import Launch
from ..._runtime.layout import ceil_div
from ..._runtime.plan import Plan, View
from ..matmul import resident_width
from .blocks import Blocks
from .merge import new_partials, record_merge
from .problem import Gradients, Problem
from .resident import Resident
from .steps import Steps
from .table import Partials, Staged, arrange

_THREADS = 256


def path_for(plan: Plan, staged: Staged, normalize: bool) -> Resident | Blocks:
    """Its backward pass makes the logits again, since the forward pass must hear from all ranks first."""
    table = staged.table
    if resident_width(table.dtype, table.loop_width, plan.hardware):
        return Resident(plan, staged, normalize)
    return Blocks(plan, staged, None, one_sweep=False, keeps=False)


class Home:
    """The steps of `run_pairs`, apart, so that the other ranks' share can come between them."""

    def __init__(
        self, plan: Plan, problem: Problem, state: View, resumed: bool, gradients: Gradients
    ) -> None:
        self._plan = plan
        self.problem = problem
        self.state = state
        self.gradients = gradients
        self.table = table = arrange(problem, plan.hardware, gradients.of_parameters(problem))
        self.steps = Steps(plan, problem, table, state, gradients)
        self._path = path_for(plan, self.steps.staged, problem.normalize)
        (region,) = table.regions
        self.rows = region.with_terms  # which are the table's first
        self.steps.stage(table.windows[0], forward=not resumed)
        if table.has_limits:
            self.steps.find_limits()

    def absorb(self, places: int = 0) -> View:
        """Gives each row's Partial of the logits at home, and after those empty ones up to `places`."""
        totals = new_partials(self._plan, self.table, max(len(self.rows), places))
        for window in self._plan.loop(self.table.windows) if self.rows else ():
            self.steps.stage(window, forward=True)
            for partials in self._path.forward(window):
                record_merge(self._plan, self.table, partials, partials.rows, totals)
        return totals

    def make_terms(self, totals: View, values: View | None) -> None:
        if self.rows:
            self.steps.make_terms(Partials(self.rows, 1, totals), values)

    def for_each_term(self, name: str) -> None:
        """A kernel of kernels_cu/pairs/shared_terms.cu."""
        table = self.table
        if table.params.terms:
            sizes = table.compute, table.epilogue.constants, table.epilogue.weights
            kernel = table.kernel(
                "shared_terms.cu", name, *sizes, assumes=[f"kSharedTermThreads == {_THREADS}"]
            )
            launch = Launch(
                kernel, ceil_div(table.params.terms, _THREADS), _THREADS, params.pack(table=table.params)
            )
            self._plan.launch(launch, self.steps.staged.stats, self.state)

    def total(self, value: View | None) -> None:
        """Where a mean does not count all rows, the stats must already hold the count of all ranks."""
        shares = isinstance(self._path, Resident) and self.table.regions[0].mutual
        self.steps.total(value, coefficients=any(self.gradients.inputs), share_max=shares, is_counted=True)

    def differentiate(self) -> None:
        wanted = self.gradients.wanted
        for window in self._plan.loop(self.table.windows) if wanted else ():
            self.steps.stage(window, forward=False)
            for sums in self._path.backward(window, wanted):
                self.steps.finish(window, *sums, self._path.sums_have_row_scale)
