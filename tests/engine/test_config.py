"""Which Config a pass gets, the variable that forces a mainloop, and the line that a new plan logs."""

import logging
import os
from unittest import mock

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from cupyops._engines.matmul import choice, config
from cupyops._runtime import plan, tuning
from cupyops._runtime.launch import Hardware
from tests.contrastive.cases import make
from tests.counting import kernel_names
from tests.maxsim import cases as maxsim
from tests.search import cases as search
from tests.selection import full
from tests.support import bfloat16, float16, float32, float64

CALLS = {
    "loss": lambda z: ops.nt_xent_loss(z, z),
    "topk": lambda z: ops.topk_similarity(z, z, k=1),
    "maxsim": lambda z: ops.maxsim(z[None], z[None]),
}


def mainloops(call, dtype, width, capability, forced=""):
    card = Hardware(40, capability, 99 << 10)
    z = cupy.ndarray((17, width), dtype)  # fewer queries would be streamed
    with (
        tuning.override(mainloop=forced),
        mock.patch.object(plan, "hardware", lambda device: card),
        cupysim.trace(execute=False) as trace,
    ):
        CALLS[call](z)
    return {name.split()[0] for name in kernel_names(trace)} & {"Resident", "KLoop", "cublas_gemm"}


@pytest.mark.extended
@pytest.mark.sim
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("dtype", "width", "capability", "forced", "expected"),
    [
        (float16, 256, (8, 0), "", "Resident"),
        (bfloat16, 1, (12, 0), "", "Resident"),
        (bfloat16, 257, (8, 6), "", "KLoop"),
        (bfloat16, 4096, (9, 0), "", "KLoop"),
        (float16, 768, (12, 0), "", "KLoop"),
        (bfloat16, 128, (10, 0), "", "Resident"),
        (bfloat16, 768, (10, 0), "", "cublas_gemm"),
        (bfloat16, 768, (10, 0), "sm80", "KLoop"),
        (float16, 128, (7, 5), "", "cublas_gemm"),
        (float32, 128, (9, 0), "", "cublas_gemm"),
        (float64, 128, (9, 0), "sm80", "cublas_gemm"),  # which cannot serve it
        (bfloat16, 128, (9, 0), "cublas", "cublas_gemm"),
        (bfloat16, 768, (9, 0), "cublas", "cublas_gemm"),
    ],
    ids=str,
)
def test_the_plan_chooses_the_mainloop(call, dtype, width, capability, forced, expected):
    assert mainloops(call, dtype, width, capability, forced) == {expected}


@pytest.mark.sim
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("forced", "capability", "message"),
    [
        ("sm80", (7, 5), "CUPYOPS_MAINLOOP=sm80 needs compute capability 8.0, and this GPU has 7.5"),
        ("sm90", (8, 0), "CUPYOPS_MAINLOOP=sm90 needs compute capability 9.0, and this GPU has 8.0"),
        ("sm90", (10, 0), "CUPYOPS_MAINLOOP=sm90 needs compute capability 9.0, and this GPU has 10.0"),
        ("fast", (9, 0), "CUPYOPS_MAINLOOP must be .*'cublas', got 'fast'"),
    ],
)
def test_a_mainloop_that_the_card_lacks_is_refused(call, forced, capability, message):
    with pytest.raises(ValueError, match=message):
        mainloops(call, float32, 8, capability, forced)


@pytest.mark.parametrize(
    ("environment", "forced"),
    [
        ({"CUPYOPS_FORCE_CUBLAS": "1"}, "cublas"),
        ({"CUPYOPS_FORCE_CUBLAS": "0"}, ""),
        ({"CUPYOPS_MAINLOOP": "cublas"}, "cublas"),
        ({"CUPYOPS_MAINLOOP": "sm80", "CUPYOPS_FORCE_CUBLAS": "1"}, "sm80"),
    ],
    ids=str,
)
def test_the_variables(environment, forced):
    with mock.patch.dict(os.environ, environment, clear=True):
        assert tuning._forced_mainloop() == forced


@pytest.mark.parametrize(
    ("rows", "columns", "shared_kib", "tile"),
    [
        (16384, 16384, 227, (256, 128)),
        (16384, 16384, 163, (256, 128)),
        (16384, 16384, 99, (128, 128)),
        (256, 256, 227, (64, 64)),  # or it would run on two multiprocessors
        (16, 10**6, 227, (64, 64)),  # or most of its products would be padding
    ],
)
def test_the_k_loops_tile_suits_the_problem_and_the_card(rows, columns, shared_kib, tile):
    of = config.Pass(config.Kind.FORWARD, rows, columns, 768, bfloat16, column_bytes=4, warp_column_bytes=12)
    card = Hardware(108, (8, 0), shared_kib << 10)
    chosen = choice.default_config(of, card)
    assert (chosen.rows, chosen.columns) == tile
    assert chosen.shared_bytes(of) <= card.shared_bytes


@pytest.mark.parametrize("candidate", [full(0), full(1), 2, full(3), full(4)])
def test_every_tile_of_the_k_loop_is_right(candidate):
    """At a width with more steps than stages, and with more tiles than splits."""
    card = plan.hardware(0)._replace(multiprocessors=1)
    with (
        tuning.override(candidate=candidate, separate_temporaries=True),
        mock.patch.object(plan, "hardware", lambda device: card),
    ):
        make("clip", 300, 328, bfloat16).check()
        search.verify_topk(search.normal(70, 328, bfloat16), search.normal(600, 328, bfloat16, 1), k=5)
        maxsim.verify(maxsim.make((3, 20), (5, 130), 328, bfloat16))


def test_a_new_plan_logs_one_line(caplog):
    image = cupy.ones((40, 384), float16)
    with tuning.override(), caplog.at_level(logging.DEBUG, logger="cupyops"):
        for scale in (10.0, 20.0):
            ops.clip_loss_backward(1.0, image, image, scale)
        ops.silu(cupy.ones(3, np.float32))
    first, *others = (record for record in caplog.records if record.name == "cupyops")
    assert first.levelno == logging.DEBUG and "\n" not in first.message
    assert first.message.startswith("clip_loss_backward(image=float16[40, 384], text=float16[40, 384]")
    assert (
        "forward of rows 0:40: Config(" in first.message and "backward of rows 0:40: Config(" in first.message
    )
    assert not any("clip" in record.message for record in others)
