"""What holds for every function of cupyops.torch."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import cupy
import pytest
import torch
from torch.utils._pytree import tree_map_only

import cupyops
import cupyops.torch as layer
import cupysim
from tests import accuracy
from tests.support import FLOATS, bfloat16, float32, float64, widened
from tests.table import OPS
from tests.torch_layer.tensors import (
    FIRST_RECORDS,
    Recorded,
    array,
    call,
    each_record,
    gradients,
    is_differentiable,
    normal,
    on_device,
    tensors_for,
)

pytestmark = pytest.mark.filterwarnings("ignore:ema_update. a 16-bit target")


def test_every_function_has_a_record():
    assert sorted(op.name for op in FIRST_RECORDS) == layer.__all__


@pytest.mark.parametrize("name", layer.__all__)
def test_signatures_are_those_of_cupyops(name):
    def described(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    keyword = inspect.Parameter.KEYWORD_ONLY
    changed = {"check": False, "dtype": torch.bool}
    expected = [
        ("dim" if argument == "axis" else argument, kind, changed.get(argument, default))
        for argument, kind, default in described(getattr(cupyops, name))
        if argument != "out"
    ]
    if name.startswith("random_"):
        expected.append(("device", keyword, None))
    if name in ("nt_xent_loss", "info_nce_loss", "clip_loss", "siglip_loss", "enqueue"):
        expected.append(("group", keyword, None))
    assert described(getattr(layer, name)) == expected


@each_record()
@pytest.mark.parametrize(
    "dtype", [float32, *(pytest.param(x, marks=pytest.mark.full) for x in FLOATS if x != float32)], ids=str
)
def test_values_and_gradients_match_the_references(op, dtype):
    check_against_references(op, dtype)


@pytest.mark.parametrize("name", ["swiglu", "triplet_margin_loss", "nt_xent_loss", "gather_rows"])
def test_bfloat16_crosses_the_bridge(name):
    check_against_references(next(op for op in FIRST_RECORDS if op.name == name), bfloat16)


def check_against_references(op, dtype):
    tensors = tensors_for(op, dtype=dtype)
    inputs = {name: array(x).copy() for name, x in tensors.items()}
    results = call(op, tensors)
    assert all(type(x) is torch.Tensor and not x._is_view() for x in results)
    op.verify([array(x) for x in results], inputs)
    if is_differentiable(op):
        grad = normal(*results[0].shape, dtype=results[0].dtype)
        backward = next(other for other in OPS if other.forward and other.forward.reference is op.reference)
        expected = backward.expected({"grad": array(grad), **inputs})
        # The references stop at the gradients that a _backward gives. gradcheck has the others.
        for got, reference in zip(gradients(results[0], tensors, grad), expected, strict=False):
            accuracy.normwise(array(got), reference)


@each_record(is_differentiable)
def test_gradcheck(op):
    tensors = tensors_for(op, (3, 4), float64)

    def function(*values):
        return call(op, dict(zip(tensors, values, strict=True)))[0]

    assert torch.autograd.gradcheck(function, tuple(tensors.values()), atol=1e-7, rtol=1e-5)


@each_record()
def test_opcheck(op):
    tensors = tensors_for(op)
    with Recorded() as recorded:
        result = call(op, tensors)[0]
        if is_differentiable(op):
            gradients(result, tensors)
    (forward, arguments), *backward = recorded.calls
    assert len(backward) == is_differentiable(op)
    torch.library.opcheck(forward, arguments)
    for operator, arguments in backward:
        checks = ("test_schema", "test_faketensor")  # the forward op's check has traced it
        torch.library.opcheck(
            operator, tree_map_only(torch.Tensor, torch.detach, arguments), test_utils=checks
        )


@each_record(lambda op: op.arrays)
@pytest.mark.parametrize("layout", ["transposed", pytest.param("sliced", marks=pytest.mark.full)])
def test_strided_tensors_give_the_results_that_were_promised(op, layout):
    def restrided(x):
        if x.ndim != 2:
            return x
        values = x.detach()
        view = values.T.contiguous().T if layout == "transposed" else values.repeat(1, 2)[:, x.shape[1] :]
        return view.requires_grad_(x.requires_grad)

    dense = tensors_for(op)
    strided = {name: restrided(x) for name, x in tensors_for(op).items()}
    with Recorded() as recorded:
        outcomes = [call(op, tensors) for tensors in (strided, dense)]
        if is_differentiable(op):
            outcomes = [(*x, *gradients(x[0], t)) for x, t in zip(outcomes, (strided, dense), strict=True)]
    for got, expected in zip(*outcomes, strict=True):
        accuracy.normwise(array(got), widened(array(expected)))
    for operator, arguments in recorded.calls[::2]:
        detached = tree_map_only(torch.Tensor, torch.detach, arguments)
        torch.library.opcheck(operator, detached, test_utils="test_faketensor")


@each_record(lambda op: op.arrays and op.takes_empty and op.name not in ("prelu", "gather_rows"))
def test_no_rows(op):
    tensors = tensors_for(op, (0, 24))
    inputs = {name: array(x) for name, x in tensors.items()}
    (result,) = call(op, tensors)
    op.verify([array(result)], inputs)
    if is_differentiable(op):
        shapes = [x.shape for x in tensors.values() if x.requires_grad]
        assert [g.shape for g in gradients(result, tensors)] == shapes


@pytest.mark.sim
@each_record()
def test_work_goes_to_the_tensors_device_and_torchs_stream_in_torchs_memory(op):
    """Device 0 is current throughout, and the backward pass runs on a thread of its own."""
    tensors = tensors_for(op, index=1)
    where = {} if tensors else {"device": "cuda:1"}

    def on_a_side_stream(work):
        stream = torch.cuda.Stream(1)
        with torch.cuda.stream(stream), torch.cuda.device(0), cupysim.trace() as trace:
            results = work()
            assert torch.cuda.current_device() == 0
        assert {(launch.device, launch.stream) for launch in trace.launches} == {(1, stream.cuda_stream)}
        assert trace.peak_bytes == 0
        assert trace.syncs == 0 or op.waits
        assert all(x.get_device() == 1 for x in results)
        assert cupy.cuda.get_current_stream(1).ptr == 0
        return results

    results = on_a_side_stream(lambda: call(op, tensors, **where))
    if is_differentiable(op):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(on_a_side_stream, lambda: gradients(results[0], tensors)).result()


@each_record(is_differentiable)
def test_a_second_derivative_is_refused(op):
    tensors = tensors_for(op)
    leaves = [x for x in tensors.values() if x.requires_grad]
    first = torch.autograd.grad(call(op, tensors)[0].sum(), leaves, create_graph=True)[0]
    with pytest.raises(NotImplementedError, match=f"^{op.name}: cupyops has no second derivative"):
        first.sum().backward()


@each_record()
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, "autocast"])
def test_modes_change_no_bit(op, mode):
    expected = call(op, tensors_for(op))
    with torch.autocast(expected[0].device.type, torch.bfloat16) if mode == "autocast" else mode():
        results = call(op, tensors_for(op))
    assert results[0].requires_grad == (mode == "autocast" and is_differentiable(op))
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@each_record(lambda op: op.arrays)
def test_what_is_no_cuda_tensor_is_refused_by_name(op):
    good = tensors_for(op, grad=False)
    before = {name: x.clone() for name, x in good.items()}
    for name, x in good.items():
        wrong = {
            "be a (torch.Tensor|real number)": array(x),
            "be a CUDA tensor": on_device(x.clone(), None),
            "be a strided tensor": x.to(torch.float8_e5m2),
        }
        for needed, value in wrong.items():
            with pytest.raises(TypeError, match=rf"^{op.name}: {name}(\[0\])? must {needed}"):
                call(op, good | {name: value})
    torch.testing.assert_close(good, before, rtol=0, atol=0)


@pytest.mark.sim
@each_record(lambda op: len(op.arrays) > 1)
def test_tensors_on_two_devices_are_refused(op):
    tensors = tensors_for(op, grad=False)
    on_device(list(tensors.values())[-1], 1)
    with pytest.raises(ValueError, match=f"^{op.name}: .* must be on device 0"):
        call(op, tensors)
