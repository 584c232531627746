"""Under a memory budget torch.compile runs operators again in the backward pass, after a state has moved."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch._functorch.config as partitioner
import torch.distributed as dist

import cupyops.torch as layer
from cupyops.torch import nn
from cupyops.torch._interop import roll_call
from tests.selection import INDUCTOR
from tests.torch_layer.tensors import DEVICE, normal

each_backend = pytest.mark.parametrize("backend", ["aot_eager_decomp_partition", INDUCTOR])


class Queued(torch.nn.Module):
    """It overwrites every argument of `info_nce_loss` that a caller may."""

    def __init__(self, reduction):
        super().__init__()
        self.reduction = reduction
        self.register_buffer("queue", normal(16, 12, seed=2))
        self.register_buffer("guides", normal(16, 12, seed=3))
        self.register_buffer("ids", torch.arange(8, 24))

    def forward(self, key, query):
        ids = torch.arange(8, device=key.device)
        queued = {"negatives": self.queue, "negative_ids": self.ids, "guide_negatives": self.guides}
        guided = {"guide_query": key, "guide_key": key, "max_negative_gap": -0.7}
        loss = layer.info_nce_loss(query, key, key_ids=ids, reduction=self.reduction, **queued, **guided)
        self.queue.neg_(), self.guides.neg_(), self.ids.sub_(8)
        return loss.sum()


class Swapped(nn.NTXentLoss):
    def forward(self, key, query):
        return super().forward(query, key)


MODULES = {
    "centre": (lambda: nn.DINOLoss(12, teacher_temp=1.0, center_momentum=0.5), (2, 8, 12)),
    "bank": (lambda: Swapped(memory_bank_size=(16, 12)), (8, 12)),
    "queue": (lambda: Queued("mean"), (8, 12)),
    "queue of each row": (lambda: Queued("none"), (8, 12)),
}


def gradient(module, shape, backend=None):
    """A layer comes first, so that there are activations to save memory on."""

    def step(other, x, weight):
        return module(other, (x @ weight).tanh() @ weight.T)

    torch.compiler.reset()
    x, weight = normal(*shape, grad=True), normal(12, 64, seed=4) / 4
    function = torch.compile(step, fullgraph=True, backend=backend) if backend else step
    return torch.autograd.grad(function(normal(*shape, seed=1), x, weight), x)[0]


@each_backend
@pytest.mark.parametrize("name", MODULES)
def test_a_memory_budget_changes_no_gradient(name, backend):
    make, shape = MODULES[name]
    module = make().to(DEVICE)
    expected = gradient(copy.deepcopy(module), shape)
    with partitioner.patch(activation_memory_budget=0.01, enable_autograd_cache=False):
        torch.testing.assert_close(gradient(module, shape, backend), expected)


@pytest.mark.parametrize("name", ["centre", "bank"])
def test_a_module_that_writes_its_state_refuses_a_budget_of_zero(name):
    make, shape = MODULES[name]
    with (
        partitioner.patch(activation_memory_budget=0),
        pytest.raises(Exception, match="activation_memory_budget must be above 0"),
    ):
        gradient(make().to(DEVICE), shape, "aot_eager_decomp_partition")


@pytest.mark.parametrize("loss", [layer.nt_xent_loss, layer.vicreg_loss])
def test_the_backward_pass_repeats_no_roll_call(loss, monkeypatch):
    """Each rank chooses what to repeat, so the others might not answer."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with (
            partitioner.patch(activation_memory_budget=0.01, enable_autograd_cache=False),
            mock.patch.object(roll_call, "_exchange", wraps=roll_call._exchange) as exchange,
        ):
            got = gradient(partial(loss, group=dist.group.WORLD), (8, 12), "aot_eager_decomp_partition")
    finally:
        dist.destroy_process_group()
    assert exchange.call_count == 1
    torch.testing.assert_close(got, gradient(loss, (8, 12)))
