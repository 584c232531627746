"""What adamw_update costs: launches, memory, bytes and machine code."""

import cupy
import pytest

import cupyops as ops
import cupysim
from tests.blocks.test_adamw import MIXED, NAMES, SINGLE, WRITTEN, model, verify
from tests.selection import cross
from tests.support import FLOATS, traffic
from tests.table.blocks import vit_shapes
from tests.toolchain import ARCHITECTURES, SPILL_FREE, launched_kernels, sound_code

pytestmark = pytest.mark.filterwarnings("ignore:adamw_update. 16-bit")


def vit(width, types, make):
    return {
        name: [make(shape, dtype) for shape in vit_shapes(width)]
        for name, dtype in zip(NAMES, types, strict=True)
    }


@pytest.mark.sim
@pytest.mark.parametrize("types", [SINGLE, MIXED], ids=["float32", "mixed"])
@pytest.mark.parametrize(("max_grad_norm", "launches", "memory"), [(None, 3, 0), (1.0, 6, 300_000)])
@pytest.mark.parametrize(("width", "times"), [(1024, 1), pytest.param(3232, 10, marks=pytest.mark.full)])
def test_vit_large_takes_few_launches_and_little_memory(types, max_grad_norm, launches, memory, width, times):
    with cupysim.trace(execute=False):
        lists = vit(width, types, cupy.ndarray)
        with cupysim.trace(execute=False) as trace:
            ops.adamw_update(**lists, step=1, lr=0.1, max_grad_norm=max_grad_norm)
    assert (len(lists["params"]), len(trace.launches), trace.syncs) == (294, launches, 0)
    assert trace.peak_bytes <= times * memory


@pytest.mark.sim
@pytest.mark.parametrize("width", [32, pytest.param(1024, marks=pytest.mark.slow)])
@pytest.mark.parametrize("types", [SINGLE, MIXED], ids=["float32", "mixed"])
def test_each_byte_moves_once_and_clipping_reads_the_gradients_again(types, width):
    lists = vit(width, types, cupy.zeros)
    size = {name: sum(x.nbytes for x in lists[name]) for name in NAMES}
    floor = size["grads"] + 2 * sum(size[name] for name in WRITTEN)
    with cupysim.trace() as trace:
        ops.adamw_update(**lists, step=1, lr=0.1)
    assert traffic(trace) == floor
    assert sum(launch.requests for launch in trace.launches) == 7 * sum(
        -(-x.size // 128) for x in lists["params"]
    )
    with cupysim.trace() as trace:
        ops.adamw_update(**lists, step=1, lr=0.1, max_grad_norm=1)
    assert floor + size["grads"] < traffic(trace) <= 1.005 * floor + size["grads"]


@pytest.mark.sim
def test_only_the_array_in_another_order_is_copied():
    lists = model([(8, 3, 3, 5)], layouts=("transposed", "dense", "transposed", "transposed"))
    with cupysim.trace() as trace:
        verify(lists)
    assert len(trace.launches) == 2


@pytest.mark.parametrize(
    ("types", "architecture"),
    cross([MIXED, *((dtype,) * 4 for dtype in FLOATS)], ARCHITECTURES, essential=([MIXED], SPILL_FREE)),
)
def test_compiles_without_spills_and_moves_16_bytes_at_a_time(types, architecture):
    lists = model([(4,)], types)
    with launched_kernels() as kernels:
        ops.adamw_update(**lists, step=1, lr=0.1, max_grad_norm=1)
    squares, _, update = (sound_code(kernel, architecture) for kernel in kernels)
    assert squares.count(r"LDG.*\.128") and update.count(r"LDG.*\.128") and update.count(r"STG.*\.128")
