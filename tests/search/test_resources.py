"""Memory, launches, products and traffic, as the simulator counts them."""

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests.counting import fills_an_h100, fits_its_cards, is_fused, kernel_names
from tests.search.cases import integers, normal, on, on_device
from tests.selection import full
from tests.support import bfloat16, float16, float32, float64

pytestmark = [pytest.mark.sim, pytest.mark.each_mainloop]

MIB, MILLION = 1 << 20, 10**6
SIZES = [(4096, MILLION), (4096, 10 * MILLION), (40960, MILLION)]
SEARCHES = {
    "k=10": (ops.topk_similarity, {"k": 10}),
    "k=200": (ops.topk_similarity, {"k": 200}),
    "rank": (ops.positive_rank, {}),
}
LOSSES = [ops.batch_hard_triplet_loss, ops.koleo_loss]
each_loss = pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.__name__)


def unexecuted(function, dtype, *shapes, **options):
    """The trace of a call on arrays of these shapes, and its results. A vector holds labels."""
    with on("tiles", separate_temporaries=False), cupysim.trace(execute=False):
        arrays = [cupy.ndarray(shape, dtype if len(shape) == 2 else np.int64) for shape in shapes]
        with cupysim.trace(execute=False) as trace:
            results = function(*arrays, **options)
    assert not trace.syncs
    return trace, results


def with_gradient(loss, rows, width, dtype, **options):
    """The trace, and the peak memory beyond the gradient."""
    shapes = [(rows, width), (rows,)][: 1 + (loss is ops.batch_hard_triplet_loss)]
    trace, (_, (gradient,)) = unexecuted(ops.value_and_grad(loss), dtype, *shapes, **options)
    return trace, trace.peak_bytes - gradient.nbytes


def gemms_worth(trace, rows, columns, width):
    return sum(launch.flops for launch in trace.launches) / (2 * rows * columns * width)


@pytest.mark.extended
@pytest.mark.parametrize(("queries", "rows"), SIZES)
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(
    ("dtype", "precision", "tiled"),
    [(bfloat16, "highest", True), (float32, "high", True), (float32, "highest", False)],
    ids=str,
)
def test_a_search_takes_under_512_mib_and_one_gemm(dtype, precision, tiled, search, queries, rows):
    function, options = SEARCHES[search]
    trace, _ = unexecuted(function, dtype, (queries, 128), (rows, 128), precision=precision, **options)
    assert trace.peak_bytes < 512 * MIB
    # The products of a kernel that is skipped are not counted. A test below counts those.
    assert gemms_worth(trace, queries, rows, 128) == (not tiled)
    assert all(fills_an_h100(launch) for launch in trace.launches if "Select" in launch.name)


@pytest.mark.parametrize(("queries", "rows"), SIZES)
@pytest.mark.parametrize("dtype", [float32, full(float16), full(float64)], ids=str)
def test_wide_rows_and_the_largest_k_take_under_512_mib_beyond_the_results(dtype, queries, rows):
    trace, results = unexecuted(
        ops.topk_similarity, dtype, (queries, 768), (rows // 4, 768), k=1024, precision="high"
    )
    assert trace.peak_bytes - sum(x.nbytes for x in results) < 512 * MIB
    assert gemms_worth(trace, queries, rows // 4, 768) == (dtype == float64)


@pytest.mark.parametrize("rows", [2048, 20480])
@pytest.mark.parametrize("function", [ops.topk_similarity, ops.positive_rank], ids=["topk", "rank"])
def test_tensor_cores_make_one_gemm_and_leave_no_score_in_global_memory(function, rows):
    query, corpus = normal(128, 128, bfloat16), normal(rows, 128, bfloat16)
    with on("tiles", search_split_cost_in_lists=1 << 20), cupysim.trace() as trace:
        on_device(function, query, corpus)
    (sweep,) = (launch for launch in trace.launches if is_fused(launch))
    assert gemms_worth(trace, 128, rows, 128) == 1
    # Candidates, whose number grows with the logarithm of the rows, or counts.
    assert sweep.bytes_written <= 128 * 8 * (600 if function is ops.topk_similarity else rows // 256)
    assert not sweep.bank_conflicts and fits_its_cards(sweep)
    # The corpus is read where it lies: what is staged is a scale and perhaps a fingerprint for each row.
    staging = [launch for launch in trace.launches if "stage_rows" in launch.name]
    assert sum(launch.bytes_written for launch in staging) <= 16 * (rows + 256)


def test_a_block_of_products_is_read_once():
    with on("blocks", search_split_cost_in_lists=1 << 20), cupysim.trace() as trace:
        on_device(ops.topk_similarity, normal(8, 72), normal(20480, 72))
    (sweep,) = (launch for launch in trace.launches if "BlockReader" in launch.name)
    assert sweep.bytes_read < 1.2 * 8 * 20480 * (4 + 8)  # with a row's scale, which comes from a cache


@pytest.mark.parametrize(("search", "launches"), [("k=10", 8), ("k=200", 8), ("rank", 4)])
def test_a_million_16_bit_rows_take_few_launches(search, launches):
    """Each of a top-k's two samples adds a sweep and a merge."""
    function, options = SEARCHES[search]
    assert len(unexecuted(function, bfloat16, (4096, 128), (MILLION, 128), **options)[0].launches) == launches


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
@pytest.mark.parametrize("search", SEARCHES)
def test_one_query_fills_the_device(search, dtype):
    function, options = SEARCHES[search]
    trace, _ = unexecuted(function, dtype, (1, 128), (MILLION, 128), **options)
    assert min(fills_an_h100(launch) for launch in trace.launches if "Select" in launch.name)


@pytest.mark.extended
@each_loss
@pytest.mark.parametrize(("dtype", "width"), [(bfloat16, 128), (float32, 128), (float64, 1024)], ids=str)
def test_a_loss_takes_memory_that_is_linear_in_the_rows_and_one_gemm(loss, dtype, width):
    extra = {}
    for rows in (8192, 81920):
        trace, extra[rows] = with_gradient(loss, rows, width, dtype)
        assert extra[rows] <= 256 * MIB + 16 * rows * width
        assert gemms_worth(trace, rows, rows, width) == (dtype != bfloat16)
    assert extra[81920] <= 10 * extra[8192]


@pytest.mark.extended
@each_loss
@pytest.mark.parametrize("width", [full(128), 768])
def test_high_precision_takes_the_launches_of_float16(loss, width):
    high, _ = with_gradient(loss, 512, width, float32, precision="high")
    assert kernel_names(high) == kernel_names(with_gradient(loss, 512, width, float16)[0])


def test_a_batch_is_staged_and_multiplied_once_for_both_of_a_rows_neighbours():
    with on("tiles"), cupysim.trace() as trace:
        on_device(
            ops.value_and_grad(ops.batch_hard_triplet_loss), normal(128, 128, bfloat16), integers(128, 9)
        )
    assert gemms_worth(trace, 128, 128, 128) == 1
    assert kernel_names(trace)[:3] == ["stage_rows", "Resident Select", "neighbour_terms"]


@pytest.mark.parametrize("function", [ops.topk_similarity, ops.positive_rank], ids=["topk", "rank"])
def test_many_queries_against_a_few_rows_keep_to_the_blocks_budget(function):
    """As in zero-shot classification. A block's rows are padded to 256."""
    options = {"k": 1} if function is ops.topk_similarity else {"targets": cupy.empty(4 * MILLION, np.int64)}
    trace, _ = unexecuted(function, float32, (4 * MILLION, 64), (8, 64), **options)
    assert trace.peak_bytes < 400 * MIB


@pytest.mark.parametrize("queries", [1 << 16, MILLION])
def test_long_lists_of_exclusions_keep_to_the_budget(queries):
    """Their sorted copies are larger than all else that a query keeps."""
    with cupysim.trace(execute=False):
        exclude = cupy.ndarray((queries, 1024), np.int32)
    trace, results = unexecuted(
        ops.topk_similarity, bfloat16, (queries, 64), (4096, 64), k=1, exclude=exclude
    )
    assert trace.peak_bytes - sum(x.nbytes for x in results) < 256 * MIB
