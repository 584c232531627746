"""DTensors and FSDP2 on one rank and on two, against plain torch on whole tensors."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import cupyops.torch as layer
from tests.ranks import DEVICE, on_ranks
from tests.torch_layer.rank import random

pytestmark = pytest.mark.extended


def check_activations(mesh):
    whole = [random(5, 6, seed=seed).to(DEVICE).requires_grad_() for seed in range(2)]
    expected = F.silu(F.gelu(whole[0])) * whole[1]
    expected_gradients = torch.autograd.grad(expected.square().sum(), whole)

    def function(gate, up):
        return layer.swiglu(layer.gelu(gate), up)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for run, first, second in (
        (function, Shard(0), Shard(0)),
        (function, Shard(1), Replicate()),
        (function, Replicate(), Shard(0)),
        (compiled, Shard(1), Shard(1)),
    ):
        leaves = [distribute_tensor(x, mesh, [p]) for x, p in zip(whole, (first, second), strict=True)]
        got = run(*leaves)
        assert got.placements == (first,)
        gradients = torch.autograd.grad(got.full_tensor().square().sum(), leaves)
        torch.testing.assert_close(
            [x.full_tensor() for x in (got, *gradients)], [expected, *expected_gradients]
        )

    halves = DTensor.from_local(whole[0].detach() / mesh.size(), mesh, [Partial()])
    torch.testing.assert_close(layer.gelu(halves).full_tensor(), F.gelu(whole[0].detach()))


def check_refusals(mesh):
    plain = random(4, 6, seed=0).to(DEVICE)
    x = distribute_tensor(plain, mesh, [Shard(0)])
    for work in (
        lambda: layer.softmax(x),
        lambda: layer.nt_xent_loss(x, x),
        lambda: layer.nt_xent_loss(x, x, group=dist.group.WORLD),
        lambda: layer.prelu(x, plain[0]),
        lambda: layer.enqueue(plain, x, 0),
    ):
        with pytest.raises(TypeError, match=r"must be a plain tensor: pass \.full_tensor\(\)"):
            work()
    with pytest.raises(TypeError, match=r"^swiglu: up must be a DTensor"):
        layer.swiglu(x, plain)
    with pytest.raises(ValueError, match=r"^ema_update: online\[0\] must be sharded as target\[0\] is"):
        layer.ema_update(target=x, online=plain, momentum=0.5)


def check_ema_under_fsdp(mesh):
    """The last layer's one row leaves a rank an empty shard."""
    torch.manual_seed(0)
    plain = [
        torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Linear(5, 1)).to(DEVICE).double()
        for _ in range(2)
    ]
    target, online = sharded = copy.deepcopy(plain)
    for model in sharded:
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    x = random(3, 6, seed=0).to(DEVICE)
    for source in (list(online.parameters()), online):
        with torch.no_grad():
            target(x)  # which leaves the root's parameters gathered
        layer.ema_update(target=target, online=source, momentum=0.5)
    with torch.no_grad():
        for own, other in zip(plain[0].parameters(), plain[1].parameters(), strict=True):
            own.lerp_(other, 0.75)
        torch.testing.assert_close(target(x), plain[0](x))


def check_all(rank):
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for check in (check_activations, check_refusals, check_ema_under_fsdp):
        check(mesh)
    return rank


# gloo crashes when a DTensor gathers CUDA tensors, so it serves only the simulator's.
@pytest.mark.parametrize(
    ("backend", "ranks"),
    [
        pytest.param("gloo", 1, marks=[pytest.mark.sim, pytest.mark.full]),
        pytest.param("gloo", 2, marks=pytest.mark.sim),
        pytest.param("nccl", 1, marks=pytest.mark.gpu),
        pytest.param("nccl", 2, marks=pytest.mark.gpu),
    ],
)
def test_sharded_tensors(backend, ranks, tmp_path):
    assert on_ranks(check_all, ranks, tmp_path, backend=backend) == list(range(ranks))
