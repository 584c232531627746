"""positive_rank's ties, and its several answers."""

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests.search.cases import integers, normal, on, on_device, verify_ranks
from tests.search.test_resources import MIB, MILLION
from tests.selection import full
from tests.support import bfloat16, float16, float32, float64, host, laid_out

pytestmark = pytest.mark.each_mainloop

each_path = pytest.mark.parametrize(
    ("dtype", "path"),
    [
        (bfloat16, "cramped_tiles"),
        (bfloat16, "cramped_wide_tiles"),
        (float32, "cramped_blocks"),
        (float32, "stream"),
        full(float16, "tiles"),
        full(float64, "blocks"),
    ],
    ids=str,
)
each_rule = pytest.mark.parametrize("ties", ["best", "index"])


def with_copies(dtype, path):
    keys = normal(200, 72, dtype, 1)[integers(700, 200)]
    keys[5] = np.nan
    query = normal(13 if path == "stream" else 70, 72, dtype)
    query[1] = 0
    query[2] = np.nan
    return query, keys


@each_path
def test_ties_by_index_give_the_place_in_the_top_k(dtype, path):
    query, keys = with_copies(dtype, path)
    targets = integers(len(query), 700)
    targets[3:6] = -1, 700, 5
    with on(path):
        ranks = verify_ranks(query, keys, targets=targets, ties="index")
        indices = host(on_device(ops.topk_similarity, query[6:9], keys, 700)[1])
    assert indices[range(3), ranks[6:9]].tolist() == targets[6:9].tolist()


@each_path
def test_a_collapsed_encoder_has_no_recall_by_index(dtype, path):
    rows = np.tile(normal(1, 72, dtype), (13, 1))
    with on(path):
        assert verify_ranks(rows, rows, ties="index").tolist() == list(range(13))
        assert not verify_ranks(rows, rows).any()


@each_path
@each_rule
@pytest.mark.parametrize("count", [1, 2, 9])
def test_several_answers_with_padding_repeats_and_copies(dtype, path, ties, count):
    query, keys = with_copies(dtype, path)
    targets = np.random.default_rng(count).integers(-100, 750, (len(query), count))
    targets[3] = -1
    targets[4] = 17
    targets[6, 0] = 5
    targets[7] = np.resize(np.flatnonzero((keys == keys[0]).all(1)), count)
    with on(path):
        ranks = verify_ranks(query, keys, targets=targets, ties=ties)
    assert ranks.shape == targets.shape and (ranks[3] == 700).all()


@pytest.mark.parametrize("metric", ["dot", full("euclidean")])
def test_the_most_answers_in_any_layout(metric):
    query, keys = normal(2, 72), normal(1100, 72, seed=1)
    targets = np.stack([np.random.default_rng(i).permutation(1100)[:1024] for i in range(2)]).astype(np.int32)
    expected = verify_ranks(query, keys, targets=targets, metric=metric)
    got = on_device(ops.positive_rank, query, keys, targets=laid_out(targets, "transposed"), metric=metric)
    assert (host(got) == expected).all()


def test_no_answers_and_no_keys():
    query = normal(3, 72)
    assert on_device(ops.positive_rank, query, query, targets=np.zeros((3, 0), int)).shape == (3, 0)
    assert not on_device(ops.positive_rank, query, query[:0], targets=np.zeros((3, 2), int)).any()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("targets", np.zeros((3, 1025), int)),
        ("targets", np.zeros((2, 2), int)),
        ("targets", np.zeros((3, 1, 1), int)),
        ("ties", "worst"),
    ],
)
def test_a_wrong_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"positive_rank: {name} must"):
        on_device(ops.positive_rank, normal(3, 72), normal(3, 72), **{name: value})


@pytest.mark.sim
@pytest.mark.parametrize("scale", [1, 10])
def test_the_most_answers_take_one_sweep_in_bounded_memory(scale):
    with cupysim.trace(execute=False):
        query, keys = (cupy.ndarray((scale * rows, 128), float32) for rows in (4096, MILLION))
        targets = cupy.ndarray((len(query), 1024), np.int64)
        with cupysim.trace(execute=False) as trace:
            ops.positive_rank(query, keys, targets=targets)
    assert trace.peak_bytes - targets.nbytes < 400 * MIB
    assert sum(each.flops for each in trace.launches) == 2 * len(query) * len(keys) * 128
