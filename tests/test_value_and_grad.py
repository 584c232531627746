"""value_and_grad, for every loss in the table."""

import inspect

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests.support import device, float32, host, traffic
from tests.table import each_op
from tests.table.wrt import WRT

SHAPE = (24, 72)
each_loss_gradient = each_op(lambda op: op.forward and op.forward.function in WRT)


def prepared(op):
    inputs = op.inputs(SHAPE, float32)
    arrays = {name: cupy.asarray(x) for name, x in inputs.items()}
    return inputs, arrays.pop("grad"), arrays


@each_loss_gradient
def test_gives_the_value_and_the_scaled_gradients(op):
    inputs, grad, arrays = prepared(op)
    value, gradients = ops.value_and_grad(op.forward.function, grad=grad)(**arrays, **op.options)
    assert type(gradients) is tuple
    op.verify([host(gradient) for gradient in gradients], inputs)
    op.forward.verify([host(value)], {name: inputs[name] for name in arrays})


@pytest.mark.sim
@each_loss_gradient
def test_shares_the_forward_work(op):
    _, grad, arrays = prepared(op)
    with cupysim.trace() as together:
        ops.value_and_grad(op.forward.function, grad=grad)(**arrays, **op.options)
    with cupysim.trace() as apart:
        op.forward(arrays)
        op({"grad": grad, **arrays})
    assert traffic(together) < traffic(apart)


def test_the_losses_are_these_and_no_others():
    for function in {getattr(ops, name) for name in ops.__all__} - WRT.keys():
        with pytest.raises(TypeError, match="loss must be one of"):
            ops.value_and_grad(function)


@pytest.mark.parametrize("loss", WRT, ids=lambda loss: loss.__name__)
def test_wrt_takes_these_names_and_no_others(loss):
    default, on_request = WRT[loss]
    ops.value_and_grad(loss, default + on_request)
    for name in inspect.signature(loss).parameters.keys() - {*default, *on_request}:
        with pytest.raises(ValueError, match="wrt must be one of"):
            ops.value_and_grad(loss, name)


@each_loss_gradient
def test_each_name_gives_its_own_gradient(op):
    inputs, grad, arrays = prepared(op)
    default, _ = WRT[op.forward.function]
    for name, expected in zip(default, op.expected(inputs), strict=True):
        _, (got,) = ops.value_and_grad(op.forward.function, name, grad=grad)(**arrays, **op.options)
        op.check(host(got), expected)


def triplets():
    return [device(x) for x in np.random.default_rng(0).normal(size=(3, *SHAPE))]


def test_wrt_chooses_and_orders_the_gradients():
    x = triplets()
    anchor, _, negative = map(host, ops.triplet_margin_loss_backward(1, *x))
    for wrt, expected in (("negative", [negative]), (["negative", "anchor"], [negative, anchor]), ((), [])):
        _, gradients = ops.value_and_grad(ops.triplet_margin_loss, wrt)(*x)
        np.testing.assert_allclose([host(gradient) for gradient in gradients], expected, atol=1e-8)


@pytest.mark.sim
def test_only_what_is_asked_for_is_written():
    x = triplets()
    with cupysim.trace() as trace:
        ops.value_and_grad(ops.triplet_margin_loss, "positive")(*x, reduction="none")
    (launch,) = trace.launches
    assert launch.bytes_written == x[0].nbytes + 4 * len(x[0])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ops.value_and_grad(ops.relu), TypeError, "loss must be one of .*byol_loss.*got relu"),
        (lambda: ops.value_and_grad(ops.byol_loss, "target"), ValueError, "wrt must be one of 'prediction'"),
        (lambda: ops.value_and_grad(ops.byol_loss, 0), ValueError, "wrt must be one of"),
        (lambda: ops.value_and_grad(ops.byol_loss, ["prediction"] * 2), ValueError, "each argument once"),
        (lambda: ops.value_and_grad(ops.byol_loss)(), TypeError, "byol_loss: missing .*'prediction'"),
    ],
)
def test_mistakes_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
