"""Memory, launches, traffic and bank conflicts, as the simulator counts them."""

import re
from functools import partial

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from cupyops._runtime import tuning
from tests.contrastive import cases
from tests.contrastive.cases import ALL_FORMS, each_form_type_and_path, make
from tests.counting import fills_an_h100, fits_its_cards, is_fused, kernel_names
from tests.support import bfloat16, float32, traffic

pytestmark = [pytest.mark.sim, pytest.mark.each_mainloop]

MIB = 1 << 20
on = partial(cases.on, separate_temporaries=False)  # as users run


def unexecuted(form, rows, width, dtype, **shapes):
    """The trace of value and gradients, the inputs' elements, and the peak memory beyond the gradients."""
    case = make(form, 4, 1, dtype)
    with cupysim.trace(execute=False):
        arguments = dict(case.arguments)
        for name, x in case.arguments.items():
            if isinstance(x, np.ndarray):
                length = shapes.get(name, len(x) // 4 * rows + len(x) % 4)
                arguments[name] = cupy.ndarray((length, width)[: x.ndim], x.dtype)
        with cupysim.trace(execute=False) as trace:
            _, gradients = ops.value_and_grad(case.loss)(**arguments)
    elements = sum(arguments[name].size for name in case.embeddings)
    return trace, elements, trace.peak_bytes - sum(gradient.nbytes for gradient in gradients)


@pytest.mark.extended
@each_form_type_and_path(
    lambda form, dtype, path: dtype == (bfloat16 if "tiles" in path else float32) or form == "nt_xent",
    ALL_FORMS,
    ("large_blocks", "split_tiles", "wide_tiles"),
)
def test_memory_is_linear_in_the_rows(form, dtype, path):
    rows = 16384 if "tiles" in path else 4096  # the simulator's time grows with the number of launches
    with on(path):
        (_, few, small), (trace, many, large) = (unexecuted(form, n, 128, dtype) for n in (rows, 10 * rows))
    assert small <= 256 * MIB + 16 * few and large <= 256 * MIB + 16 * many
    assert large <= 10 * small
    assert not trace.syncs


@pytest.mark.parametrize("form", [form for form in ALL_FORMS if form != "arcface"])
def test_tensor_cores_need_no_gemm_and_32_mib(form):
    with on("split_tiles"):
        trace, _, extra = unexecuted(form, 16384, 128, bfloat16, negatives=1024)
    assert "cublas_gemm" not in kernel_names(trace)
    assert extra <= 32 * MIB


def test_no_logit_reaches_global_memory():
    case = make("nt_xent", 512, 64, bfloat16)
    with on("tiles"), tuning.override(candidate=0), cupysim.trace() as trace:
        case.run(case.embeddings)
    sweeps = [launch for launch in trace.launches if is_fused(launch)]
    assert [launch.bytes_written for launch in sweeps] == [1024 * 3 * 4, 1024 * 64 * 4]
    assert traffic(trace) < 1024 * 1024 * 4  # less than writing them once


def test_a_small_batch_takes_six_launches():
    with on("split_tiles"):
        trace, *_ = unexecuted("nt_xent", 256, 128, bfloat16)
    assert kernel_names(trace) == [
        *(
            "stage_rows",
            "Resident LossForward",
            "make_terms",
            "total_terms",
            "Resident LossBackward",
            "finish_gradients",
        )
    ]


def gemm_passes(trace, rows, columns, width):
    return sum(launch.flops for launch in trace.launches) / (2 * rows * columns * width)


def test_cublas_makes_no_product_that_it_can_share():
    """One block serves both passes. CLIP's two directions share their logits, and NT-Xent's are symmetric."""
    assert gemm_passes(unexecuted("nt_xent", 256, 128, float32)[0], 512, 512, 128) == 2
    assert gemm_passes(unexecuted("nt_xent", 16384, 128, float32)[0], 32768, 32768, 128) < 2.2
    with on("large_blocks"):
        trace, _, extra = unexecuted("clip", 32768, 768, bfloat16)
    assert gemm_passes(trace, 32768, 32768, 768) < 4
    assert extra < 32768**2 * 2 / 4  # a quarter of the logits alone, in 16 bits


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
@pytest.mark.parametrize(
    ("form", "rows", "columns", "gemms"),
    [
        ("info_nce", 16384, 16387, 3),
        ("info_nce", 32765, 32768, 3),
        ("siglip", 16384, 16384, 3),
        ("siglip", 163840, 163840, 3),
        ("clip", 4096, 4096, 3),  # one block
        ("clip", 40960, 40960, 4),
        ("info_nce", 163840, 163843, 4),
    ],
)
def test_gemms_on_cublas(form, rows, columns, gemms, dtype):
    with on("large_blocks"):
        assert gemms - 0.05 < gemm_passes(unexecuted(form, rows, 768, dtype)[0], rows, columns, 768) <= gemms


@pytest.mark.parametrize("path", ["strips", "split_tiles", "wide_tiles"])
@pytest.mark.parametrize("form", ["info_nce", "siglip"])
def test_a_value_alone_does_no_gradient_work(form, path):
    case = make(form, 128, 128, bfloat16)
    arguments = case.on_device()
    with on(path), cupysim.trace(execute=False) as trace:
        case.loss(**arguments)
    assert not {"Resident LossBackward", "BlockReader LossDlogits", "weigh_kept", "finish_gradients"} & set(
        kernel_names(trace)
    )
    assert gemm_passes(trace, 128, 131, 128) <= 1


@pytest.mark.parametrize("rows", [1021, pytest.param(3229, marks=pytest.mark.full)])  # ten times the logits
@pytest.mark.parametrize("run", [cases.Case.run, cases.Case.run_in_torch], ids=["arrays", "tensors"])
@pytest.mark.parametrize("form", ["clip", "info_nce", "siglip"])
def test_the_kernels_over_blocks_move_14_bytes_a_logit_at_most(form, run, rows):
    case = make(form, rows, 8, bfloat16)
    with on("large_blocks"), tuning.override(pairs_block_bytes=MIB), cupysim.trace() as trace:
        run(case, case.embeddings)
    over_blocks = [
        each for each in trace.launches if re.search("block_|_block|BlockReader|rescale", each.name)
    ]
    assert len(over_blocks) >= 8
    assert sum(each.bytes_read + each.bytes_written for each in over_blocks) <= 14 * rows**2


@pytest.mark.parametrize("width", [128, 512])
@pytest.mark.parametrize("classes", [10**6, 10**7])
def test_class_weights_are_never_copied_whole(classes, width):
    with on("split_tiles"):
        trace, _, extra = unexecuted("arcface", 512, width, bfloat16, weight=classes)
    assert extra <= 512 * MIB and not trace.syncs
    assert gemm_passes(trace, 512, classes, width) <= 4


@pytest.mark.parametrize(("dtype", "kernel"), [(bfloat16, "Resident"), (float32, "block_forward")], ids=str)
def test_few_queries_against_a_long_queue_fill_the_device(dtype, kernel):
    with on("split_tiles"):
        trace, *_ = unexecuted("moco", 256, 128, dtype, negatives=65536)
    launches = [launch for launch in trace.launches if kernel in launch.name]
    assert launches and all(map(fills_an_h100, launches))


@pytest.mark.parametrize("form", ["nt_xent", "clip"])
def test_passes_down_the_columns_of_a_block_fill_the_device(form):
    trace, *_ = unexecuted(form, 16384, 128, float32)
    assert min(np.prod(launch.grid) for launch in trace.launches if "block_forward" in launch.name) >= 4 * 132


@pytest.mark.parametrize("width", [64, 128, 192, 256])
@each_form_type_and_path(lambda form, dtype, _: (form, dtype) == ("nt_xent", bfloat16), paths=["tiles"])
def test_no_bank_conflicts_and_shared_memory_that_any_card_has(form, dtype, path, width):
    case = make(form, 70, width, dtype)
    with on(path), cupysim.trace() as trace:
        case.run(case.differentiable)
    sweeps = [launch for launch in trace.launches if is_fused(launch)]
    assert len(sweeps) >= 2 and not any(launch.bank_conflicts for launch in sweeps)
    assert all(map(fits_its_cards, sweeps))
