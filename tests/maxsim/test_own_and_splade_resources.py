"""What splade_pool, and maxsim on each query's own documents, cost: memory, products and machine code."""

import cupy
import pytest

import cupyops as ops
import cupysim
from tests.maxsim.cases import make, on
from tests.support import bfloat16, float32

pytestmark = [pytest.mark.sim, pytest.mark.each_mainloop]

MIB = 2**20
TEXTS, TEXT_TOKENS, HIDDEN, WORDS = 64, 256, 768, 30522
QUERY_TOKENS, DOC_TOKENS, WIDTH = 32, 180, 128
each_type = pytest.mark.parametrize(
    ("dtype", "precision", "workspace"),
    [(bfloat16, "highest", 0), (float32, "high", 64 * MIB), (float32, "highest", 128 * MIB)],
    ids=str,
)


def traced(function, *arrays, **options):
    """The trace, and the peak memory beyond the results."""
    with cupysim.trace(execute=False) as trace:
        results = function(*arrays, **options)
    value, gradients = results if isinstance(results, tuple) else (results, ())
    assert trace.syncs == 0
    return trace, trace.peak_bytes - sum(x.nbytes for x in (value, *gradients))


def pooled(function, texts, tokens, words, dtype, **options):
    arrays = (cupy.empty(shape, dtype) for shape in ((texts, tokens, HIDDEN), (words, HIDDEN), words))
    return traced(function, *arrays, mask=cupy.empty((texts, tokens), bool), **options)


def test_a_splade_step_takes_under_200_mib_with_its_gradients():
    """Its logits alone would take 954 MiB."""
    trace, _ = pooled(ops.value_and_grad(ops.splade_pool), TEXTS, TEXT_TOKENS, WORDS, bfloat16)
    assert trace.peak_bytes < 110 * MIB
    assert sum("Maxima" in each.name for each in trace.launches) == 1
    assert "cublas_gemm" not in (each.name for each in trace.launches)


@each_type
@pytest.mark.parametrize("times", [(1, 1, 1), (10, 1, 1), (1, 10, 1), (1, 1, 10)], ids=str)
def test_splade_takes_a_bounded_workspace_and_four_numbers_for_each_result(
    times, dtype, precision, workspace
):
    texts, tokens, words = TEXTS * times[0], TEXT_TOKENS * times[1], WORDS * times[2]
    workspace += MIB + words * (2 * HIDDEN + 4) * (precision == "high")  # the rounded weight
    size = texts, tokens, words, dtype
    assert pooled(ops.splade_pool, *size, precision=precision)[1] <= workspace
    _, extra = pooled(ops.value_and_grad(ops.splade_pool), *size, precision=precision)
    assert extra <= workspace + 16 * texts * words


def scored(function, queries, docs, dtype, **options):
    query = cupy.empty((queries, QUERY_TOKENS, WIDTH), dtype)
    tokens = cupy.empty((queries, docs, DOC_TOKENS, WIDTH), dtype)
    return traced(function, query, tokens, doc_mask=cupy.empty(tokens.shape[:3], bool), **options)


@each_type
@pytest.mark.parametrize("size", [(128, 32), (1280, 32), (128, 320), (2, 20_000)], ids=str)
def test_own_documents_take_a_bounded_workspace_and_the_winners(size, dtype, precision, workspace):
    winners = 4 * size[0] * size[1] * QUERY_TOKENS
    workspace += MIB + winners  # the maxima
    assert scored(ops.maxsim, *size, dtype, precision=precision)[1] <= workspace
    list_ends = 4 * size[0] * size[1] * DOC_TOKENS
    _, extra = scored(ops.value_and_grad(ops.maxsim), *size, dtype, precision=precision)
    assert extra <= workspace + winners + list_ends


def test_own_documents_take_two_launches_or_on_cublas_only_their_own_products():
    assert len(scored(ops.maxsim, 128, 32, bfloat16)[0].launches) == 2
    launches = scored(ops.maxsim, 128, 32, float32)[0].launches
    assert sum(each.flops for each in launches) == 2 * 128 * 32 * QUERY_TOKENS * DOC_TOKENS * WIDTH


def test_a_thread_block_reads_only_the_documents_of_its_queries():
    """Twelve queries fill six blocks."""
    inputs = make((12, QUERY_TOKENS), (12, 2, 64), WIDTH, bfloat16, masked=False)
    arrays = [cupy.asarray(x) for x in inputs.values()]
    with on("tiles", max_splits=1), cupysim.trace() as trace:
        ops.value_and_grad(ops.maxsim)(*arrays)
    assert trace.launches[0].bytes_read == inputs["query"].nbytes + inputs["docs"].nbytes
