"""Each fault has a planted kernel that is caught, and a mended twin that passes."""

import cupy
import numpy as np
import pytest

import cupysim
from cupysim import KernelFault
from cupysim.card import Card
from tests.sim.kernels import launcher, load_ptx

pytestmark = pytest.mark.sim

# Each kernel copies 64 floats, unless `bug` is 1.
launch = launcher(r"""
#define COPY(name) KERNEL name(const float* x, float* y, int bug)
#define i threadIdx.x
extern __shared__ float dynamic[];

COPY(read_past_end) { y[i] = x[i + bug]; }
COPY(read_before_start) { y[i] = x[(int)i - bug]; }
COPY(write_past_end) { y[i + bug] = x[i]; }
COPY(misaligned_global) { if (i < 15 + !bug) ((float4*)y)[i] = ((const float4*)(x + bug))[i]; }
COPY(unwritten_global) { if (i >= bug) y[i] = x[i]; __syncthreads(); y[i] = ((volatile float*)y)[i]; }

COPY(static_overrun) {
  __shared__ volatile float tile[64], neighbour[64];
  neighbour[i] = 0; tile[i + bug] = x[i]; y[i] = tile[i + bug] + neighbour[i];
}
COPY(dynamic_overrun) { ((volatile float*)dynamic)[i + bug] = x[i]; y[i] = dynamic[i + bug]; }
COPY(misaligned_shared) {
  dynamic[i] = x[i]; __syncthreads();
  if (i < 31 + !bug) ((float2*)y)[i] = ((float2*)(dynamic + bug))[i];
}
COPY(unwritten_shared) { if (i >= bug) dynamic[i] = x[i]; __syncthreads(); y[i] = dynamic[i]; }
COPY(left_by_another_block) {
  if (blockIdx.x == 0 || !bug) dynamic[i] = x[i];
  __syncthreads(); y[i] = dynamic[i];
}
COPY(local_overrun) { volatile float own[8]; own[i % 8 + bug] = x[i]; y[i] = own[i % 8 + bug]; }

COPY(read_after_write) {
  dynamic[i] = x[i];
  if (!bug) __syncthreads();
  y[i % 32] = dynamic[i % 32]; if (i >= 32) y[i] = x[i];
}
COPY(write_after_read) {
  dynamic[i] = x[i]; __syncthreads();
  y[i ^ 32] = dynamic[i ^ 32];
  if (!bug) __syncthreads();
  if (i >= 32) dynamic[i] = 0;
}
COPY(write_after_write) {
  if (i == 0) dynamic[0] = 1;
  if (!bug) __syncthreads();
  if (i == 32) dynamic[0] = 2;
  y[i] = x[i];
}
COPY(shuffle_is_no_fence) {
  dynamic[i] = x[i];
  if (bug) y[i] = __shfl_xor_sync(~0u, x[i], 1); else __syncwarp();
  y[i ^ 1] = dynamic[i ^ 1];
}
COPY(warp_sync_across_warps) {
  dynamic[i] = x[i];
  if (bug) __syncwarp(); else __syncthreads();
  y[i % 32] = dynamic[i % 32]; if (i >= 32) y[i] = x[i];
}
COPY(sync_of_other_lanes) {
  dynamic[i] = x[i];
  __syncwarp(0xffu << (i & 24));
  y[i ^ (bug ? 8 : 4)] = dynamic[i ^ (bug ? 8 : 4)];
}
COPY(neighbouring_bytes) {
  ((volatile char*)dynamic)[i >> bug] = i;
  y[i] = x[i];
}
COPY(atomic_after_plain) {
  if (i == 0) dynamic[0] = 0;
  if (!bug) __syncthreads();
  atomicAdd((int*)dynamic, 1);
  y[i] = x[i];
}
COPY(read_after_atomic) {
  if (i == 0) dynamic[0] = 0;
  __syncthreads();
  if (i % 32 == 0) atomicAdd((int*)dynamic, 0);
  if (!bug) __syncthreads();
  y[i] = x[i] + (i == 32 ? *(volatile int*)dynamic : 0);
}

COPY(barrier_skipped) { y[i] = x[i]; if (i >= bug) __syncthreads(); }
COPY(barrier_split) {
  if (i >= 32 * bug) { __syncthreads(); y[i] = x[i]; } else { y[i] = 0; __syncthreads_or(1); }
}
COPY(shuffle_skipped) { y[i] = x[i]; if (i >= bug) y[i] = __shfl_sync(~0u, x[i], i); }
COPY(shuffle_outside_mask) { y[i] = __shfl_sync(~0u << bug, x[i], i); }
COPY(trapping) { if (bug) __trap(); y[i] = x[i]; }
COPY(endless) { while (bug) asm volatile(""); y[i] = x[i]; }

__device__ void copy_async(int slot, const float* from) {
  unsigned to = __cvta_generic_to_shared(dynamic + slot);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;"
               ::"r"(to), "l"(from) : "memory");
}
COPY(copy_not_awaited) {
  copy_async(i, x + i);
  if (!bug) asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  y[i] = dynamic[i];
}
COPY(wrong_group_awaited) {
  if (i < 32) {
    copy_async(i, x + i);
    copy_async(i + 32, x + i + 32);
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    y[i] = dynamic[i + 32 * bug];
  } else y[i] = x[i];
}
COPY(copy_awaited_by_another) {
  copy_async(i, x + i);
  asm volatile("cp.async.wait_all;" ::: "memory");
  if (!bug) __syncthreads();
  y[i ^ 1] = dynamic[i ^ 1];
}
COPY(copy_past_end) { copy_async(i, x + i + bug); y[i] = x[i]; }

KERNEL __launch_bounds__(64) bounded(float* y) { y[0] = 1; }
KERNEL plain(float* y) { y[0] = 1; }
KERNEL poke(char* y, long long at) { y[at] = 5; }
KERNEL with_static(float* y) { __shared__ volatile float tile[256]; tile[i] = 1; y[i] = tile[i]; }
KERNEL last_block_wins(int* y) { y[0] = blockIdx.x; }
KERNEL last_warp_wins(int* y) { y[0] = i / 32; }
KERNEL own_cell(int* y) { if (i == 0) y[blockIdx.x] = blockIdx.x; }
""")

PLANTED = {
    "read_past_end": "global read .* out of bounds, at offset 256 of an allocation of 256 bytes",
    "read_before_start": "global read .* out of bounds, at offset -4 ",
    "write_past_end": "global write .* out of bounds",
    "misaligned_global": "misaligned read of 16 bytes",
    "unwritten_global": "global read .* nothing has written",
    "static_overrun": "shared write .* out of bounds",
    "dynamic_overrun": "shared write .* out of bounds",
    "misaligned_shared": "misaligned read of 8 bytes",
    "unwritten_shared": "shared read .* nothing has written",
    "left_by_another_block": "shared read .* nothing has written",
    "local_overrun": "local write .* out of bounds",
    "read_after_write": "race .* read follows a write",
    "write_after_read": "race .* write follows another thread's read",
    "write_after_write": "race .* write follows a write by thread 0",
    "shuffle_is_no_fence": "race",
    "warp_sync_across_warps": "race",
    "sync_of_other_lanes": "race",
    "neighbouring_bytes": "race",
    "atomic_after_plain": "race .* atomic follows a write",
    "read_after_atomic": "race .* read follows another thread's atomic",
    "barrier_skipped": "barrier that not all threads reach: this one has exited",
    "barrier_split": "barrier that not all threads reach: this one waits at another",
    "shuffle_skipped": "only lanes 0xfffffffe reach",
    "shuffle_outside_mask": "mask 0xfffffffe leaves it out",
    "trapping": "trapped",
    "endless": "endless loop",
    "copy_not_awaited": "cp.async by thread 0 is in flight",
    "wrong_group_awaited": "in flight",
    "copy_awaited_by_another": "race",
    "copy_past_end": "global read .* out of bounds",
}
NOT_ALLOCATED = "a host pointer|use after free"  # the host may have reused freed memory
VALUES = np.arange(64, dtype=np.float32)


def copy(name, bug):
    y = cupy.empty(64, np.float32)
    launch(name, cupy.asarray(VALUES), y, bug, grid=2, block=64, shared=256)
    return y.get()


@pytest.mark.parametrize("name", PLANTED)
def test_planted_fault_is_caught_and_its_twin_passes_next(name):
    with pytest.raises(KernelFault, match=PLANTED[name]):
        copy(name, bug=1)
    np.testing.assert_array_equal(copy(name, bug=0), VALUES)
    with cupysim.block_order("reverse"):
        np.testing.assert_array_equal(copy(name, bug=0), VALUES)


def test_fault_names_kernel_thread_and_ptx_line():
    expected = r"kernel write_past_end, block \(0, 0, 0\), thread \(63, 0, 0\)\n  PTX line \d+: st\.global"
    with pytest.raises(KernelFault, match=expected):
        copy("write_past_end", bug=1)


def test_bounds_are_exact_to_the_byte():
    launch("plain", cupy.empty(4, np.uint8))
    with pytest.raises(KernelFault, match="out of bounds, at offset 3 of an allocation of 3 bytes"):
        launch("plain", cupy.empty(3, np.uint8))


def test_bounds_hold_past_four_gibibytes():
    y = cupy.empty(2**32 + 7, np.int8)
    launch("poke", y, np.int64(2**32 + 6), block=1)
    assert y[-2:].tolist() == [-1, 5]
    with pytest.raises(KernelFault, match=f"out of bounds, at offset {2**32 + 7} "):
        launch("poke", y, np.int64(2**32 + 7), block=1)


@pytest.mark.parametrize("size", [64, 1 << 20, 1 << 24])
def test_use_after_free(size):
    y = cupy.empty(size, np.float32)
    address = np.uint64(y.data.ptr)
    launch("plain", address)
    del y
    with pytest.raises(KernelFault, match="use after free"):
        launch("plain", address)


def test_host_pointer_unless_adopted():
    from cupysim.memory import adopt

    host = np.zeros(1 << 24, np.float32)
    owner = host[1 << 23 :]  # far from any allocation
    address = np.uint64(owner.ctypes.data)
    with pytest.raises(KernelFault, match=NOT_ALLOCATED):
        launch("plain", address)
    adopt(owner, owner.ctypes.data, 4, device=0)
    launch("plain", address)
    assert owner[0] == 1
    del owner
    with pytest.raises(KernelFault, match=NOT_ALLOCATED):
        launch("plain", address)


def test_adopted_memory_has_exact_bounds_and_a_device_until_released():
    from cupysim.memory import adopt

    host = np.zeros(8, np.float32)
    start = host.ctypes.data
    release, release_part = adopt(host, start, 19, device=1), adopt(host, start + 4, 4, device=1)
    for refused in [(start + 4, 16, 1), (start - 4, 8, 1), (start, 19, 0)]:
        with pytest.raises(ValueError, match="overlap"):
            adopt(host, *refused)
    with pytest.raises(KernelFault, match="another device"):
        launch("plain", np.uint64(start))
    with cupy.cuda.Device(1):
        release()
        release()
        launch("plain", np.uint64(start + 12))
        with pytest.raises(KernelFault, match="out of bounds, at offset 19 of an allocation of 19"):
            launch("plain", np.uint64(start + 16))
        release_part()
        with pytest.raises(KernelFault, match="global write"):
            launch("plain", np.uint64(start))
    assert host.tolist() == [0, 0, 0, 1, 0, 0, 0, 0]


def test_pointer_of_another_device():
    with cupy.cuda.Device(1):
        y = cupy.empty(1, np.float32)
        launch("plain", np.uint64(y.data.ptr))
    with pytest.raises(KernelFault, match="another device"):
        launch("plain", np.uint64(y.data.ptr))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_unwritten_memory_reaches_the_host_as_nan(dtype):
    x = cupy.empty(100, dtype)
    x[10:20].set(np.ones(10, dtype))
    np.testing.assert_array_equal(np.isnan(x.get()), [not 10 <= i < 20 for i in range(100)])


def test_exposed_memory_is_poisoned_in_place_and_then_readable():
    from cupysim.memory import expose

    x, y = cupy.empty(64, np.float32), cupy.empty(64, np.float32)
    x[:8].set(VALUES[:8])
    expose(x.data.ptr, x.nbytes)
    launch("read_past_end", x, y, 0, block=64)
    np.testing.assert_array_equal(y.get(), np.where(VALUES < 8, VALUES, np.nan))


def test_copies_and_fills_write_exactly_their_bytes():
    x, copied, y = (cupy.empty(64, np.float32) for _ in range(3))
    x.data.memset(0, 255)
    copied.data.copy_from_device(x.data, 256)
    with pytest.raises(KernelFault, match=r"(?s)nothing has written.*thread \(63,"):
        launch("read_past_end", copied, y, 0, block=64)
    x.data.memset(0, 256)
    copied.data.copy_from_device(x.data, 256)
    launch("read_past_end", copied, y, 0, block=64)
    with pytest.raises(KernelFault, match="out of bounds"):
        x.data.memset(0, 257)
    with pytest.raises(KernelFault, match="out of bounds"):
        copied.data.copy_from_device(x.data + 1, 256)


@pytest.mark.parametrize(
    ("name", "differs"), [("last_block_wins", True), ("last_warp_wins", True), ("own_cell", False)]
)
def test_reversing_shows_dependence_on_order(name, differs):
    forward, reverse = cupy.zeros(3, np.int32), cupy.zeros(3, np.int32)
    launch(name, forward, grid=3, block=64)
    with cupysim.block_order("reverse"):
        launch(name, reverse, grid=3, block=64)
    assert (forward.tolist() != reverse.tolist()) == differs


@pytest.mark.parametrize(
    ("name", "allowed", "refused", "reason"),
    [
        ("plain", {"grid": 2**31 - 1}, {"grid": 2**31}, "grid"),
        ("plain", {"grid": (1, 65535)}, {"grid": (1, 65536)}, "grid"),
        ("plain", {"grid": (1, 1, 65535)}, {"grid": (1, 1, 65536)}, "grid"),
        ("plain", {"block": (32, 32)}, {"block": (32, 33)}, "block"),
        ("plain", {"block": (1, 1, 64)}, {"block": (1, 1, 65)}, "block"),
        ("bounded", {"block": 64}, {"block": 65}, "__launch_bounds__"),
        ("plain", {"shared": 48 << 10}, {"shared": (48 << 10) + 1}, "dynamic shared"),
        ("with_static", {"shared": 47 << 10}, {"shared": (47 << 10) + 1}, "dynamic shared"),
    ],
)
def test_launch_limits(name, allowed, refused, reason):
    y = cupy.empty(32, np.float32)
    with cupysim.trace(execute=False):
        launch(name, y, **allowed)
        with pytest.raises(KernelFault, match=f"would refuse.*{reason}"):
            launch(name, y, **refused)


def test_opting_in_to_more_shared_memory():
    kernel = launch.module.get_function("dynamic_overrun")
    with pytest.raises(KernelFault, match="allows 232448"):
        kernel.max_dynamic_shared_size_bytes = (227 << 10) + 1
    kernel.max_dynamic_shared_size_bytes = 227 << 10
    y = cupy.empty(64, np.float32)
    launch("dynamic_overrun", cupy.asarray(VALUES), y, (227 << 8) - 64, block=64, shared=227 << 10)
    np.testing.assert_array_equal(y.get(), VALUES)


@pytest.mark.parametrize(
    ("capability", "kibibytes"),
    [((7, 5), 64), ((8, 0), 163), ((8, 6), 99), ((8, 9), 99), ((9, 0), 227), ((10, 0), 227), ((12, 0), 99)],
)
def test_shared_memory_limit_of_each_capability(capability, kibibytes):
    from cupysim.driver import Driver

    card = Card(1, capability)
    assert card.attributes()["MaxSharedMemoryPerBlockOptin"] == kibibytes << 10
    driver, dynamic_size = Driver(card), cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    kernel = driver.moduleGetFunction(driver.moduleLoadData(b".entry k() { .shared .b8 tile[1024]; }"), "k")
    driver.funcSetAttribute(kernel, dynamic_size, (kibibytes - 1) << 10)
    with pytest.raises(KernelFault, match=f"allows {kibibytes << 10} in all"):
        driver.funcSetAttribute(kernel, dynamic_size, ((kibibytes - 1) << 10) + 1)


@pytest.mark.parametrize(
    "statement",
    [
        "cp.async.wait_all",
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {r, r, r, r}, {r, r, r, r}, {r, r}, {r, r, r, r}",
        "redux.sync.add.u32 r, r, -1",
        "fma.rn.bf16x2 r, r, r, r",
        "cvt.rn.f16x2.f32 r, r, r",
        "max.NaN.f32 r, r, r",
    ],
)
def test_instructions_that_an_older_card_lacks(statement):
    text = f".entry k() {{ .reg .b32 r; {statement}; }}"
    load_ptx(f".target sm_80\n{text}", "k")
    with pytest.raises(KernelFault, match="needs sm_80"):
        load_ptx(f".target sm_75\n{text}", "k")


def test_arguments_over_four_kibibytes():
    def launch_with(size):
        load_ptx(f".entry k(.param .b8 p[{size}]) {{ ret; }}", "k")((1,), (1,), (np.zeros(1, f"V{size}"),))

    launch_with(4096)
    with pytest.raises(KernelFault, match="4097 bytes of arguments"):
        launch_with(4097)


@pytest.mark.parametrize(
    "head", ["tcgen05.wait::ld.sync.aligned", "add.unheard_of.s32", "ld.global.mmio.u32"]
)
def test_missing_instruction_is_named(head):
    with pytest.raises(KernelFault, match=f"lacks the instruction {head}\n  kernel k\n  PTX line 2"):
        load_ptx(f".entry k() {{ .reg .b32 r;\n{head} r, r, r; }}", "k")


def test_missing_cuda_calls_are_named():
    with pytest.raises(NotImplementedError, match="mallocManaged"):
        cupy.cuda.malloc_managed(8)
    with pytest.raises(NotImplementedError, match="mallocAsync"):
        cupy.cuda.runtime.mallocAsync(8, 0)
    with pytest.raises(NotImplementedError, match=r"thrust\.sort"):
        cupy.empty(8).sort()
    with pytest.raises(NotImplementedError, match="NUM_REGS"):
        _ = launch.module.get_function("plain").num_regs
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="lacks the device attribute MaxPitch"):
        cupy.cuda.runtime.deviceGetAttribute(cupy.cuda.runtime.cudaDevAttrMaxPitch, 0)
