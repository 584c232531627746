"""Norms and cross-entropies on hard inputs: large means, confident and masked rows, and odd labels."""

from dataclasses import replace
from functools import partial

import cupy
import numpy as np
import pytest
import torch
from numpy import inf, nan
from torch.nn import functional as F

import cupyops as ops
import cupyops.torch as layer
import cupysim
from tests import accuracy
from tests.selection import INDUCTOR, full
from tests.support import (
    FLOATS,
    INTEGERS,
    bfloat16,
    device,
    float16,
    float32,
    host,
    rounded,
    widened,
)
from tests.table import training
from tests.table.record import run_and_verify
from tests.torch_layer.tensors import array, tensor

each_width = pytest.mark.parametrize("width", [1100, full(9001), 70001])  # resident, looped and split


def with_options(op, **options):
    return replace(op, options=options, forward=replace(op.forward, options=options))


def record(name, **options):
    """The first record of a function's _backward, with other options."""
    return with_options(next(op for op in training.OPS if op.name == f"{name}_backward"), **options)


def verify_both_passes(op, inputs):
    """On arrays, and on tensors, whose backward pass resumes from what the forward pass saved."""
    arguments = {name: inputs[name] for name in op.forward.arrays}
    run_and_verify(op.forward, arguments)
    found = run_and_verify(op, inputs)
    tensors = {name: tensor(x) for name, x in arguments.items()}
    leaves = [x.requires_grad_() for x in list(tensors.values())[: len(found)]]
    value = getattr(layer, op.forward.name)(**tensors, **op.options)
    gradients = torch.autograd.grad(value, leaves, tensor(inputs["grad"]).to(value.dtype))
    op.verify([array(x) for x in gradients], inputs)


def assert_values(got, expected):
    np.testing.assert_allclose(widened(host(got)), expected, rtol=1e-6, atol=0)


def test_the_references_are_torchs_formulas():
    x, weight, bias = torch.randn(3, 6, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    labels, close = torch.tensor([0, 4, 2, 2, 1, 3]), partial(torch.testing.assert_close, rtol=1e-12, atol=0)
    close(training.layer_norm(x, weight[0], bias[0]), F.layer_norm(x, (5,), weight[0], bias[0]))
    close(training.rms_norm(x, weight[0]), F.rms_norm(x, (5,), weight[0], 1e-6))
    for reduction in ("mean", "sum", "none"):
        options = {"label_smoothing": 0.3, "ignore_index": 2, "reduction": reduction}
        close(training.cross_entropy(x, labels, **options), F.cross_entropy(x, labels, **options))
    close(training.soft_cross_entropy(x, weight), F.cross_entropy(x / 0.1, (weight / 0.04).softmax(1)))


@pytest.mark.full
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", sorted({op.name for op in training.OPS if not op.forward}))
def test_every_width(name, dtype):
    op = record(name)
    for width in (7, 1025, 17001, 65536, 256000):
        verify_both_passes(op, op.inputs((3, width), dtype))


@pytest.mark.parametrize("name", [*map(full, ("layer_norm", "rms_norm", "logsumexp")), "soft_cross_entropy"])
def test_any_leading_axes(name):
    options = {"student_temperature": 0.2, "teacher_temperature": 0.07, "reduction": "none"}
    op = record(name, **(options if name == "soft_cross_entropy" else {}))
    for shape in [(9,), (2, 3, 9)]:
        inputs = op.inputs(shape, float32)
        if op.options:
            inputs["grad"] = rounded(np.random.default_rng(0).normal(size=shape[:-1]), float32)
        run_and_verify(op, inputs, ["transposed", "dense"])
        run_and_verify(op.forward, {name: inputs[name] for name in op.forward.arrays}, ["transposed"])


# ---- Norms


@each_width
def test_layer_norm_at_a_mean_of_1e4_with_a_spread_of_1(width):
    op = record("layer_norm")
    inputs = op.inputs((3, width), float32)
    verify_both_passes(op, inputs | {"x": inputs["x"] + 1e4})


@each_width
def test_layer_norm_of_rows_with_a_trend_and_with_an_outlier(width):
    """The threads' own means differ, so the merges carry most of the variance."""
    op = record("layer_norm")
    inputs = op.inputs((3, width), float32)
    inputs["x"][0] += np.linspace(0, 300, width)
    inputs["x"][1, 0] = 3000
    inputs["grad"] += inputs["x"][0] / 100
    verify_both_passes(op, inputs)


@each_width
def test_layer_norm_of_a_collapsed_row_is_its_bias(width):
    weight, bias = np.random.default_rng(0).normal(size=(2, width)).astype(float32)
    got = ops.layer_norm(*map(device, (np.full((3, width), 1234.567), weight, bias)))
    accuracy.exact(host(got), np.tile(bias, (3, 1)))


@pytest.mark.parametrize("function", [full(ops.layer_norm), ops.rms_norm])
def test_norms_of_large_values(function):
    assert_values(function(device([-60000, 60000], float16)), [-1, 1])
    assert_values(function(device([[-3e30, 3e30], [-3e10, 3e10]])), [[nan, nan], [-1, 1]])


@pytest.mark.parametrize("given", [full(("weight", "bias")), full(("weight",)), ("bias",)], ids="-".join)
def test_float32_parameters_beside_bfloat16_rows(given):
    op = record("layer_norm")
    inputs = op.inputs((40, 72), float32)
    inputs |= {name: rounded(inputs[name], bfloat16) for name in ("grad", "x")}
    if "weight" not in given:
        inputs["weight"][:] = 1
    expected = dict(zip(op.forward.arrays, op.expected(inputs), strict=True))
    arrays = {name: cupy.asarray(inputs[name]) for name in ("x", *given)}
    assert ops.layer_norm(**arrays).dtype == bfloat16
    for name, got in zip(
        arrays, ops.layer_norm_backward(cupy.asarray(inputs["grad"]), **arrays), strict=True
    ):
        assert got.dtype == arrays[name].dtype
        accuracy.close(host(got), expected[name])


@pytest.mark.parametrize("name", ["layer_norm", full("rms_norm")])
def test_a_norm_without_parameters_has_one_gradient(name):
    function, backward = getattr(ops, name), getattr(ops, f"{name}_backward")
    op = with_options(training.norm(function, backward, getattr(training, name))[1], eps=0.1)
    verify_both_passes(op, op.inputs((5, 72), float32))
    assert type(backward(*[device(np.ones((5, 72)))] * 2)) is cupy.ndarray


def test_only_the_weight_needs_a_gradient():
    op = record("rms_norm")
    inputs = op.inputs((40, 72), float32)
    grad, x, weight = map(tensor, inputs.values())
    layer.rms_norm(x, weight.requires_grad_()).backward(grad)
    accuracy.close(array(weight.grad), op.expected(inputs)[1])


# ---- logsumexp, log_softmax and cross_entropy


@each_width
@pytest.mark.parametrize("name", ["logsumexp", "log_softmax"])
def test_masked_tied_and_huge_logits(name, width):
    op = record(name)
    inputs = op.inputs((6, width), float32)
    x = inputs["x"]
    x[0, ::2] = x[1, :-3] = x[2] = -inf
    x[3] += 1e4
    x[4, 1:] = np.finfo(float32).min
    x[5] = np.round(x[5].clip(max=1))
    verify_both_passes(op, inputs)


@pytest.mark.full
def test_log_softmax_of_long_columns():
    op = replace(record("log_softmax", axis=0), check=partial(accuracy.close, axis=0))
    for shape in [(130, 33), (9001, 34)]:
        run_and_verify(op, op.inputs(shape, float32))
        run_and_verify(op.forward, op.forward.inputs(shape, float32))


def test_logsumexp_of_infinity_and_of_nothing():
    x = np.zeros((2, 64), float32)
    x[0, 5] = x[1] = inf
    assert_values(ops.logsumexp(cupy.asarray(x)), [inf, inf])
    assert_values(ops.logsumexp(cupy.empty((2, 0), float32)), [-inf, -inf])


def test_a_confident_row_keeps_its_digits():
    """log(1 + e^-20) and sigmoid(-20) are both 2.0611536e-9, which 1 + that would lose."""
    x, label, small = device([[20, 0]]), cupy.asarray([0]), 2.0611536e-9
    accuracy.activation(host(ops.log_softmax(x)), np.array([[-small, -20]]))
    accuracy.activation(host(ops.log_softmax_backward(device([1, 0]), x)), np.array([[small, -small]]))
    value, (gradient,) = ops.value_and_grad(ops.cross_entropy)(x, label)
    accuracy.activation(host(value), np.array(small))
    accuracy.activation(host(gradient), np.array([[-small, small]]))


@each_width
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_at_a_mean_of_1e4_and_at_both_ends_of_a_row(width, smoothing):
    op = record("cross_entropy", label_smoothing=smoothing)
    inputs = op.inputs((3, width), float32)
    labels = np.array([0, width - 1, inputs["logits"][2].argmax()])
    verify_both_passes(op, inputs | {"logits": inputs["logits"] + 1e4, "labels": labels})


def test_cross_entropy_of_masked_logits():
    logits, labels = device([[0, -inf, 0], [0, -inf, 0], [-inf] * 3]), cupy.asarray([0, 1, 0])
    terms, (gradient,) = ops.value_and_grad(ops.cross_entropy)(logits, labels, reduction="none")
    assert_values(terms, [np.log(2), inf, nan])
    assert_values(gradient, [[-0.5, 0, 0.5], [0.5, -1, 0.5], [nan] * 3])
    assert_values(ops.cross_entropy(logits[:1], labels[:1], label_smoothing=0.1), inf)


@pytest.mark.parametrize(("reduction", "expected"), [("mean", nan), ("sum", 0), ("none", [0, 0])])
def test_every_label_ignored(reduction, expected):
    logits, labels = np.float32([[1, 2, 3], [nan, inf, 0]]), np.array([-100, -100])
    loss = ops.value_and_grad(ops.cross_entropy)
    value, (gradient,) = loss(cupy.asarray(logits), cupy.asarray(labels), reduction=reduction)
    assert_values(value, expected)
    assert_values(gradient, np.zeros((2, 3)))
    leaf = tensor(logits).requires_grad_()
    layer.cross_entropy(leaf, tensor(labels), reduction=reduction).sum().backward()
    assert not array(leaf.grad).any()


@pytest.mark.parametrize(
    "dtype",
    [pytest.param(t, marks=() if t == np.uint64 else pytest.mark.full) for t in INTEGERS],
    ids=str,
)
def test_a_label_out_of_range_gives_nan_in_its_own_row(dtype):
    """As unsigned integers, -1 and -100 are large labels, and not the one that is ignored."""
    labels, ignores = cupy.asarray(np.array([1, 2, -1, -100]).astype(dtype)), dtype.kind == "i"
    logits = device(np.zeros((4, 2)))
    terms, (gradient,) = ops.value_and_grad(ops.cross_entropy)(logits, labels, reduction="none")
    assert_values(terms, [np.log(2), nan, nan, 0 if ignores else nan])
    assert_values(gradient, [[0.5, -0.5], [nan] * 2, [nan] * 2, [0 if ignores else nan] * 2])
    assert_values(ops.cross_entropy_backward(12, logits, labels)[0], [2, -2] if ignores else [1.5, -1.5])


def test_the_mean_counts_many_labels():
    op = record("cross_entropy")
    verify_both_passes(op, op.inputs((20001, 8), float32))


# ---- soft_cross_entropy and dino_loss


@pytest.mark.parametrize("dtype", [float16, full(bfloat16)], ids=str)
@pytest.mark.parametrize("name", [full("soft_cross_entropy"), "dino_loss"])
def test_a_teacher_temperature_of_a_hundredth_on_16_bit_logits(name, dtype):
    """The teacher's logits over that temperature would overflow float16."""
    op = record(name, teacher_temperature=0.01)
    inputs = op.inputs((2, 20000), dtype)
    inputs["teacher"] = rounded(widened(inputs["teacher"]) + 1000, dtype)
    inputs["center"] = rounded(widened(inputs["center"]) + 1000, float32)
    inputs["grad"] = np.array(4096, float32)
    verify_both_passes(op, inputs)


@pytest.mark.parametrize(
    ("views", "teacher_views"),
    [(2, 1), (2, 2), (10, 2), full(5, 3), full(16, 16)],
)
def test_dino_with_any_number_of_views_at_a_mean_of_1e4(views, teacher_views):
    op, rng = record("dino_loss"), np.random.default_rng(1)
    inputs = op.inputs((3, 1100), float32)
    inputs["student"] = rounded(rng.uniform(-1, 1, (views, 3, 1100)) + 1e4, float32)
    inputs["teacher"] = rounded(rng.uniform(-1, 1, (teacher_views, 3, 1100)), float32)
    verify_both_passes(op, inputs)


@pytest.mark.parametrize("name", ["soft_cross_entropy", "dino_loss"])
def test_a_teacher_at_a_mean_of_1e4_that_its_center_has_not_reached(name):
    """In float32, teacher - center is off by 5e-4, which is 5% of a probability at this temperature."""
    op = record(name, teacher_temperature=0.01)
    inputs = op.inputs((3, 1100), float32)
    verify_both_passes(op, inputs | {"teacher": inputs["teacher"] + 1e4})


def test_a_student_that_agrees_with_a_confident_teacher():
    """At 20 and 50 nats from the other column, the loss is log(1 + e^-20) + 20 e^-50."""
    logits = device([2, 0])
    accuracy.activation(host(ops.soft_cross_entropy(logits, logits)), np.array(2.0611536e-9))


@pytest.mark.parametrize("mask", [-inf, np.finfo(float32).min])
def test_prototypes_that_both_networks_mask_count_for_nothing(mask):
    op = record("dino_loss")
    inputs, kept = op.inputs((3, 1100), float32), np.arange(600, 1100, 3)
    arrays = {"center": cupy.asarray(inputs["center"])}
    for name in ("student", "teacher"):
        arrays[name] = device(np.where(np.isin(np.arange(1100), kept), inputs[name], mask))
    value, (gradient,) = ops.value_and_grad(ops.dino_loss)(**arrays)
    narrow = {name: inputs[name][..., kept] for name in op.forward.arrays}
    op.forward.verify([host(value)], narrow)
    op.verify([host(gradient)[..., kept]], {"grad": np.array(1.0)} | narrow)
    assert not np.delete(host(gradient), kept, -1).any()


def test_a_row_of_minus_infinity_is_nan_and_spares_the_others():
    student, teacher = device([[-inf, -inf], [0, 0], [0, 0]]), device([[0, 0], [-inf, -inf], [0, -inf]])
    terms, (gradient,) = ops.value_and_grad(ops.soft_cross_entropy)(student, teacher, reduction="none")
    assert_values(terms, [nan, nan, np.log(2)])
    assert_values(gradient, [[nan, nan], [nan, nan], [-5, 5]])


@pytest.mark.parametrize("backend", [None, INDUCTOR])
def test_the_center_may_move_before_the_backward_pass_and_the_teacher_gets_no_gradient(backend):
    def step(student, teacher, center):
        loss = layer.dino_loss(student, teacher, center=center)
        center.lerp_(teacher.detach().mean((0, 1)), 0.5)
        return loss

    op = record("dino_loss")
    inputs = op.inputs((3, 1100), float32)
    grad, student, teacher, center = (tensor(x.copy()) for x in inputs.values())
    step = torch.compile(step, fullgraph=True, backend=backend) if backend else step
    step(student.requires_grad_(), teacher.requires_grad_(), center).backward(grad)
    op.verify([array(student.grad)], inputs)
    assert teacher.grad is None


def test_a_teacher_temperature_on_a_schedule_makes_two_graphs():
    torch.compiler.reset()
    compiled = torch.compile(layer.dino_loss, fullgraph=True, backend="aot_eager")
    for epoch in range(12):
        op = record("dino_loss", teacher_temperature=(temperature := 0.04 + epoch / 400))
        inputs = op.inputs((3, 1100), float32)
        grad, student, teacher, center = (tensor(x.copy()) for x in inputs.values())
        with torch.compiler.set_stance("default" if epoch < 2 else "fail_on_recompile"):
            loss = compiled(student.requires_grad_(), teacher, teacher_temperature=temperature, center=center)
        op.verify([array(*torch.autograd.grad(loss, student, grad))], inputs)


@pytest.mark.parametrize("temperature", [0, -1, nan, inf])
def test_a_bad_teacher_temperature_on_the_device_gives_nan(temperature):
    x, with_gradient = device(np.eye(2)), ops.value_and_grad(ops.soft_cross_entropy)
    value, (gradient,) = with_gradient(x, x, teacher_temperature=device(temperature))
    assert np.isnan(host(value)) and np.isnan(host(gradient)).all()


def test_a_collapsed_batch_has_the_loss_log_k_and_no_gradient():
    student, teacher = device(np.full((4, 3, 1024), 0.3)), device(np.full((2, 3, 1024), -0.7))
    value, (gradient,) = ops.value_and_grad(ops.dino_loss)(student, teacher)
    assert_values(value, np.log(1024))
    np.testing.assert_allclose(host(gradient), 0, atol=1e-9)


# ---- All of them


@pytest.mark.sim
@pytest.mark.parametrize("name", ["layer_norm", "log_softmax", "cross_entropy", "dino_loss"])
def test_the_worst_approximate_instructions(name):
    op = record(name)
    with cupysim.perturb_approx():
        verify_both_passes(op, op.inputs((3, 1100), float32))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: ops.layer_norm(x[0, 0, 0]), "layer_norm: x must have an axis"),
        (lambda x: ops.layer_norm(x, bias=x[0]), r"bias must have shape \(4,\) like the last axis of x"),
        (lambda x: ops.rms_norm_backward(x, x, x[0, 0, :1]), r"rms_norm_backward: weight must have shape"),
        (lambda x: ops.rms_norm(x, eps=-1), "eps must be finite and in"),
        (lambda x: ops.logsumexp(x, 3), "axis must name one of 3 axes"),
        (lambda x: ops.cross_entropy(x, cupy.zeros(2, int)), r"logits must have shape \(rows, classes\)"),
        (lambda x: ops.cross_entropy(x[0], cupy.zeros((3, 1), int)), r"labels must have shape \(3,\)"),
        (lambda x: ops.cross_entropy(x[0], cupy.zeros(3, int), label_smoothing=1.5), r"in \[0, 1\]"),
        (lambda x: ops.cross_entropy(x[0], cupy.zeros(3, int), ignore_index=2**63), "ignore_index must"),
        (lambda x: ops.soft_cross_entropy(x, x, center=x[0]), r"center must have shape \(4,\)"),
        (lambda x: ops.soft_cross_entropy(x[..., :0], x[..., :0]), "student must have logits along"),
        (lambda x: ops.soft_cross_entropy(x, x, teacher_temperature=0), "must be positive and finite"),
        (lambda x: ops.dino_loss(x[0], x), r"student must have shape \(views, batch, prototypes\)"),
        (lambda x: ops.dino_loss(x[:1], x[:1]), "student must have at least 2 views"),
        (lambda x: ops.dino_loss(x, x[:0]), "teacher must have 1 to 16 views"),
        (lambda x: ops.dino_loss(x, cupy.empty((3, 3, 4))), "no more than student's 2"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(ValueError, match=words):
        call(device(np.ones((2, 3, 4))))
