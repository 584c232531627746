"""Makes a call's plan as its card's profile says. Inside `autotune`, it first finds what that should say."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import cupy

from .._engines.matmul import Pass, choice
from .._runtime import profile, timing
from .._runtime.graphs import is_capturing
from .._runtime.layout import Layout
from .._runtime.memory import array_at
from .._runtime.plan import Plan
from .._runtime.profile import Entry, Timing
from .._runtime.tuning import TUNING, drop_plans, planning_for

_LOG = logging.getLogger("cupyops")
_BY_RULE = "default"  # the winner, where no other path has beaten the one that the rules choose


class Recorder(NamedTuple):
    """Records one call's plan, under the present TUNING."""

    device: int
    record: Callable[[], Plan]
    without_out: Callable[[], Plan]  # the same, but that it writes new arrays alone
    state: range  # its results that are saved state, whose form differs between the paths
    with_gradients: bool


class Listener:
    """Hears of a tuner's work. This one is `autotune`'s, which saves what is found."""

    def trying(self, name: str) -> None:
        """Before a candidate's kernels first run. Its name is a tile's or a mainloop's."""

    def wrong(self, name: str) -> None:
        _LOG.warning("autotune: %s disagrees with the default, and is not used", name)

    def found(self, device: int, news: Entry, default_seconds: float, best_seconds: float) -> None:
        profile.save(device, news)


_listeners: list[Listener] = []  # of all threads, since autograd has its own


def autotune() -> AbstractContextManager[None]:
    """Inside it, the first call of each new kind of problem times its candidates, and saves the best.

    That is for the losses over all pairs, the searches, maxsim and splade_pool with 16-bit products, on
    arrays or tensors. Such a call returns the usual result, but waits for the device and takes more memory.
    Later calls and processes use what it found. Nothing is timed while a CUDA graph is captured, or on the
    simulator.
    """
    return listening(Listener())


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    drop_plans()
    try:
        yield
    finally:
        _listeners.remove(listener)
        drop_plans()


def new_plan(recorder: Recorder, *, may_tune: bool = True) -> Plan:
    with planning_for(recorder.device):
        plan = recorder.record()
        if not plan.passes or next(iter(plan.passes)).dtype.itemsize != 2:  # only cuBLAS serves it
            return _logged(plan)
        problem = _problem(plan, recorder.with_gradients)
        known, ratio = choice.nearest_timing(problem.kind, _largest(plan.passes))
        path = known.winner if known and ratio <= choice.SIMILAR_SIZES else _BY_RULE
        other_paths = _other_paths(plan)
    may_tune &= not plan.communicates
    if may_tune and _listeners and ratio >= choice.SIMILAR_SIZES and timing.can_time(recorder.device):
        return _Untuned(plan, recorder, problem)
    if path in other_paths:
        with planning_for(recorder.device, mainloop=path):
            plan = recorder.record()
    return _logged(plan)


def _logged(plan: Plan) -> Plan:
    _LOG.debug("%s", "; ".join([plan.title, *(f"{name}: {config}" for name, config in plan.configs.items())]))
    return plan


def _largest(passes: Iterable[Pass]) -> Pass:
    return max(passes, key=lambda of: of.rows * of.columns)


def _timing(kind: str, of: Pass, winner: str) -> Timing:
    return Timing(kind, max(of.rows, 1), max(of.columns, 1), max(of.width, 1), winner)


def _problem(plan: Plan, with_gradients: bool) -> Timing:
    """The key under which its path is saved. Fused or cuBLAS is one choice for all of a plan's passes."""
    kinds = sorted({choice.timing_kind(of, plan.hardware) for of in plan.passes})
    remarks = ["gradients"] * with_gradients + ["streamed"] * _streams(plan)
    return _timing(f"path of {'; '.join(kinds + remarks)}", _largest(plan.passes), _BY_RULE)


def _streams(plan: Plan) -> bool:
    return any(config.mainloop == "stream" for config in plan.passes.values())


def _other_paths(plan: Plan) -> list[str]:
    """The mainloops that it could be forced onto, to take another path than by the rules."""
    of = _largest(plan.passes)
    first, *others = choice.usable_mainloops(of.dtype, of.width, plan.hardware)
    paths = [first] if _streams(plan) else others[:1] if first == "cublas" else others[-1:]
    return [name for name in paths if name not in TUNING.refused]


class _Trial:
    """A plan on the call's own inputs, with results and a workspace that are given back to the driver."""

    def __init__(self, plan: Plan, operands: Sequence[Any]) -> None:
        self.plan = plan
        sizes = [*(x.size * x.dtype.itemsize for x in plan.results), *plan.workspaces]
        self._memory = [cupy.cuda.Memory(size) for size in sizes]
        self._slots = [*operands, *(memory.ptr for memory in self._memory)]

    def __call__(self) -> None:
        self.plan.run(self._slots)

    def seconds(self) -> float:
        return timing.seconds(self)

    def result(self, index: int) -> cupy.ndarray:
        layout: Layout = self.plan.results[index]
        return array_at(self._memory[index].ptr, layout, self.plan.device)


class _Untuned(Plan):
    """Stands in for a plan until its first run outside a capture, which tunes it and drops it."""

    def __init__(self, default: Plan, recorder: Recorder, problem: Timing) -> None:
        super().__init__(default.device)
        self.results = default.results
        self.workspaces = default.workspaces
        self._default = default
        self._recorder = recorder
        self._problem = problem
        self._tuned = False

    def run(self, slots: Sequence[Any]) -> None:
        stream = cupy.cuda.get_current_stream()
        if self._tuned or not _listeners or is_capturing(stream.ptr):
            return self._default.run(slots)
        self._tuned = True
        arrays = slots[: len(slots) - len(self.workspaces)]
        operands = arrays[: len(arrays) - len(self.results)]
        _Contest(self._recorder, operands, _listeners[-1]).decide(self._problem)
        best = new_plan(self._recorder, may_tune=False)
        workspaces = [cupy.cuda.Memory(size) for size in best.workspaces]
        best.run([*arrays, *(memory.ptr for memory in workspaces)])
        stream.synchronize()


class _Contest:
    """Tries each pass's tiles in turn, beside the best of the others so far, and then the other path."""

    def __init__(self, recorder: Recorder, operands: Sequence[Any], listener: Listener) -> None:
        self._recorder = recorder
        self._operands = operands
        self._listener = listener
        self._winners: dict[str, Timing] = {}
        plan = self._plan()
        listener.trying(plan.passes[_largest(plan.passes)].mainloop)  # which is to blame if the default fails
        self._default = self._best = _Trial(plan, operands)
        self._default()
        cupy.cuda.get_current_stream().synchronize()

    def decide(self, problem: Timing) -> None:
        device = self._recorder.device
        plan = self._default.plan
        with planning_for(device):
            by_size = sorted(plan.passes, key=lambda of: of.rows * of.columns)
            passes = {choice.timing_kind(of, plan.hardware): of for of in by_size if not _streams(plan)}
            candidates = {kind: choice.candidates(of, plan.hardware) for kind, of in passes.items()}
            paths = _other_paths(plan)
        for kind, of in passes.items():
            default = plan.passes[of].tile
            winner = _timing(kind, of, default)
            for tile in (each.tile for each in candidates[kind] if each.tile != default):
                if self._challenge(tile, self._plan(_timing(kind, of, tile))):
                    winner = _timing(kind, of, tile)
            self._winners[kind] = winner
        for path in paths:
            if self._challenge(path, self._plan(mainloop=path)):
                problem = problem._replace(winner=path)

        final = timing.race(self._default.seconds, self._best.seconds)
        news = Entry(timings=(problem, *self._winners.values()))
        profile.adopt(device, news)
        drop_plans()
        self._listener.found(device, news, final.champion, final.challenger)

    def _plan(self, *tried: Timing, **forced: str) -> Plan:
        device = self._recorder.device
        timings = (*tried, *self._winners.values(), *profile.entry_of(device).timings)
        with planning_for(device, timings=timings, **forced):
            return self._recorder.without_out()

    def _challenge(self, name: str, plan: Plan) -> bool:
        """A candidate is timed only once its results agree with the default's."""
        self._listener.trying(name)
        try:
            trial = _Trial(plan, self._operands)
        except cupy.cuda.runtime.CUDARuntimeError:  # it does not fit beside the others
            return False
        trial()
        compared = (i for i in range(len(plan.results)) if i not in self._recorder.state)
        if not all(timing.agree(trial.result(i), self._default.result(i)) for i in compared):
            self._listener.wrong(name)
            return False
        if upset := timing.race(self._best.seconds, trial.seconds).upset:
            self._best = trial
        return upset
