"""Staging and finishing many rows, of which each thread holds several packs."""

import cupy
import numpy as np
import pytest

import cupyops as ops
from cupyops._runtime import tuning
from cupyops._runtime.launch import Launch
from tests.contrastive.cases import ALL_FORMS, make
from tests.maxsim import cases as maxsim
from tests.search import cases as search
from tests.selection import cross
from tests.support import FLOATS, bfloat16, float16, float32, host, laid_out
from tests.toolchain import SPILL_FREE, launched_kernels, sound_code


def as_if_many():
    return tuning.override(dense_packs_per_multiprocessor=0, separate_temporaries=True)


@pytest.mark.parametrize(
    ("form", "dtype", "width"),
    cross(
        ALL_FORMS,
        FLOATS,
        (8, 104, 384, 1152, 4096, 12296),
        usual=[("nt_xent", bfloat16, 104), ("mined", float32, 384), ("arcface", bfloat16, 4096)],
    ),
)
def test_losses_are_right_and_any_layout_gives_the_same_bits(form, dtype, width):
    case = make(form, 24, width, dtype).but(precision="high" if form == "mined" else "highest")
    held_to = float16 if (form, dtype) == ("mined", float32) else None
    wrt = case.embeddings
    with as_if_many():
        value, gradients = case.run(wrt, 1024.0)
        for layout in ("misaligned", "transposed"):
            arguments = case.on_device() | {name: laid_out(case.arguments[name], layout) for name in wrt}
            other_value, others = ops.value_and_grad(case.loss, wrt, grad=1024.0)(**arguments)
            case.verify(host(other_value), [host(each) for each in others], wrt, 1024.0, held_to)
            # Weights that are staged have other scales, and transposed rows another team.
            if layout == "misaligned" and form != "arcface":
                assert [host(x).tobytes() for x in (other_value, *others)] == [
                    x.tobytes() for x in (value, *gradients)
                ]
    case.verify(value, gradients, wrt, 1024.0, held_to)


@pytest.mark.parametrize("width", [72, pytest.param(4104, marks=pytest.mark.full)])
def test_searches_and_maxsim(width):
    query, corpus = search.normal(40, width), search.normal(300, width, seed=1)
    corpus[7] = corpus[3]  # whose fingerprints must agree
    with as_if_many():
        search.verify_ranks(query, corpus, targets=np.full(40, 3))
        maxsim.verify(maxsim.make((3, 5), (4, 40), width, float32), precision="high")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("dtype", "width", "architecture"),
    cross(
        (bfloat16, float16, float32),
        (128, 384, 512, 768, 1024, 1152),
        SPILL_FREE,
        usual=[(bfloat16, 128, 90)],
        essential=((bfloat16, float32), [128, 768, 1152], [90]),
    ),
)
def test_an_element_takes_25_instructions_at_most(dtype, width, architecture):
    """On the usual path through the whole kernel, so what a thread does once a row counts too.

    Only the warps with a thread for one of the block's rows run what precedes finish_gradients' first
    barrier.
    """
    z = cupy.ones((16, width), dtype)
    teams = {}
    with as_if_many(), launched_kernels() as kernels, pytest.MonkeyPatch.context() as patch:
        call = Launch.__call__

        def note_team(launch, *arguments):
            fields = launch.words.view(launch.kernel.params)
            if "team" in fields.dtype.names:
                teams[launch.kernel] = 1 << int(fields["team"]["size_bits"][0])
            call(launch, *arguments)

        patch.setattr(Launch, "__call__", note_team)
        ops.clip_loss_backward(1.0, z, z, 10.0, precision="high")
    stage, finish = (
        each for each in kernels if each.expression.startswith(("stage_rows", "finish_gradients"))
    )
    for kernel in (stage, finish):
        stems = [each.stem for each in sound_code(kernel, architecture).flow.whole.path]
        by_few = stems.index("BAR") if kernel is finish else 0
        share_of_warps = max(8 // teams[kernel], 1) / 8
        per_thread = len(stems) - by_few * (1 - share_of_warps)
        assert per_thread * teams[kernel] / width <= 25, kernel.expression
