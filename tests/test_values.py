"""Every op's values: in each type, on each path, in each layout, and at the special values."""

import itertools
from contextlib import nullcontext

import cupy
import ml_dtypes
import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests.selection import essential
from tests.support import (
    FLOATS,
    LAYOUTS,
    as_tuple,
    bfloat16,
    float32,
    float64,
    host,
    rounded,
    tuned_paths,
    widened,
)
from tests.table import OPS, activations, each_op, each_op_and_type, usual_type
from tests.table.record import run_and_verify

SHAPE = (24, 72)  # whole packs, and more than a tile in one direction
PATHS = {"general": nullcontext, "tuned": tuned_paths}


def test_every_public_function_has_a_record():
    assert {op.name for op in OPS} == set(ops.__all__) - {"autotune", "value_and_grad"}


@pytest.mark.parametrize("path", PATHS)
@each_op_and_type()
def test_values_and_result_type(op, dtype, path):
    with PATHS[path]():
        results = run_and_verify(op, op.inputs(SHAPE, dtype))
    assert {result.dtype for result in results} == set(map(np.dtype, as_tuple(op.result_type(dtype))))


@each_op_and_type(lambda op: op.arrays, lambda op, dtype: op.thorough and dtype in (bfloat16, float32))
def test_every_layout(op, dtype):
    for layout, shape in itertools.product(LAYOUTS, (SHAPE, (19, 67))):
        inputs = op.inputs(shape, dtype)
        with tuned_paths():
            run_and_verify(op, inputs, [layout])
            run_and_verify(op, inputs, ["dense", layout])
        if shape == SHAPE:
            run_and_verify(op, inputs, [layout])


@essential
@each_op(lambda op: op.arrays)
def test_awkward_layouts(op):
    inputs = op.inputs((19, 67), usual_type(op))
    run_and_verify(op, inputs, ["reversed", "strided", "transposed"])
    with tuned_paths():
        run_and_verify(op, inputs, ["ragged", "misaligned"])


@each_op(lambda op: op.takes_empty and op.arrays)
def test_no_rows(op):
    run_and_verify(op, op.inputs((0, 4), usual_type(op)))


@each_op_and_type(lambda op: op.elementwise, lambda op, dtype: op.thorough and dtype == float32)
def test_any_rank(op, dtype):
    for shape in [(), (1,), (2, 1, 3, 1, 2, 2, 3)]:
        run_and_verify(op, op.inputs(shape, dtype), ["transposed", "dense"])


def special_values(dtype):
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        sizes = [0, float(info.smallest_normal), 0.5, 1, 2.5, 3, 20, float(info.max), np.inf]
        return rounded([*sizes, *(-np.array(sizes)), np.nan], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    info = np.iinfo(dtype)
    return np.unique(np.array([0, 1, 2, 7, info.max, info.min, *([-1, -7] if info.min else [])], dtype))


@pytest.mark.parametrize("path", PATHS)
@each_op_and_type(
    lambda op: op.elementwise, lambda op, dtype: op.thorough or dtype in (usual_type(op), np.int32)
)
def test_special_values(op, dtype, path):
    axes = {name: special_values(x.dtype) for name, x in op.inputs((1,), dtype).items()}
    for factor in axes.keys() & {"grad", "up"}:  # accuracy is promised for the activation, not its multiples
        axes[factor] = rounded([0, 1, -0.5, np.nan], dtype)
    grids = np.meshgrid(*axes.values())
    with PATHS[path]():
        run_and_verify(
            op,
            {name: np.resize(grid, -(-grid.size // 8) * 8) for name, grid in zip(axes, grids, strict=True)},
        )


ROW, COLUMN = 5, 7  # of the NaN, whose neighbours share its pack and its warp


def expected_with_nan(op, inputs, name):
    """The reference's results, but for the places where cupyops differs on purpose."""
    expected = [x.copy() for x in op.expected(inputs)]
    if op.name in ("triplet_margin_loss_backward", "cosine_embedding_loss_backward"):
        # A row has one weight for all its gradients, and a closed hinge multiplies by 0 where torch selects.
        for gradient in expected:
            gradient[ROW if inputs[name].ndim else ...] = np.nan
    elif (op.name, name) == ("info_nce_loss_backward", "grad"):
        expected[1][...] = np.nan  # likewise for the weight of a key that an id leaves out
    elif op.name == "info_nce_loss" and name != "query":
        expected[0][...] = np.nan  # even for a query whose id leaves that row out, as in its gradient
    elif (op.name, name) == ("prelu_backward", "alpha"):
        expected[0][:, ROW] = np.nan  # as in prelu itself, whatever the sign of x
    elif op.name == "nt_xent_softmax":
        expected[0][ROW, ROW] = 0  # the diagonal is no part of the softmax
    return expected


@pytest.mark.parametrize("path", PATHS)
@each_op_and_type(
    lambda op: not op.elementwise and op.arrays and float32 in op.types,
    lambda op, dtype: dtype == float32 or (op.thorough and dtype == bfloat16),
)
def test_nan_reaches_what_depends_on_it_and_nothing_else(op, dtype, path):
    for name, clean in op.inputs(SHAPE, dtype).items():
        if clean.dtype not in FLOATS:
            continue
        inputs = op.inputs(SHAPE, dtype)
        inputs[name][tuple(i % n for i, n in zip((ROW, COLUMN, COLUMN), clean.shape, strict=False))] = np.nan
        with PATHS[path]():
            results = [host(x) for x in op({name: cupy.asarray(x) for name, x in inputs.items()})]
        op.verify(results, inputs, expected_with_nan(op, inputs, name))


def is_unary(op):
    return op.elementwise and op.types[0] in FLOATS and op.arrays.keys() - {"grad", "up"} in ({"x"}, {"gate"})


@each_op_and_type(is_unary, lambda op, dtype: dtype.itemsize == 2 and dtype in FLOATS)
def test_whole_range(op, dtype):
    """All 65,536 values of a 16-bit type. Wider floats get bfloat16's with random low bits."""
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype if dtype.itemsize == 2 else bfloat16)
    if dtype.itemsize != 2:
        with np.errstate(invalid="ignore"):
            values = rounded(widened(values) * np.random.default_rng(0).uniform(1, 1.008, values.size), dtype)
    if dtype in (bfloat16, float32):  # whose subnormals may count as zero
        values = np.where(np.abs(widened(values)) < 2.0**-126, np.zeros(1, dtype), values)
    inputs = {name: np.ones_like(values) if name in ("grad", "up") else values for name in op.arrays}
    run_and_verify(op, inputs)


@pytest.mark.extended
@pytest.mark.sim
@each_op_and_type(
    lambda op: op in activations.OPS and is_unary(op), lambda op, dtype: dtype in (bfloat16, float32)
)
def test_activations_with_the_worst_approximate_instructions(op, dtype):
    inputs = op.inputs((1 << 16,), dtype)
    tails = np.concatenate([np.linspace(-90, 90, 1 << 15), np.linspace(-14, 14, 1 << 15)])
    inputs["x" if "x" in inputs else "gate"] = rounded(tails, dtype)
    with cupysim.perturb_approx():
        run_and_verify(op, inputs)


@essential
@each_op(lambda op: op.forward)
def test_gradient_matches_finite_differences(op):
    inputs = op.inputs((6, 5), float64)
    gradients = op({name: cupy.asarray(x) for name, x in inputs.items()})
    grad = inputs.pop("grad")
    rng, step = np.random.default_rng(1), 1e-6

    def weighted_value(name, change):
        (value,) = op.forward({n: cupy.asarray(x + change if n == name else x) for n, x in inputs.items()})
        return np.sum(host(value) * grad)

    for name, gradient in zip(inputs, gradients, strict=False):
        direction = rng.normal(size=inputs[name].shape)
        derivative = (weighted_value(name, step * direction) - weighted_value(name, -step * direction)) / (
            2 * step
        )
        assert np.sum(host(gradient) * direction) == pytest.approx(derivative, rel=1e-6, abs=1e-7), name
