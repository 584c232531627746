"""What the real compiler makes of the kernels of VICReg, SIGReg and Sinkhorn."""

import cupy
import pytest

import cupyops as ops
from cupyops._runtime import tuning
from tests.selection import cross
from tests.support import FLOATS, bfloat16
from tests.toolchain import ARCHITECTURES, SPILL_FREE, launched_kernels, sound_code

LOAD_PACKS = {"column_moments", "centre", "covariance", "gradient", "shift_rows", "sum_rows", "sum_columns"}
STORE_PACKS = {"centre", "gradient", "shift_rows"}


def vicreg(dtype):
    for shape in [(4, 16), (16, 4)]:
        ops.vicreg_loss_backward(1.0, cupy.zeros(shape, dtype), cupy.zeros(shape, dtype))


def sigreg(dtype):
    ops.sigreg_loss_backward(1.0, cupy.zeros((4, 16), dtype), cupy.zeros((16, 4), dtype))


def sinkhorn(dtype):
    with tuning.override(sinkhorn_min_packs_per_thread=1):
        ops.sinkhorn_center(cupy.zeros((4, 1024), dtype))


FAMILIES = vicreg, sigreg, sinkhorn


@pytest.mark.parametrize(
    ("family", "dtype", "architecture"),
    cross(FAMILIES, FLOATS, ARCHITECTURES, essential=(FAMILIES, [bfloat16], SPILL_FREE)),
)
def test_compiles_without_spills_and_streams_whole_packs(family, dtype, architecture):
    with launched_kernels() as kernels:
        family(dtype)
    own = [kernel for kernel in kernels if kernel.files[0] == f"ops/{family.__name__}.cu"]
    assert len(own) >= 5
    for kernel in own:
        code, name = sound_code(kernel, architecture), kernel.expression.partition("<")[0]
        assert name not in LOAD_PACKS or code.count(r"LDG.*\.128"), kernel.expression
        assert name not in STORE_PACKS or code.count(r"STG.*\.128"), kernel.expression
