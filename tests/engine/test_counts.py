"""Fused at any width: what the losses, the searches and maxsim write and multiply, on arrays and in torch."""

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupyops.torch as layer
import cupysim
from cupyops._runtime import tuning
from cupyops._runtime.layout import round_up
from tests.contrastive.cases import ALL_FORMS, make
from tests.counting import PAIRS, count, count_loss, is_fused, kernel_name, kernel_names
from tests.selection import cross, full
from tests.support import bfloat16, float16, float32, laid_out, rounded
from tests.table.contrastive import LOSS_OF_FORM, LOSSES
from tests.torch_layer.tensors import tensor

pytestmark = [pytest.mark.sim, pytest.mark.each_mainloop, pytest.mark.extended]

MIB = 1 << 20
WIDTHS = (257, 384, 768, 1001, 1152, 4096)
LIBRARIES = {"arrays": ops, "tensors": layer}
each_width = pytest.mark.parametrize("width", WIDTHS)
each_library = pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
sixteen_bit_products = pytest.mark.parametrize("dtype", [bfloat16, full(float16), full(float32)], ids=str)


def run(case, library, wrt):
    with cupysim.trace() as trace:
        case.run(wrt) if library == "arrays" else case.run_in_torch(wrt)
    return trace


def size_of(form, case):
    """The rows and the columns of its logits."""
    first, *others = (len(case.arguments[name]) for name in case.embeddings)
    if form == "nt_xent":
        return 2 * first, 2 * first
    return first, others[-1] if form == "moco" else sum(others) or first


def each_form_width_and_library():
    usual = [(form, 384, "arrays") for form in ALL_FORMS if form not in ("moco", "retrieval", "mined")]
    usual += [
        (form, width, library) for form in ("info_nce", "clip") for width in WIDTHS for library in LIBRARIES
    ]
    return pytest.mark.parametrize(
        ("form", "width", "library"), cross(ALL_FORMS, WIDTHS, LIBRARIES, usual=usual)
    )


@each_form_width_and_library()
def test_a_value_writes_no_logit(form, width, library):
    case = make(form, 128, width, bfloat16)
    trace = run(case, library, ())
    rows, columns = size_of(form, case)
    (fused,) = filter(is_fused, trace.launches)
    assert "cublas_gemm" not in kernel_names(trace)
    assert not fused.bank_conflicts
    # Partials: one for each row, or column, and tile.
    assert fused.bytes_written <= 0.55 * rows * columns


@each_form_width_and_library()
def test_gradients_write_4_5_bytes_a_logit_in_the_promised_gemms(form, width, library):
    case = make(form, 128, width, bfloat16)
    trace = run(case, library, case.embeddings)
    rows, columns = size_of(form, case)
    over_logits = [each for each in trace.launches if is_fused(each) or kernel_name(each) == "weigh_kept"]
    gemms = [each for each in trace.launches if each.name == "cublas_gemm"]
    padded_rows, padded_columns, padded_width = (round_up(n, 64) for n in (rows, columns, width))
    (partials,) = (each.bytes_written for each in run(case, library, ()).launches if is_fused(each))
    assert sum(each.bytes_written for each in over_logits) - partials <= 4.5 * rows * round_up(columns, 8)
    assert not any(each.bank_conflicts for each in over_logits)
    # cuBLAS writes only the sums of the gradients.
    assert sum(each.bytes_written for each in gemms) <= 4 * (rows + columns) * (width + 7)
    most = 3 if LOSS_OF_FORM[form].keeps else 4
    assert (
        sum(each.flops for each in trace.launches) <= most * 2 * padded_rows * padded_columns * padded_width
    )


@pytest.mark.parametrize("form", ["siglip", "clip"])
def test_rows_that_are_rounded_but_not_normalised_write_no_more(form):
    case = make(form, 128, 384, float32).but(precision="high", normalize=False)
    trace = run(case, "arrays", case.embeddings)
    over_logits = [each for each in trace.launches if is_fused(each) or kernel_name(each) == "weigh_kept"]
    assert sum(each.bytes_written for each in over_logits) <= 4.5 * 128 * 128


@each_library
@each_width
@pytest.mark.parametrize("name", PAIRS)
def test_a_large_value_needs_no_cublas_and_no_block(name, width, library):
    rows = 16384
    counted = count_loss(library, name, rows, width, bfloat16, gradients=False)
    assert counted.gemms_worth(rows, rows, width) == 0
    staged = 2 * len(PAIRS[name][0]) * rows * (width + 7)
    assert counted.extra <= staged + 32 * MIB


@each_library
@each_width
@sixteen_bit_products
@pytest.mark.parametrize("record", LOSSES, ids=lambda record: record.function.__name__)
def test_large_gradients_take_their_gemms_in_linear_memory(record, dtype, width, library):
    """A kernel that is skipped counts no products, so the fused passes are counted by their names."""
    rows, name = 16384, record.function.__name__
    counted = count_loss(library, name, rows, width, dtype, precision="high")
    side = 2 * rows if name == "nt_xent_loss" else rows
    names = {kernel_name(each) for each in counted.launches}
    assert not names & {"block_forward", "BlockReader LossDlogits"}
    assert counted.gemms_worth(side, side, width) <= 2 * (width + 7) / width
    in_one_window = 4 * rows * width <= 128 * MIB or name != "margin_softmax_loss"
    assert ("KLoop LossDlogits" not in names) == (record.keeps and in_one_window)
    assert counted.extra <= 256 * MIB + 16 * len(record.gradients) * rows * width


SEARCHES = {
    "topk_similarity": ("query", "corpus"),
    "positive_rank": ("query", "key"),
    "maxsim": ("query", "docs"),
}


@each_library
@each_width
@sixteen_bit_products
@pytest.mark.parametrize("name", SEARCHES)
def test_a_large_search_needs_no_cublas(name, dtype, width, library):
    shapes = [(64, 32, width), (512, 180, width)] if name == "maxsim" else [(4096, width), (10**5, width)]
    counted = count(library, name, dtype, dict(zip(SEARCHES[name], shapes, strict=True)), precision="high")
    assert not any(each.name == "cublas_gemm" for each in counted.launches)
    assert counted.extra < 256 * MIB


@pytest.mark.parametrize(
    ("name", "width", "library"),
    cross(
        [*SEARCHES, "koleo_loss", "batch_hard_triplet_loss"],
        WIDTHS,
        LIBRARIES,
        usual=[(name, 384, "arrays") for name in (*SEARCHES, "koleo_loss", "batch_hard_triplet_loss")]
        + [("positive_rank", width, "tensors") for width in WIDTHS],
    ),
)
def test_a_search_writes_no_score(name, width, library):
    rng = np.random.default_rng(0)
    shapes = {
        "topk_similarity": [(17, width), (4096, width)],
        "positive_rank": [(64, width), (512, width)],
        "maxsim": [(2, 32, width), (4, 128, width)],
    }.get(name, [(512, width)])
    arrays = [rounded(rng.normal(size=shape), bfloat16) for shape in shapes]
    scores = arrays[0].size // width * arrays[-1].size // width
    if name == "batch_hard_triplet_loss":
        arrays.append(np.arange(512) % 64)
    with tuning.override(search_split_cost_in_lists=1 << 20), cupysim.trace() as trace:
        getattr(LIBRARIES[library], name)(*map(cupy.asarray if library == "arrays" else tensor, arrays))
    (fused,) = filter(is_fused, trace.launches)
    assert "cublas_gemm" not in kernel_names(trace)
    assert not fused.bank_conflicts
    # top-k writes 8 bytes for each candidate, whose number grows with the logarithm of the rows.
    assert fused.bytes_written <= (1 if name == "topk_similarity" else 0.2) * scores


@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize("width", [full(64), 128, full(200), 384, full(1152)])
@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)
def test_class_weights_are_read_where_they_lie(dtype, width, layout):
    """float16 weights are still staged once for the gradients, for want of range."""
    case = make("arcface", 16, width, dtype)
    classes = len(case.arguments["weight"])
    arguments = case.on_device() | {"weight": laid_out(case.arguments["weight"], layout)}

    def staged_rows(function):
        with cupysim.trace() as trace:
            function(**arguments)
        assert not any(each.bank_conflicts for each in filter(is_fused, trace.launches))
        written = sum(each.bytes_written for each in trace.launches if kernel_name(each) == "stage_rows")
        return (written - 12 * (16 + classes)) // (2 * round_up(width, 64))

    assert staged_rows(case.loss) == 16
    assert staged_rows(ops.value_and_grad(case.loss)) == 16 + classes * (dtype == float16)
