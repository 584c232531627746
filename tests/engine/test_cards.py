"""The fused kernels on real cards: full waves, eight resident warps, and no spill."""

import pytest

import cupyops as ops
from cupysim.card import MODELS
from tests import sass
from tests.contrastive.cases import make
from tests.counting import count_loss, is_fused
from tests.engine.consumers import CONSUMERS, fused_launches, planned_for
from tests.selection import cross
from tests.support import bfloat16, float16
from tests.toolchain import machine_code

pytestmark = pytest.mark.sim

FROM_SM80 = [name for name, model in MODELS.items() if model.capability >= (8, 0)]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("card", "mainloop"),
    [*((card, "sm80") for card in ("A100", "RTX4090", "H100", "RTX5090")), ("H100", "sm90")],
)
@pytest.mark.parametrize(("name", "width"), [("nt_xent_loss", 128), ("clip_loss", 128), ("clip_loss", 768)])
def test_the_waves_are_full(name, width, card, mainloop):
    """A block's time is its share of the columns, so each launch's waves count by 1 over its splits."""
    model = MODELS[card]
    with planned_for(model, mainloop):
        for pairs in range(4096, 40961, 1024 if width == 128 else 4096):
            passes = {}
            for each in filter(is_fused, count_loss(ops, name, pairs, width, bfloat16).launches):
                blocks, splits = each.grid[:2]
                resident = sass.occupancy(
                    model, min(255, 65536 // each.block[0] // 8 * 8), each.shared_bytes, each.block[0]
                )
                filled = sass.waves(model, resident, blocks * splits).filled
                passes.setdefault("Forward" in each.name or "Symmetric" in each.name, []).append(
                    (blocks, filled)
                )
            for launches in passes.values():
                work = sum(blocks for blocks, _ in launches)
                assert work / sum(blocks / filled for blocks, filled in launches) >= 0.85, (pairs, launches)


@pytest.mark.parametrize("wrt", [("image", "text"), ("text",)])
def test_whole_waves_and_a_split_last_one_give_the_right_gradients(wrt):
    model = MODELS["H100"]._replace(multiprocessors=1)
    case = make("clip", 300, 72, bfloat16)
    with planned_for(model, separate_temporaries=True):
        case.check(wrt)
        assert sum(map(is_fused, count_loss(ops, "clip_loss", 300, 72, bfloat16).launches)) == 2 + 2 * 2


@pytest.mark.extended
@pytest.mark.parametrize(
    ("consumer", "width", "dtype", "candidate", "card"),
    [
        *cross(
            *(CONSUMERS, (64, 128, 192, 256, 384), [bfloat16], [0], FROM_SM80),
            usual=[("nt_xent", 128, bfloat16, 0, "RTX5090"), ("info_nce", 384, bfloat16, 0, "H100")],
            essential=(["symmetric"], [128, 384], [bfloat16], [0], ["RTX4090", "B200"]),
        ),
        *cross(CONSUMERS, (128, 384), [float16], [0], FROM_SM80),
        *cross(CONSUMERS, [384], [bfloat16], (1, 4), ("A100", "H100")),
    ],
)
def test_eight_warps_are_resident_and_none_spills(consumer, width, dtype, candidate, card):
    model = MODELS[card]
    with planned_for(model, candidate=candidate):
        launches = fused_launches(consumer, width, dtype)
    assert launches
    for each in launches:
        kernel, _, (threads,), shared = each.signature
        code = machine_code(kernel, model.architecture)
        assert not code.spills, kernel.expression
        assert sass.occupancy(model, code.registers, shared, threads).warps >= 8, kernel.expression
