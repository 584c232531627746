"""What the real compiler makes of the building blocks' kernels."""

import cupy
import pytest

import cupyops as ops
from cupyops._op.scale_gradients import SAVED, SCALE
from cupyops._runtime.dtypes import compute_type
from tests.selection import cross
from tests.support import FLOATS, bfloat16, float32
from tests.toolchain import ARCHITECTURES, SPILL_FREE, launched_kernels, sound_code

pytestmark = pytest.mark.extended

# The kernels that stream whole arrays, and whether each loads and stores them.
STREAMING = {
    "column_moments": (True, False),
    "standardise": (True, True),
    "redundancy": (True, False),
    "column_projections": (True, False),
    "gradient": (True, True),
    "ema_update": (True, True),
    "random_mask": (False, True),
    "gather_rows": (True, True),
    "sum_ranges": (True, True),
    "scale_gradients": (True, False),
}


def barlow(dtype):
    for shape in [(4, 16), (16, 4)]:
        ops.barlow_twins_loss_backward(1.0, cupy.zeros(shape, dtype), cupy.zeros(shape, dtype))


def ema(dtype):
    ops.ema_update(target=cupy.zeros(4, compute_type(dtype)), online=cupy.zeros(4, dtype), momentum=0.5)


def masks(dtype):
    ops.random_mask(4, 0.5, seed=0, dtype=dtype)
    ops.random_token_mask(1, 4, 0.5, seed=0)


def gather(dtype):
    table, indices = cupy.zeros((2, 16), dtype), cupy.zeros(130, int)
    ops.gather_rows_backward(ops.gather_rows(table, indices, check=False), table, indices, check=False)


def scale(dtype):
    kept = cupy.zeros(4, compute_type(dtype))
    SCALE.backward(kept[0], *[kept] * len(SAVED), (dtype,) * len(SAVED))


FILES = {
    barlow: ["ops/barlow.cu"],
    ema: ["ops/ema.cu"],
    masks: ["ops/masks.cu"],
    gather: ["ops/gather.cu", "scatter/scatter.cu"],
    scale: ["ops/scale_gradients.cu"],
}
SAMPLE = {(ema, bfloat16, 80), (gather, float32, 75)}


@pytest.mark.parametrize(
    ("family", "dtype", "architecture"),
    cross(FILES, FLOATS, ARCHITECTURES, usual=SAMPLE, essential=(FILES, [bfloat16], SPILL_FREE)),
)
def test_compiles_without_spills_and_moves_16_bytes_at_a_time(family, dtype, architecture):
    with launched_kernels() as kernels:
        family(dtype)
    own = [kernel for kernel in kernels if kernel.files[0] in FILES[family]]
    assert own
    for kernel in own:
        code = sound_code(kernel, architecture)
        loads, stores = STREAMING.get(kernel.expression.partition("<")[0], (False, False))
        assert not loads or code.count(r"LDG.*\.128"), kernel.expression
        assert not stores or code.count(r"STG.*\.128"), kernel.expression
