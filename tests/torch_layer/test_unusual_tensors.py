"""Tensors that are no plain CUDA tensors: each is served, or refused by name."""

from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode

import cupyops.torch as layer
from cupyops.torch import nn
from tests.table import pair_formulas
from tests.torch_layer.tensors import Recorded, call, each_record, normal, on_device, tensors_for


def on_host(value):
    return on_device(torch.tensor(value), None)


@each_record(lambda op: len(op.arrays) > 1)
def test_a_meta_tensor_among_real_ones_is_refused(op):
    tensors = tensors_for(op)
    for name in list(tensors)[1:]:
        with pytest.raises(TypeError, match=rf"^{op.name}: {name}\S* must have memory.* meta device"):
            call(op, tensors | {name: tensors[name].to("meta")})


def test_an_exported_graph_refuses_a_meta_tensor_too():
    class Norm(torch.nn.Module):
        def forward(self, x, weight):
            return layer.layer_norm(x, weight)

    x, weight = normal(4, 8), normal(8)
    graph = torch.export.export(Norm(), (x, weight)).module()
    with pytest.raises(TypeError, match="layer_norm: weight must have memory"):
        graph(x, weight.to("meta"))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
@each_record(lambda op: op.arrays)
def test_a_nested_tensor_is_refused(op, layout):
    tensors = tensors_for(op, grad=False)
    nested = torch.nested.nested_tensor([normal(2, 4), normal(3, 4)], layout=layout)
    for name in tensors:
        with pytest.raises(TypeError, match=rf"^{op.name}: {name}\S* must be a strided .* got a nested"):
            call(op, tensors | {name: nested})


@pytest.mark.parametrize("route", [nullcontext, Recorded])
@each_record(lambda op: op.arrays)
def test_float8_is_told_the_types_that_serve(op, route):
    tensors = tensors_for(op, grad=False)
    for name, x in tensors.items():
        with (
            route(),
            pytest.raises(TypeError, match=r"of .*(float32|integer|bool,).* torch.float8") as caught,
        ):
            call(op, tensors | {name: x.to(torch.float8_e4m3fn)})
        assert "numeric type" not in str(caught.value)


def test_a_temperature_on_the_host_serves_and_can_be_learnt():
    temperature, views = on_host(0.1).requires_grad_(), [normal(6, 8, seed=seed) for seed in range(2)]
    exact = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    expected = pair_formulas.nt_xent(*(x.cpu().double() for x in views), temperature=exact)
    loss = nn.NTXentLoss(temperature=temperature)(*views)
    torch.autograd.backward([loss, expected])
    assert [loss.item(), temperature.grad.item()] == pytest.approx([expected.item(), exact.grad.item()], 1e-5)


SCALARS = {
    "logit_scale": lambda z, x: layer.clip_loss(z, z, x),
    "logit_bias": lambda z, x: layer.siglip_loss(z, z, 2.0, x),
    "teacher_temperature": lambda z, x: layer.soft_cross_entropy(z, z, teacher_temperature=x),
    "temperature": lambda z, x: layer.sinkhorn_center(z, temperature=x),
    "min_score": lambda z, x: layer.topk_similarity(z, z, 3, min_score=x)[0],
}


@pytest.mark.parametrize("name", SCALARS)
def test_a_host_tensor_without_axes_is_a_number(name):
    z = normal(6, 8)
    torch.testing.assert_close(SCALARS[name](z, on_host(0.25)), SCALARS[name](z, 0.25))


@pytest.mark.parametrize("name", SCALARS)
def test_a_traced_operator_gets_that_number_on_the_device(name):
    """Fake tensors have the devices that the simulator's lack."""
    with FakeTensorMode(), Recorded() as recorded:
        SCALARS[name](torch.empty(6, 8, device="cuda"), torch.empty(()))
    ((_, arguments),) = recorded.calls
    assert {x.device.type for x in arguments if isinstance(x, torch.Tensor)} == {"cuda"}
