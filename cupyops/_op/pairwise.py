"""What the losses on the Pairs engine share."""

from typing import Annotated, Any, TypeAlias

from .._engines import pairs
from .._runtime.call import Call, Operand, Real
from .._runtime.dtypes import FLOATS, compute_type, promote
from .._runtime.plan import Plan, View
from .._runtime.ranks import Ranks
from .arguments import Rule
from .declaration import Arguments, Function, Op, Request, Spec
from .ranks import first_own_row


def _gap(call: Call, name: str, value: Any) -> Any:
    return call.array(name, value, FLOATS) if getattr(value, "ndim", 0) else call.finite(name, value)


def _hardness(call: Call, name: str, value: Any) -> float | None:
    """A plan does not see a float's value. So 0 becomes None, which gets the kernels without an addend."""
    number = call.finite(name, value, 0)
    return None if number == 0 else number


Gap: TypeAlias = Annotated[Operand, Rule("float", _gap, or_array=True)]
Hardness: TypeAlias = Annotated[Real, Rule("float", _hardness, optional=True)]


def check_one_width(call: Call, arrays: dict[str, View]) -> None:
    """Each is (rows, width), with the width of the first."""
    first_name, first = next(iter(arrays.items()))
    for name, x in arrays.items():
        if x.ndim != 2:
            raise ValueError(call.message(name, "have two axes, (rows, width)", f"shape {x.shape}"))
        if x.shape[1] != first.shape[1]:
            raise ValueError(call.message(name, f"have width {first.shape[1]} like {first_name}", x.shape[1]))


class PairsLoss(Op):
    """A loss over all pairs of rows.

    Its differentiable arrays are the embeddings. Its scalars are the scale or the temperature, and perhaps
    the bias. Its floats are the data members of its epilogue.

    A rank has the terms of its own rows, against the rows of all ranks. Its mean divides by the ranks'
    average count, so their average of that loss, and of its gradients, is that of one process.
    """

    is_loss = True
    saved_arrays = 1
    saves_always = False
    grads_in_forward = True

    def __init__(
        self,
        objective: pairs.Objective,
        gradients: tuple[str, ...],
        on_request: tuple[str, ...] = (),
        *,
        gathered: tuple[str, ...] = (),
    ) -> None:
        super().__init__(gradients, on_request)
        self.objective = objective
        self.gathered = gathered

    def declares(self, function: Function) -> Function:
        super().declares(function)
        self._scalars = tuple(name for name, rule in self.rules.items() if rule.kind == "scalar")
        roles = [self.rules[name].role for name in self._scalars]
        assert roles in ([], ["scale"], ["temperature"], ["scale", "bias"], ["temperature", "bias"]), roles
        self._scale_is_temperature = "temperature" in roles
        self.differentiable += self._scalars
        return function

    def problem(self, args: Arguments, first_key: int) -> dict[str, Any]:
        """This loss's own fields of the Problem. This rank's part of the second input is at `first_key`."""
        return {"key_offset": first_key}

    def of_all_ranks(self, args: Arguments, name: str) -> Any:
        return getattr(args, f"gathered_{name}", None) or getattr(args, name)

    def check(self, call: Call, args: Arguments) -> None:
        embeddings = self.arrays(args, self.differentiable)
        check_one_width(call, embeddings)
        rows = 0
        for name, x in embeddings.items():
            rows += self.of_all_ranks(args, name).shape[0]
            if max(rows, x.shape[1]) > pairs.MAX_SIZE:
                needed = f"keep the width, and the rows of all inputs together, within {pairs.MAX_SIZE}"
                raise ValueError(call.message(name, needed, f"shape {x.shape}"))

    def result(self, args: Arguments) -> Spec:
        (state,) = self.state(args)
        return Spec(state.shape[:1] if getattr(args, "reduction", "mean") == "none" else (), state.dtype)

    def state(self, args: Arguments) -> list[Spec]:
        embeddings = list(self.arrays(args, self.differentiable).values())
        rows = embeddings[0].shape[0] if embeddings[0].shape else 0
        return [Spec(self.objective.state_shape(rows), compute_type(promote(x.dtype for x in embeddings)))]

    def problem_of(self, args: Arguments, ranks: Ranks | None) -> pairs.Problem:
        own = self.arrays(args, self.differentiable)
        inputs = [self.of_all_ranks(args, name) for name in own]
        name, first = next(iter(own.items()))
        # Where the first input is gathered too, the anchors are a part of it and face their partners.
        first_anchor, *others = (first_own_row(ranks, args, each) for each in own)
        first_key = others[0] - first_anchor if others else 0
        return pairs.Problem(
            self.objective,
            inputs,
            anchors=range(first_anchor, first_anchor + first.shape[0]),
            anchors_by_rank=ranks.rows[name] if ranks else first.shape[:1],
            scalars=[getattr(args, name) for name in self._scalars] or [1.0],
            scale_is_temperature=self._scale_is_temperature,
            normalize=getattr(args, "normalize", True),
            reduction=getattr(args, "reduction", "mean"),
            precision=args.precision,
            parameters={
                name: getattr(args, name) for name, rule in self.rules.items() if rule.kind == "float"
            },
        )._replace(**self.problem(args, first_key))

    def gradients_of(self, args: Arguments, request: Request) -> pairs.Gradients:
        return pairs.Gradients(
            request.grad,
            [request.gradients.get(name) for name in self.arrays(args, self.differentiable)],
            [request.gradients.get(name) for name in self._scalars],
            later=request.differentiated and not request.gradients,
        )

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        problem = self.problem_of(args, request.ranks)
        gradients = self.gradients_of(args, request)
        pairs.run_pairs(plan, problem, request.value, request.state[0], request.resumed, gradients)


class TwoViewsLoss(PairsLoss):
    """A loss of two arrays of one shape, whose rows are each other's positives."""

    def check(self, call: Call, args: Arguments) -> None:
        super().check(call, args)
        (first_name, first), (second_name, second) = self.arrays(args).items()
        call.shape(second_name, second.shape, first.shape, like=first_name)


class LabelledLoss(PairsLoss):
    """A loss of the rows `z`, whose positives are the other rows with the same of `labels`."""

    def check(self, call: Call, args: Arguments) -> None:
        super().check(call, args)
        call.shape("labels", args.labels.shape, args.z.shape[:1])

    def problem(self, args: Arguments, first_key: int) -> dict[str, Any]:
        return {"ids": [self.of_all_ranks(args, "labels")]}
