"""The counts of docs/performance.md that need no kernel to run, on arrays and through torch.

Each holds at the usual size and at ten times it. test_traffic.py has the bytes.
"""

import math
from functools import partial

import pytest

import cupyops as ops
import cupyops.torch as layer
from cupyops._runtime import tuning
from tests.counting import PAIRS, TWO_VIEWS, count, count_loss
from tests.support import bfloat16, float16, float32

full = partial(pytest.param, marks=pytest.mark.full)
pytestmark = [
    pytest.mark.sim,
    pytest.mark.parametrize("times", [1, full(10)]),
    pytest.mark.parametrize("library", [ops, layer], ids=["arrays", "tensors"]),
]
MIB, MILLION = 1 << 20, 10**6


@pytest.mark.parametrize("width", [128, full(384)])
@pytest.mark.parametrize("name", [x if x == "nt_xent_loss" else full(x) for x in PAIRS | TWO_VIEWS])
def test_high_precision_takes_the_launches_and_gemms_of_float16(name, width, library, times):
    high, half = (
        count_loss(library, name, 1024 * times, width, dtype, precision="high").launches
        for dtype in (float32, float16)
    )
    assert [launch.flops for launch in high] == [launch.flops for launch in half]


@pytest.mark.parametrize("name", PAIRS)
def test_cublas_takes_three_gemms_in_one_block_and_at_most_four_in_several(name, library, times):
    """InfoNCE's and SigLIP's blocks hold whole rows, so they take three in several too."""
    rows, width = 2048 * times, 384
    side = 2 * rows if name == "nt_xent_loss" else rows
    most = 3 if times == 1 or name in ("info_nce_loss", "siglip_loss") else 4
    with tuning.override(mainloop="cublas"):
        assert 1 <= count_loss(library, name, rows, width, bfloat16).gemms_worth(side, side, width) <= most


@pytest.mark.parametrize(("dtype", "rows"), [(bfloat16, 16384), (float32, 8192)], ids=str)
@pytest.mark.parametrize("name", PAIRS)
def test_a_loss_over_all_pairs_takes_memory_that_is_linear_in_the_rows(name, dtype, rows, library, times):
    extra = {n: count_loss(library, name, n * rows, 128, dtype).extra for n in {1, times}}
    assert extra[times] <= 256 * MIB + 16 * len(PAIRS[name][0]) * times * rows * 128
    assert extra[times] <= times * extra[1] + 1024  # sizes are rounded up


def test_a_million_classes_take_512_mib_beyond_the_gradients(library, times):
    shapes = {"z": (512, 512), "weight": (times * MILLION, 512), "labels": (512,)}
    counted = count(library, "margin_softmax_loss", bfloat16, shapes, ("z", "weight"))
    assert counted.extra <= 512 * MIB
    assert counted.gemms_worth(512, times * MILLION, 512) == 2  # beside the two passes of the fused kernel


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
@pytest.mark.parametrize(("name", "searched"), [("topk_similarity", "corpus"), ("positive_rank", "key")])
def test_a_search_takes_under_512_mib_and_one_gemm(name, searched, dtype, library, times):
    counted = count(library, name, dtype, {"query": (4096, 128), searched: (times * MILLION, 128)})
    assert counted.extra < 512 * MIB
    assert counted.gemms_worth(4096, times * MILLION, 128) == (dtype == float32)


def test_maxsim_holds_the_winners_and_no_products(library, times):
    shapes = {"query": (256, 32, 128), "docs": (512 * times, 180, 128)}
    winners = 4 * 256 * 32 * 512 * times
    assert count(library, "maxsim", bfloat16, shapes, tuple(shapes)).extra <= winners + 72 * MIB


def test_splade_pool_holds_no_logits(library, times):
    shapes = {"hidden": (64 * times, 256, 768), "weight": (30522, 768)}
    results = 4 * 64 * times * 30522
    assert count(library, "splade_pool", bfloat16, shapes, tuple(shapes)).extra <= 6 * results + MIB


def test_own_documents_hold_the_winners_and_no_products(library, times):
    shapes = {"query": (128 * times, 32, 128), "docs": (128 * times, 32, 180, 128)}
    per_document = 4 * (2 * 32 + 180 + 2)  # winners, their lists, the lists' ends, a score and its gradient
    extra = count(library, "maxsim", bfloat16, shapes, tuple(shapes)).extra
    assert extra <= per_document * 128 * times * 32 + MIB


@pytest.mark.parametrize("name", ["cross_entropy", "soft_cross_entropy", "dino_loss"])
def test_a_cross_entropy_needs_no_temporary_of_its_logits_size(name, library, times):
    rows = 128 * times
    shapes = {
        "cross_entropy": {"logits": (rows, 256000), "labels": (rows,)},
        "soft_cross_entropy": dict.fromkeys(("student", "teacher"), (rows, 65536)),
        "dino_loss": {"student": (10, rows, 65536), "teacher": (2, rows, 65536)},
    }[name]
    first = next(iter(shapes))
    assert count(library, name, bfloat16, shapes, (first,)).extra <= 0.07 * 2 * math.prod(shapes[first])


def test_vicreg_makes_no_matrix_of_covariances(library, times):
    rows, width = 2048, 8192 * times
    held = rows * width * (2 + 2 + 4) + 2 * rows**2 * 2  # centred views, a product, two n × n matrices
    assert count_loss(library, "vicreg_loss", rows, width, bfloat16).extra <= 1.03 * held


def test_sigreg_makes_no_array_of_angles(library, times):
    shapes = {"z": (8, 256 * times, 512), "directions": (512, 1024)}
    projections = 4 * 8 * 256 * times * 1024  # the angles would take 17 times this
    assert count(library, "sigreg_loss", float32, shapes, ("z",)).extra <= 2.5 * projections


def test_sinkhorn_makes_no_assignment(library, times):
    shape = (4096 * times, 65536)
    assert count(library, "sinkhorn_center", bfloat16, {"logits": shape}).extra <= 0.005 * 2 * math.prod(
        shape
    )
