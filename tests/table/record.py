"""The record that describes an op to the generic tests, and makers for its parts."""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import cupy
import numpy as np
import torch

from tests import accuracy
from tests.support import FLOATS, INTEGERS, as_tuple, float64, host, laid_out, rounded, widened


@dataclass(frozen=True)
class Op:
    function: Callable
    # Each array argument's maker, (rng, shape) -> NumPy array. Unless the op is `elementwise`, the shape is
    # (rows, width). A float64 array is cast to the type under test, and any other is left as it is.
    arrays: dict[str, Callable]
    # Takes those arrays, floats as float64, then the options as keywords; gives an array or a tuple.
    reference: Callable
    options: dict = field(default_factory=dict)
    types: tuple = FLOATS
    # check(got, expected) for each result, or with `check_inputs` check(got, expected, *arrays).
    check: Callable = accuracy.close
    check_inputs: bool = False
    result_type: Callable = lambda dtype: dtype  # of each result, from the type under test
    elementwise: bool = False  # any rank, and the reference is right for every special value
    thorough: bool = False  # the usual run crosses it with every type and layout
    takes_empty: bool = True  # shape (0, width)
    forward: "Op | None" = None  # for a _backward: finite differences of this must match it
    writes: tuple[str, ...] = ()  # arrays that it updates in place; they count as its results
    waits: bool = False  # may wait for the device

    @property
    def name(self):
        return self.function.__name__

    @property
    def id(self):
        return "-".join([self.name, *(f"{k}={v}" for k, v in self.options.items())]).replace(" ", "")

    @property
    def has_out(self):
        return "out" in inspect.signature(self.function).parameters

    def inputs(self, shape, dtype, seed=0):
        rng = np.random.default_rng(seed)
        made = {name: np.asarray(make(rng, shape)) for name, make in self.arrays.items()}
        return {name: _as_type(x, dtype) if x.dtype == float64 else x for name, x in made.items()}

    def __call__(self, arrays, **more):
        results = self.function(**arrays, **self.options, **more)
        return tuple(arrays[name] for name in self.writes) or as_tuple(results)

    def expected(self, inputs):
        with np.errstate(all="ignore"):
            return tuple(
                map(np.asarray, as_tuple(self.reference(*map(widened, inputs.values()), **self.options)))
            )

    def verify(self, results, inputs, expected=None):
        context = [widened(x) for x in inputs.values()] if self.check_inputs else []
        for got, reference in zip(results, expected or self.expected(inputs), strict=True):
            self.check(got, reference, *context)


def run_and_verify(op, inputs, layouts=("dense",)):
    """The arrays take the layouts in turn."""
    arrays = {
        name: laid_out(x, layout) for (name, x), layout in zip(inputs.items(), itertools.cycle(layouts))
    }
    results = op(arrays)
    assert all(type(result) is cupy.ndarray for result in results)
    op.verify([host(result) for result in results], inputs)
    for name in inputs.keys() - op.writes:
        assert host(arrays[name]).tobytes() == inputs[name].tobytes(), f"{name} was changed"
    return results


def _as_type(values, dtype):
    if dtype in INTEGERS:  # spread out and wrapped, so that sums and products overflow
        return (values * 2.0 ** (8 * dtype.itemsize - 4)).astype(np.int64).astype(dtype)
    return values > 0 if dtype.kind == "b" else rounded(values, dtype)


def normal(rng, shape):
    return rng.normal(size=shape)


def uniform(low, high):
    return lambda rng, shape: rng.uniform(low, high, shape)


def per_row(make):
    return lambda rng, shape: make(rng, shape[:-1])


def per_column(make):
    return lambda rng, shape: make(rng, shape[-1:])


def scalar(rng, shape):
    return rng.uniform(0.5, 2, ())


def by_torch(formula):
    """A reference from a formula on float64 torch tensors."""
    return lambda *arrays, **options: formula(*map(torch.tensor, arrays), **options).numpy()


def with_backward(forward, backward, formula, grad, gradients, check=accuracy.close):
    """A record and its _backward's, whose reference is torch's autograd through `formula`.

    `grad` makes the incoming gradient. The first `gradients` arrays are the differentiable ones.
    """

    def reference(incoming, *arrays, **options):
        tensors = [torch.tensor(x, requires_grad=i < gradients) for i, x in enumerate(arrays)]
        total = (formula(*tensors, **options) * torch.tensor(incoming)).sum()
        return tuple(g.numpy() for g in torch.autograd.grad(total, tensors[:gradients]))

    changes = {
        "arrays": {"grad": grad, **forward.arrays},
        "result_type": Op.result_type,
        "check_inputs": False,
    }
    return [
        forward,
        replace(forward, function=backward, reference=reference, check=check, forward=forward, **changes),
    ]


def loss_type(dtype):
    return np.promote_types(np.float32, dtype)
