"""Arithmetic, math, comparisons and selection. The ulp bounds are those of CUDA's programming guide."""

import numpy as np

import cupyops as ops
from tests.accuracy import exact, ulps
from tests.support import BOOL, FLOATS, NUMBERS
from tests.table.record import Op, normal, uniform

BINARY = {"x1": normal, "x2": normal}
UNARY = {"x": normal}


def row(function, arrays, reference, types=NUMBERS, check=exact, **more):
    return Op(function, arrays, reference, types=types, check=check, elementwise=True, **more)


def math(function, reference, single, double, *domains):
    """The reference runs in extended precision, so that its own error does not count against float64."""
    arrays = dict(zip(BINARY if len(domains) == 2 else UNARY, domains or [normal], strict=True))
    return row(function, arrays, lambda *x: reference(*map(np.longdouble, x)), FLOATS, ulps(single, double))


def comparison(function, reference, **more):
    few_values = {name: lambda rng, shape: rng.integers(-2, 3, shape) / 2 for name in BINARY}
    return row(function, few_values, reference, (*NUMBERS, BOOL), result_type=lambda dtype: BOOL, **more)


def rounded_quotient(x1, x2, rounding_mode):
    if rounding_mode == "floor":
        return np.floor_divide(x1, x2)
    return np.trunc(x1 / x2) if x1.dtype.kind == "f" else np.floor_divide(x1 - np.fmod(x1, x2), x2)


def check_quotient(got, expected):
    """Exact while float32 holds the quotient with room to spare. Past that it has two roundings."""
    small = np.abs(expected) < 2**20 if got.dtype in FLOATS else np.full(got.shape, True)
    exact(got[small], expected[small])
    ulps(2)(got[~small], expected[~small])


POSITIVE, WIDE, UNIT = uniform(0.01, 30), uniform(-9, 9), uniform(-1, 1)

OPS = [
    row(ops.add, BINARY, np.add, thorough=True),
    row(ops.subtract, BINARY, np.subtract),
    row(ops.multiply, BINARY, np.multiply),
    row(ops.maximum, BINARY, np.maximum),
    row(ops.minimum, BINARY, np.minimum),
    row(ops.divide, BINARY, np.divide, result_type=lambda dtype: dtype if dtype in FLOATS else np.float64),
    row(ops.divide, BINARY, rounded_quotient, check=check_quotient, options={"rounding_mode": "trunc"}),
    row(ops.divide, BINARY, rounded_quotient, check=check_quotient, options={"rounding_mode": "floor"}),
    row(ops.fmod, BINARY, np.fmod),
    row(ops.abs, UNARY, np.abs),
    row(ops.negative, UNARY, np.negative),
    row(ops.sign, UNARY, np.sign),
    row(ops.square, UNARY, np.square),
    row(
        ops.clamp,
        {"x": normal, "min": normal, "max": normal},
        lambda x, a, b: np.maximum(np.minimum(x, b), a),
    ),
    row(ops.scale, UNARY, lambda x, factor: x * factor, FLOATS, options={"factor": 1.3125}),
    math(ops.pow, np.power, 4, 2, uniform(0.1, 4), normal),
    math(ops.atan2, np.arctan2, 3, 2, normal, normal),
    math(ops.sin, np.sin, 2, 2, WIDE),
    math(ops.cos, np.cos, 2, 2, WIDE),
    math(ops.tan, np.tan, 4, 2, WIDE),
    math(ops.asin, np.arcsin, 2, 2, UNIT),
    math(ops.acos, np.arccos, 2, 2, UNIT),
    math(ops.atan, np.arctan, 2, 2, WIDE),
    math(ops.sinh, np.sinh, 3, 2, WIDE),
    math(ops.cosh, np.cosh, 2, 1, WIDE),
    math(ops.tanh, np.tanh, 2, 1),
    math(ops.asinh, np.arcsinh, 3, 3, WIDE),
    math(ops.acosh, np.arccosh, 4, 3, uniform(1, 30)),
    math(ops.atanh, np.arctanh, 3, 2, UNIT),
    math(ops.exp, np.exp, 2, 1, WIDE),
    math(ops.log, np.log, 1, 1, POSITIVE),
    math(ops.log2, np.log2, 1, 1, POSITIVE),
    math(ops.sqrt, np.sqrt, 0, 0, POSITIVE),
    math(ops.rsqrt, lambda x: 1 / np.sqrt(x), 2, 1, POSITIVE),
    math(ops.reciprocal, np.reciprocal, 0, 0),
    math(ops.reciprocal_square, lambda x: 1 / (x * x), 2, 2),
    math(ops.ceil, np.ceil, 0, 0, WIDE),
    math(ops.floor, np.floor, 0, 0, WIDE),
    math(ops.round, np.rint, 0, 0, WIDE),
    comparison(ops.equal, np.equal),
    comparison(ops.not_equal, np.not_equal),
    comparison(ops.greater, np.greater),
    comparison(ops.greater_equal, np.greater_equal),
    comparison(ops.less, np.less),
    comparison(ops.less_equal, np.less_equal),
    row(ops.logical_and, BINARY, np.logical_and, (BOOL,)),
    row(ops.logical_or, BINARY, np.logical_or, (BOOL,)),
    row(ops.logical_not, UNARY, np.logical_not, (BOOL,)),
    row(
        ops.where,
        {"condition": lambda rng, shape: normal(rng, shape) > 0, **BINARY},
        np.where,
        (*NUMBERS, BOOL),
    ),
    row(ops.copy, UNARY, np.copy, (*NUMBERS, BOOL)),
    row(
        ops.fill,
        UNARY,
        lambda x, value: np.full_like(x, value),
        (*NUMBERS, BOOL),
        options={"value": 1},
        writes=("x",),
    ),
]
