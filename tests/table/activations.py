"""Elementwise activations. References are float64 closed forms that hold down the tails and at infinity."""

from dataclasses import replace

import numpy as np
from scipy.special import expit, ndtr

import cupyops as ops
from tests import accuracy
from tests.table.record import Op, normal, per_column, uniform

TAILS = uniform(-14, 14)
SELU = {"alpha": 1.6732632423543772, "scale": 1.0507009873554805}


def vanishing(x, factor):
    """x * factor, where a factor that has vanished wins over an infinite x."""
    return np.where(factor == 0, 0.0, x * factor)


def branch(x, above, otherwise):
    return np.where(x > 0, above, np.where(x <= 0, otherwise, np.nan))


def logistic_gate(a, b=0.0):
    def argument(x):
        return x * (a + b * x * x) if b else a * x

    def derivative(x):
        z = argument(x)
        return expit(z) + vanishing(x * (a + 3 * b * x * x) if b else z, expit(z) * expit(-z))

    return lambda x: vanishing(x, expit(argument(x))), derivative


SILU = logistic_gate(1.0)
GELU = {
    "none": (
        lambda x: vanishing(x, ndtr(x)),
        lambda x: ndtr(x) + vanishing(x, np.exp(-x * x / 2) / np.sqrt(2 * np.pi)),
    ),
    "tanh": logistic_gate(2 * np.sqrt(2 / np.pi), 0.044715 * 2 * np.sqrt(2 / np.pi)),
    "sigmoid": logistic_gate(1.702),
}


def exponential_linear(alpha, scale):
    return (
        lambda x: scale * branch(x, x, alpha * np.expm1(x)),
        lambda x: scale * branch(x, 1, alpha * np.exp(x)),
    )


def near_root(x):
    """A gate's derivative crosses zero between -1.3 and -0.7, as the difference of two terms of about 0.2."""
    return np.where((x > -1.5) & (x < -0.5), 0.2, 0.0)


def check_gate_gradient(got, expected, grad, x, up=1.0):
    with np.errstate(invalid="ignore", over="ignore"):
        accuracy.activation(got, expected, np.nan_to_num(np.abs(grad * up) * near_root(x), posinf=0))


def row(function, arrays, reference, **more):
    return Op(function, arrays, reference, check=accuracy.activation, elementwise=True, **more)


def pair(function, backward, value, derivative, has_root=False, **more):
    forward = row(function, {"x": TAILS}, lambda x, **options: value(x), **more)
    gradient = row(
        backward,
        {"grad": normal, "x": TAILS},
        lambda g, x, **options: g * derivative(x),
        forward=forward,
        **more,
    )
    return [
        forward,
        replace(gradient, check=check_gate_gradient, check_inputs=True) if has_root else gradient,
    ]


def gated_pair(function, backward, value, derivative, **more):
    arrays = {"gate": TAILS, "up": normal}
    forward = row(function, arrays, lambda gate, up, **options: value(gate) * up, **more)

    def gradients(grad, gate, up, **options):
        return grad * (derivative(gate) * up), grad * value(gate)

    gradient = row(backward, {"grad": normal, **arrays}, gradients, forward=forward, **more)
    return [forward, replace(gradient, check=check_gate_gradient, check_inputs=True)]


def prelu_gradients(grad, x, alpha):
    return grad * branch(x, 1, alpha), (grad * np.minimum(x, 0)).sum(axis=0)


RELU = row(ops.relu, {"x": normal}, lambda x: np.maximum(x, 0))
PRELU = row(
    ops.prelu,
    {"x": normal, "alpha": normal},
    lambda x, alpha: np.where(np.isnan(alpha), np.nan, branch(x, x, vanishing(x, alpha))),
)
SHARED_ALPHA = {"grad": normal, "x": normal, "alpha": per_column(normal)}

OPS = [
    RELU,
    row(
        ops.relu_backward,
        {"grad": normal, "x": normal},
        lambda grad, x: branch(x, grad, np.where(np.isnan(grad), np.nan, 0)),
        forward=RELU,
    ),
    *pair(
        ops.leaky_relu,
        ops.leaky_relu_backward,
        lambda x: branch(x, x, 0.2 * x),
        lambda x: branch(x, 1, 0.2),
        options={"negative_slope": 0.2},
    ),
    PRELU,
    Op(ops.prelu_backward, SHARED_ALPHA, prelu_gradients, forward=PRELU),
    *pair(ops.elu, ops.elu_backward, *exponential_linear(0.7, 1.0), options={"alpha": 0.7}),
    *pair(ops.selu, ops.selu_backward, *exponential_linear(**SELU)),
    *pair(ops.sigmoid, ops.sigmoid_backward, expit, lambda x: expit(x) * expit(-x)),
    *pair(ops.softplus, ops.softplus_backward, lambda x: np.logaddexp(x, 0), expit),
    *pair(ops.silu, ops.silu_backward, *SILU, has_root=True),
    *gated_pair(ops.swiglu, ops.swiglu_backward, *SILU, thorough=True),
]
for approximate, gate in GELU.items():
    OPS += pair(ops.gelu, ops.gelu_backward, *gate, has_root=True, options={"approximate": approximate})
    OPS += gated_pair(ops.geglu, ops.geglu_backward, *gate, options={"approximate": approximate})
