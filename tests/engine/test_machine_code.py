"""The K loop through the real compiler: few instructions beside its products, and loads in flight."""

import itertools

import cupy
import pytest

import cupyops as ops
from cupysim.card import MODELS
from tests import sass
from tests.contrastive.cases import make, on
from tests.engine.consumers import fused_launches, planned_for
from tests.selection import cross
from tests.support import bfloat16, float16, float32
from tests.toolchain import SPILL_FREE, launched_kernels, machine_code, sound_code

pytestmark = pytest.mark.extended


@pytest.mark.parametrize(
    ("form", "dtype", "architecture"),
    cross(("info_nce", "siglip"), (bfloat16, float16), SPILL_FREE, usual=[("info_nce", bfloat16, 90)]),
)
def test_the_kernel_that_weighs_kept_exponentials_does_not_spill(form, dtype, architecture):
    case = make(form, 16, 72, dtype)
    with on("wide_tiles"), launched_kernels() as kernels:
        case.run(case.differentiable)
    (kernel,) = (each for each in kernels if "weigh_kept" in each.expression)
    sound_code(kernel, architecture)


@pytest.mark.sim
def test_a_step_of_the_k_loop_is_mostly_products():
    """An HMMA keeps its pipe for eight cycles on sm_80, so three instructions for each leave it busy."""
    with planned_for(MODELS["A100"], candidate=0):
        kernel = fused_launches("info_nce", 384)[0].kernel
    opcodes = [opcode.split(".")[0] for opcode in machine_code(kernel, 80).instructions]
    products = [i for i, opcode in enumerate(opcodes) if opcode == "HMMA"]
    step = opcodes[products[0] : products[-1]]
    assert (len(products), step.count("LDGSTS")) == (128, 12)
    assert len(step) <= 2.5 * len(products) and "BRA" not in step


READERS = {
    "block_forward": lambda z: ops.nt_xent_loss(z, z),
    "LossDlogits": lambda z: ops.nt_xent_loss_backward(1.0, z, z),
    "Select": lambda z: ops.topk_similarity(z, z, k=1),
    "Maxima": lambda z: ops.maxsim(z[None], z[None]),
}


@pytest.mark.parametrize(
    ("reader", "card"),
    cross(READERS, ("A100", "H100"), usual=[("block_forward", "H100")], essential=(READERS, ["H100"])),
)
def test_a_reader_of_cublas_blocks_keeps_32_kb_in_flight(reader, card):
    """The loads of a loop stand together, with no arithmetic on scores between them, and the rest follows."""
    with launched_kernels() as kernels:
        READERS[reader](cupy.ones((64, 8), float32))
    (kernel,) = (each for each in kernels if reader in each.expression)
    code = sound_code(kernel, MODELS[card].architecture)
    loop = max(code.flow.loops, key=lambda loop: sum(each.array_bytes for each in loop.path))
    runs = itertools.groupby(loop.path, lambda each: each.stem in ("FMUL", "FFMA", "FMNMX", "MUFU"))
    in_flight = max(sum(each.array_bytes for each in run if each.stem == "LDG") for _, run in runs)
    threads = 128 if reader == "block_forward" else 256
    warps = sass.occupancy(MODELS[card], code.registers, code.static_shared_bytes + 8192, threads).warps
    assert in_flight * warps >= 32 * 1024
