"""Launches, bytes and sectors, counted by the simulator. The floor is each array read or written once."""

import math

import cupy
import numpy as np
import pytest
import torch

import cupyops as ops
import cupyops.torch as layer
import cupysim
from tests.support import BOOL, FLOATS, as_tuple, bfloat16, device, float32, float64, host, traffic
from tests.table import each_op_and_type
from tests.torch_layer.tensors import tensor

pytestmark = [pytest.mark.sim, pytest.mark.extended]
SIDE = 1024
MULTIPROCESSORS = 132
two_widths = pytest.mark.parametrize(
    "dtype", [bfloat16, pytest.param(float32, marks=pytest.mark.full)], ids=str
)

usual_size_and_ten_times = pytest.mark.parametrize("times", [1, pytest.param(10, marks=pytest.mark.full)])


def ones(*shape, dtype):
    return device(np.ones(shape, np.float32), dtype)


class Counted:
    def __init__(self, function, *arrays, **options):
        with cupysim.trace() as self.trace:
            results = function(*arrays, **options)
        results = (results[0], *results[1]) if isinstance(as_tuple(results)[-1], tuple) else as_tuple(results)
        self.launches, self.bytes = self.trace.launches, traffic(self.trace)
        self.result_bytes = sum(x.nbytes for x in results)
        self.floor = self.result_bytes + sum(x.nbytes for x in arrays if isinstance(x, cupy.ndarray))
        self.sector_ratio = 32 * sum(launch.sectors for launch in self.launches) / self.bytes
        # A warp whose lanes all move 16 bytes moves 512.
        self.bytes_per_request = self.bytes / sum(launch.requests for launch in self.launches)


@each_op_and_type(
    lambda op: op.elementwise and op.types[0] in FLOATS,
    lambda op, dtype: dtype == float32 and (op.thorough or op.name in ("gelu", "less", "where", "fill")),
)
def test_dense_elementwise_ops_move_the_floor_in_whole_packs(op, dtype):
    arrays = {name: cupy.asarray(x) for name, x in op.inputs((256, SIDE), dtype).items()}
    counted = Counted(lambda *_: op(arrays), *(x for name, x in arrays.items() if name not in op.writes))
    assert len(counted.launches) == 1
    if dtype not in FLOATS:
        assert counted.bytes <= counted.floor  # a divisor of zero spares the load of its dividend
    elif op.name in ("sin", "cos") and dtype == float64:
        assert (
            0 <= counted.bytes - counted.floor <= 96 * 256 * SIDE // 32
        )  # each warp reads CUDA's coefficients
        return
    else:
        assert counted.bytes == counted.floor
    if dtype in FLOATS and op.result_type(dtype) != BOOL and "condition" not in arrays:
        assert counted.bytes_per_request == 512
    elif dtype in FLOATS:  # the bools of a pack take fewer than 16 bytes
        assert counted.bytes_per_request > 2 * 512 / 3


LAYOUTS = {
    "row": lambda x: (x, x[0]),
    "column": lambda x: (x, x[:, :1]),
    "scalar": lambda x: (x, 2.0),
    "device_scalar": lambda x: (x, x[0, 0]),
    "channel": lambda x: (x.reshape(16, 64, 32, 32), x[0, :64, None, None]),
    "halves": lambda x: (x[:, : SIDE // 2], x[:, SIDE // 2 :]),
    "permuted": lambda x: (x.reshape(32, 32, SIDE).transpose(2, 0, 1),) * 2,
    "odd_tail": lambda x: (x.ravel()[:-3],) * 2,
    "misaligned": lambda x: (x.ravel()[1:], x.ravel()[:-1]),
}


@two_widths
@pytest.mark.parametrize("layout", LAYOUTS)
def test_broadcasts_and_slices_stay_on_whole_packs(layout, dtype):
    x1, x2 = LAYOUTS[layout](ones(SIDE, SIDE, dtype=dtype))
    counted = Counted(ops.add, x1, x2)
    (launch,) = counted.launches
    rereads = x1.nbytes if layout == "row" else 0
    assert counted.bytes <= 1.02 * counted.floor + rereads
    assert launch.requests <= 1.2 * 3 * x1.nbytes / 512  # three arrays, and a few requests for the ends


@two_widths
@pytest.mark.parametrize(
    "operands",
    [lambda x: (x, x.T), lambda x: (x.reshape(4, 512, 512), x.reshape(4, 512, 512).swapaxes(1, 2))],
    ids=["matrix", "batch"],
)
def test_a_transposed_operand_goes_through_a_tile(operands, dtype):
    counted = Counted(ops.add, *operands(ones(SIDE, SIDE, dtype=dtype)))
    assert len(counted.launches) == 1
    assert counted.bytes == counted.floor
    assert counted.sector_ratio <= 1.15
    assert counted.bytes_per_request == 512


@two_widths
def test_gated_gradients_fill_the_halves_of_one_array_in_one_pass(dtype):
    both, out = ones(SIDE, SIDE, dtype=dtype), ones(SIDE, SIDE, dtype=dtype)
    grad = ones(SIDE, SIDE // 2, dtype=dtype)
    counted = Counted(ops.swiglu_backward, grad, *cupy.split(both, 2, 1), out=tuple(cupy.split(out, 2, 1)))
    assert (len(counted.launches), counted.bytes, counted.bytes_per_request) == (1, counted.floor, 512)


@two_widths
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1 << 20,), None),
        ((SIDE, SIDE), 0),
        ((SIDE, SIDE), 1),
        ((4, 1 << 18), 1),
        ((1 << 19, 3), 1),
        ((1 << 19, 3), 0),
        ((1 << 14, 128), 0),
        ((8, 1 << 17), 0),
        ((32, 128, 256), 1),
        ((64, 16, 1024), (0, 2)),
    ],
    ids=str,
)
def test_reductions_read_once_and_fill_the_device(shape, axis, transposed, dtype):
    x = ones(*shape[::-1], dtype=dtype).T if transposed else ones(*shape, dtype=dtype)
    counted = Counted(ops.sum, x, axis=axis)
    assert len(counted.launches) <= 2
    assert counted.trace.peak_bytes - counted.result_bytes <= 0.025 * x.nbytes
    assert counted.bytes <= 1.05 * counted.floor
    assert math.prod(counted.launches[0].grid) >= MULTIPROCESSORS
    if shape[0 if transposed else -1] * x.itemsize >= 256:
        assert counted.sector_ratio <= 1.15


ROW_OPS = {
    "softmax": (ops.softmax, 1),
    "softmax_backward": (ops.softmax_backward, 2),
    "normalize": (ops.normalize, 1),
    "cosine_similarity": (ops.cosine_similarity, 2),
    "byol": (ops.value_and_grad(ops.byol_loss), 2),
    "triplet_value": (ops.triplet_margin_loss, 3),
    "triplet": (ops.value_and_grad(ops.triplet_margin_loss), 3),
}


@two_widths
@pytest.mark.parametrize("row_bytes", [256, 2048, 32768])
@pytest.mark.parametrize("name", ROW_OPS)
def test_rows_of_up_to_32_kib_are_read_once(name, row_bytes, dtype):
    function, inputs = ROW_OPS[name]
    x = ones((1 << 19) // row_bytes, row_bytes // dtype.itemsize, dtype=dtype)
    counted = Counted(function, *[x] * inputs)
    assert [launch.name.count("rows") for launch in counted.launches] in ([1], [1, 0], [1, 0, 0])
    assert counted.bytes <= 1.05 * counted.floor
    assert counted.sector_ratio <= 1.15


@two_widths
@pytest.mark.parametrize(
    ("shape", "axis"), [((8, 1 << 16), 1), ((1 << 19,), 0), ((2048, 256), 0), ((4, 512, 256), 1)], ids=str
)
def test_other_softmaxes_read_twice_and_coalesced(shape, axis, dtype):
    x = ones(*shape, dtype=dtype)
    counted = Counted(ops.softmax, x, axis=axis)
    assert len(counted.launches) <= 2
    assert counted.bytes <= 1.05 * (counted.floor + x.nbytes)
    assert counted.sector_ratio <= 1.15


def on_tensors(function, *arrays, wrt=1):
    """The traces of a forward and of a backward pass through torch, for the first `wrt` arrays."""
    tensors = [tensor(host(x)).requires_grad_(i < wrt) for i, x in enumerate(arrays)]
    with cupysim.trace() as forward:
        value = function(*tensors)
    grad = torch.ones_like(value)
    with cupysim.trace() as backward:
        torch.autograd.grad(value, tensors[:wrt], grad)
    return forward, backward


@two_widths
@usual_size_and_ten_times
@pytest.mark.parametrize("row_bytes", [pytest.param(256, marks=pytest.mark.full), 2048, 32768])
@pytest.mark.parametrize(
    ("name", "vectors"), [("layer_norm", 2), ("rms_norm", 1), ("log_softmax", 0), ("logsumexp", 0)]
)
def test_norms_and_log_softmax_stay_near_the_floor_in_both_passes(name, vectors, row_bytes, times, dtype):
    width = row_bytes // dtype.itemsize
    x = ones(times * max((1 << 19) // row_bytes, 72), width, dtype=dtype)
    arrays = [x, *[ones(width, dtype=float32)] * vectors]
    forward = Counted(getattr(ops, name), *arrays)
    backward = Counted(getattr(ops, f"{name}_backward"), getattr(ops, name)(*arrays), *arrays)
    # Each warp reads the weight and the bias from cache, and in the backward pass the weight twice.
    vector = max(len(x) * min(row_bytes / 2048, 1), 1) * width * 4
    rereads = vectors * vector, 2 * bool(vectors) * vector
    traces = on_tensors(getattr(layer, name), *arrays, wrt=len(arrays))
    for counted, trace, cached in zip((forward, backward), traces, rereads, strict=True):
        assert max(counted.bytes, traffic(trace)) - cached <= 1.1 * counted.floor
        assert [launch.name.count("rows") for launch in counted.launches][:2] in ([1], [1, 0])


@two_widths
@pytest.mark.parametrize(
    ("shape", "slopes"), [((512, SIDE), (SIDE,)), ((8, 64, 32, 32), (64, 1, 1))], ids=str
)
def test_the_gradients_of_prelu_take_one_pass(shape, slopes, dtype):
    x, alpha = ones(*shape, dtype=dtype), ones(*slopes, dtype=dtype)
    counted = Counted(ops.prelu_backward, x, x, alpha)
    rereads = x.nbytes if len(slopes) == 1 else 0
    assert counted.bytes - rereads <= 1.09 * counted.floor
    assert counted.launches[0].bank_conflicts == 0


@two_widths
@pytest.mark.parametrize("width", [65536, 256000])
def test_long_rows_of_a_norm_are_read_twice(width, dtype):
    x, weight = ones(4, width, dtype=dtype), ones(width, dtype=dtype)
    counted = Counted(ops.rms_norm_backward, x, x, weight)
    assert counted.bytes <= 1.02 * (counted.floor + 2 * x.nbytes + 2 * len(x) * weight.nbytes)
    assert counted.bytes_per_request > 470  # of 512: there are also the rows' statistics


def empty(*shape, dtype=bfloat16):
    return cupy.empty(shape, dtype)


LARGE = {
    "layer_norm": lambda: (ops.layer_norm_backward, *[empty(16384, 1024)] * 2, empty(1024), empty(1024)),
    "rms_norm": lambda: (ops.rms_norm_backward, *[empty(16384, 4096)] * 2, empty(4096)),
    "long_rms_norm": lambda: (ops.rms_norm_backward, *[empty(256, 256000)] * 2, empty(256000)),
    "long_layer_norm": lambda: (ops.layer_norm_backward, *[empty(64, 65536)] * 2, empty(65536), empty(65536)),
    "long_log_softmax": lambda: (ops.log_softmax_backward, *[empty(32, 256000)] * 2),
    "prelu": lambda: (ops.prelu_backward, *[empty(64, 64, 56, 56)] * 2, empty(64, 1, 1)),
    "prelu_channels_last": lambda: (ops.prelu_backward, *[empty(64, 56, 56, 64)] * 2, empty(64)),
    "prelu_one_slope": lambda: (ops.prelu_backward, *[empty(1 << 24)] * 2, empty()),
    "cosine": lambda: (ops.cosine_similarity_backward, 1.0, empty(512), empty(65536, 512)),
    "cosine_all_pairs": lambda: (ops.cosine_similarity_backward, 1.0, empty(512, 1, 128), empty(512, 128)),
    "cross_entropy": lambda: (ops.cross_entropy_backward, 1.0, empty(64, 256000), empty(64, dtype=int)),
    "soft_cross_entropy": lambda: (ops.soft_cross_entropy_backward, 1.0, *[empty(128, 65536)] * 2),
    "dino": lambda: (ops.dino_loss_backward, 1.0, empty(10, 128, 65536), empty(2, 128, 65536)),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_gradients_fill_the_device_and_need_no_temporary_of_their_size(name):
    with cupysim.trace(execute=False):
        function, *arguments = LARGE[name]()
        with cupysim.trace(execute=False) as trace:
            results = as_tuple(function(*arguments))
    shapes = [x.shape for x in arguments if isinstance(x, cupy.ndarray) and x.ndim > 1]
    full_size = 2 * math.prod(max(shapes) if name == "dino" else np.broadcast_shapes(*shapes or [1 << 24]))
    assert trace.peak_bytes - sum(x.nbytes for x in results) <= 0.07 * full_size
    assert max(launch.grid[0] * launch.block[0] for launch in trace.launches) >= 0.9 * 512 * MULTIPROCESSORS


@two_widths
@usual_size_and_ten_times
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("cross_entropy", [(3, 256000)]),
        ("soft_cross_entropy", [(3, 65536)] * 2),
        ("dino_loss", [(10, 2, 65536), (2, 2, 65536)]),
    ],
    ids=["cross_entropy", "soft_cross_entropy", "dino_loss"],
)
def test_each_logit_is_read_twice_over_both_passes_and_each_gradient_written_once(name, shapes, times, dtype):
    logits = [ones(*views, times * rows, width, dtype=dtype) for *views, rows, width in shapes]
    arrays = [*logits, cupy.asarray(np.arange(3 * times))] if name == "cross_entropy" else logits
    together = Counted(ops.value_and_grad(getattr(ops, name)), *arrays)
    forward, backward = on_tensors(getattr(layer, name), *arrays)
    size = sum(x.nbytes for x in logits)
    assert sum(launch.bytes_read for launch in backward.launches) <= 1.02 * size
    for launches in (together.launches, forward.launches + backward.launches):
        assert sum(launch.bytes_read for launch in launches) <= 2.07 * size  # with the rows' statistics
        assert sum(launch.bytes_written for launch in launches) <= 1.02 * logits[0].nbytes
        assert len(launches) <= 5


def test_cross_entropy_does_not_read_the_rows_that_it_ignores():
    logits = ones(8, 4096, dtype=bfloat16)
    counted = Counted(ops.value_and_grad(ops.cross_entropy), logits, cupy.asarray([5] + [-100] * 7))
    assert sum(launch.bytes_read for launch in counted.launches) <= 1.1 * logits[0].nbytes
