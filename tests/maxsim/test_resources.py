"""What maxsim costs: launches, memory, bytes and machine code."""

import cupy
import pytest

import cupyops as ops
import cupysim
from tests.maxsim.cases import make, on, run
from tests.selection import cross, full
from tests.support import FLOATS, bfloat16, float16, float32
from tests.toolchain import ARCHITECTURES, SPILL_FREE, is_fused, launched_kernels, sound_code

pytestmark = pytest.mark.each_mainloop

MIB = 2**20
QUERY_TOKENS, DOC_TOKENS, WIDTH = 32, 180, 128
USUAL, MORE_QUERIES, MORE_DOCS = (256, 512), (2560, 512), (256, 5120)


def counted(function, queries, docs, dtype, width=WIDTH, **options):
    """The launches, and the peak memory beyond the results."""
    query, tokens = (
        cupy.empty((queries, QUERY_TOKENS, width), dtype),
        cupy.empty((docs, DOC_TOKENS, width), dtype),
    )
    masks = {"query_mask": cupy.empty(query.shape[:2], bool), "doc_mask": cupy.empty(tokens.shape[:2], bool)}
    with cupysim.trace(execute=False) as trace:
        function(query, tokens, **masks, **options)
    gradients = 0 if function is ops.maxsim else query.nbytes + tokens.nbytes
    assert trace.syncs == 0
    return trace.launches, trace.peak_bytes - 4 * queries * docs - gradients


@pytest.mark.sim
@pytest.mark.parametrize("size", [USUAL, MORE_QUERIES, MORE_DOCS], ids=str)
@pytest.mark.parametrize(
    ("dtype", "precision", "workspace"),
    [(bfloat16, "highest", 64 * MIB), (float32, "high", 64 * MIB), (float32, "highest", 136 * MIB)],
    ids=str,
)
def test_memory_is_a_bounded_workspace_and_the_winners(size, dtype, precision, workspace):
    """The products of the usual size alone are 2,880 MiB."""
    rows = size[0] * QUERY_TOKENS
    workspace += rows * (2 * WIDTH + 4) if precision == "high" else 0  # the rounded queries
    assert counted(ops.maxsim, *size, dtype, precision=precision)[1] <= workspace
    winners = 4 * rows * size[1]
    assert (
        counted(ops.value_and_grad(ops.maxsim), *size, dtype, precision=precision)[1] <= workspace + winners
    )


@pytest.mark.sim
def test_the_usual_size_in_16_bits_takes_two_launches_forward_and_three_backward():
    launches, extra = counted(ops.maxsim, *USUAL, bfloat16)
    assert (len(launches), extra) == (2, 16 * MIB)
    launches, extra = counted(
        ops.value_and_grad(ops.maxsim, grad=cupy.empty(USUAL, float32)), *USUAL, bfloat16
    )
    assert (len(launches), extra) == (5, 32 * MIB + 4 * USUAL[1] * DOC_TOKENS)
    assert len(counted(ops.maxsim, *USUAL, float32, precision="high")[0]) == 4


@pytest.mark.sim
@pytest.mark.parametrize("size", [USUAL, MORE_DOCS], ids=str)
@pytest.mark.parametrize(("dtype", "width"), [(float32, WIDTH), (bfloat16, 768)], ids=str)
def test_both_passes_take_one_gemms_worth_in_large_blocks(size, dtype, width):
    with on("blocks"):
        launches, _ = counted(ops.value_and_grad(ops.maxsim), *size, dtype, width)
    products = size[0] * QUERY_TOKENS * size[1] * DOC_TOKENS
    assert sum(launch.flops for launch in launches) == 2 * products * width
    assert sum(launch.name == "cublas_gemm" for launch in launches) <= 1.1 * 4 * products / (128 * MIB)


@pytest.mark.sim
def test_a_corpus_is_read_where_it_lies_or_staged_in_chunks():
    assert counted(ops.maxsim, 1, 100_000, bfloat16)[1] == 4 * QUERY_TOKENS * 100_000
    assert counted(ops.maxsim, 1, 100_000, bfloat16, 96)[1] == 4 * QUERY_TOKENS * 100_000
    assert counted(ops.maxsim, 1, 100_000, bfloat16, 100)[1] <= 64 * MIB


@pytest.mark.sim
def test_tensor_cores_write_no_product_and_the_backward_pass_reads_only_winners(sm90_by_default):
    queries, docs = 4, 6
    inputs = make((queries, QUERY_TOKENS), (docs, DOC_TOKENS), WIDTH, bfloat16, masked=False)
    with cupysim.trace() as trace:
        run(inputs)
    tiles, dquery, lists, ddocs = (
        launch for launch in trace.launches if "maxsim" in launch.name or "Maxima" in launch.name
    )
    pairs = queries * QUERY_TOKENS * docs
    assert tiles.flops == 2 * pairs * 192 * WIDTH  # three tiles of 64 tokens
    # A tensor copy runs on into the next document.
    overrun = sm90_by_default * (docs - 1) * (192 - DOC_TOKENS) * 2 * WIDTH
    assert (
        tiles.bytes_read == tiles.grid[0] * (inputs["docs"].nbytes + overrun) + docs * inputs["query"].nbytes
    )
    assert (tiles.bytes_written, tiles.bank_conflicts) == (8 * pairs, 0)
    assert (dquery.bytes_written, ddocs.bytes_written) == (inputs["query"].nbytes, inputs["docs"].nbytes)
    assert dquery.flops == ddocs.flops == 0
    assert dquery.bytes_read <= pairs * (2 * WIDTH + 8)
    assert lists.bytes_read + ddocs.bytes_read <= pairs * (2 * WIDTH + 16) + 8 * docs * DOC_TOKENS


@pytest.mark.sim
@pytest.mark.parametrize(
    ("tokens", "width"), [(1, 128), (180, 128), (700, 128), full(3000, 128), full(40, 1024)], ids=str
)
def test_the_gradient_for_the_documents_reads_each_winner_twice(tokens, width):
    """The winners go to one kernel alone. The next reads a row's number, its weight and the row itself."""
    inputs = make((5, 67), (2, tokens), width, bfloat16, masked=False)
    with cupysim.trace() as trace:
        run(inputs)
    lists, ddocs = trace.launches[-2:]
    winners = 5 * 67 * 2
    assert "maxsim_list_rows" in lists.name
    assert (lists.bytes_read, lists.bytes_written) == (2 * 4 * winners, 4 * (winners + 2 * tokens))
    assert ddocs.bytes_read <= winners * 2 * width + width // 128 * 8 * (winners + 2 * tokens)


def kernels_of(path, dtype, precision, width, tokens=64):
    arrays = {name: cupy.asarray(x) for name, x in make((2, 3), (2, tokens), width, dtype).items()}
    with on(path), launched_kernels() as kernels:
        ops.maxsim(**arrays, precision=precision)
        ops.maxsim_backward(1.0, **arrays, precision=precision)
    return [kernel for kernel in kernels if "maxsim" in kernel.files[0]]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("dtype", "tile", "architecture"),
    cross(
        (float16, bfloat16, float32),
        [(64, 32), (64, 64), (128, 32), (128, 64), (192, 32), (256, 32)],
        SPILL_FREE,
        usual=[(bfloat16, (128, 64), 90)],
        essential=([bfloat16, float32], [(128, 64)], SPILL_FREE),
    )
    + cross([bfloat16], [(128, 64)], [86, 100, 120]),
)
def test_the_tile_kernel_compiles_to_tensor_cores_without_spills(dtype, tile, architecture):
    kernels = [kernel for kernel in kernels_of("tiles", dtype, "high", *tile) if is_fused(kernel)]
    assert len(kernels) == 2
    for kernel in kernels:
        sound_code(kernel, architecture)


@pytest.mark.parametrize(
    ("dtype", "architecture"), cross(FLOATS, ARCHITECTURES, essential=([bfloat16], SPILL_FREE))
)
def test_the_other_kernels_compile_without_spills(dtype, architecture):
    for kernel in set(kernels_of("blocks", dtype, "high", 64) + kernels_of("blocks", dtype, "high", 5)):
        sound_code(kernel, architecture)
