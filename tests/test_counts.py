"""The counts of docs/performance.md that need no kernel to run, on arrays and through torch.

Each holds at the usual size and at ten times it. test_traffic.py has the bytes.
"""

import itertools
import math
from functools import partial
from typing import NamedTuple

import cupy
import numpy as np
import pytest
import torch

import cupyops as ops
import cupyops.torch as layer
import cupysim
from tests.support import bfloat16, float16, float32

full = partial(pytest.param, marks=pytest.mark.full)
pytestmark = [
    pytest.mark.sim,
    pytest.mark.parametrize("times", [1, full(10)]),
    pytest.mark.parametrize("library", [ops, layer], ids=["arrays", "tensors"]),
]
MIB, MILLION = 1 << 20, 10**6


class Counted(NamedTuple):
    launches: list
    extra: int  # the peak memory beyond the gradients

    def gemms_worth(self, rows, columns, width):
        """Of cuBLAS alone: the products of a kernel that is skipped are not counted."""
        return sum(launch.flops for launch in self.launches) / (2 * rows * columns * width)


def count(library, name, dtype, shapes, wrt=(), **options):
    """A call, with the gradients of `wrt`, on arrays of these shapes. A vector holds labels."""
    types = {key: dtype if len(shape) > 1 else np.dtype(np.int64) for key, shape in shapes.items()}
    function = getattr(library, name)
    if library is ops:
        with cupysim.trace(execute=False):
            arrays = {key: cupy.ndarray(shape, types[key]) for key, shape in shapes.items()}
            with cupysim.trace(execute=False) as trace:
                (ops.value_and_grad(function, wrt) if wrt else function)(**arrays, **options)
        peak = trace.peak_bytes
    else:
        arrays = {
            key: torch.empty(shape, dtype=getattr(torch, types[key].name), requires_grad=key in wrt)
            for key, shape in shapes.items()
        }
        with torch.profiler.profile(profile_memory=True) as profile, cupysim.trace(execute=False) as trace:
            result = function(**arrays, **options)
            if wrt:
                torch.autograd.grad(result, [arrays[key] for key in wrt], torch.empty_like(result))
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    extra = peak - sum(arrays[key].nbytes for key in wrt)
    assert extra > 0 and not trace.syncs
    return Counted(trace.launches, extra)


# Each loss's arrays of rows, which all get gradients, and its other arguments.
PAIRS = {
    "nt_xent_loss": (("z1", "z2"), {}),
    "info_nce_loss": (("query", "key"), {}),
    "clip_loss": (("image", "text"), {"logit_scale": 10.0}),
    "siglip_loss": (("image", "text"), {"logit_scale": 10.0, "logit_bias": -10.0}),
    "supcon_loss": (("z",), {}),
    "multi_similarity_loss": (("z",), {}),
    "margin_softmax_loss": (("z", "weight"), {}),
    "batch_hard_triplet_loss": (("z",), {}),
    "koleo_loss": (("z",), {}),
}
TWO_VIEWS = {"barlow_twins_loss": (("z1", "z2"), {}), "vicreg_loss": (("z1", "z2"), {})}
LABELLED = ("supcon_loss", "multi_similarity_loss", "margin_softmax_loss", "batch_hard_triplet_loss")


def count_loss(library, name, rows, width, dtype, **options):
    wrt, own = (PAIRS | TWO_VIEWS)[name]
    shapes = dict.fromkeys(wrt, (rows, width)) | ({"labels": (rows,)} if name in LABELLED else {})
    return count(library, name, dtype, shapes, wrt, **own, **options)


@pytest.mark.parametrize("width", [128, full(384)])
@pytest.mark.parametrize("name", [x if x == "nt_xent_loss" else full(x) for x in PAIRS | TWO_VIEWS])
def test_high_precision_takes_the_launches_and_gemms_of_float16(name, width, library, times):
    high, half = (
        count_loss(library, name, 1024 * times, width, dtype, precision="high").launches
        for dtype in (float32, float16)
    )
    assert [launch.flops for launch in high] == [launch.flops for launch in half]


@pytest.mark.parametrize("name", PAIRS)
def test_wide_rows_take_three_gemms_in_one_block_and_at_most_four_in_several(name, library, times):
    """InfoNCE's and SigLIP's blocks hold whole rows, so they take three in several too."""
    rows, width = 2048 * times, 384
    side = 2 * rows if name == "nt_xent_loss" else rows
    most = 3 if times == 1 or name in ("info_nce_loss", "siglip_loss") else 4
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
    assert 3 <= counted.gemms_worth(512, times * MILLION, 512) <= 4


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
