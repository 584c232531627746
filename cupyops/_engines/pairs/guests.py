"""One slice of the other ranks' rows against this rank's anchors (kernels_cu/pairs/guests.cu)."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..._runtime import params
from ..._runtime.dtypes import INT32, DType
from ..._runtime.launch import Launch, template
from ..._runtime.layout import WARP, ceil_div
from ..._runtime.plan import Plan, View
from ..._runtime.tuning import TUNING
from ..matmul import resident_width, vector
from .home import Home, path_for
from .merge import new_partials, record_merge
from .problem import Gradients
from .slices import Slices
from .steps import Steps
from .table import Region, Sums, Table, TableParams, intersection

_THREADS = 256
_MAX_SUMS = 6  # two directions, each in up to three launches
ANCHORS, GUESTS = range(2)  # a slice's table has these two inputs


def record_for_rows(
    plan: Plan, table: Table, name: str, dtype: DType, rows: int, fields: dict[str, Any], *arguments: Any
) -> None:
    """A launch of one of that file's kernels, with a warp for each of so many rows."""
    assumes = [
        f"kGuestThreads == {_THREADS}",
        f"sizeof({template('Tag', table.compute)}) == {4 * table.compute.itemsize}",
    ]
    if rows:
        kernel = table.kernel("guests.cu", name, dtype, assumes=assumes)
        plan.launch(
            Launch(kernel, ceil_div(rows * WARP, _THREADS), _THREADS, params.pack(**fields)), *arguments
        )


class Guests(NamedTuple):
    """One input of all ranks."""

    rows: range  # this rank's, in its own table
    slices: Slices
    have_ids: bool
    have_terms: bool  # whether their logits with the anchors enter their own terms too
    want_gradient: bool

    @property
    def message(self) -> dict[str, int]:
        return {"places": self.slices.places, "pitch": self.slices.pitch}

    def of_all_slices(self, turn: int) -> dict[str, int]:
        places = self.slices.places
        return {"places": places, "stride": self.slices.rounds * places, "first": turn * places}


def anchors_of(home: Home) -> range:
    """The home table's rows that meet the guests."""
    return home.table.regions[0].rows


class Visit:
    """Seats a round's guests, after which the inbox is free. There is at least one anchor and one guest."""

    def __init__(
        self,
        plan: Plan,
        home: Home,
        guests: Guests,
        rank: int,
        turn: int,
        inbox: View,
        all_terms: View | None,
    ) -> None:
        """`all_terms` are those of all ranks' rows, if they have any and this is the backward pass."""
        self._plan = plan
        self._home = home
        self._guests = guests
        self._turn = turn
        own, count = guests.slices.numbers(rank, turn)
        self._table = table = _table_for(plan, home, guests, count - len(own))
        anchors = table.inputs[ANCHORS]
        epilogue = table.epilogue
        terms = plan.empty((table.params.terms, epilogue.term_size), table.compute)
        problem = home.problem._replace(anchors=anchors, anchors_by_rank=[len(anchors)], reduction="none")
        self._steps = Steps(plan, problem, table, terms, Gradients(epilogue.values_of(terms), (), (), False))
        staged = self._steps.staged
        self._path = path_for(plan, staged, normalize=False)
        self._ranks = len(guests.slices.counts)
        self._seats = plan.empty((self._ranks * guests.slices.places,), INT32)

        at_home = home.steps.staged
        backward = any(home.gradients.inputs)
        seated = staged.memory, staged.stats, staged.ids, terms if backward else None
        term = {"size": epilogue.term_size, "value": epilogue.coefficients}
        grad = home.gradients.grad_output if backward and home.problem.reduction == "none" else None
        grad = grad if isinstance(grad, View) else None
        fields = {
            "home": home.table.params,
            "table": table.params,
            "has_limits": table.has_limits,
            "term": term,
            "grad": vector(grad),
        }
        arrays = at_home.memory, at_home.stats, at_home.ids, home.state if backward else None, grad
        record_for_rows(plan, table, "seat_anchors", table.dtype, len(anchors), fields, *arrays, *seated)
        fields = {
            "table": table.params,
            "message": guests.message,
            "ranks": self._ranks,
            "own": own,
            "term": term,
            "all": guests.of_all_slices(turn),
        }
        arrived = inbox, all_terms, at_home.stats, *seated, self._seats
        record_for_rows(plan, table, "seat_guests", table.dtype, self._seats.size, fields, *arrived)

    def absorb(self, totals: View, returning: View | None) -> None:
        """Adds to the anchors' `totals`. Guests with terms leave their Partials in `returning`."""
        plan = self._plan
        table = self._table
        anchors, guests = table.inputs
        of_guests = new_partials(plan, table, table.params.rows) if returning else None
        for partials in self._path.forward(guests):
            record_merge(plan, table, partials, intersection(partials.rows, anchors), totals)
            if of_guests:
                record_merge(plan, table, partials, intersection(partials.rows, guests), of_guests)
        if returning:
            fields = {
                "ranks": self._ranks,
                "size": table.epilogue.partial,
                "all": self._guests.of_all_slices(self._turn),
            }
            arrays = self._seats, of_guests, returning
            record_for_rows(plan, table, "unseat_partials", table.compute, self._seats.size, fields, *arrays)

    def differentiate(
        self, of_anchors: View | None, outbox: View | None, before_outbox: Callable[[], None]
    ) -> None:
        """Gradients with respect to unit rows: it adds the anchors', and writes the guests' in their places.

        `before_outbox` records whatever must precede that.
        """
        table = self._table
        results = {ANCHORS: of_anchors, GUESTS: outbox}
        self._steps.total(None, coefficients=True)
        for inputs, sums, places in self._path.backward(
            table.inputs[GUESTS], [i for i, x in results.items() if x]
        ):
            for i in inputs:
                if i == GUESTS:
                    before_outbox()
                result = results[i]
                assert result
                fields = {
                    "table": table.params,
                    "count": result.shape[0],
                    "pitch": result.shape[1],
                    "sums_have_row_scale": self._path.sums_have_row_scale,
                    "adds": i == ANCHORS,
                    "sums_in_use": len(places),
                    "sums": [*places, *[Sums(range(0), 0, 0)] * (_MAX_SUMS - len(places))],
                }
                stats = self._home.steps.staged.stats, self._steps.staged.stats
                arrays = *stats, sums, self._seats if i == GUESTS else None, result
                record_for_rows(
                    self._plan, table, "collect_sums", table.compute, result.shape[0], fields, *arrays
                )


def _table_for(plan: Plan, home: Home, guests: Guests, count: int) -> Table:
    table = home.table
    anchors = anchors_of(home)
    seats = range(anchors.stop, anchors.stop + count)
    terms = seats.stop if guests.have_terms else anchors.stop
    # Only blocks make one set of logits serve both rows and columns.
    loop_width = max(table.width, TUNING.max_resident_width + 1) if guests.have_terms else table.width
    layout = TableParams(
        rows=seats.stop,
        pitch=resident_width(table.dtype, loop_width, plan.hardware) or guests.slices.pitch,
        terms=terms,
        interleaved=False,
        boundary=anchors.stop,
        distance=anchors.stop,
        first_anchor=0,
        anchors=anchors.stop,
        rows_with_ids=seats.stop if guests.have_ids else anchors.stop,
        terms_end=terms,
    )
    region = Region(anchors, seats, guests.have_terms)
    return table._replace(
        params=layout, loop_width=loop_width, inputs=(anchors, seats), regions=(region,), windows=(seats,)
    )
