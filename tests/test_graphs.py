"""Calls on arrays in a CUDA graph: the bits of a direct call, and memory that lasts as the graph does."""

import contextlib
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import cupy
import numpy as np
import pytest
from cupy.cuda import Stream, runtime

import cupyops as ops
import cupysim
from cupyops._runtime import blas_handle, graphs, launch, tuning
from cupyops._runtime.layout import Layout
from cupyops._runtime.memory import array_at
from cupysim.build import shared_library
from tests.graphs import captured, is_loss_or_search, no_collection
from tests.process import python
from tests.selection import ESSENTIAL
from tests.support import device, float32, host
from tests.table import OPS, usual_type

SHAPE = (37, 24)
MIB = 1 << 20


@pytest.fixture
def stream():
    """It is blocking, so the test's copies on the legacy stream keep in step with it."""
    with no_collection(), Stream() as stream:
        yield stream


def bits(results):
    return [host(x).tobytes() for x in results]


def rows(seed):
    return device(np.random.default_rng(seed).normal(size=SHAPE))


def step(z1, z2, precision="highest"):
    """By default its products are cuBLAS's."""
    loss, gradients = ops.value_and_grad(ops.nt_xent_loss)(z1, z2, precision=precision)
    return loss, *gradients


def cases():
    """The usual run has each function's first record: in float32, and if it has products, fused too."""
    seen = set()
    for op in filter(lambda op: is_loss_or_search(op) or op.name.startswith("matmul"), OPS):
        first = op.name not in seen
        seen.add(op.name)
        fuses = "precision" in inspect.signature(op.function).parameters
        ways = [(dtype, {}, dtype == usual_type(op)) for dtype in op.types]
        if fuses and "precision" not in op.options:
            ways.append((float32, {"precision": "high"}, True))
        for dtype, more, usual in ways:
            name = "-".join([op.id, str(dtype), *more.values()])
            yield pytest.param(op, dtype, more, id=name, marks=() if first and usual else pytest.mark.full)


@pytest.mark.parametrize(("op", "dtype", "more"), list(cases()))
def test_a_replay_gives_the_bits_of_a_direct_call(op, dtype, more, stream):
    inputs = [op.inputs(SHAPE, dtype, seed) for seed in range(2)]
    expected = [bits(op({name: cupy.asarray(x) for name, x in each.items()}, **more)) for each in inputs]
    arrays = {name: cupy.asarray(np.zeros_like(x)) for name, x in inputs[0].items()}
    graph, results = captured(stream, lambda: op(arrays, **more))
    for each, direct in zip(inputs, expected, strict=True):
        for name, x in each.items():
            arrays[name].set(x)
        graph.launch()
        assert bits(results) == direct
    assert expected[0] != expected[1]


@pytest.mark.sim
@pytest.mark.parametrize(
    ("precision", "settings", "gemms"),
    [
        ("high", {}, 0),
        ("highest", {}, 2),
        ("highest", {"pairs_block_bytes": 256, "pairs_max_whole_row": 0}, 100),  # loops over blocks
        pytest.param("high", {"mainloop": "sm90"}, 0, marks=ESSENTIAL),  # tensor maps go by value
    ],
    ids=["fused", "cublas", "loops", "sm90"],
)
def test_a_replay_makes_the_launches_of_a_direct_call(precision, settings, gemms, stream):
    z1, z2 = rows(0), rows(1)
    with tuning.override(**settings):
        with cupysim.trace() as direct:
            expected = step(z1, z2, precision)
        graph, results = captured(stream, lambda: step(z1, z2, precision))
    with cupysim.trace() as replayed:
        graph.launch()  # the plan is gone by now
    assert bits(results) == bits(expected)
    assert replayed.launches == direct.launches
    count = sum(each.name == "cublas_gemm" for each in direct.launches)
    assert count >= gemms if gemms else count == 0


def test_a_scalar_in_an_array_is_read_at_each_launch_and_a_float_is_kept(stream):
    z1, z2, temperature = rows(0), rows(1), device(0.5)
    expected = [ops.nt_xent_loss(z1, z2, temperature=x) for x in (device(0.25), 0.5)]
    graph, results = captured(
        stream, lambda: [ops.nt_xent_loss(z1, z2, temperature=x) for x in (temperature, 0.5)]
    )
    temperature.set(np.array(0.25, float32))
    graph.launch()
    assert bits(results) == bits(expected)


class Blocks:
    """An allocator that lists what it has handed out and not got back."""

    def __init__(self):
        self.sizes = {}
        self._allocator = cupy.cuda.PythonFunctionAllocator(self._malloc, self._free)
        self.in_use = cupy.cuda.using_allocator(self._allocator.malloc)

    def _malloc(self, size, device):
        address = runtime.malloc(size)
        self.sizes[address] = size
        return address

    def _free(self, address, device):
        del self.sizes[address]
        runtime.free(address)


def test_the_pool_hands_out_nothing_that_a_graph_uses(stream):
    """Neither the workspaces, nor a result that was dropped, nor one that only fed another call."""
    z1, z2, pool = rows(0), rows(1), cupy.cuda.MemoryPool()

    def work():
        return step(ops.normalize(z1), z2)[1:]

    expected = bits(work())
    with cupy.cuda.using_allocator(pool.malloc):
        graph, results = captured(stream, work)
        assert pool.free_bytes() == 0
        pool.free_all_blocks()
    graph.launch()
    assert bits(results) == expected


def test_the_memory_goes_with_the_graph_but_a_result_may_stay(stream):
    z1, z2, blocks = rows(0), rows(1), Blocks()
    expected = bits(step(z1, z2))
    with blocks.in_use:
        graph, results = captured(stream, lambda: step(z1, z2))
    graph.launch()
    stream.synchronize()
    assert max(blocks.sizes.values()) >= 4 * MIB  # cuBLAS's workspace
    del graph
    assert sorted(blocks.sizes.values()) == sorted(x.nbytes for x in results)
    assert bits(results) == expected
    del results
    assert not blocks.sizes


@pytest.mark.sim
def test_cublas_works_in_the_graphs_memory(stream):
    x, blocks = rows(0), Blocks()
    ops.matmul(x, x.T)
    with blocks.in_use:
        graph, _ = captured(stream, lambda: ops.matmul(x, x.T))
    workspace = array_at(max(blocks.sizes, key=blocks.sizes.get), Layout.fresh((256,), float32), 0)
    workspace.data.memset(0, workspace.nbytes)
    graph.launch()
    assert np.isnan(host(workspace)).any()


def test_calls_in_one_graph_share_workspaces_and_two_graphs_share_none(stream):
    z1, z2, blocks = rows(0), rows(1), Blocks()
    expected = bits([*step(z1, z2), *step(z2, z1)])
    with blocks.in_use:
        one, of_one = captured(stream, lambda: step(z1, z2))
        taken = sum(blocks.sizes.values())
        two, of_two = captured(stream, lambda: [*step(z1, z2), *step(z2, z1)])
    assert sum(blocks.sizes.values()) == 2 * taken + sum(x.nbytes for x in of_one)
    del one
    two.launch()
    assert bits(of_two) == expected


def test_a_stream_that_joined_the_capture(stream):
    z1, z2, side = rows(0), rows(1), Stream(non_blocking=True)
    expected = bits([*step(z1, z2), *step(z2, z1)])

    def work():
        side.wait_event(stream.record())
        with side:
            beside = step(z1, z2)
        results = step(z2, z1)
        stream.wait_event(side.record())
        return *beside, *results

    with mock.patch.object(graphs, "_for_unknown_graphs", []):
        graph, results = captured(stream, work)
        graph.launch()
        assert bits(results) == expected


def test_an_input_that_out_overlaps_is_copied_in_the_graphs_memory(stream):
    values = np.random.default_rng(0).normal(size=(8, 8))
    out, allocator = device(values), cupy.cuda.get_allocator()
    z = out.T
    expected = bits([ops.nt_xent_softmax(z)])
    graph, _ = captured(stream, lambda: ops.nt_xent_softmax(z, out=out))
    assert cupy.cuda.get_allocator() == allocator
    graph.launch()
    assert bits([out]) == expected


def test_a_call_that_fails_in_a_capture_leaves_the_allocator_as_it_was(stream):
    table, indices, allocator = rows(0), cupy.asarray([1, 2]), cupy.cuda.get_allocator()
    with pytest.raises(RuntimeError, match="the current stream is capturing"):
        captured(stream, lambda: ops.gather_rows(table, indices, check=True))
    assert cupy.cuda.get_allocator() == allocator


def test_cupys_stream_ordered_allocator_is_gone_around(stream):
    z1, z2 = rows(0), rows(1)
    expected = bits(step(z1, z2))
    with cupy.cuda.using_allocator(cupy.cuda.malloc_async):
        graph, results = captured(stream, lambda: step(z1, z2))
    for _ in range(2):
        graph.launch()
    assert bits(results) == expected


def test_a_strict_capture_says_which_mode_to_use(stream):
    z1, z2 = rows(0), rows(1)
    step(z1, z2)
    with cupy.cuda.using_allocator(None), pytest.raises(runtime.CUDARuntimeError, match="default mode"):
        captured(stream, lambda: step(z1, z2), runtime.streamCaptureModeThreadLocal)


def test_a_first_call_loads_its_kernels_in_a_capture_but_cannot_start_cublas(stream):
    z1, z2 = rows(0), rows(1)
    with tuning.override(), mock.patch.dict(blas_handle._HANDLES, clear=True):
        launch._compiled.cache_clear()
        graph, loss = captured(stream, lambda: ops.byol_loss(z1, z2))
        graph.launch()
        assert bits([loss]) == bits([ops.byol_loss(z1, z2)])

        with pytest.raises(RuntimeError, match=r"cannot start cuBLAS .* once before the capture"):
            captured(stream, lambda: step(z1, z2))
        expected = bits(step(z1, z2))
        graph, results = captured(stream, lambda: step(z1, z2))
    graph.launch()
    assert bits(results) == expected


def test_a_direct_product_does_not_use_a_dead_graphs_workspace(stream):
    z1, z2 = rows(0), rows(1)
    expected = bits(step(z1, z2))
    captured(stream, lambda: step(z1, z2))
    assert bits(step(z1, z2)) == expected


def test_on_a_second_device():
    if runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        z1, z2, stream = rows(0), rows(1), Stream()
        expected = bits(step(z1, z2))

        def from_the_first():
            with cupy.cuda.Device(0):
                return step(z1, z2)

        graph, results = captured(stream, from_the_first)
        graph.launch(stream)
        assert bits(results) == expected


@contextlib.contextmanager
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


def test_threads_capture_and_multiply_at_once():
    """They share a handle, so a product on another thread's stream would land in the wrong graph, or none."""
    start = threading.Barrier(3)
    ops.matmul(rows(0), rows(1), transpose_b=True)

    def work(seed):
        values = np.random.default_rng(seed).integers(-2, 3, (8, 8))
        with Stream(non_blocking=True) as stream:
            x = device(np.zeros((8, 8)) if seed else values)

            def products():
                start.wait(60)
                return [ops.matmul(x, x) for _ in range(50)]

            if seed:
                graph, results = captured(stream, products)
                x.set(values.astype(float32))
                graph.launch()
            else:
                results = products()
            assert all(np.array_equal(host(each), values @ values) for each in results)

    with frequent_thread_switches(), ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


# nvmath loads cuBLAS only once a driver has told it a version.
DRIVER = '__attribute__((visibility("default"))) int cuDriverGetVersion(int* v) { *v = 13000; return 0; }'
REAL_LIBRARY = """
from cupyops._runtime.blas_handle import _PARAMETERS, _unwrapped

for function, parameters in zip(_unwrapped(), _PARAMETERS.values(), strict=True):
    try:
        function(*[0] * len(parameters))
    except Exception as error:
        print(type(error).__name__.upper(), int(error.status))  # nvmath's is cuBLASError
"""


def test_the_real_cublas_has_the_functions_and_its_status_is_raised(tmp_path):
    """It refuses a null handle, which takes no GPU."""
    environment = {}
    if cupysim.installed():
        (tmp_path / "libcuda.so.1").symlink_to(shared_library({"driver.c": DRIVER}))
        environment["LD_LIBRARY_PATH"] = str(tmp_path)
    printed = python("-c", REAL_LIBRARY, simulate=False, **environment).stdout
    assert printed.splitlines() == ["CUBLASERROR 1"] * 3  # CUBLAS_STATUS_NOT_INITIALIZED
