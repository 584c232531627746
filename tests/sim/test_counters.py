"""Traces, against counts worked out on paper."""

import resource
import threading

import cupy
import numpy as np
import pytest

import cupysim
from tests.sim.kernels import launcher, load_ptx

pytestmark = pytest.mark.sim

launch = launcher(r"""
#define i (blockIdx.x * blockDim.x + threadIdx.x)
KERNEL gather(const float* x, float* y, int stride, int offset) { y[i] = x[i * stride + offset]; }
KERNEL packs(const float4* x, float4* y) { y[i] = x[i]; }
KERNEL count(int* total) { atomicAdd(total + i % 2, i); }

template <class T> __device__ void touch_shared(int stride) {
  extern __shared__ float4 memory[];
  ((T*)memory)[i * stride] = T{};
}
KERNEL shared_2(int stride) { touch_shared<short>(stride); }
KERNEL shared_4(int stride) { touch_shared<float>(stride); }
KERNEL shared_8(int stride) { touch_shared<float2>(stride); }
KERNEL shared_16(int stride) { touch_shared<float4>(stride); }
KERNEL shared_broadcast(float* y) {
  __shared__ volatile float word;
  if (i == 0) word = 1;
  __syncthreads();
  y[i] = word;
}
KERNEL copy_then_ldmatrix(const float4* x, unsigned* y, int stride) {
  extern __shared__ float4 memory[];
  unsigned row = __cvta_generic_to_shared(memory + i * stride), a, b;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16; cp.async.wait_all;"
               ::"r"(row), "l"(x + i) : "memory");
  __syncwarp();
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(a), "=r"(b) : "r"(row));
  y[i] = a + b;
}
""")


def only_launch(*arguments, **keywords):
    with cupysim.trace() as trace:
        launch(*arguments, **keywords)
    (record,) = trace.launches
    return record


def traffic(record):
    return record.bytes_read, record.bytes_written, record.requests, record.sectors


# 256 threads are 8 warps. Each makes one load and one store, and the store covers 4 sectors.
@pytest.mark.parametrize(
    ("stride", "offset", "bytes_per_load", "sectors_per_load"),
    [
        pytest.param(1, 0, 128, 4, id="dense"),
        pytest.param(1, 1, 128, 5, id="dense, off a sector's edge"),
        pytest.param(2, 0, 128, 8, id="every other"),
        pytest.param(16, 0, 128, 32, id="a sector each"),
        pytest.param(0, 0, 4, 1, id="broadcast"),
    ],
)
def test_global_traffic(stride, offset, bytes_per_load, sectors_per_load):
    x, y = cupy.zeros(4096, np.float32), cupy.empty(256, np.float32)
    record = only_launch("gather", x, y, stride, offset, grid=2, block=128)
    assert traffic(record) == (8 * bytes_per_load, 1024, 16, 8 * (sectors_per_load + 4))
    assert (record.name, record.grid, record.block) == ("gather", (2, 1, 1), (128, 1, 1))


def test_packs_and_a_partial_warp():
    x, y = cupy.zeros(160, np.float32), cupy.empty(160, np.float32)
    assert traffic(only_launch("packs", x, y, block=40)) == (640, 640, 4, 40)


def test_atomic_reads_and_writes():
    assert traffic(only_launch("count", cupy.zeros(2, np.int32))) == (8, 8, 1, 1)


@pytest.mark.parametrize(
    "divergence",
    [
        pytest.param(
            "@odd bra aside; join: {store} ret; aside: add.u32 n, n, 1; bra join;", id="arm after the join"
        ),
        pytest.param(
            "bra top; join: {store} ret;top: setp.eq.u32 odd, n, 0; @odd bra join; sub.u32 n, n, 1; bra top;",
            id="loop after its exit",
        ),
    ],
)
def test_a_warp_reunites_wherever_the_compiler_put_the_join(divergence):
    body = divergence.format(store="st.global.u32 [address], n;")
    text = f""".entry k(.param .u64 y) {{
        .reg .pred odd; .reg .b32 n; .reg .b64 address;
        mov.u32 n, %tid.x; ld.param.u64 address, [y]; mad.wide.u32 address, n, 4, address;
        and.b32 n, n, 3; setp.eq.u32 odd, n, 1; {body} }}"""
    with cupysim.trace() as trace:
        load_ptx(text, "k")((1,), (32,), (cupy.empty(32, np.int32),))
    assert traffic(trace.launches[0]) == (0, 128, 1, 4)


# Words are served to the whole warp at once, 8 bytes to each half and 16 bytes to each quarter.
@pytest.mark.parametrize(
    ("width", "stride", "conflicts"),
    [
        *[(2, 1, 0), (2, 2, 0), (2, 4, 1)],
        *[(4, 1, 0), (4, 2, 1), (4, 32, 31), (4, 33, 0)],
        *[(8, 1, 0), (8, 2, 2 * 1), (8, 16, 2 * 15), (8, 17, 0)],
        *[(16, 1, 0), (16, 2, 4 * 1), (16, 8, 4 * 7), (16, 9, 0)],
    ],
)
def test_bank_conflicts(width, stride, conflicts):
    record = only_launch(f"shared_{width}", stride, shared=8192)
    assert (record.bank_conflicts, record.shared_bytes, record.requests) == (conflicts, 8192, 0)


def test_shared_broadcast_is_no_conflict():
    record = only_launch("shared_broadcast", cupy.empty(32, np.float32))
    assert (record.bank_conflicts, record.shared_bytes) == (0, 4)


# Rows 128 bytes apart collide eight ways: in four quarters of the copy, and in two matrices.
@pytest.mark.parametrize(("stride", "conflicts"), [(1, 0), (8, 4 * 7 + 2 * 7), (9, 0)])
def test_bank_conflicts_of_async_copy_and_ldmatrix(stride, conflicts):
    x, y = cupy.zeros(128, np.float32), cupy.empty(32, np.uint32)
    record = only_launch("copy_then_ldmatrix", x, y, stride, shared=8192)
    assert record.bank_conflicts == conflicts
    assert traffic(record) == (512, 128, 2, 20)


def test_copies_and_fills_are_launches():
    with cupysim.trace() as trace:
        x, y = cupy.zeros(100, np.float32), cupy.empty(100, np.float32)
        y.data.copy_from_device(x.data, 400)
    counts = [(record.name, record.bytes_read, record.bytes_written) for record in trace.launches]
    assert counts == [("memset", 0, 400), ("memcpy", 400, 400)]
    assert trace.syncs == 0


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.get(),
        lambda x: bool(x),
        lambda x: cupy.cuda.Device().synchronize(),
        lambda x: cupy.cuda.get_current_stream().synchronize(),
        lambda x: cupy.cuda.get_current_stream().record().synchronize(),
    ],
)
def test_waits_are_counted(wait):
    with cupysim.trace() as trace:
        x = cupy.asarray(np.ones(1, np.float32))
        launch("gather", x, x, 0, 0, block=1)
        cupy.cuda.Stream().wait_event(cupy.cuda.get_current_stream().record())
        assert trace.syncs == 0
        wait(x)
    assert trace.syncs > 0


def test_peak_bytes_of_nested_traces():
    before = cupy.empty(5000, np.uint8)
    with cupysim.trace() as outer:
        cupy.empty(1000, np.uint8)
        kept = cupy.empty(100, np.uint8)
        with cupysim.trace() as inner:
            cupy.zeros(30, np.uint8)
        cupy.zeros(7, np.uint8)
    cupy.zeros(9000, np.uint8)
    del before, kept
    assert (outer.peak_bytes, len(outer.launches)) == (1000, 2)
    assert (inner.peak_bytes, len(inner.launches)) == (30, 1)


def test_without_execution_no_page_is_touched():
    size = 30 << 30
    launch("gather", cupy.zeros(32, np.float32), cupy.empty(32, np.float32), 1, 0)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    with cupysim.trace(execute=False) as trace:
        x, y = cupy.zeros(size, np.uint8), cupy.empty(size, np.uint8)
        y.data.copy_from_device(x.data, size)
        launch("packs", x, y, grid=size // 16 // 256, block=256)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 1000
    assert trace.peak_bytes == 2 * size
    assert [record.name for record in trace.launches] == ["memset", "memcpy", "packs"]


def test_device_and_stream_are_per_thread_and_recorded():
    results = {}

    def work(device):
        cupy.cuda.Device(device).use()
        with cupy.cuda.Stream() as stream:
            total = cupy.zeros(2, np.int32)
            for _ in range(50):
                launch("count", total, grid=4)
            results[device, stream.ptr] = total.tolist()

    threads = [threading.Thread(target=work, args=[device]) for device in (0, 1, 1)]
    with cupysim.trace() as trace:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert cupy.cuda.runtime.getDevice() == 0
    assert sorted((r.device, r.stream) for r in trace.launches if r.name == "count") == sorted(
        [*results] * 50
    )
    assert list(results.values()) == [[50 * sum(range(0, 128, 2)), 50 * sum(range(1, 128, 2))]] * 3
