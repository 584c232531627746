"""Each engine past 2^31 elements. A test needs about 9 GB, and minutes on the simulator."""

import cupy
import numpy as np
import pytest

import cupyops as ops
from tests.support import float16, host, widened

pytestmark = pytest.mark.slow
SIZE = 2**31 + 7


def filled(shape, value):
    return ops.fill(cupy.empty(shape, float16), value)


def ends(x):
    flat = x.reshape(-1)
    return widened(np.concatenate([host(flat[:9]), host(flat[2**30 - 9 : 2**30 + 9]), host(flat[-9:])]))


def test_map():
    x = filled(SIZE, 1)
    np.testing.assert_array_equal(ends(ops.silu(x, out=x)), np.float16(0.7310586))


def test_map_on_a_span_beyond_32_bits():
    x = filled(SIZE, 1)
    ops.fill(x[-1:], 5)
    assert host(ops.add(x[:: SIZE - 1], 1)).tolist() == [2, 6]


def test_reduce():
    x = filled(SIZE, 0)
    ops.fill(x[-3:], 5)
    assert host(ops.sum(x)) == 15
    assert host(ops.max(x[: 2**31 + 6].reshape(-1, 2), 0)).tolist() == [5, 5]


def test_rows():
    x = filled((2**21 + 1, 1024), 3)
    np.testing.assert_array_equal(ends(ops.softmax(x, out=x)), 2.0**-10)


def test_one_row():
    x = filled(SIZE, 0)
    ops.fill(x[-4:], 3)
    assert host(ops.normalize(x, out=x)[-5:]).tolist() == [0, 0.5, 0.5, 0.5, 0.5]


def test_matmul():
    x = filled((2**21 + 1, 1024), 1)
    ops.fill(x[-1], 2)
    assert host(ops.matmul(x, x[0])[-2:]).tolist() == [1024, 2048]
