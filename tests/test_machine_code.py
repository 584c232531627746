"""The Map, Reduce and Row kernels through the real compiler: every architecture, no spills, whole packs."""

import itertools

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from cupyops._runtime import tuning
from tests.selection import ESSENTIAL, cross
from tests.support import FLOATS, bfloat16, device, float16, float32, tuned_paths
from tests.table import activations, elementwise, reductions, rows, training
from tests.toolchain import ARCHITECTURES, SPILL_FREE, launched_kernels, machine_code, sound_code

pytestmark = pytest.mark.extended

LOAD, STORE = r"LDG\.E\.128", r"STG\.E\.128"
triplet = ops.value_and_grad(ops.triplet_margin_loss)


def long_row(x, size):
    return device(np.ones(size // x.itemsize), x.dtype)


# For each kernel, a call on a (64, 64) array that launches it, and the accesses that it must have.
FAMILIES = {
    "map_rows": (lambda x: ops.geglu_backward(x, x, x), [LOAD, STORE]),
    "map_rows_broadcast": (lambda x: ops.clamp(x, x[0], x[:, :1]), [LOAD, STORE]),
    "map_rows_shifted": (lambda x: ops.silu(x.ravel()[1:]), [LOAD, STORE]),
    "map_transpose": (lambda x: ops.add(x, x.T), [LOAD, STORE]),
    "reduce_along": (lambda x: ops.sum(x), [LOAD]),
    "reduce_across": (lambda x: ops.max(x, 0), [LOAD]),
    "reduce_slabs": (lambda x: ops.sum(x.reshape(-1, 2), 1), [LOAD]),
    "rows_softmax": (lambda x: ops.softmax_backward(x, x), [LOAD, STORE]),
    "rows_triplet": (lambda x: triplet(x, x, x, swap=True), [LOAD, STORE]),
    "rows_ragged": (lambda x: triplet(*[x[:, 1:]] * 3), [LOAD, STORE]),
    "rows_looped": (lambda x: triplet(*[long_row(x, 80 << 10)] * 3), [LOAD, STORE]),
    "rows_split": (lambda x: triplet(*[long_row(x, 160 << 10)] * 3), [LOAD]),
    "rows_strided": (lambda x: ops.softmax(x, 0), []),
}


def kernels_of(call, dtype):
    with tuned_paths(), launched_kernels() as kernels:
        call(device(np.ones((64, 64)), dtype))
    return kernels


# Each family for one architecture, in turn.
USUAL = [(family, bfloat16, sm) for family, sm in zip(FAMILIES, itertools.cycle(ARCHITECTURES))]


@pytest.mark.parametrize(
    ("family", "dtype", "architecture"),
    cross(FAMILIES, FLOATS, ARCHITECTURES, usual=USUAL, essential=(FAMILIES, [bfloat16], SPILL_FREE)),
)
def test_family(family, dtype, architecture):
    call, accesses = FAMILIES[family]
    kernels = kernels_of(call, dtype)
    assert family.startswith(kernels[0].expression.split("<")[0])
    codes = [sound_code(kernel, architecture) for kernel in kernels]
    assert all(map(codes[0].count, accesses))


def op_cases():
    """CI has each row op's last record, which is its gradient's if it has one."""
    lasts = {op.name.removesuffix("_backward"): op for op in (*rows.OPS, *training.OPS)}.values()
    for op in (*elementwise.OPS, *activations.OPS, *reductions.OPS, *rows.OPS, *training.OPS):
        for dtype in op.types:
            marks = ESSENTIAL if op in lasts and dtype == bfloat16 else pytest.mark.full
            yield pytest.param(op, dtype, id=f"{op.id}-{dtype}", marks=marks)


@pytest.mark.parametrize(("op", "dtype"), list(op_cases()))
def test_no_op_spills(op, dtype):
    with tuned_paths(), launched_kernels() as kernels:
        op({name: cupy.asarray(x) for name, x in op.inputs((24, 72), dtype).items()})
    assert not [k.expression for k in kernels for sm in SPILL_FREE if machine_code(k, sm).spilled_bytes]


def training_cases():
    """Rows that are whole packs, ragged and long, for the first record of each gradient."""
    firsts = {op.name: op for op in reversed(training.OPS) if op.forward}
    for (name, op), dtype, width in itertools.product(firsts.items(), FLOATS, (2048, 2047, 70000)):
        usual = (name, dtype, width) == ("layer_norm_backward", bfloat16, 2048)
        if dtype != float16 or width == 2048:
            yield pytest.param(
                op, dtype, width, marks=() if usual else pytest.mark.full, id=f"{name}-{dtype}-{width}"
            )


@pytest.mark.sim
@pytest.mark.parametrize(("op", "dtype", "width"), list(training_cases()))
def test_no_training_gradient_spills_beside_float32_parameters(op, dtype, width):
    arrays = {
        name: cupy.empty(x.shape, float32 if name in ("weight", "bias", "center") else x.dtype)
        for name, x in op.inputs((20, width), dtype).items()
    }
    with launched_kernels() as kernels, cupysim.trace(execute=False):
        op(arrays)
    assert kernels
    for kernel, architecture in itertools.product(kernels, SPILL_FREE):
        sound_code(kernel, architecture)


def test_bfloat16_rows_stay_packed_in_their_registers():
    """Unpacked, the 96 items of a thread would leave no room for anything else."""
    assert machine_code(kernels_of(FAMILIES["rows_triplet"][0], bfloat16)[0], 90).registers <= 100


def test_a_broadcast_divides_no_integers():
    """A GPU has no integer divider: it converts to float and takes a reciprocal, or calls a subroutine."""
    (kernel,) = kernels_of(lambda x: ops.add(x.reshape(4, 16, 64), x[0, :16, None]), float32)
    assert machine_code(kernel, 90).count("I2F|MUFU|CALL") == 0


@pytest.mark.parametrize("function", [ops.gelu, ops.silu])
def test_bfloat16_activations_fit_the_instruction_budget(function):
    """At 3 TB/s an H100 has time for 45 instructions an element. This counts addressing too."""
    code = machine_code(*kernels_of(function, bfloat16), 90)
    assert len(code.instructions) / (8 * tuning.TUNING.map_packs_per_thread) <= 30
    assert code.count("LDG") == code.count(LOAD) and code.count("STG") == code.count(STORE)
