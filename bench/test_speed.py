"""Every benchmark. They run in this order, the most important first."""

import json
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import cache, partial
from statistics import median

import cupy
import numpy as np
import pytest
import torch

import cupyops as ops
import cupysim
from bench import catalogue, contenders
from bench.measure import HostTimer, manual_clock
from bench.names import BARE, COMPILED, CUPY, EAGER, FORCED, OURS, OURS_TORCH, PLANNED
from bench.workloads import HOST_WORKLOADS, SMALL_CALL, TINY
from cupyops._engines.matmul.choice import mainloops_of
from cupyops._runtime import launch, tuning
from tests.table import OPS, usual_type

pytestmark = pytest.mark.filterwarnings("ignore:ema_update. a 16-bit target")
on_the_manual_clock = pytest.mark.benchmark(timer=manual_clock)

# This catches gross faults, such as rows left unwritten. Accuracy is checked in tests/.
LARGEST_ERROR = 0.02
OP_SHAPE, CHECKED_ROWS = (8192, 4096), 64


def parameter(subject, *words, marks=()):
    """One case, whose id is the words joined by hyphens. The last word is the contender."""
    marks = [*marks, pytest.mark.ours] if words[-1].startswith(OURS) else marks
    return pytest.param(subject, *words[1:], id="-".join(words), marks=marks)


def work_name(workload, dtype):
    return f"{workload.name} {dtype}"


def host_step_name(workload):
    return f"host time of {workload.name} with backward"


@pytest.fixture(scope="session", autouse=True)
def record_every_target(pytestconfig):
    """So the report also lists those whose benchmarks never ran."""
    if record := pytestconfig.option.record:
        targets = dict(SMALL_CALL_TARGETS)
        targets |= {host_step_name(workload): workload.targets for workload in HOST_WORKLOADS}
        targets |= {work_name(x, dtype): x.targets for x in catalogue.ALL for dtype in x.types}
        with record.open("a") as file:
            print(json.dumps({PLANNED: targets}), file=file)


def marks_of(workload, dtype, contender):
    subject = OURS_TORCH if workload.autocast else OURS
    if (
        workload in catalogue.HEADLINE
        and dtype == workload.types[0]
        and contender in (subject, EAGER, COMPILED)
    ):
        return [pytest.mark.headline]
    # The tests prove the mainloops, so a rehearsal takes one workload on arrays and one on tensors.
    if cupysim.installed() and contender in FORCED and not workload.name.endswith("nt_xent-256"):
        return [pytest.mark.full]
    return []


def each_workload(needed):
    """The cases that a target needs, or the others."""
    cases = [
        (workload, dtype, contender)
        for workload in catalogue.ALL
        for dtype in workload.types
        for contender in contenders.contenders(workload, dtype)
        if needed == (contender.startswith(OURS) or any(contender in t.peers for t in workload.targets))
    ]
    cases.sort(key=lambda case: catalogue.urgency(*case))
    return pytest.mark.parametrize(
        ("workload", "dtype", "contender"),
        [parameter(x, x.name, *rest, marks=marks_of(x, *rest)) for x, *rest in cases],
    )


@pytest.fixture
def time_workload(benchmark, case, meter, tiny):
    def run(workload, dtype, contender):
        size = tuple(map(min, workload.size, workload.tiny)) if tiny else workload.size
        tensors = contenders.inputs(workload, dtype, size)
        expected = contenders.expected(workload, tensors)
        call = contenders.prepare(workload, contender, tensors)
        results = call()
        error = contenders.largest_error(contenders.tree_leaves(results)[: workload.checked], expected)
        floor = contenders.floor_bytes(tensors, results)
        # A peer may add in 16 bits. Its error is recorded, and float32 shows that it does the same work.
        in_16_bits = dtype != "float32" or workload.autocast
        assert error <= LARGEST_ERROR or (in_16_bits and not contender.startswith(OURS))
        del results, expected
        fields = {"error": error, "floor_bytes": floor, "series": workload.series, "rows": workload.size[0]}
        if workload.autocast:
            fields |= {"subject": OURS_TORCH, "floor_bytes": None}
        case(work_name(workload, dtype), contender, workload.targets, **fields)
        (meter.run_by_wall_clock if workload.autocast else meter.run)(benchmark, call)

    def run_if_it_fits(workload, dtype, contender):
        if contender in FORCED and FORCED[contender] not in mainloops_of(launch.hardware(0)):
            pytest.skip("the card lacks this mainloop")
        try:
            with tuning.override(mainloop=FORCED.get(contender, "")):
                run(workload, dtype, contender)
        except (torch.OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError):
            pytest.skip("this, or the check of its result, does not fit on the card")

    return run_if_it_fits


SMALL_CALLS = {
    "add": lambda x: ops.add(x, x),
    "gelu": ops.gelu,
    "sum": ops.sum,
    "softmax": ops.softmax,
    "byol_loss": lambda x: ops.byol_loss(x, x),
}
SMALL_CALL_TARGETS = {f"host time of {name}": [SMALL_CALL] for name in ("add", "gelu")}


@contextmanager
def host_settings():
    """A user's settings, whatever the fixture `tiny` has changed. The simulator traces and skips kernels."""
    with (
        tuning.override(**asdict(tuning.Tuning())),
        cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc),
        cupysim.trace(execute=False) if cupysim.installed() else nullcontext() as trace,
    ):
        yield trace


@pytest.mark.benchmark(max_time=0.2)
@pytest.mark.parametrize("contender", [OURS, CUPY])
@pytest.mark.parametrize("name", SMALL_CALLS)
def test_host_time(benchmark, case, name, contender):
    """Every call is compared with cupy.add. Host time is real on the simulator too."""
    work = f"host time of {name}"
    case(work, contender, SMALL_CALL_TARGETS.get(work, []), on_host=True)
    x = cupy.zeros((32, 32), "f4")
    call = partial(SMALL_CALLS[name], x) if contender == OURS else partial(cupy.add, x, x)
    with host_settings():
        call()
        benchmark(call)


@on_the_manual_clock
@pytest.mark.parametrize("workload", HOST_WORKLOADS, ids=lambda workload: workload.name)
def test_host_time_ratio(benchmark, case, request, workload):
    """A loss and its backward() through cupyops.torch, against a bare autograd.Function."""
    name = host_step_name(workload)
    peer_seconds = case(name, OURS_TORCH, workload.targets, on_host=True, subject=OURS_TORCH)
    tensors = contenders.inputs(workload, "float32", workload.size)
    step, bare_step = (contenders.training_step(workload, x, tensors) for x in (OURS_TORCH, BARE))
    timer = HostTimer()
    with timer.without_simulated_gemms(), host_settings() as trace:
        step()
        bare_step()
        if trace:  # a GEMM that bypassed the timer would count as the host time of cupyops
            assert timer.gemms == sum(launch.name == "cublas_gemm" for launch in trace.launches)
        seconds, peer_seconds[BARE] = timer.compare(benchmark, step, bare_step)
    ours, bare, limit = median(seconds), median(peer_seconds[BARE]), 1 / workload.targets[0].ratio
    summary = f"{ours / bare:5.2f}× the bare Function ({ours * 1e6:.0f} µs against {bare * 1e6:.0f})"
    request.node.user_properties.append(("host_ratio", f"{workload.name:16}{summary}; target {limit:g}×"))


@on_the_manual_clock
@each_workload(needed=True)
def test_target(time_workload, workload, dtype, contender):
    time_workload(workload, dtype, contender)


def op_functions(op):
    """Each contender's function. A peer takes part if it has an elementwise function of the same name."""
    found = {OURS: op.function}
    if op.elementwise and not op.options and not op.name.endswith("_backward") and op.name != "prelu":
        in_torch = getattr(torch.nn.functional, op.name, None) or getattr(torch, op.name, None)
        found |= {CUPY: getattr(cupy, op.name, None), EAGER: torch.eq if op.name == "equal" else in_torch}
    return {contender: function for contender, function in found.items() if function}


@cache
def op_input(make, position, shape, dtype):
    """Cached, because most ops share their input generators and the host draws random numbers slowly."""
    x = np.asarray(make(np.random.default_rng(position), shape))
    x = x if x.dtype != np.float64 else x > 0 if dtype.kind == "b" else x.astype(dtype)
    return torch.as_tensor(x, device=contenders.DEVICE)


@on_the_manual_clock
@pytest.mark.parametrize(
    ("op", "contender"), [parameter(op, op.id, contender) for op in OPS for contender in op_functions(op)]
)
def test_op(benchmark, case, meter, tiny, op, contender):
    """Times each op of the tests' table, after checking it on a few rows of the same width."""
    (rows, width), dtype = (24, TINY[1]) if tiny else OP_SHAPE, usual_type(op)
    if contender == OURS:
        few = op.inputs((min(rows, CHECKED_ROWS), width), dtype)
        results = op({name: cupy.asarray(x) for name, x in few.items()})
        expected = [torch.tensor(x.astype(np.float32), device=contenders.DEVICE) for x in op.expected(few)]
        assert contenders.largest_error(results, expected) <= LARGEST_ERROR

    mask_sizes = {"shape": (rows, width), "batch": rows}
    op = replace(op, options={name: mask_sizes.get(name, value) for name, value in op.options.items()})
    arrays = {
        name: op_input(make, i, (rows, width), dtype) for i, (name, make) in enumerate(op.arrays.items())
    }
    if contender != EAGER:
        arrays = {name: cupy.from_dlpack(x.clone() if name in op.writes else x) for name, x in arrays.items()}
    call = (
        partial(op, arrays) if contender == OURS else partial(op_functions(op)[contender], *arrays.values())
    )
    floor = contenders.floor_bytes(arrays, call())
    touches_all = op.name not in ("fill", "enqueue", "gather_rows_backward")
    case(f"op {op.id}", contender, floor_bytes=floor if touches_all else None)
    meter.run(benchmark, call)


@on_the_manual_clock
@each_workload(needed=False)
def test_other_peer(time_workload, workload, dtype, contender):
    time_workload(workload, dtype, contender)
