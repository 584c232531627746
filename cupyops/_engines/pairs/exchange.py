"""A loss against the rows of all ranks, in memory that does not grow with their number.

Staged rows travel a slice at a time, and the next slice is under way while the present one is used. In the
backward pass they travel again, and the sums of their gradients return a slice behind.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from ..._runtime.dtypes import INT32, UINT8
from ..._runtime.layout import Layout
from ..._runtime.plan import Plan, View
from ..._runtime.ranks import Ranks, record_collective
from ..map import record_assign
from ..matmul import matrix
from .guests import Guests, Visit, anchors_of, record_for_rows
from .home import Home
from .merge import new_partials, record_merge
from .problem import Gradients, Problem
from .slices import Slices
from .steps import matrices, padded
from .table import COUNTED, Partials, shifted


def slices_of(problem: Problem, counts: Mapping[int, Sequence[int]]) -> dict[int, Slices]:
    """For each input that travels, from every rank's rows of the inputs that they share."""
    objective = problem.objective
    if objective.within:  # its views are one run of the table
        counts = {0: [sum(each) for each in zip(*counts.values(), strict=True)]}
    else:
        first = 1 if problem.in_batch_negatives else 2
        counts = {i: each for i, each in counts.items() if i >= first}
    width = problem.inputs[0].shape[1]
    return {i: Slices.of(each, width, problem.product_type) for i, each in counts.items() if any(each)}


def kept_bytes(slices: Mapping[int, Slices]) -> int:
    """A lone slice is kept for the backward pass, and so travels once."""
    if sum(each.rounds for each in slices.values()) != 1:
        return 0
    (only,) = slices.values()
    return len(only.counts) * only.message_bytes


class _Stream:
    """The rounds of one input. The first is under way once this is made."""

    def __init__(
        self, plan: Plan, ranks: Ranks, home: Home, guests: Guests, kept: View | None, resumed: bool
    ) -> None:
        self._plan = plan
        self._ranks = ranks
        self._home = home
        self.guests = guests
        self._travels = not (kept and resumed)
        size = guests.slices.message_bytes
        self._outbox = plan.empty((size,), UINT8)
        self._inbox = kept or plan.empty((ranks.size * size,), UINT8)
        self._send(0)

    def _send(self, turn: int) -> None:
        guests = self.guests
        slices = guests.slices
        if not self._travels or turn == slices.rounds:
            return
        rank = self._ranks.rank
        table, memory, stats, ids, *_ = self._home.steps.staged
        fields = {
            "home": table.params,
            "message": guests.message,
            "rows": shifted(slices.sent(rank, turn), guests.rows.start),
            "first_number": slices.numbers(rank, turn)[0].start,
        }
        arrays = memory, stats, ids, self._outbox
        record_for_rows(self._plan, table, "pack_guests", table.dtype, slices.places, fields, *arrays)
        self._ranks.record_start(self._plan, "gather", self._inbox, self._outbox)

    def visits(self, all_terms: View | None = None) -> Iterator[tuple[int, Visit | None]]:
        """Each round, with its Visit unless it has no logits on this rank."""
        rank = self._ranks.rank
        for turn in self.guests.slices.turns(self._plan):
            if self._travels:
                self._ranks.record_wait(self._plan, self._inbox, self._outbox)
            own, count = self.guests.slices.numbers(rank, turn)
            meets = anchors_of(self._home) and count > len(own)
            visit = (
                Visit(self._plan, self._home, self.guests, rank, turn, self._inbox, all_terms)
                if meets
                else None
            )
            self._send(turn + 1)
            yield turn, visit


class Exchange:
    """One pass. The gradients are unrounded, since the other ranks' parts are added to them."""

    def __init__(
        self,
        plan: Plan,
        problem: Problem,
        ranks: Ranks,
        slices: Mapping[int, Slices],
        state: Sequence[View],
        resumed: bool,
        gradients: Gradients,
    ) -> None:
        """The `state` is the terms, and then `kept_bytes`."""
        self._plan = plan
        self._ranks = ranks
        terms, kept = state
        self._home = home = Home(plan, problem, terms, resumed, gradients)
        within = problem.objective.within
        guests = [
            Guests(
                range(home.table.params.rows) if within else home.table.inputs[i],
                each,
                have_ids=i < len(problem.ids),
                have_terms=problem.objective.sides_with_terms == 2 and not within,
                want_gradient=any(gradients.inputs) if within else bool(gradients.inputs[i]),
            )
            for i, each in slices.items()
        ]
        self._anchors_want_gradient = any(gradients.inputs) if within else bool(gradients.inputs[0])
        needed = [each for each in guests if not resumed or each.want_gradient or self._anchors_want_gradient]
        # Only the first input's rows set out beside the work at home, so that only one inbox is in use.
        stream = partial(_Stream, plan, ranks, home, kept=kept if kept.size else None, resumed=resumed)
        first = [stream(each) for each in needed[:1]]
        self._streams = (each for streams in (first, map(stream, needed[1:])) for each in streams)

    def forward(self, value: View) -> None:
        plan = self._plan
        home = self._home
        table = home.table
        totals = home.absorb()
        for stream in self._streams:
            guests = stream.guests
            places = guests.slices.rounds * guests.slices.places
            returning = new_partials(plan, table, self._ranks.size * places) if guests.have_terms else None
            for _, visit in stream.visits():
                if visit:
                    visit.absorb(totals, returning)
            if returning:
                returned = plan.empty(returning.shape, returning.dtype)
                record_collective(plan, self._ranks, "trade", returned, returning)
                rows = shifted(range(places), guests.rows.start)
                record_merge(plan, table, Partials(rows, self._ranks.size, returned), guests.rows, totals)
        each_term = home.problem.reduction == "none"
        home.make_terms(totals, value if each_term else None)
        self._count()
        if not each_term:
            home.total(value)

    def backward(self) -> None:
        home = self._home
        self._count()
        home.total(None)
        home.differentiate()
        anchors = anchors_of(home)
        of_anchors = None
        for stream in self._streams:
            if self._anchors_want_gradient and anchors and not of_anchors:
                shape = len(anchors), stream.guests.slices.pitch
                of_anchors = record_assign(self._plan, self._plan.empty(shape, home.table.compute), 0.0)
            self._differentiate(stream, of_anchors)
        if of_anchors:
            self._add_to_gradients(anchors, of_anchors)

    def _count(self) -> None:
        """Adds up the ranks' counts whatever this rank's reduction is, since another's may be a mean."""
        home = self._home
        if not home.table.epilogue.counts_all_rows:
            home.for_each_term("count_terms")
            stats = home.steps.staged.stats
            counted = View(
                Layout.fresh((1,), INT32), stats.slot, stats.offset + COUNTED * stats.dtype.itemsize
            )
            self._ranks.record_all_reduce(self._plan, counted, "sum")

    def _differentiate(self, stream: _Stream, of_anchors: View | None) -> None:
        plan = self._plan
        ranks = self._ranks
        guests = stream.guests
        slices = guests.slices
        compute = self._home.table.compute
        outbox = plan.empty((ranks.size * slices.places, slices.pitch), compute)
        inbox = plan.empty((slices.places, slices.pitch), compute)

        def receive(turn: int) -> None:
            if turn >= 0:
                ranks.record_wait(plan, inbox, outbox)
                self._add_to_gradients(shifted(slices.sent(ranks.rank, turn), guests.rows.start), inbox)

        for turn, visit in stream.visits(self._all_terms(guests) if guests.have_terms else None):
            if visit:
                visit.differentiate(
                    of_anchors, outbox if guests.want_gradient else None, partial(receive, turn - 1)
                )
            if guests.want_gradient:
                if not visit:
                    receive(turn - 1)
                    record_assign(plan, outbox, 0.0)
                ranks.record_start(plan, "scatter", inbox, outbox)
        if guests.want_gradient:
            receive(slices.rounds - 1)

    def _all_terms(self, guests: Guests) -> View:
        """Every rank's terms of these rows, each with its rank's grad_output for a value."""
        plan = self._plan
        home = self._home
        places = guests.slices.rounds * guests.slices.places
        own, of_all = (
            plan.empty((n * places, home.state.shape[1]), home.state.dtype) for n in (1, self._ranks.size)
        )
        if guests.rows:
            terms = record_assign(plan, own[range(len(guests.rows))], home.state[guests.rows])
            assert home.gradients.grad_output is not None
            record_assign(plan, home.table.epilogue.values_of(terms), home.gradients.grad_output)
        record_collective(plan, self._ranks, "gather", of_all, own)
        return of_all

    def _add_to_gradients(self, rows: range, of_unit_rows: View) -> None:
        home = self._home
        table = home.table
        inputs = home.problem.inputs
        gradients = padded(home.gradients.inputs)
        fields = {
            "home": table.params,
            "rows": rows,
            "width": table.width,
            "pitch": of_unit_rows.shape[1],
            "normalize": home.problem.normalize,
            "inputs": matrices(table.inputs, inputs),
            "gradients": [matrix(x) for x in gradients],
        }
        arrays = *padded(inputs), home.steps.staged.stats, of_unit_rows, *gradients
        record_for_rows(self._plan, table, "add_to_gradients", table.input_type, len(rows), fields, *arrays)
