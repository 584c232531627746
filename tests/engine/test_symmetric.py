"""NT-Xent's forward pass over half of its square."""

from unittest import mock

import numpy as np
import pytest

import cupysim
from cupyops._runtime import plan, tuning
from tests.contrastive.cases import make
from tests.counting import count_loss, is_fused, kernel_name
from tests.engine.test_counts import each_library
from tests.selection import cross, full
from tests.support import bfloat16, float16, float32

pytestmark = pytest.mark.each_mainloop


def halved(**more):
    return tuning.override(pairs_min_symmetric_rows=0, separate_temporaries=True, **more)


@pytest.mark.parametrize("pairs", [2, 64, 100, 170, 250, 330], ids="{} pairs".format)  # 1 to 6 tiles
@pytest.mark.parametrize("temperature", [0.2, 0.037, 0.035])  # the last is too small to share a shift
def test_rings_of_any_length(pairs, temperature):
    with halved():
        case = make("nt_xent", pairs, 72, bfloat16, temperature).learnable()
        case.but(reduction="none").check(grad=np.float32([1024]))


@pytest.mark.parametrize(
    ("dtype", "width", "noise"),
    cross((bfloat16, float16, float32), (64, 128, 256), (None, 0.1), usual=[(float32, 64, 0.1)]),
)
def test_types_and_widths(dtype, width, noise):
    case = make("nt_xent", 200, width, dtype, 0.07, noise).but(precision="high")
    with halved():
        case.check(case.embeddings, 1024.0, held_to=float16 if dtype == float32 else None)


@pytest.mark.parametrize("pairs", [full(4200)])
def test_several_strips_on_a_card_with_100_kb(pairs):
    card = plan.hardware(0)._replace(shared_bytes=99 << 10)
    with halved(), mock.patch.object(plan, "hardware", lambda device: card):
        make("nt_xent", pairs, 8, bfloat16).learnable().check(("temperature",))
        make("nt_xent", 300, 128, bfloat16).learnable().check()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_row_makes_every_term_nan(poison):
    case = make("nt_xent", 330, 72, bfloat16).but(reduction="none").learnable()
    case.arguments["z1"][200, 3] = poison
    with halved():
        assert np.isnan(case.run(("temperature",))[0]).all()


@pytest.mark.sim
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("pairs", "most"), [(1024, 0.57), full(8192, 0.55)])
def test_it_takes_half_of_the_products(pairs, most, on_device):
    """Of n tiles it takes n / 2 + 1."""
    case = make("nt_xent", pairs, 64, bfloat16)
    with halved() if pairs < 8192 else tuning.override(), cupysim.trace() as trace:
        (case.learnable() if on_device else case).run(())
    assert 0.5 < sum(each.flops for each in trace.launches) / (2 * (2 * pairs) ** 2 * 64) <= most
    assert not any(each.bank_conflicts for each in filter(is_fused, trace.launches))


@pytest.mark.sim
@each_library
@pytest.mark.parametrize("pairs", [8191, 8192])
def test_it_starts_at_8192_pairs(pairs, library):
    names = map(kernel_name, count_loss(library, "nt_xent_loss", pairs, 128, bfloat16).launches)
    assert ("Resident LossSymmetric" in names) == (pairs == 8192)
