"""Reductions and matmul. A sum's error is measured against the same sum of absolute values."""

import warnings

import numpy as np

import cupyops as ops
from tests.accuracy import exact, summed
from tests.support import BOOL, FLOATS, NUMBERS
from tests.table.record import Op, normal

TYPES = (*NUMBERS, BOOL)


def mean(x, **options):
    with warnings.catch_warnings(action="ignore"):  # of an empty slice
        return np.mean(x, **options)


def summation(function, reference, arrays, **more):
    def check(got, expected, *inputs):
        magnitudes = reference(*(np.abs(x.astype(float)) for x in inputs), **more.get("options", {}))
        summed(got, expected, magnitudes)

    return Op(function, arrays, reference, check=check, check_inputs=True, **more)


def reduction(function, reference, axis, **more):
    def result_type(dtype):
        return dtype if dtype in FLOATS else reference(np.ones(1, dtype)).dtype

    common = {"options": {"axis": axis}, "types": TYPES, "result_type": result_type, **more}
    if function in (ops.sum, ops.mean):
        return summation(function, reference, {"x": normal}, **common)
    return Op(function, {"x": normal}, reference, check=exact, takes_empty=axis == 1, **common)


def product(a, b, transpose_a=False, transpose_b=False):
    return (a.T if transpose_a else a) @ (b.T if transpose_b else b)


OPS = [
    reduction(ops.sum, np.sum, None),
    reduction(ops.sum, np.sum, 0, thorough=True),
    reduction(ops.sum, np.sum, 1),
    reduction(ops.mean, mean, 0),
    reduction(ops.mean, mean, 1),
    reduction(ops.max, np.max, 0),
    reduction(ops.max, np.max, 1, thorough=True),
    reduction(ops.min, np.min, None),
    reduction(ops.min, np.min, 0),
    summation(
        ops.matmul, product, {"a": normal, "b": lambda rng, shape: normal(rng, (shape[1], 9))}, thorough=True
    ),
    summation(ops.matmul, product, {"a": normal, "b": normal}, options={"transpose_a": True}),
    summation(ops.matmul, product, {"a": normal, "b": normal}, options={"transpose_b": True}),
]
