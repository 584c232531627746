"""enqueue."""

import itertools

import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests.support import bfloat16, device, host, rounded, traffic
from tests.table import blocks


def test_no_row_is_lost_at_the_wrap():
    queue = device(np.zeros((5, 1)))
    position = ops.enqueue(queue, device([[1], [2], [3]]), 0)
    assert ops.enqueue(queue, device([[4], [5], [6]]), position) == 1
    assert host(queue).ravel().tolist() == [6, 2, 3, 4, 5]


@pytest.mark.parametrize("row", [(), (3,), (2, 2)], ids=str)
def test_every_position_and_count(row):
    start, keys = np.random.default_rng(0).integers(2**62, size=(2, 4, *row))
    for position, count in itertools.product(np.arange(4), range(5)):
        queue = device(start, np.int64)
        following = ops.enqueue(queue, device(keys[:count], np.int64), position)
        assert (type(following), following) == (int, (position + count) % 4)
        np.testing.assert_array_equal(host(queue), blocks.enqueue(start, keys[:count], position))


def test_keys_are_cast_to_the_queues_type():
    queue, keys = device(np.zeros((3, 2)), bfloat16), [[1.01, 1e30], [-0.3, 257]]
    ops.enqueue(queue, device(keys), 2)
    np.testing.assert_array_equal(host(queue)[[2, 0]], rounded(keys, bfloat16))


def test_keys_may_be_rows_of_the_queue():
    queue = device(np.arange(5))
    ops.enqueue(queue, queue[1:], 3)
    assert host(queue).tolist() == [3, 4, 2, 1, 2]


@pytest.mark.sim
@pytest.mark.parametrize(("position", "launches"), [(0, 1), (768, 1), (900, 2)])
def test_only_the_keys_move(position, launches):
    queue, keys = device(np.zeros((1024, 128))), device(np.ones((256, 128)))
    with cupysim.trace() as trace:
        ops.enqueue(queue, keys, position)
    assert (len(trace.launches), traffic(trace), trace.peak_bytes) == (launches, 2 * keys.nbytes, 0)


@pytest.mark.parametrize(
    ("queue", "keys", "position", "error", "message"),
    [
        ((5, 2), (6, 2), 0, ValueError, "keys must have at most the 5 rows"),
        ((5, 2), (2, 1), 0, ValueError, r"keys must be rows of shape \(2,\)"),
        ((5, 2), (2,), 0, ValueError, r"keys must be rows of shape \(2,\)"),
        ((0, 2), (0, 2), 0, ValueError, "queue must have at least one row"),
        ((), (), 0, ValueError, "queue must have at least one row"),
        ((5, 2), (2, 2), 5, ValueError, r"position must be in \[0, 4\]"),
        ((5, 2), (2, 2), -1, ValueError, r"position must be in \[0, 4\]"),
        ((5, 2), (2, 2), 1.0, TypeError, "position must be an integer"),
    ],
)
def test_bad_input_writes_nothing(queue, keys, position, error, message):
    ring = device(np.zeros(queue))
    with pytest.raises(error, match=f"^enqueue: {message}"):
        ops.enqueue(ring, device(np.ones(keys)), position)
    assert not host(ring).any()
