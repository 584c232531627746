"""The losses over all pairs as ops whose plans talk to the other ranks. Only cupyops.torch runs them."""

from collections.abc import Mapping

from .._engines import pairs
from .._runtime.call import Call
from .._runtime.dtypes import UINT8
from .._runtime.plan import Plan
from .declaration import Arguments, Op, Request, Spec
from .pairwise import PairsLoss


class _OverRanks(Op):
    """It has the arguments and the result of its `loss`. A call has either the value or gradients."""

    def __init__(self, loss: PairsLoss) -> None:
        super().__init__(loss.differentiable)
        self.loss = loss
        self.name = loss.name
        self.rules = loss.rules
        self.same_rows = loss.same_rows

    def check(self, call: Call, args: Arguments) -> None:
        self.loss.check(call, args)

    def result(self, args: Arguments) -> Spec:
        return self.loss.result(args)

    def gradient(self, args: Arguments, name: str) -> Spec:
        """Unrounded, since other ranks add to it."""
        return self.loss.gradient(args, name)._replace(dtype=self.result(args).dtype)


class SlicedLoss(_OverRanks):
    """The other ranks' rows arrive a slice at a time."""

    saved_arrays = 2

    def state(self, args: Arguments) -> list[Spec]:
        return [*self.loss.state(args), Spec((pairs.kept_bytes(self._slices(args)),), UINT8)]

    def _slices(self, args: Arguments) -> Mapping[int, pairs.Slices]:
        shared = {name: args.ranks.rows[name] for name in self.loss.gathered or () if name in args.ranks.rows}
        inputs = self.loss.arrays(args, self.differentiable)
        counts = {i: shared[name] for i, name in enumerate(inputs) if name in shared}
        return pairs.slices_of(self.loss.problem_of(args, args.ranks), counts)

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        problem = self.loss.problem_of(args, args.ranks)
        gradients = self.loss.gradients_of(args, request)
        exchange = pairs.Exchange(
            plan, problem, args.ranks, self._slices(args), request.state, request.resumed, gradients
        )
        if request.value:
            exchange.forward(request.value)
        else:
            exchange.backward()


class ShardedLoss(_OverRanks):
    """It takes the rows of all ranks and this rank's classes, and gives every term."""

    saved_arrays = 1

    def state(self, args: Arguments) -> list[Spec]:
        return self.loss.state(args)

    def gradient(self, args: Arguments, name: str) -> Spec:
        is_whole = name != self.differentiable[0]  # no other rank has these classes
        return self.loss.gradient(args, name) if is_whole else super().gradient(args, name)

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        problem = self.loss.problem_of(args, None)
        gradients = self.loss.gradients_of(args, request)
        pairs.run_sharded(
            plan, problem, args.ranks, request.value, request.state[0], request.resumed, gradients
        )
