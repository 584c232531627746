"""gather_rows and its gradient, against NumPy's indexing and np.add.at."""

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from cupyops._runtime import tuning
from tests import accuracy
from tests.support import (
    FLOATS,
    INTEGERS,
    LAYOUTS,
    bfloat16,
    device,
    float16,
    float32,
    host,
    laid_out,
    rounded,
    traffic,
    widened,
)
from tests.table import blocks

TABLE = np.arange(8, dtype=float32).reshape(4, 2)


def normal(shape, dtype=float32):
    return rounded(np.random.default_rng(0).normal(size=shape), dtype)


def integers(high, shape):
    return np.random.default_rng(1).integers(0, high, shape)


def verify_backward(indices, rows, width, dtype=float32, layout="dense"):
    """For (batch, count) indices."""
    grad, expected = normal((*indices.shape, width), dtype), np.zeros((len(indices), rows, width))
    for batch, picks in enumerate(indices):
        inside = (picks >= 0) & (picks < rows)
        np.add.at(expected[batch], picks[inside], widened(grad[batch, inside]))
    table = cupy.ndarray(expected.shape, dtype)
    got = ops.gather_rows_backward(laid_out(grad, layout), table, laid_out(indices, layout), check=False)
    assert got.dtype == dtype
    accuracy.close(host(got), expected)


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(dtype, marks=() if dtype in ("i1", "i8", "u8") else pytest.mark.full)
        for dtype in INTEGERS
    ],
    ids=str,
)
def test_any_index_type(dtype):
    table, indices = device(TABLE), device([3, 1, 2, 1], dtype)
    np.testing.assert_array_equal(host(ops.gather_rows(table, indices)), TABLE[[3, 1, 2, 1]])
    assert host(ops.gather_rows_backward(1.0, table, indices))[:, 0].tolist() == [0, 2, 1, 1]
    for extreme in {np.iinfo(dtype).min, np.iinfo(dtype).max} - {0}:
        with pytest.raises(IndexError, match=f"got {extreme}$"):
            ops.gather_rows(table, device([extreme], dtype))
        assert np.isnan(host(ops.gather_rows(table, device([extreme], dtype), check=False))).all()


@pytest.mark.parametrize("dtype", [np.dtype(np.uint8), bfloat16, float32], ids=str)
def test_every_width_of_word_with_and_without_a_batch(dtype):
    for width in (0, 1, 2, 3, 4, 8, 16, 1025):
        table, indices = rounded(integers(256, (3, 5, width)), dtype), integers(5, (3, 7))
        for arrays in ((table, indices), (table[0], indices[0])):
            got = ops.gather_rows(*map(cupy.asarray, arrays))
            np.testing.assert_array_equal(host(got), blocks.gather_rows(*arrays), strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_batches_in_any_layout(layout):
    table, indices = normal((3, 10, 24)), integers(10, (3, 17))
    out = laid_out(np.ones((3, 17, 24), float32), layout)
    ops.gather_rows(laid_out(table, layout), laid_out(indices, layout), out=out)
    np.testing.assert_array_equal(host(out), blocks.gather_rows(table, indices))
    verify_backward(indices, 10, 24, layout=layout)


def test_a_table_or_indices_shared_by_the_batch():
    indices = integers(4, (3, 5))
    got = ops.gather_rows(cupy.broadcast_to(device(TABLE), (3, 4, 2)), cupy.asarray(indices))
    np.testing.assert_array_equal(host(got), TABLE[indices])
    tables = normal((3, 4, 2))
    got = ops.gather_rows(device(tables), cupy.broadcast_to(cupy.asarray(indices[0]), (3, 5)))
    np.testing.assert_array_equal(host(got), tables[:, indices[0]])


def test_out_may_be_the_indices():
    indices = device(np.arange(3000)[::-1, None], np.int64)
    ops.gather_rows(device(2 * np.arange(3000)[:, None], np.int64), indices[::-1, 0], out=indices)
    np.testing.assert_array_equal(host(indices)[:, 0], 2 * np.arange(3000))


@pytest.mark.parametrize(("indices", "culprit"), [([1, 4], 4), ([-1], -1), ([2**32 + 1], 2**32 + 1)])
def test_an_index_out_of_range_is_an_error_and_writes_nothing(indices, culprit):
    table, out = device(TABLE), device(np.ones((len(indices), 2)))
    with pytest.raises(IndexError, match=rf"^gather_rows: indices must be in \[0, 4\), got {culprit}$"):
        ops.gather_rows(table, device(indices, np.int64), out=out)
    assert (host(out) == 1).all()
    with pytest.raises(IndexError, match=r"^gather_rows_backward: indices"):
        ops.gather_rows_backward(out, table, device(indices, np.int64))


@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype(np.int32)], ids=str)
def test_unchecked_rows_out_of_range_are_nan_or_zero(dtype):
    missing = [np.nan if dtype in FLOATS else 0] * 2
    indices = device([-1, 3, 4, 2**32], np.int64)
    got = widened(host(ops.gather_rows(device(TABLE, dtype), indices, check=False)))
    np.testing.assert_array_equal(got, [missing, TABLE[3], missing, missing])
    got = widened(host(ops.gather_rows(cupy.ndarray((0, 2), dtype), indices, check=False)))
    np.testing.assert_array_equal(got, [missing] * 4)


@pytest.mark.parametrize("count", [0, 1, 63, 64, 65, 127, 128, 129, 512, 513, 4095, 4096, 4200])
def test_gradients_across_the_borders_of_runs_and_chunks(count):
    spread, skewed = integers(50, count) - 3, np.where(integers(40, count), 7, integers(40, count)[::-1])
    with tuning.override(scatter_first_run=128 if count < 1000 else 8):
        verify_backward(np.array([spread, skewed, np.full(count, 39)]), 40, 3)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gradients_at_ragged_widths(dtype):
    for width in (1, 7, 16, 17, 100):
        verify_backward(integers(2, (2, 150)), 3, width, dtype)


def test_the_gradient_adds_in_float32_and_rounds_once():
    table, indices = cupy.ndarray((2, 1), float16), device(np.ones(5000), np.int64)
    with tuning.override(scatter_first_run=8):
        assert host(ops.gather_rows_backward(1, table, indices)).tolist() == [[0], [5000]]
        assert host(ops.gather_rows_backward(device([1e-9]), table, indices))[1] == np.float16(5e-6)


def test_a_nan_gradient_stays_in_its_row():
    grad, indices = np.ones((200, 1)), np.arange(200) // 100
    grad[99] = np.nan
    got = ops.gather_rows_backward(device(grad), cupy.ndarray((2, 1), float32), cupy.asarray(indices))
    np.testing.assert_array_equal(host(got), [[np.nan], [100]])


@pytest.mark.sim
def test_rows_move_once_in_whole_packs():
    table, indices = (
        cupy.zeros((512, 2560), bfloat16),
        cupy.asarray(np.random.default_rng(0).permutation(512)),
    )
    with cupysim.trace() as forward:
        rows = ops.gather_rows(table, indices, check=False)
    with cupysim.trace() as backward:
        ops.gather_rows_backward(rows, table, indices, check=False)
    assert (len(forward.launches), forward.peak_bytes) == (1, rows.nbytes)
    assert traffic(forward) <= 1.02 * 2 * rows.nbytes
    assert forward.launches[0].sectors * 32 <= 1.05 * traffic(forward)
    assert traffic(backward) <= 1.05 * 2 * rows.nbytes


@pytest.mark.sim
def test_the_gradient_at_full_size_needs_little_beyond_its_result():
    table, indices = cupy.ndarray((65536, 2560), bfloat16), cupy.ndarray(65536, np.int64)
    with cupysim.trace(execute=False) as trace:
        ops.gather_rows_backward(table, table, indices, check=False)
    assert trace.peak_bytes <= 1.05 * table.nbytes
    assert len(trace.launches) <= 10


@pytest.mark.slow
def test_past_32_bit_offsets():
    table, last = cupy.ndarray((2**21 + 1, 1024), float16), device([2**21], np.int32)
    table[-1].set(normal(1024, float16))
    row = ops.gather_rows(table, last)
    np.testing.assert_array_equal(host(row)[0], normal(1024, float16))
    np.testing.assert_array_equal(
        host(ops.gather_rows_backward(row, table, last)[-2:]), [[0] * 1024, host(row)[0]]
    )


@pytest.mark.parametrize(
    ("table", "indices", "dtype", "error", "message"),
    [
        ((4,), (2,), int, ValueError, r"table must have shape \(n, d\) or \(b, n, d\)"),
        ((4, 2), (), int, ValueError, r"indices must have shape \(k,\)"),
        ((4, 2), (2, 2), int, ValueError, r"indices must have shape \(k,\)"),
        ((3, 4, 2), (2, 5), int, ValueError, r"indices must have shape \(3, k\)"),
        ((4, 2), (4,), bool, TypeError, "indices must be an integer type"),
        ((4, 2), (4,), float, TypeError, "indices must be an integer type"),
    ],
)
def test_bad_input(table, indices, dtype, error, message):
    arrays = cupy.ndarray(table, float32), cupy.ndarray(indices, dtype)
    with pytest.raises(error, match=f"^gather_rows: {message}"):
        ops.gather_rows(*arrays)
    with pytest.raises(error, match=f"^gather_rows_backward: {message}"):
        ops.gather_rows_backward(1.0, *arrays)
