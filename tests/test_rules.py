"""The rules that every op keeps: out=, errors, DLPack, device, stream and determinism."""

import itertools

import cupy
import numpy as np
import pytest
import torch

import cupysim
from tests.selection import essential
from tests.support import BOOL, FLOATS, INTEGERS, float32, host, laid_out, tuned_paths
from tests.table import each_op, usual_type
from tests.torch_layer.tensors import on_device

SHAPE = (24, 72)


class Foreign:
    """Another library's CUDA array: it speaks DLPack and nothing else."""

    def __init__(self, array, requires_grad=False):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
        self.requires_grad = requires_grad


def prepared(op):
    inputs = op.inputs(SHAPE, usual_type(op))
    return inputs, {name: cupy.asarray(x) for name, x in inputs.items()}


def filled_outs(op, inputs, layout="dense"):
    dtype = op.result_type(usual_type(op))
    return [laid_out(np.ones(expected.shape, dtype), layout) for expected in op.expected(inputs)]


def as_out(outs):
    return outs[0] if len(outs) == 1 else tuple(outs)


def bits(arrays):
    return [host(x).tobytes() for x in arrays]


def assert_refused(op, error, words, **changes):
    """The call with these arguments changed raises, names the function, and writes nothing."""
    inputs, arrays = prepared(op)
    outs = filled_outs(op, inputs) if op.has_out else []
    watched = [*arrays.values(), *outs]
    before = bits(watched)
    with pytest.raises(error, match=f"^{op.name}: .*{words}"):
        op.function(**{**arrays, **op.options, **({"out": as_out(outs)} if outs else {}), **changes})
    assert bits(watched) == before


@pytest.mark.parametrize("layout", ["dense", "reversed"])
@each_op(lambda op: op.has_out)
def test_out_receives_the_result(op, layout):
    inputs, arrays = prepared(op)
    outs = filled_outs(op, inputs, layout)
    with tuned_paths():
        results = op(arrays, out=as_out(outs))
    assert all(result is out for result, out in zip(results, outs, strict=True))
    op.verify([host(out) for out in outs], inputs)


@pytest.mark.parametrize("shift", [0, 4])
@each_op(lambda op: op.has_out)
def test_out_may_overlap_an_input(op, shift):
    inputs, arrays = prepared(op)
    outs = filled_outs(op, inputs)
    name = max(inputs, key=lambda name: inputs[name].nbytes)
    shared = cupy.asarray(np.zeros(max(inputs[name].nbytes, outs[0].nbytes) + 64, np.uint8))
    arrays[name] = cupy.ndarray(inputs[name].shape, inputs[name].dtype, shared.data)
    arrays[name].set(inputs[name])
    outs[0] = cupy.ndarray(outs[0].shape, outs[0].dtype, shared.data + shift * outs[0].itemsize)
    with tuned_paths():
        op(arrays, out=as_out(outs))
    op.verify([host(out) for out in outs], inputs)


@each_op(lambda op: op.has_out)
def test_bad_out_is_refused(op):
    first, *others = filled_outs(op, op.inputs(SHAPE, usual_type(op)))
    longer = cupy.ndarray((2, *first.shape), first.dtype)
    assert_refused(op, ValueError, "out.* must have shape", out=as_out([longer, *others]))
    assert_refused(op, TypeError, "out.* must be", out=as_out([cupy.ndarray(first.shape, np.int16), *others]))
    assert_refused(op, TypeError, "out.*cupy.asarray", out=as_out([host(first), *others]))
    if first.size > 1:
        repeating = cupy.ndarray(first.shape, first.dtype, first.data, (0,) * first.ndim)
        assert_refused(op, ValueError, "overlap itself", out=as_out([repeating, *others]))


@each_op(lambda op: op.arrays)
def test_host_arrays_are_refused(op):
    for name, x in op.inputs(SHAPE, usual_type(op)).items():
        assert_refused(op, TypeError, f"{name}.*cupy.asarray", **{name: x})
        assert_refused(op, TypeError, f"{name}.*cupy.asarray", **{name: np.atleast_1d(x).tolist()})
        assert_refused(op, TypeError, f"{name}.*cupy.asarray", **{name: on_device(torch.tensor(x), None)})


@each_op(lambda op: op.arrays)
def test_a_tensor_that_requires_grad_is_refused(op):
    for name, x in prepared(op)[1].items():
        assert_refused(op, TypeError, f"{name}.*cupyops.torch", **{name: Foreign(x, requires_grad=True)})


@each_op(lambda op: op.arrays and len(op.types) < len(FLOATS + INTEGERS) + 1)
def test_other_types_are_refused(op):
    wrong = next(dtype for dtype in (np.dtype(np.int32), BOOL) if dtype not in op.types)
    for name, x in op.inputs(SHAPE, usual_type(op)).items():
        if x.dtype == usual_type(op):
            assert_refused(
                op,
                TypeError,
                f"{name}.* must .*{x.dtype}.*got {wrong}",
                **{name: cupy.ndarray(x.shape, wrong)},
            )


@each_op(lambda op: len(op.arrays) > 1 and op.name not in ("gather_rows", "koleo_loss_backward"))
def test_shapes_that_do_not_fit_are_refused(op):
    name, x = max(op.inputs(SHAPE, usual_type(op)).items(), key=lambda item: item[1].size)
    assert_refused(op, ValueError, "", **{name: cupy.asarray(np.resize(x, [n + 1 for n in x.shape]))})


@essential
@each_op(lambda op: op.arrays)
def test_dlpack_arrays_give_the_same_bits(op):
    expected = bits(op(prepared(op)[1]))
    arrays = prepared(op)[1]
    results = op({name: Foreign(x) for name, x in arrays.items()})
    assert bits([arrays[name] for name in op.writes] or results) == expected


@pytest.mark.sim
@each_op(lambda op: len(op.arrays) > 1)
def test_two_devices_are_refused(op):
    name, x = op.inputs(SHAPE, usual_type(op)).popitem()
    with cupy.cuda.Device(1):
        elsewhere = cupy.asarray(x)
    assert_refused(op, ValueError, "device", **{name: elsewhere})


@pytest.mark.sim
@each_op()
def test_runs_on_the_arrays_device_and_its_current_stream_without_waiting(op):
    with cupy.cuda.Device(1), cupy.cuda.Stream(non_blocking=True) as stream, tuned_paths():
        inputs, arrays = prepared(op)
        current = 0 if arrays else 1
        with cupy.cuda.Device(current), cupysim.trace() as trace:
            results = op(arrays)
            assert cupy.cuda.runtime.getDevice() == current
        assert {(launch.device, launch.stream) for launch in trace.launches} == {(1, stream.ptr)}
        assert op.waits or not trace.syncs
        assert {result.device.id for result in results} == {1}
        op.verify([host(result) for result in results], inputs)


@pytest.mark.sim
@each_op()
def test_block_order_does_not_change_a_bit(op):
    inputs = op.inputs((136, 200), usual_type(op))
    seen = set()
    for order in ("forward", "reverse"):
        with cupysim.block_order(order), tuned_paths():
            seen.add(tuple(bits(op({name: cupy.asarray(x) for name, x in inputs.items()}))))
    assert len(seen) == 1


@each_op(lambda op: op.forward and len(op.arrays) > 1 and op.thorough)
def test_each_gradient_has_its_own_inputs_type(op):
    inputs = op.inputs(SHAPE, float32)
    mixed = {
        name: x.astype(dtype) for (name, x), dtype in zip(inputs.items(), itertools.cycle(FLOATS[2::-1]))
    }
    results = [host(result) for result in op({name: cupy.asarray(x) for name, x in mixed.items()})]
    assert [result.dtype for result in results] == [
        x.dtype for x in list(mixed.values())[1 : len(results) + 1]
    ]
    op.verify(results, mixed)
