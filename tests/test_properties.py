"""Seeded searches over shapes and strides, against NumPy."""

import numpy as np
import scipy.special
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cupyops as ops
from tests import accuracy
from tests.support import host, tuned_paths, view_of, widened

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
SIZES = st.sampled_from([1, 2, 3, 8, 17, 20, 40, 0])


def shapes(low=0, high=3):
    return st.lists(SIZES, min_size=low, max_size=high).map(tuple)


@st.composite
def arrays(draw, shape, repeats=True):
    """(values, the same on the device): permuted, stepped, reversed, offset, padded or repeated at will.

    The values are small integers, so that sums and products are exact in any order.
    """
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    starts = [draw(st.sampled_from([0, 0, 1, 4])) for _ in shape]
    room = [start + n * abs(step) for start, n, step in zip(starts, shape, steps, strict=True)]
    base = np.full([max(room[axis], 1) for axis in order], 99, np.float32)
    cut = base.transpose(np.argsort(order))[(*map(slice, starts, room), ...)]
    view = cut[(*(slice(None, None, step) for step in steps), ...)]
    values = np.random.default_rng(draw(st.integers(0, 9))).integers(-8, 9, shape).astype(np.float32)
    if repeats and shape and draw(st.integers(0, 5)) == 5:
        view = np.lib.stride_tricks.as_strided(view, strides=(0, *view.strides[1:]))
        values = np.broadcast_to(values[:1], shape)
    return values, view_of(values, base, view)


@st.composite
def narrowed(draw, shape):
    """A shape that broadcasts to this one."""
    kept = shape[draw(st.integers(0, len(shape))) :] if draw(st.booleans()) else shape
    return tuple(1 if draw(st.integers(0, 3)) == 3 else n for n in kept)


@settings(seeded, max_examples=120)
@given(st.data(), shapes(high=4).filter(lambda shape: np.prod(shape) < 50_000))
def test_elementwise(data, shape):
    (a, x1), (b, x2) = data.draw(arrays(shape)), data.draw(arrays(data.draw(narrowed(shape))))
    out = data.draw(st.none() | arrays(shape, repeats=False).map(lambda pair: pair[1]))
    with tuned_paths():
        np.testing.assert_array_equal(host(ops.subtract(x1, x2, out=out)), a - b, strict=True)


@settings(seeded, max_examples=120)
@given(st.data(), shapes(high=4).filter(lambda shape: np.prod(shape) < 50_000), st.booleans())
def test_reductions(data, shape, keepdims):
    values, x = data.draw(arrays(shape))
    axes = tuple(axis for axis in range(len(shape)) if data.draw(st.booleans()))
    expected = np.asarray(values.sum(axes, keepdims=keepdims))
    out = data.draw(st.none() | arrays(expected.shape, repeats=False).map(lambda pair: pair[1]))
    with tuned_paths():
        np.testing.assert_array_equal(
            host(ops.sum(x, axes, keepdims=keepdims, out=out)), expected, strict=True
        )


@settings(seeded, max_examples=60)
@given(st.data(), shapes(low=1).filter(all))
def test_softmax(data, shape):
    values, x = data.draw(arrays(shape))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    out = data.draw(st.none() | arrays(shape, repeats=False).map(lambda pair: pair[1]))
    accuracy.activation(host(ops.softmax(x, axis, out=out)), scipy.special.softmax(widened(values), axis))


@settings(seeded, max_examples=80)
@given(st.data(), st.lists(st.integers(1, 3), max_size=2).map(tuple), SIZES, SIZES, SIZES)
def test_matmul(data, batch, rows, inner, columns):
    def operand(matrix):
        vector = data.draw(st.integers(0, 5)) == 5
        return data.draw(arrays((inner,) if vector else (*data.draw(narrowed(batch)), *matrix)))

    (a, x1), (b, x2) = operand((rows, inner)), operand((inner, columns))
    expected = np.asarray(a @ b)
    out = data.draw(st.none() | arrays(expected.shape, repeats=False).map(lambda pair: pair[1]))
    np.testing.assert_array_equal(host(ops.matmul(x1, x2, out=out)), expected, strict=True)
