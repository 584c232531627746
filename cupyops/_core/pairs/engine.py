"""Runs a Problem: stage the rows, score them, make and total the terms, sum weighted rows, finish."""

from typing import Any

import cupy

from ..dtypes import INT64
from ..geometry import Layout
from ..launch import hardware
from ..loss import Answer, Request
from ..map import empty
from .plan import Description, Plan, plan_pairs
from .problems import Problem
from .table import Workspace


def forward(problem: Problem) -> tuple[cupy.ndarray, cupy.ndarray]:
    """The value, and the state that `backward` needs."""
    value, state, _ = _run(problem, None, True, 1.0, ())
    return value, state


def backward(
    problem: Problem, state: cupy.ndarray, grad: Any, wrt: tuple[str, ...]
) -> tuple[cupy.ndarray, ...]:
    """The gradients that `wrt` names, in that order, from the state that `forward` gave."""
    return _run(problem, state, False, grad, wrt)[2]


def answer(request: Request, problem: Problem) -> Answer:
    for name in request.wrt:
        if name not in problem.embeddings and name not in problem.parameters:
            raise ValueError(problem.call.message(name, "be given if wrt names it", None))
    value, _, gradients = _run(problem, None, request.value, request.grad, request.wrt)
    return Answer(value, gradients)


def _run(
    problem: Problem, state: cupy.ndarray | None, with_value: bool, grad: Any, wrt: tuple[str, ...]
) -> tuple[cupy.ndarray, cupy.ndarray, tuple[cupy.ndarray, ...]]:
    value_shape = problem.value_shape
    grad = problem.call.grad(grad, value_shape)
    with problem.call:
        plan = plan_pairs(_describe(problem, grad, wrt), hardware())
        table = plan.table
        workspace = _stage(problem, plan)
        value = empty(value_shape, table.compute) if with_value else None
        each_term, total = (value, None) if value_shape else (None, value)
        held = None
        if state is None:
            state = empty(problem.options.objective.state_shape(len(problem.options.scored)), table.compute)
            held = _score(plan, workspace, state, each_term)

        gradients = {name: empty(shape, dtype) for name, (shape, dtype) in plan.gradients.items()}
        if gradients or total is not None:
            by_parameters = _padded([gradients.get(name) for name in problem.parameters], 2)
            plan.total(state, workspace.facts, *_device_and_host(grad), total, *by_parameters)
        if plan.rounds:
            sums = empty((plan.summed_rows, table.pitch), table.compute)
            by_inputs = _padded([gradients.get(name) for name in problem.embeddings], 3)
            for path, finish in plan.rounds:
                path.sum_rows(workspace, sums, held)
                finish(workspace.rows, workspace.facts, sums, *by_inputs)
    return value, state, tuple(gradients.values())


def _describe(problem: Problem, grad: Any, wrt: tuple[str, ...]) -> Description:
    return Description(
        problem.options,
        (*problem.embeddings, *problem.parameters),
        tuple(map(Layout.of, problem.embeddings.values())),
        tuple(map(_layout, problem.parameters.values())),
        tuple(map(Layout.of, problem.ids.values())),
        _layout(grad),
        wrt,
    )


def _stage(problem: Problem, plan: Plan) -> Workspace:
    table = plan.table
    workspace = Workspace(
        empty((table.rows, table.pitch), table.dtype),
        empty((table.rows,), INT64) if table.has_ids else None,
        empty((table.fact_count,), table.compute),
    )
    ids = list(problem.ids.values())
    if "key_ids" in problem.ids:  # a query has the id of its key
        ids.insert(0, ids[0][problem.options.key_offset :])
    (scale, host_scale), (bias, host_bias) = map(_device_and_host, (*problem.parameters.values(), 0.0)[:2])
    inputs = _padded(list(problem.embeddings.values()), 3)
    plan.stage(*inputs, *_padded(ids, 3), scale, bias, host_scale, host_bias, *workspace)
    return workspace


def _score(
    plan: Plan, workspace: Workspace, state: cupy.ndarray, values: cupy.ndarray | None
) -> cupy.ndarray | None:
    """The forward pass. Gives the logits that the path still holds, if any."""
    if plan.terms is None:
        return None
    table = plan.table
    partials = empty((plan.path.pieces, table.terms, table.scorer.stats), table.compute)
    held = plan.path.score(workspace, partials)
    plan.terms(workspace.rows, workspace.facts, partials, state, values)
    return held


def _layout(operand: Any) -> Layout | None:
    return Layout.of(operand) if isinstance(operand, cupy.ndarray) else None


def _device_and_host(operand: Any) -> tuple[cupy.ndarray | None, float]:
    return (operand, 0.0) if isinstance(operand, cupy.ndarray) else (None, operand)


def _padded(arrays: list[Any], count: int) -> list[Any]:
    return arrays + [None] * (count - len(arrays))
