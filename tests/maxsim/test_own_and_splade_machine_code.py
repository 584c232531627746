"""No kernel of splade_pool, or of maxsim on each query's own documents, spills on any card from sm_80."""

from unittest import mock

import cupy
import pytest

import cupyops as ops
import cupysim
from cupyops._runtime import launch
from cupysim.card import MODELS
from tests.engine.consumers import planned_for
from tests.selection import cross
from tests.support import FLOATS, bfloat16, float32
from tests.toolchain import is_fused, sound_code

pytestmark = pytest.mark.sim

CARDS = [name for name, model in MODELS.items() if model.capability >= (8, 0)]


def kernels_of(function, *arrays, **options):
    """Found without compiling any."""
    kernels = set()

    def record(self, *arguments):
        kernels.add(self.kernel)

    with mock.patch.multiple(launch.Launch, __call__=record, call_with=record), cupysim.trace(execute=False):
        function(*arrays, **options)
    return [kernel for kernel in kernels if "maxsim" in kernel.files[0]]


def assert_no_spill(kernel, card):
    code = sound_code(kernel, MODELS[card].architecture)
    assert (code.spilled_bytes, code.count("LDL|STL")) == (0, 0), kernel.expression


@pytest.mark.parametrize(
    ("mainloop", "card", "dtype", "width"),
    [
        *cross(
            *(["sm80"], CARDS, (bfloat16, float32), (64, 128, 256, 768)),
            essential=(["sm80"], ["A100"], [float32], [128]),
        ),
        *cross(
            *(["sm90"], ["H100"], (bfloat16, float32), (64, 128, 256, 768)),
            essential=(["sm90"], ["H100"], [float32], [128]),
        ),
    ],
)
def test_the_fused_kernel_for_own_documents(mainloop, card, dtype, width):
    """With the winners, and in float32 with row scales, it needs the most registers."""
    arrays = cupy.ones((2, 3, width), dtype), cupy.ones((2, 2, 64, width), dtype)
    with planned_for(MODELS[card], mainloop):
        (kernel,) = filter(is_fused, kernels_of(ops.maxsim_backward, 1.0, *arrays, precision="high"))
    assert_no_spill(kernel, card)


@pytest.mark.parametrize(("dtype", "card"), cross(FLOATS, CARDS, essential=([bfloat16], ["H100"])))
def test_the_other_kernels(dtype, card):
    tokens = cupy.ones((2, 2, 64, 64), dtype)
    with planned_for(MODELS[card], "cublas"):
        own = kernels_of(ops.maxsim_backward, 1.0, tokens[0], tokens)
        pooling = kernels_of(ops.splade_pool_backward, 1.0, tokens[0], tokens[0, 0])
    assert (len(own), len(pooling)) == (4, 6)
    for kernel in {*own, *pooling}:
        assert_no_spill(kernel, card)
