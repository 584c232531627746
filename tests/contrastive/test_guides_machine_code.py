"""The kernels of hardness weights, gaps and guides through the real compiler: none spills on any card."""

import re
from unittest import mock

import pytest

import cupyops as ops
import cupysim
from cupyops._runtime import launch
from cupysim.card import MODELS
from tests import sass
from tests.contrastive.cases import make
from tests.contrastive.guided import gaps_for, guided
from tests.engine.consumers import planned_for
from tests.selection import cross
from tests.support import bfloat16, float16, float32, float64
from tests.toolchain import is_fused, sound_code

pytestmark = pytest.mark.sim

FROM_SM80 = [name for name, model in MODELS.items() if model.capability >= (8, 0)]
OWN_KERNELS = re.compile("Hardened|Guided|MarkPairs|hide_marked|add_gaps")
# Without ids a loss gets its largest tiles, and with ids and limits it needs the most registers.
FORMS = ("info_nce", "mined")


def case_of(option, form, width, dtype):
    if option == "hardness":
        return make(form, 16, width, dtype).but(hardness=3.0)
    case = guided(16, width, dtype, width, form=form)
    return case.but(max_negative_gap=gaps_for(case), hardness=3.0 * (option == "both"))


def assert_none_spills(case, card, mainloop):
    """In whole rows and in small blocks, to reach all kernels. None of them runs."""
    model = MODELS[card]
    launches = {}

    def record(self, *arguments):
        if OWN_KERNELS.search(self.kernel.expression):
            launches[self.kernel] = self

    for budgets in ({}, {"pairs_block_bytes": 512, "pairs_max_whole_row": 0}):
        with (
            planned_for(model, mainloop, candidate=0, **budgets),
            mock.patch.multiple(launch.Launch, __call__=record, call_with=record),
            cupysim.trace(execute=False),
        ):
            ops.value_and_grad(case.loss, case.differentiable)(**case.on_device())
    assert launches
    for kernel, each in launches.items():
        code = sound_code(kernel, model.architecture)
        assert (code.spilled_bytes, code.count("LDL|STL")) == (0, 0), kernel.expression
        if is_fused(kernel) and not kernel.target:
            _, _, (threads,), shared = each.signature
            assert sass.occupancy(model, code.registers, shared, threads).warps >= 8, kernel.expression


@pytest.mark.parametrize(
    ("option", "form", "width", "dtype", "card", "mainloop"),
    [
        *cross(
            *(("hardness", "both"), FORMS, (64, 128, 192, 256, 384), [bfloat16], FROM_SM80, ["sm80"]),
            essential=(["both"], ["mined"], [384], [bfloat16], ["A100"], ["sm80"]),
        ),
        *cross(
            *(("hardness", "both"), FORMS, (64, 128, 192, 256, 384), [bfloat16], ["H100"], ["sm90"]),
            essential=(["both"], ["mined"], [384], [bfloat16], ["H100"], ["sm90"]),
        ),
        *cross(["guide"], FORMS, [384], [bfloat16], FROM_SM80, ["sm80"]),
        *cross(["guide"], FORMS, [384], [bfloat16], ["H100"], ["sm90"]),
        *cross(("hardness", "both"), ["mined"], [128], [float16], FROM_SM80, ["sm80"]),
    ],
)
def test_the_fused_kernels(option, form, width, dtype, card, mainloop):
    assert_none_spills(case_of(option, form, width, dtype), card, mainloop)


@pytest.mark.parametrize(("dtype", "card"), cross((bfloat16, float32, float64), FROM_SM80))
def test_the_kernels_beside_cublas(dtype, card):
    assert_none_spills(case_of("both", "mined", 72, dtype), card, "cublas")
