"""Searches of up to 16 queries, which read the corpus once: their results, their bytes and their code."""

import logging

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests.search.cases import card, integers, normal, on, on_device, planned, verify_ranks, verify_topk
from tests.selection import cross, full
from tests.support import FLOATS, bfloat16, float16, float32, float64, host, laid_out, traffic
from tests.toolchain import ARCHITECTURES, launched_kernels, machine_code

MILLION = 10**6
METRIC_OF_WIDTH = {1: "dot", 67: "euclidean", 72: "dot", 100: "dot", 130: "cosine", 384: "cosine"}
each_type = pytest.mark.parametrize("dtype", [bfloat16, float32, full(float16), full(float64)], ids=str)


def streamed(function, *arrays, **options):
    with on("cramped_stream"), launched_kernels() as kernels:
        results = function(*arrays, **options)
    assert any(kernel.expression.startswith("matmul<Stream") for kernel in kernels)
    return results


@pytest.mark.parametrize(
    ("dtype", "width"), cross(FLOATS, METRIC_OF_WIDTH, usual=[(bfloat16, 384), (bfloat16, 67), (float32, 72)])
)
def test_ragged_sizes(dtype, width):
    """These widths take loads of 2, 4, 8 and 16 bytes."""
    metric = METRIC_OF_WIDTH[width]
    corpus = normal(1301, width, dtype)
    for queries in (1, 6, 16):
        query = normal(queries, width, dtype)
        streamed(verify_topk, query, corpus, metric=metric, largest=queries != 6)
        streamed(verify_ranks, query, corpus, metric=metric, targets=integers(queries, 1301))


@pytest.mark.parametrize(
    ("first", "second"), [full(float32, bfloat16), full(float16, float32), full(float64, float16)], ids=str
)
def test_mixed_types(first, second):
    query, corpus = normal(5, 72, first), normal(700, 72, second)
    streamed(verify_topk, query, corpus, precision="high")
    streamed(verify_ranks, query, corpus, precision="high")


@pytest.mark.parametrize("layout", ["second_half", full("misaligned"), full("ragged")])
def test_rows_with_gaps_between_them(layout):
    query, corpus = normal(5, 72, bfloat16), normal(700, 72, bfloat16)
    found = streamed(on_device, ops.topk_similarity, query, laid_out(corpus, layout))
    np.testing.assert_array_equal([*map(host, found)], streamed(verify_topk, query, corpus))
    ranks = streamed(on_device, ops.positive_rank, query, laid_out(corpus, layout))
    np.testing.assert_array_equal(host(ranks), streamed(verify_ranks, query, corpus))


@each_type
def test_a_copy_of_the_positive_ties_with_it_wherever_it_lies(dtype):
    key = normal(20, 72, dtype)
    key[:, 0] = 0
    key = key[integers(900, 20)]
    key[::2, 0] = -0.0
    streamed(verify_ranks, normal(16, 72, dtype), key, targets=integers(16, 900))


@each_type
def test_nan_rows_bad_targets_and_k_above_the_rows(dtype):
    query, corpus = normal(5, 72, dtype), normal(700, 72, dtype)
    query[1, 5] = corpus[3:690, 70] = np.nan
    query[2] = corpus[1] = 0
    _, indices = streamed(verify_topk, query, corpus, k=1024)
    assert (indices >= 0).sum(1).tolist() == [13, 0, 13, 13, 13]
    ranks = streamed(verify_ranks, query, corpus, targets=np.array([0, 0, 0, 3, 700]))
    assert (ranks == 700).tolist() == [False, True, False, True, True]


@pytest.mark.sim
def test_sm_75_streams_without_tensor_cores():
    query, corpus = normal(7, 72, bfloat16), normal(700, 72, bfloat16)
    with card(capability=(7, 5), shared_bytes=64 << 10), cupysim.trace() as trace:
        streamed(verify_topk, query, corpus)
    assert not any(launch.flops for launch in trace.launches)


@pytest.mark.sim
@pytest.mark.parametrize(
    ("queries", "width", "forced", "expected"),
    [
        (16, 128, "", "Config(stream, tile=16x256, warps=8, stages=2, splits=264)"),
        (16, 4096, "", "Config(stream, tile=16x256, warps=8, stages=2, splits=132)"),
        (17, 128, "", "Config(sm80 resident"),
        (16, 8192, "", "Config(sm80 K loop"),  # these queries would not fit shared memory
        (16, 128, "sm80", "Config(sm80 resident"),
        (16, 128, "cublas", "Config(cublas"),
    ],
)
def test_the_plan_says_whether_it_streams(queries, width, forced, expected, caplog):
    with card(), on("stream", mainloop=forced), caplog.at_level(logging.DEBUG, logger="cupyops"):
        planned(ops.topk_similarity, bfloat16, (queries, width), (MILLION, width))
    assert f"search: {expected}" in caplog.text


def moved(search, dtype, rows, width, **options):
    """The bytes that all the launches of a search read and write."""
    corpus = np.random.default_rng(0).standard_normal((rows, width), np.float32).astype(dtype)
    if search == "topk_ids":
        options |= {"query_ids": integers(16, 99), "corpus_ids": integers(rows, 99), "match": "other"}
    arrays = cupy.asarray(normal(16, width, dtype)), cupy.asarray(corpus)
    options = on_device(dict, **options)
    with on("stream"), cupysim.trace() as trace:
        (ops.positive_rank if search == "rank" else ops.topk_similarity)(*arrays, **options)
    return traffic(trace)


@pytest.mark.sim
@pytest.mark.parametrize(
    ("search", "dtype", "width"),
    cross(
        *(("topk", "rank"), (bfloat16, float32), (67, 128, 384, 768, 1152)),
        usual=[("topk", bfloat16, 128), ("rank", bfloat16, 128), ("rank", float32, 128)],
    ),
)
def test_each_further_row_is_read_once(search, dtype, width):
    """Both sizes have the same splits, whose copies of the queries and whose lists are the other bytes."""
    # 20 splits in either type: as on a real card, they are enough to start on a sample.
    with card(multiprocessors=5 * dtype.itemsize):
        few, many = (moved(search, dtype, rows, width, precision="high") for rows in (6144, 12288))
    assert (many - few) / (6144 * width * dtype.itemsize) == pytest.approx(1, abs=0.1)


@pytest.mark.sim
@pytest.mark.full
@pytest.mark.parametrize(
    ("search", "dtype", "metric"),
    [
        ("topk", bfloat16, "cosine"),
        ("topk_ids", bfloat16, "euclidean"),
        ("rank", bfloat16, "cosine"),
        pytest.param("topk", float32, "dot", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_million_rows_are_read_once(search, dtype, metric):
    with card():
        share = moved(search, dtype, MILLION, 128, metric=metric) / (MILLION * 128 * dtype.itemsize)
    assert 1 <= share <= 1.1


@pytest.mark.sim
@pytest.mark.parametrize(("path", "queries"), [("stream", 16), ("tiles", 17), ("blocks", 1)])
def test_hundreds_of_lists_are_merged_in_two_levels(path, queries):
    with card(), on(path):
        *_, sweep, merge, finish = planned(ops.topk_similarity, bfloat16, (queries, 128), (MILLION, 128))
    assert sweep.grid[1] > 200 and "merge_lists" in merge.kernel.expression
    assert merge.params["group"] <= 16 and sweep.grid[1] / finish.params["group"] <= 33


def stream_code(dtype, architecture, function=ops.topk_similarity, **options):
    with card(capability=divmod(architecture, 10)), on("stream"):
        launches = planned(function, dtype, (16, 128), (4096, 128), **options)
    *_, kernel = (each.kernel for each in launches if each.kernel.expression.startswith("matmul<Stream"))
    return machine_code(kernel, architecture)


@pytest.mark.sim
@pytest.mark.parametrize(("dtype", "architecture"), cross(FLOATS, ARCHITECTURES, usual=[(bfloat16, 90)]))
def test_the_loop_has_few_instructions_for_its_bytes(dtype, architecture):
    """At an H100's rated clock and bandwidth, 512 bytes last a multiprocessor about 130 instructions."""
    code = stream_code(dtype, architecture)
    assert not code.spills
    # The loop over a slice's steps is all that lies between the first two barriers.
    first, second, *_ = (i for i, opcode in enumerate(code.instructions) if opcode.startswith("BAR"))
    loop = code.instructions[first:second]
    loads = [opcode for opcode in loop if opcode.startswith("LDG")]
    assert len(loads) == 8 and all(".128" in opcode for opcode in loads)
    tensor_cores = dtype.itemsize == 2 and architecture >= 80
    assert any(opcode.startswith("HMMA") for opcode in loop) == tensor_cores
    assert len(loop) / len(loads) <= (64 if tensor_cores else 110 if dtype.itemsize > 2 else 256)


@pytest.mark.sim
@pytest.mark.parametrize(("dtype", "architecture"), cross((bfloat16, float32, float64), ARCHITECTURES))
def test_the_other_selectors_do_not_spill(dtype, architecture):
    ids = {"query_ids": cupy.ndarray(16, np.int64), "corpus_ids": cupy.ndarray(4096, np.int64)}
    assert not stream_code(dtype, architecture, metric="euclidean", match="other", **ids).spilled_bytes
    assert not stream_code(dtype, architecture, ops.positive_rank, metric="euclidean").spilled_bytes
