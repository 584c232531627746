"""A loss's two passes apart, on arrays, as the torch binder runs them."""

import inspect

from cupyops._ops.declaration import DECLARED, Task
from cupyops._runtime.call import Call


def _run(loss, arguments, gathered, task, *more):
    bound = inspect.signature(loss).bind(**arguments)
    bound.apply_defaults()
    op, call = DECLARED[loss], Call(loss.__name__)
    checked = op.checked(call, list(bound.arguments.values()))
    checked |= {f"gathered_{name}": x for name, x in dict(gathered).items()}
    return op.run(call, checked, task, *more)


def forward(loss, arguments, gathered=(), rank=0):
    """The value, and the list of the state's arrays."""
    value, *state = _run(loss, arguments, gathered, Task(save=True, rank=rank))
    return value, state


def backward(loss, arguments, state, grad, wrt, gathered=(), rank=0):
    return _run(loss, arguments, gathered, Task(False, wrt, resumed=True, rank=rank), grad, None, state)
