"""Hopper's faults: each has a planted kernel that is caught, and a mended twin that passes."""

import cupy
import numpy as np
import pytest

import cupysim
from cupysim import KernelFault, PtxError
from tests.process import python
from tests.sim.kernels import load_ptx, tensor_map

pytestmark = pytest.mark.sim

# Two warpgroups. The second copies two tiles of ones, one after the other, into one stage. The first
# multiplies each by itself, and at the end by a fragment of ones. Each name in BUGS plants one fault in that.
BUGS = {
    "accumulator_before_wait": "touches an accumulator of a wgmma in flight",
    "no_commit": "touches an accumulator of a wgmma in flight",
    "wait_leaves_one": "touches an accumulator of a wgmma in flight",
    "operand_before_wait": "touches an operand of a wgmma in flight",
    "no_first_fence": "needs a wgmma.fence",
    "no_fence_after_use": "needs a wgmma.fence",
    "exit_with_wgmma": "exits with a wgmma in flight",
    "one_warp_differs": "of one warpgroup, but ran different wgmma",
    "product_before_barrier": "a wgmma reads at .* while a bulk copy may be in flight",
    "load_before_barrier": "shared read at .* while a bulk copy may be in flight",
    "refill_at_once": "a bulk copy at .* while a bulk copy may be in flight",
    "release_before_wait": "a bulk copy at .* while a wgmma of warp . may still read it",
    "release_before_load": "race on shared memory .* this write follows another thread's read",
    "no_syncwarp": "race on shared memory .* this write follows another thread's read",
    "store_during_product": "shared write at .* while a wgmma of warp . may still read it",
    "no_proxy_fence": "a wgmma's read at .* with no fence.proxy.async between",
    "one_warp_fences": "a wgmma's read at .* with no fence.proxy.async between",
    "too_few_bytes": "a wrong byte count: .* expects 2032 bytes, and its bulk copies bring 2048",
    "no_bytes": "a wrong byte count: .* expects 0 bytes",
    "too_many_bytes": "deadlock:\n +warps 0 to 3: .* phase 0 .* lacks 0 of 1 arrivals and 16 of 2064 bytes",
    "stale_phase": "a wgmma reads at .* while a bulk copy may be in flight",
    "future_phase": "deadlock:(.|\n)*warps 4 to 4: at PTX line .* lacks 4 of 4 arrivals",
    "no_release": "deadlock:\n +warps 0 to 3: .* phase 1 .*\n +warps 4 to 4: .*\n +warps 5 to 7: exited",
    "every_lane_releases": "more arrivals at the mbarrier",
    "unobserved_phase": "no wait has seen its phase 0 end",
    "no_barrier_after_init": "no mbarrier has been initialised|race on shared memory",
    "exit_with_copy": "the block exits with copies in flight",
    "misaligned_copy": "misaligned bulk copy",
    "copy_past_end": "global read of 2048 bytes .* out of bounds",
    "named_barrier_lacks_a_warp": "deadlock:\n +warps 0 to 3: .* barrier 1, for 160 threads",
    "named_barrier_half_full": "exits while barrier 2 has 128 of its 256 threads",
    "no_named_barrier": "race on shared memory|nothing has written|no fence.proxy.async",
    "too_many_registers": "deadlock(.|\n)* more registers a thread, which is more than the block has",
    "shrinks_upwards": "setmaxnreg.dec to 136 registers, but the warp has 128",
}
SOURCE = r"""
#define ASM(text, ...) asm volatile(text __VA_ARGS__ : "memory")
#define WGMMA(a) "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {d0, d1, d2, d3}, " a ", %0, 1, 1, 1, 0"
#define FENCE ASM("wgmma.fence.sync.aligned;", ::)
#define COMMIT ASM("wgmma.commit_group.sync.aligned;", ::)
#define AWAIT(n) ASM("wgmma.wait_group.sync.aligned " #n ";", ::)
#define ARRIVE(at) ASM("mbarrier.arrive.shared::cta.b64 _, [%0];", :: "r"(at))
#define WAIT(at, parity) \
  ASM("{.reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra L;}", \
      :: "r"(at), "r"(parity))

extern "C" __global__ void __launch_bounds__(256, 2) ring(const char* ones, float* y, int bug) {
  extern __shared__ __align__(1024) unsigned tile[];
  const unsigned stage = __cvta_generic_to_shared(tile), full = stage + 4096, empty = full + 8;
  const int i = threadIdx.x;
  if (i == 0) {
    ASM("mbarrier.init.shared::cta.b64 [%0], 1;", :: "r"(full));
    ASM("mbarrier.init.shared::cta.b64 [%0], 4;", :: "r"(empty));
  }
  if (bug != no_barrier_after_init) __syncthreads();

  if (i >= 128) {
    if (bug == shrinks_upwards) ASM("setmaxnreg.dec.sync.aligned.u32 136;", ::);
    ASM("setmaxnreg.dec.sync.aligned.u32 40;", ::);
    for (int t = 0; i == 128 && t < 2 + (bug == exit_with_copy); ++t) {
      if (bug != refill_at_once) WAIT(empty, (t + (bug != future_phase)) % 2);
      const int bytes = bug == no_bytes ? 0 : 2048 + 16 * ((bug == too_many_bytes) - (bug == too_few_bytes));
      ASM("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 2048, [%2];",
          :: "r"(stage), "l"(ones + 8 * (bug == misaligned_copy) + 16 * (bug == copy_past_end)), "r"(full));
      ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", :: "r"(full), "r"(bytes));
    }
    return;
  }

  if (bug == too_many_registers) ASM("setmaxnreg.inc.sync.aligned.u32 224;", ::);
  else ASM("setmaxnreg.inc.sync.aligned.u32 216;", ::);
  // The registers have names, so that no compiler moves their uses.
  ASM(".reg .f32 d<4>; .reg .b32 a; mov.b32 a, 0x3c003c00;", ::);
  ASM("mov.f32 d0, 0.0; mov.f32 d1, 0.0; mov.f32 d2, 0.0; mov.f32 d3, 0.0;", ::);
  const unsigned long long b = stage / 16 | 8 << 16 | 16ull << 32;
  unsigned loaded = 0;
  for (int t = 0; t < 2; ++t) {
    if (t && (bug == load_before_barrier || bug == product_before_barrier || bug == stale_phase)) {
      // The second of these fails, and gives the producer a turn in which to start its copy.
      WAIT(empty, 0);
      ASM("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%0], 1;}", :: "r"(empty));
      if (bug == load_before_barrier) loaded |= ((volatile unsigned*)tile)[i];
    }
    if (bug != product_before_barrier || !t) WAIT(full, bug == stale_phase ? 0 : t);
    if (bug != no_first_fence) FENCE;
    ASM(WGMMA("%0") ", 0;", :: "l"(b));
    COMMIT;
    if (bug == store_during_product) tile[i] = 0;
    if (bug != release_before_wait) AWAIT(0);
    if (bug != release_before_load) loaded |= ((volatile unsigned*)tile)[i];
    if (bug != no_syncwarp) __syncwarp();
    if (bug != no_release && (i % 32 == 0 || bug == every_lane_releases)) ARRIVE(empty);
    if (bug == unobserved_phase && i % 32 == 0) ARRIVE(empty);
    if (bug == release_before_load) loaded |= ((volatile unsigned*)tile)[i];
    AWAIT(0);
  }

  // The threads fill a tile themselves.
  tile[512 + i] = loaded;
  if (bug != no_proxy_fence && (bug != one_warp_fences || i < 32)) ASM("fence.proxy.async.shared::cta;", ::);
  if (bug != no_named_barrier) ASM("bar.sync 1, %0;", :: "r"(bug == named_barrier_lacks_a_warp ? 160 : 128));
  if (bug == named_barrier_half_full) ASM("bar.arrive 2, 256;", ::);
  if (bug == one_warp_differs && i < 32) FENCE;
  ASM("add.f32 d0, d0, 1.0;", ::);
  if (bug != no_fence_after_use) FENCE;
  ASM(WGMMA("{a, a, a, a}") ";", :: "l"(b + 2048 / 16));
  if (bug == exit_with_wgmma) return;
  if (bug != no_commit) COMMIT;
  if (bug == operand_before_wait) ASM("add.u32 a, a, 1;", ::);
  if (bug == wait_leaves_one) AWAIT(1);
  else if (bug != accumulator_before_wait) AWAIT(0);
  ASM("st.global.f32 [%0], d0;", :: "l"(y + i));
}
"""
module = cupy.RawModule(code=f"enum {{ none, {', '.join(BUGS)} }};{SOURCE}", options=("-arch=compute_90a",))


def run(bug):
    y = cupy.empty(128, np.float32)
    arguments = cupy.asarray(np.ones(1024, np.float16)), y, np.int32(["none", *BUGS].index(bug))
    module.get_function("ring")((2,), (256,), arguments, shared_mem=4096 + 16)
    return y.get()


@pytest.mark.parametrize("bug", BUGS)
def test_the_planted_kernel_faults(bug):
    with pytest.raises(KernelFault, match=BUGS[bug]):
        run(bug)
    np.testing.assert_array_equal(run("none"), 3 * 16 + 1)


@pytest.mark.parametrize("bug", BUGS)
def test_it_faults_in_the_other_order_too(bug):
    with cupysim.block_order("reverse"):
        with pytest.raises(KernelFault):
            run(bug)
        np.testing.assert_array_equal(run("none"), 3 * 16 + 1)


def kernel(body, target="90a", bounds=".maxntid 128 .minnctapersm 4"):
    text = f".version 8.0\n.target sm_{target}\n.entry k() {bounds} {{ .reg .pred p; .reg .b32 r; {body} }}"
    return load_ptx(text, "k")


@pytest.mark.parametrize(
    ("body", "refused", "needed"),
    [
        ("wgmma.fence.sync.aligned;", "90", "90a"),
        ("wgmma.fence.sync.aligned;", "100", "90a"),
        ("setmaxnreg.dec.sync.aligned.u32 24;", "90", "90a"),
        ("elect.sync r|p, -1;", "89", "90"),
        ("fence.proxy.async;", "80", "90"),
        (".shared .b64 b; mbarrier.init.shared.b64 [b], 1;", "75", "80"),
    ],
)
def test_another_target_lacks_the_instruction(body, refused, needed):
    with pytest.raises(PtxError, match=f"which needs sm_{needed}\n"):
        kernel(body, refused)
    kernel(body, needed)((1,), (1 if "mbarrier" in body else 128,), ())


@pytest.mark.parametrize(
    ("count", "bounds", "message"),
    [
        (24, "", "ptxas would ignore setmaxnreg"),
        (24, ".maxntid 512 .maxnreg 136", "more than a multiprocessor has"),
        (28, ".maxntid 128 .minnctapersm 1", "multiples of 8"),
    ],
)
def test_setmaxnreg_needs_a_count_that_the_card_can_keep(count, bounds, message):
    with pytest.raises(PtxError, match=message):
        kernel(f"setmaxnreg.dec.sync.aligned.u32 {count};", bounds=bounds)


def test_another_card_takes_neither_the_code_nor_a_tensor_map():
    script = """
import cupysim
cupysim.install(capability=(8, 0))
import cupy, pytest
from tests.sim.test_hopper_faults import kernel, tensor_map
with pytest.raises(cupysim.KernelFault, match="refuse code for sm_90a"):
    kernel("")
with pytest.raises(cupysim.KernelFault, match="refuse a tensor map"):
    tensor_map(cupy.empty((8, 8), "float16"), (8, 8))
"""
    python("-c", script, simulate=False)


@pytest.mark.parametrize(
    ("box", "swizzle", "changes", "rule"),
    [
        ((8, 64), 3, {"address": 8}, "address"),
        ((8, 64), 3, {"shape": (0, 64)}, "sizes"),
        ((8, 64), 3, {"shape": (2**32 + 1, 64)}, "sizes"),
        ((8, 64), 3, {"strides": (136,)}, "strides"),
        ((8, 64), 3, {"strides": (2**40,)}, "strides"),
        ((8, 64), 3, {"strides": (64,)}, "cover the axis"),
        ((257, 64), 3, {}, "sides"),
        ((8, 4), 0, {}, "multiples of 16 bytes"),
        ((8, 64), 2, {}, "fit the swizzle"),
        ((1,) * 5 + (8,), 0, {}, "rank"),
    ],
)
def test_a_tensor_map_has_limits(box, swizzle, changes, rule):
    x = cupy.empty((8, 64), np.float16)
    with pytest.raises(KernelFault, match=f"refuse this tensor map: .*{rule}"):
        tensor_map(x, box, swizzle, **changes)
    assert tensor_map(x, (256, 64), 3).nbytes == 128


box_copy = cupy.RawKernel(
    r"""
struct alignas(64) Map { char opaque[128]; };
extern "C" __global__ void box_copy(const __grid_constant__ Map map, int* y,
                                    int x0, int x1, int x2, int offset) {
  __shared__ __align__(128) int box[2 * 3 * 8 + 32];
  __shared__ unsigned long long barrier;
  const unsigned full = __cvta_generic_to_shared(&barrier);
  asm volatile("mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0], 192;"
               "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               "[%1], [%2, {%3, %4, %5}], [%0];"
               "{.reg .pred p; L: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra L;}"
               :: "r"(full), "r"(unsigned(__cvta_generic_to_shared(box + offset))), "l"(&map),
                  "r"(x0), "r"(x1), "r"(x2) : "memory");
  for (int i = 0; i < 48; ++i) y[i] = box[i];
}""",
    "box_copy",
)


def test_a_box_is_filled_with_zeros_on_every_side():
    x = np.arange(1, 1 + 2 * 4 * 8, dtype=np.int32).reshape(2, 4, 8)
    on_device = cupy.asarray(x)
    y = cupy.empty((2, 3, 8), np.int32)

    def copy(corner, offset=0, described=None):
        described = tensor_map(on_device, y.shape) if described is None else described
        box_copy((1,), (1,), (described, y, *map(np.int32, (*corner[::-1], offset))))

    for i, j, k in [(0, 0, 0), (-1, -2, -4), (1, 2, 4), (2, 0, 0)]:
        copy((i, j, k))
        np.testing.assert_array_equal(y.get(), np.pad(x, 8)[8 + i : 10 + i, 8 + j : 11 + j, 8 + k : 16 + k])
    with pytest.raises(KernelFault, match="misaligned tensor copy from item 1"):
        copy((0, 0, 1))
    with pytest.raises(KernelFault, match="misaligned tensor copy to"):
        copy((0, 0, 0), offset=4)
    with pytest.raises(KernelFault, match="no tensor map"):
        copy((0, 0, 0), described=np.zeros(1, "V128"))


@pytest.mark.parametrize("transposed", ["", ".trans"])
def test_stmatrix_stores_a_fragment_by_rows_or_by_columns(transposed):
    round_trip = cupy.RawKernel(
        f"""extern "C" __global__ void round_trip(unsigned* x) {{
          __shared__ __align__(16) unsigned tile[32];
          const unsigned row = __cvta_generic_to_shared(tile + threadIdx.x % 8 * 4);
          unsigned word = x[threadIdx.x];
          asm volatile("stmatrix.sync.aligned.m8n8.x1{transposed}.shared.b16 [%0], {{%1}};"
                       :: "r"(row), "r"(word) : "memory");
          __syncwarp();
          x[threadIdx.x] = tile[threadIdx.x];
        }}""",
        "round_trip",
    )
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8)
    x = cupy.asarray(matrix)
    round_trip((1,), (32,), (x,))
    np.testing.assert_array_equal(x.get(), matrix.T if transposed else matrix)
