"""Stream capture: what a graph replays, and a planted case with a mended twin for each thing CUDA refuses."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cupy
import numpy as np
import pytest
from cupy.cuda import Event, Stream, runtime
from cupy_backends.cuda.libs import cublas

import cupysim
from cupysim import KernelFault
from tests import graphs
from tests.process import python
from tests.sim.kernels import launcher, load_ptx

pytestmark = pytest.mark.sim

GLOBAL, THREAD_LOCAL, RELAXED = range(3)

launch = launcher("""
    struct alignas(64) Wide { int values[32]; };
    KERNEL add(int* x, int amount) { x[threadIdx.x] += amount; }
    KERNEL spread(char first, Wide wide, int* x) { x[threadIdx.x] = first + wide.values[threadIdx.x]; }
""")


@pytest.fixture(autouse=True)
def no_stray_frees():
    with graphs.no_collection():
        yield


@pytest.fixture
def x():
    return cupy.zeros(32, np.int32)


@pytest.fixture
def stream():
    with Stream(non_blocking=True) as stream:
        yield stream


def captured(stream, work, mode=None):
    return graphs.captured(stream, work, mode)[0]


def refused(name):
    return pytest.raises(runtime.CUDARuntimeError, match=f"^cudaError{name}")


def assert_invalidates(stream, work, name, mode=None):
    """The call fails, then so does all work until the capture ends, and then the stream serves again."""
    x = cupy.zeros(32, np.int32)
    with stream:
        stream.begin_capture(mode)
        with refused(name):
            work()
        with refused("StreamCaptureInvalidated"):
            launch("add", x, 1)
        with pytest.raises(RuntimeError, match="invalidated the capture"):
            stream.is_capturing()
        with refused("StreamCaptureInvalidated"):
            stream.end_capture()
        launch("add", x, 2)
        assert x.get()[0] == 2


def on_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_captured_work_runs_at_each_launch_and_not_before(stream, x):
    y, other = cupy.zeros_like(x), Stream()

    def work():
        assert stream.is_capturing() and not other.is_capturing()
        launch("add", x, 3)
        y.data.copy_from_device_async(x.data, x.nbytes)
        x.data.memset_async(0, 4)

    with cupysim.trace() as trace:
        graph = captured(stream, work)
        assert not (trace.launches or x.get().any() or stream.is_capturing())
        graph.upload()
        graph.launch()
        graph.launch(other)
    assert (x.get()[:2].tolist(), y.get()[:2].tolist()) == ([0, 6], [3, 6])
    expected = [(name, each.ptr) for each in (stream, other) for name in ("add", "memcpy", "memset")]
    assert [(each.name, each.stream) for each in trace.launches] == expected


def test_each_argument_is_copied_whole_at_the_capture(stream, x):
    values = np.arange(32, dtype=np.int32)  # it starts with zero bytes
    graph = captured(stream, lambda: launch("spread", np.int8(5), values.view("V128"), x))
    values[:] = -1
    graph.launch()
    assert x.get().tolist() == list(range(5, 37))


def test_other_streams_run_meanwhile(stream, x):
    def work():
        with Stream(non_blocking=True):
            launch("add", x, 1)

    captured(stream, work).launch()
    assert x.get()[0] == 1


def test_a_graph_runs_on_the_device_of_its_capture():
    with cupy.cuda.Device(1):
        x, stream = cupy.zeros(32, np.int32), Stream()
        graph = captured(stream, lambda: launch("add", x, 1))
    graph.launch(stream)
    assert (x.get()[0], runtime.getDevice()) == (1, 0)


def test_each_thread_has_its_own_per_thread_stream(x):
    def work():
        launch("add", x, 1)
        assert not on_another_thread(Stream.ptds.is_capturing)

    captured(Stream.ptds, work).launch()
    assert x.get()[0] == 1


def test_a_bad_launch_is_refused_at_the_capture(stream, x):
    with pytest.raises(KernelFault, match="would refuse this launch"):
        captured(stream, lambda: launch("add", x, 1, block=2048))


@pytest.mark.parametrize("use", ["kernel", "copy", "fill"])
def test_memory_that_died_before_the_launch(stream, x, use):
    arrays = [cupy.zeros_like(x)]
    work = {
        "kernel": lambda: launch("add", arrays[0], 1),
        "copy": lambda: x.data.copy_from_device_async(arrays[0].data, 4),
        "fill": lambda: arrays[0].data.memset_async(0, 4),
    }
    graph = captured(stream, work[use])
    graph.launch()
    arrays.clear()
    with pytest.raises(KernelFault, match="use after free"):
        graph.launch()


def test_a_module_that_died_before_the_launch(stream):
    kernels = [load_ptx(".entry k() { ret; }", "k")]
    graph = captured(stream, lambda: kernels[0]((1,), (1,), ()))
    graph.launch()
    kernels.clear()
    with pytest.raises(KernelFault, match="module was unloaded"):
        graph.launch()


def test_a_copy_from_the_host_reads_pinned_memory_at_the_launch(stream, x):
    def copy_from(address):
        return lambda: runtime.memcpyAsync(x.data.ptr, address, 4, runtime.memcpyHostToDevice, stream.ptr)

    pinned, pageable = runtime.hostAlloc(4, 0), np.ones(1, np.int32)
    graph = captured(stream, copy_from(pinned))
    ctypes.c_int32.from_address(pinned).value = 7
    graph.launch()
    assert x.get()[0] == 7
    runtime.freeHost(pinned)
    with pytest.raises(KernelFault, match="use after free"):
        graph.launch()
    with pytest.raises(NotImplementedError, match="pageable"):
        captured(stream, copy_from(pageable.ctypes.data))


def test_cupys_own_checks_see_the_capture(stream, x):
    with pytest.raises(RuntimeError, match="the current stream is capturing"):
        captured(stream, x.get)


@pytest.mark.parametrize("mode", [GLOBAL, RELAXED])
@pytest.mark.parametrize("what", ["stream", "device", "graph"])
def test_no_wait_and_no_graph_launch_in_a_capture(stream, x, what, mode):
    graph = captured(stream, lambda: launch("add", x, 1))
    work = {"stream": stream.synchronize, "device": runtime.deviceSynchronize, "graph": graph.launch}[what]
    assert_invalidates(stream, work, "StreamCaptureUnsupported", mode)
    work()


def test_another_device_may_be_waited_for(stream, x):
    captured(stream, lambda: (cupy.cuda.Device(1).synchronize(), launch("add", x, 1))).launch()
    assert x.get()[0] == 1


def test_queries_return_the_error(stream):
    event = Event()
    for query, status in (
        (lambda: runtime.streamQuery(stream.ptr), 900),
        (lambda: runtime.eventQuery(stream.record(event).ptr), 907),
    ):
        stream.begin_capture()
        assert query() == status
        with refused("StreamCaptureInvalidated"):
            stream.end_capture()
    assert stream.done and stream.record().done


def unsafe_call(name):
    """One that acts at once, outside any stream that is captured."""
    block, pinned, other = runtime.malloc(4), runtime.hostAlloc(4, 0), Stream(non_blocking=True)
    return {
        "malloc": lambda: runtime.malloc(4),
        "free": lambda: runtime.free(block),
        "hostAlloc": lambda: runtime.hostAlloc(4, 0),
        "freeHost": lambda: runtime.freeHost(pinned),
        "stream": other.synchronize,
        "event": other.record().synchronize,
    }[name]


@pytest.mark.parametrize("name", ["malloc", "free", "hostAlloc", "freeHost", "stream", "event"])
@pytest.mark.parametrize(
    ("mode", "elsewhere", "allowed"),
    [
        (GLOBAL, False, False),
        (GLOBAL, True, False),
        (THREAD_LOCAL, False, False),
        (THREAD_LOCAL, True, True),
        (RELAXED, False, True),
        (None, False, True),
    ],
)
def test_unsafe_calls_depend_on_the_mode_and_the_thread(stream, x, name, mode, elsewhere, allowed):
    call = unsafe_call(name)
    work = (lambda: on_another_thread(call)) if elsewhere else call
    if allowed:
        captured(stream, lambda: (work(), launch("add", x, 1)), mode).launch()
        assert x.get()[0] == 1
    else:
        assert_invalidates(stream, work, "StreamCaptureUnsupported", mode)


@pytest.mark.parametrize("use", ["kernel", "copy", "fill", "wait", "event"])
def test_the_legacy_stream_beside_a_blocking_capture(stream, x, use):
    def work():
        with Stream.null:
            {
                "kernel": lambda: launch("add", x, 1),
                "copy": lambda: runtime.memcpy(x.data.ptr, x.data.ptr + 4, 4, runtime.memcpyDeviceToDevice),
                "fill": lambda: runtime.memset(x.data.ptr, 0, 4),
                "wait": Stream.null.synchronize,
                "event": Stream.null.record,
            }[use]()

    assert_invalidates(Stream(), work, "StreamCaptureImplicit")
    captured(stream, work)


def test_asking_the_legacy_stream_fails_but_invalidates_nothing(x):
    def work():
        with refused("StreamCaptureImplicit"):
            Stream.null.is_capturing()
        launch("add", x, 1)

    captured(Stream(), work).launch()
    assert x.get()[0] == 1


def test_beginning_and_ending_out_of_turn(stream):
    with refused("StreamCaptureUnsupported"):
        runtime.streamBeginCapture(runtime.streamLegacy)
    with refused("InvalidValue"):
        stream.begin_capture(3)
    with refused("IllegalState"):
        stream.end_capture()
    stream.begin_capture()
    with refused("IllegalState"):
        stream.begin_capture()
    stream.end_capture()


def test_only_a_relaxed_capture_ends_on_another_thread(stream):
    work = partial(on_another_thread, stream.end_capture)
    assert_invalidates(stream, work, "StreamCaptureWrongThread", THREAD_LOCAL)
    stream.begin_capture()
    assert isinstance(work(), cupy.cuda.Graph)


def test_destroying_the_stream_ends_its_capture(x):
    abandoned = Stream()
    abandoned.begin_capture(GLOBAL)
    del abandoned
    assert cupy.zeros(1).get() == 0


def test_a_process_may_exit_during_a_capture(tmp_path):
    script = "import sys, cupy; sys.kept = s, _ = cupy.cuda.Stream(), cupy.empty(8); s.begin_capture()"
    (tmp_path / "exits.py").write_text(script)
    assert python(tmp_path / "exits.py").stderr == ""


def test_a_stream_joins_by_an_event_and_must_be_waited_for(stream, x):
    side = Stream(non_blocking=True)

    def work(joins, late=False):
        side.wait_event(stream.record())
        assert side.is_capturing()
        with side:
            launch("add", x, 1)
            if joins:
                stream.wait_event(side.record())
            if late:
                launch("add", x, 1)

    for options in ((False,), (True, True)):
        with refused("StreamCaptureUnjoined"):
            captured(stream, lambda options=options: work(*options))
    graph = captured(stream, lambda: work(True))
    assert not (side.is_capturing() or x.get().any())
    graph.launch()
    assert x.get()[0] == 1


def test_a_capture_ends_where_it_began(stream):
    side = Stream(non_blocking=True)
    assert_invalidates(
        stream, lambda: (side.wait_event(stream.record()), side.end_capture()), "StreamCaptureUnmatched"
    )


def test_events_do_not_cross_the_edge_of_a_capture(stream):
    other, event = Stream(non_blocking=True), Event()
    captured(stream, lambda: stream.wait_event(event))  # it was never recorded
    other.record(event)
    assert_invalidates(stream, lambda: stream.wait_event(event), "StreamCaptureIsolation")
    assert_invalidates(stream, lambda: stream.record(event).synchronize(), "CapturedEvent")
    assert_invalidates(stream, lambda: Stream.null.wait_event(stream.record()), "StreamCaptureImplicit")

    captured(stream, lambda: stream.record(event))
    with refused("StreamCaptureIsolation"):
        other.wait_event(event)
    with refused("CapturedEvent"):
        cupy.cuda.get_elapsed_time(event, event)
    other.record(event).synchronize()

    other.begin_capture()
    assert_invalidates(stream, lambda: stream.wait_event(other.record()), "StreamCaptureMerge")
    with refused("StreamCaptureInvalidated"):
        other.end_capture()


class Square:
    """c = alpha a a through cuBLAS's own C functions, which a capture allows."""

    def __init__(self):
        self.library = ctypes.CDLL(cublas.__file__)
        self.handle = ctypes.c_void_p(cublas.create())
        self.a, self.c = cupy.asarray([[1, 2], [3, 4]], np.float32), cupy.zeros((2, 2), np.float32)
        self.factors = np.array([1, 0], np.float32)

    def set_stream(self, stream):
        return self.library.cublasSetStream_v2(self.handle, ctypes.c_void_p(stream.ptr))

    def set_workspace(self, memory, size):
        return self.library.cublasSetWorkspace_v2(
            self.handle, ctypes.c_void_p(memory.ptr), ctypes.c_size_t(size)
        )

    def multiply(self, factors=None, leading=2):
        alpha, beta = (ctypes.c_void_p((factors or self.factors.ctypes.data) + at) for at in (0, 4))
        a, c = ((ctypes.c_void_p(x.data.ptr), 0, leading, ctypes.c_longlong(0)) for x in (self.a, self.c))
        return self.library.cublasGemmStridedBatchedEx(
            self.handle, 0, 0, 2, 2, 2, alpha, *a, *a, beta, *c, 1, 68, -1
        )


def test_cupy_refuses_to_capture_cublas_and_the_library_does_not(stream):
    square = Square()
    with pytest.raises(NotImplementedError, match="during stream capture"):
        captured(stream, lambda: square.a @ square.a)
    square.set_stream(stream)
    graph = captured(stream, square.multiply)
    assert not square.c.get().any()
    square.factors[0] = 100  # the graph has the value
    graph.launch()
    assert square.c.get().tolist() == [[7, 10], [15, 22]]
    square.a = None
    with pytest.raises(KernelFault, match=r"A spans .* use after free"):
        graph.launch()


def test_factors_on_the_device_are_read_at_the_launch(stream):
    square, factors = Square(), cupy.asarray([1, 0], np.float32)
    cublas.setPointerMode(square.handle.value, cublas.CUBLAS_POINTER_MODE_DEVICE)
    square.set_stream(stream)
    graph = captured(stream, lambda: square.multiply(factors.data.ptr))
    factors.set(np.array([2, 0], np.float32))
    graph.launch()
    assert square.c.get()[0, 0] == 14


@pytest.mark.parametrize("reset", [False, True])
def test_a_workspace_is_written_and_must_outlive_the_graph_unless_a_new_stream_dropped_it(stream, reset):
    square, workspace = Square(), cupy.zeros(256, np.uint8)
    square.set_stream(stream)
    assert square.set_workspace(workspace.data, 256) == 0
    if reset:
        square.set_stream(stream)
    graph = captured(stream, square.multiply)
    graph.launch()
    assert workspace.get().any() != reset
    del workspace
    with contextlib.nullcontext() if reset else pytest.raises(KernelFault, match=r"workspace .* after free"):
        graph.launch()


def test_the_library_returns_a_status_and_prints_the_reason(capsys):
    square = Square()
    assert (square.set_workspace(square.a.data + 4, 4), square.multiply(leading=1)) == (7, 7)
    printed = capsys.readouterr().err
    assert "not aligned to 256" in printed and "leading dimension of A is 1" in printed


def test_no_handle_is_made_in_a_strict_capture(stream):
    with pytest.raises(cublas.CUBLASError, match="NOT_INITIALIZED"):
        captured(stream, cublas.create, GLOBAL)
    captured(stream, cublas.create, RELAXED)
