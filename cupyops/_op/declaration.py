"""An op's one declaration, which its public functions, `value_and_grad` and the torch binder all read.

The arguments come from the signature of the `def` that it `declares`. A subclass of Op adds the checks of
shapes, the shapes and types of the result and of the saved state, and the launches of both passes.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import cupy

from .._engines.map import copied, record_copy
from .._runtime.call import Call
from .._runtime.dtypes import FLOATS, DType
from .._runtime.layout import Layout, Shape
from .._runtime.memory import overlap, same_elements
from .._runtime.plan import HostFloat, Plan, PlanCache, View
from .._runtime.ranks import Ranks
from .arguments import Rule, rules_of
from .ranks import check_same_rows
from .tuner import Recorder, new_plan

Function = TypeVar("Function", bound=Callable[..., Any])
# The op's arguments by name. An array is a View, a float a HostFloat, and any other is what it is.
# While a plan with a process group is recorded, `ranks` is among them.
Arguments: TypeAlias = SimpleNamespace


class Spec(NamedTuple):
    """An array's shape and type."""

    shape: Shape
    dtype: DType
    like: str = ""  # the argument that it is an elementwise function of, and whose axis order it takes


class Task(NamedTuple):
    """The work of one call. Its results are the value, the saved state and the gradients, in that order."""

    value: bool = True
    wrt: tuple[str, ...] = ()
    save: bool = False  # whether to return the state, for a later call that resumes from it
    resumed: bool = False  # an earlier call ran the forward pass, and this one brings its state
    unscaled: bool = False  # the gradients are for a grad_output of 1, unrounded, for the caller to scale
    ranks: Ranks | None = None  # the process group, if the call has one


class Request(NamedTuple):
    """A Task, as the arrays that the op is to read and write."""

    value: View | None
    state: Sequence[View]  # to be written, or if `resumed` to be read
    resumed: bool
    differentiated: bool  # whether gradients follow, in this call or in a later one
    grad: Any  # grad_output: a View, a HostFloat or a float, if there are `gradients`
    gradients: dict[str, View]
    ranks: Ranks | None


DECLARED: dict[Callable[..., Any], "Op"] = {}
_PLANS: PlanCache[Plan] = PlanCache()
_VALUE = Task()


class Op:
    is_loss = False  # whether value_and_grad takes it
    capturable = True  # whether a CUDA graph can capture every call that has no process group
    saved_arrays = 0  # the number of arrays in its state
    saves_always = True  # False if the state is large; torch's operator then has an argument `save`
    grads_in_forward = False  # whether autograd's forward pass makes the gradients, if they are required
    overwritable: tuple[str, ...] = ()  # arrays that the caller may write between the passes
    elementwise = False  # whether all its arrays have one shape, so that it may run on any part of them
    in_place = False  # whether `out` may be an input, element for element
    # Arguments that are gathered from all ranks; `gathered_x` is the whole of x. None if it takes no group.
    gathered: tuple[str, ...] | None = None
    # Groups of arguments whose batch sizes must match. By default the first and all gathered ones are one.
    same_rows: tuple[tuple[str, ...], ...] | None = None
    own_gradients = False  # whether a rank makes its rows' whole gradients, so that none return to owners

    name: str
    rules: dict[str, Rule]

    def __init__(self, gradients: tuple[str, ...] = (), on_request: tuple[str, ...] = ()) -> None:
        """`gradients` are what its `_backward` returns, and `on_request` what else has a gradient."""
        self.gradients = gradients
        self.differentiable = gradients + on_request

    @property
    def gathered_names(self) -> list[str]:
        return [f"gathered_{name}" for name in self.gathered or ()]

    def declares(self, function: Function) -> Function:
        """A decorator that leaves the public function as it is."""
        self.name = function.__name__
        self.rules = rules_of(function)
        self.defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
        DECLARED[function] = self
        return function

    # The methods of a subclass. torch.compile calls `result` and `state` too, without `check` and with
    # symbolic sizes, so they read nothing of an array but its shape and type. sizes.py compares for them.

    def check(self, call: Call, args: Arguments) -> None:
        """Raises unless the arguments, each of which has passed its rule, fit together."""

    def result(self, args: Arguments) -> Spec:
        raise NotImplementedError

    def state(self, args: Arguments) -> list[Spec]:
        """The arrays that the forward pass saves for the backward pass."""
        return []

    def gradient(self, args: Arguments, name: str) -> Spec:
        """The gradient's Spec. For a gathered argument it has all ranks' rows, unrounded until the sum."""
        x = getattr(args, name)
        gathered = getattr(args, f"gathered_{name}", None)
        if isinstance(x, HostFloat):
            return Spec((), self.result(args).dtype)
        return Spec(x.shape, x.dtype) if gathered is None else Spec(gathered.shape, self.result(args).dtype)

    def allows_grads_in_forward(self, named: dict[str, Any]) -> bool:
        """Whether `grads_in_forward` holds for these arguments.

        The answer decides what autograd saves, so it may depend only on shapes, types and options: never on
        `precision`, which "auto" takes from torch's settings, nor on TUNING.
        """
        return named.get("reduction") != "none"

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        """Both passes are one function, so that they can share work and cannot disagree."""
        raise NotImplementedError

    def arrays(self, args: Arguments, among: Sequence[str] | None = None) -> dict[str, Any]:
        """The array arguments that are not None, by name: all, or those `among` these names."""
        names = (name for name, rule in self.rules.items() if rule.kind == "array")
        given = {name: getattr(args, name) for name in names if among is None or name in among}
        return {name: x for name, x in given.items() if x is not None}

    # From a call to its plan, for arrays and tensors alike.

    def checked(self, call: Call, arguments: Sequence[Any]) -> dict[str, Any]:
        return {
            name: None if value is None and rule.optional else rule.check(call, name, value)
            for (name, rule), value in zip(self.rules.items(), arguments, strict=True)
        }

    def check_together(self, call: Call, args: Arguments) -> None:
        self.check(call, args)
        for name, rule in self.rules.items():
            if rule.kind == "scalar" and isinstance(x := getattr(args, name), View) and x.size != 1:
                raise ValueError(call.message(name, "have one element", f"shape {x.shape}"))

    def plan(self, call: Call, names: Sequence[str], values: Sequence[Any], task: Task) -> Plan:
        """`values` are the checked arguments `names`, then `grad` and `out` or None, then any saved state."""
        return self._plan(call, names, tuple(map(call.describe, values)), task)

    def _plan(self, call: Call, names: Iterable[str], described: tuple[Any, ...], task: Task) -> Plan:
        key = (self, task, call.device, described)
        plan = _PLANS.get(key)
        return _PLANS.add(key, self._new_plan(call, list(names), described, task)) if plan is None else plan

    def _new_plan(self, call: Call, names: Sequence[str], described: Sequence[Any], task: Task) -> Plan:
        assert call.device is not None
        record = partial(self._record_plan, call, names, task=task)
        without_out = [*described[: len(names) + 1], None, *described[len(names) + 2 :]]
        state = range(task.value, task.value + self.saved_arrays * task.save)
        return new_plan(
            Recorder(
                call.device, partial(record, described), partial(record, without_out), state, bool(task.wrt)
            )
        )

    def _record_plan(self, call: Call, names: Sequence[str], described: Sequence[Any], task: Task) -> Plan:
        assert call.device is not None
        plan = Plan(call.device)
        operands = [plan.operand(each) for each in described]
        args = Arguments(**dict(zip(names, operands, strict=False)))
        grad, out, *saved = operands[len(names) :]
        if task.ranks:
            args.ranks = task.ranks
            check_same_rows(call, task.ranks, self.same_rows or [task.ranks.rows])
        self.check_together(call, args)
        result = self.result(args)
        if isinstance(grad, View):
            call.broadcasts_to("grad", grad.shape, result.shape)
        for name in task.wrt:
            if (x := getattr(args, name)) is None:
                raise ValueError(call.message(name, "be given if wrt names it", None))
            if isinstance(x, View) and x.dtype not in FLOATS:
                raise call.wrong_type(name, x.dtype, FLOATS)

        def new(spec: Spec) -> View:
            if spec.like:
                return plan.result(call.layout_like(getattr(args, spec.like).layout, spec.dtype))
            return plan.result(Layout.fresh(spec.shape, spec.dtype))

        def into_out(spec: Spec) -> View:
            call.receives("out", out, spec.shape, spec.dtype)
            view: View = out
            return view

        target = into_out if out else new
        value = target(result) if task.value else None
        if task.resumed:  # autograd's hooks may have given the state back in another layout
            for x, spec in zip(saved, self.state(args), strict=True):
                call.receives("the saved state", x, spec.shape, spec.dtype)
            saved = [x if x.layout.is_dense else record_copy(plan, x, x.dtype) for x in saved]
        else:
            saved = [new(spec) if task.save else plan.empty(*spec[:2]) for spec in self.state(args)]
        specs = {name: self.gradient(args, name) for name in task.wrt}
        if task.unscaled:
            grad = 1.0
            specs = {name: spec._replace(dtype=result.dtype) for name, spec in specs.items()}
        gradients = {name: target(spec) for name, spec in specs.items()}
        differentiated = task.save or bool(task.wrt)
        request = Request(value, saved, task.resumed, differentiated, grad, gradients, task.ranks)
        self.record(plan, args, request)
        plan.title = _title(call.name, args, task)
        return plan.finish()

    # The public functions on arrays. Each takes the arguments of the `def` in order.

    def forward(self, *arguments: Any, out: Any = None) -> cupy.ndarray:
        return self.on_arrays(self.name, arguments, _VALUE, None, out)[0]

    def value_and_state(self, *arguments: Any) -> list[cupy.ndarray]:
        """The results of an op without gradients whose state is a result too, as a search's indices are."""
        call = Call(self.name)
        return self.run(call, self.checked(call, arguments), Task(save=True))

    def backward(self, grad: Any, *arguments: Any, out: Any = None) -> Any:
        """An array for one gradient, and a tuple for several."""
        results = self.on_arrays(f"{self.name}_backward", arguments, Task(False, self.gradients), grad, out)
        return results[0] if len(results) == 1 else tuple(results)

    def on_arrays(
        self, name: str, arguments: Sequence[Any], task: Task, grad: Any, out: Any = None
    ) -> list[Any]:
        call = Call(name)
        checked = self.checked(call, arguments)
        grad = None if task is _VALUE else call.scalar("grad", grad, Call.real)
        if out is None:
            return self.run(call, checked, task, grad)
        out = call.writable("out", out)

        def apart(x: Any) -> Any:
            clashes = isinstance(x, cupy.ndarray) and overlap(x, out)
            return copied(x) if clashes and not (self.in_place and same_elements(x, out)) else x

        with call:
            checked, grad = {argument: apart(x) for argument, x in checked.items()}, apart(grad)
        self.run(call, checked, task, grad, out)
        return [out]

    def run(
        self,
        call: Call,
        checked: dict[str, Any],
        task: Task,
        grad: Any = None,
        out: Any = None,
        saved: Sequence[Any] = (),
    ) -> list[cupy.ndarray]:
        """The task's results, less one that `out` receives."""
        described = [*checked.values(), grad, out, *saved]
        slots = described.copy()
        for i, x in enumerate(slots):  # `call.describe`, without a call for each value
            if type(x) is float:
                described[i] = float
            elif x is not None and isinstance(x, cupy.ndarray):
                described[i], slots[i] = Layout.of(x), x.data.ptr
        plan = self._plan(call, checked, tuple(described), task)
        with call:
            return plan.run_in_cupy(slots)


def _title(name: str, args: Arguments, task: Task) -> str:
    arrays = (f"{key}={x.dtype}{list(x.shape)}" for key, x in vars(args).items() if isinstance(x, View))
    gradients = f" with the gradients of {', '.join(task.wrt)}" if task.wrt else ""
    return f"{name}({', '.join(arrays)}){gradients}"
