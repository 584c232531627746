"""What holds for every function of cupyops.torch."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import cupy
import pytest
import torch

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
    both_passes,
    call,
    each_record,
    gradients,
    is_differentiable,
    normal,
    on_device,
    opcheck,
    operator_calls,
    tensors_for,
)

pytestmark = pytest.mark.filterwarnings("ignore:ema_update. a 16-bit target")
WITH_GROUP = {"nt_xent_loss", "info_nce_loss", "clip_loss", "siglip_loss", "supcon_loss", "enqueue"}
WITH_GROUP |= {"barlow_twins_loss", "vicreg_loss", "sigreg_loss", "sinkhorn_center"}
WITH_GROUP |= {"margin_softmax_loss", "topk_similarity", "positive_rank", "kmeans"}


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
    if name in WITH_GROUP:
        expected.append(("group", keyword, None))
    if name == "ema_update":
        expected.append(("buffers", keyword, "keep"))
    if name == "info_nce_loss":
        expected.append(("gather_negatives", keyword, False))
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
        inputs = {"grad": array(grad), **inputs}
        found, expected = [array(x) for x in gradients(results[0], tensors, grad)], backward.expected(inputs)
        # The references stop at the gradients that a _backward gives. gradcheck has the others.
        backward.verify(found[: len(expected)], inputs)
        for got, reference in zip(found, expected, strict=False):
            accuracy.normwise(got, reference)


@pytest.mark.extended
@each_record(is_differentiable)
def test_gradcheck(op):
    tensors = tensors_for(op, (3, 4), float64)
    if op.name in ("supcon_loss", "multi_similarity_loss"):  # three random labels seldom have a pair
        tensors["labels"] = tensors["labels"].new_tensor([0, 0, 1])

    def function(*values):
        return call(op, dict(zip(tensors, values, strict=True)))[0]

    # A loss that is 0 everywhere, as for labels without a positive, would pass whatever its gradient.
    (result,) = call(op, tensors)
    assert all(x.any() for x in gradients(result, tensors, normal(*result.shape, dtype=result.dtype)))
    assert torch.autograd.gradcheck(function, tuple(tensors.values()), atol=1e-7, rtol=1e-5)


@each_record()
@pytest.mark.parametrize(
    "checks",
    [
        pytest.param(("test_schema", "test_autograd_registration", "test_faketensor"), id="registration"),
        # In the usual run test_compile.py traces all ops at once.
        pytest.param(("test_aot_dispatch_dynamic",), id="tracing", marks=pytest.mark.full),
    ],
)
def test_opcheck(op, checks):
    recorded = operator_calls(op)
    assert len(recorded.calls) == 1 + is_differentiable(op) + recorded.calls[0][0].name().endswith("_ahead")
    opcheck(recorded, checks)


@pytest.mark.extended
@each_record(lambda op: op.arrays)
@pytest.mark.parametrize("layout", ["transposed", pytest.param("sliced", marks=pytest.mark.full)])
def test_strided_tensors_give_the_results_that_were_promised(op, layout):
    def restrided(x):
        if x.ndim != 2:
            return x
        values = x.detach()
        view = values.T.contiguous().T if layout == "transposed" else values.repeat(1, 2)[:, x.shape[1] :]
        return view.requires_grad_(x.requires_grad)

    with Recorded() as recorded:
        results = both_passes(op, {name: restrided(x) for name, x in tensors_for(op).items()})
    for got, expected in zip(results, both_passes(op, tensors_for(op)), strict=True):
        accuracy.close(array(got), widened(array(expected)))
    opcheck(recorded, ("test_faketensor",))


@each_record(lambda op: op.arrays and op.takes_empty and op.name not in ("prelu", "gather_rows"))
def test_no_rows(op):
    tensors = tensors_for(op, (0, 24))
    inputs = {name: array(x) for name, x in tensors.items()}
    with Recorded() as recorded:
        results = both_passes(op, tensors)
    count = len(op.expected(inputs))
    op.verify([array(x) for x in results[:count]], inputs)
    found = results[count:]
    assert [g.shape for g in found] == [x.shape for x in tensors.values() if x.requires_grad]
    opcheck(recorded, ("test_faketensor",))


@pytest.mark.sim
@each_record()
def test_work_goes_to_the_tensors_device_and_torchs_stream_in_torchs_memory(op):
    """Device 0 is current throughout, and the backward pass runs on a thread of its own."""
    tensors = tensors_for(op, index=1)
    tensors.pop("center", None)  # torch copies it, and knows no simulated device
    where = {} if tensors else {"device": "cuda:1"}
    call(op, {name: x for name, x in tensors_for(op).items() if name in tensors})  # caches a plan on device 0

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
        if not x.ndim:  # on the host that is a number
            del wrong["be a CUDA tensor"]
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
