"""What a training loop needs of the gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import cupyops.torch as layer
import cupysim
from tests import accuracy
from tests.table import pair_formulas, rows
from tests.torch_layer.tensors import (
    DEVICE,
    Recorded,
    array,
    call,
    each_record,
    is_differentiable,
    normal,
    on_device,
    opcheck,
    tensors_for,
)

SIGNS = torch.tensor([1, -1, 1, 1, -1, -1], device=DEVICE)
PICKS = torch.tensor([4, 0, 4, 2], device=DEVICE)
torchs_own_warning = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")

# Each takes a namespace and three (6, 8) tensors. Where one function serves, the two are spelled alike.
LIKE_TORCH = {
    **{
        name: lambda ops, a, b, c, name=name: getattr(ops, name)(a)
        for name in ("relu", "leaky_relu", "elu", "selu", "sigmoid", "silu", "softplus", "gelu")
    },
    "tanh gelu": lambda ops, a, b, c: ops.gelu(a, approximate="tanh"),
    "prelu along axis 1": lambda ops, a, b, c: ops.prelu(a.view(2, 4, 3, 2), b[0, :4]),
    "prelu with one slope": lambda ops, a, b, c: ops.prelu(a[0], b[0, :1]),
    "prelu of a scalar": lambda ops, a, b, c: ops.prelu(-a[0, 0].abs(), b[0, :1]),
    "softmax": lambda ops, a, b, c: ops.softmax(a, dim=0),
    "normalize": lambda ops, a, b, c: ops.normalize(a, dim=1),
    "cosine_similarity": lambda ops, a, b, c: ops.cosine_similarity(a[:, None], b, dim=-1),
    "cosine_embedding_loss": lambda ops, a, b, c: ops.cosine_embedding_loss(a, b, SIGNS, margin=-0.1),
    "triplet_margin_loss": lambda ops, a, b, c: ops.triplet_margin_loss(a, b, c, eps=0.0, swap=True),
    "swiglu": lambda ops, a, b, c: F.silu(a) * b if ops is F else ops.swiglu(a, b),
    "geglu": lambda ops, a, b, c: F.gelu(a[:, :4]) * a[:, 4:] if ops is F else ops.geglu(*a.chunk(2, 1)),
    "gather_rows": lambda ops, a, b, c: F.embedding(PICKS, a) if ops is F else ops.gather_rows(a, PICKS),
}


@pytest.mark.parametrize("name", LIKE_TORCH)
def test_results_match_torch_nn_functional(name):
    outcomes = []
    for ops in (layer, F):
        inputs = [normal(6, 8, dtype=torch.float64, seed=seed, grad=True) for seed in range(3)]
        result = LIKE_TORCH[name](ops, *inputs)
        result.backward(normal(*result.shape, dtype=torch.float64, seed=3))
        outcomes.append([result, *(x.grad for x in inputs)])
    torch.testing.assert_close(*outcomes, rtol=1e-10, atol=1e-12)


def test_the_gradient_of_a_sum_arrives_with_stride_0():
    x = torch.tensor([-1.0, 0.0, 1.0], device=DEVICE, requires_grad=True)
    layer.silu(x).sum().backward()
    assert x.grad.tolist() == pytest.approx([0.07232949, 0.5, 0.92767051], rel=1e-6)


def test_a_learnt_temperature_has_the_gradient_that_lightly_gives():
    a = torch.tensor([[1, 2, 0], [0, 1, 3], [2, -1, 1], [-1, 0, 2]], dtype=torch.float64, device=DEVICE)
    b = a.new_tensor([[1, 1, 0], [1, 1, 2], [2, 0, -1], [0, -1, 2]])
    temperature = torch.nn.Parameter(a.new_tensor([0.5]))
    loss = layer.nt_xent_loss(a, b, temperature=temperature)
    loss.backward()
    assert [loss.item(), temperature.grad.item()] == pytest.approx([1.19622111, 0.96712984], abs=1e-8)


@pytest.mark.parametrize(
    ("loss", "parameters"),
    [
        (layer.info_nce_loss, {"temperature": 0.3}),
        (layer.siglip_loss, {"logit_scale": 3.0, "logit_bias": -1.0}),
        (lambda a, b, **t: layer.supcon_loss(a + b, PICKS, **t), {"temperature": 0.3}),
    ],
    ids=["info_nce_loss", "siglip_loss", "supcon_loss"],
)
def test_gradcheck_of_parameters(loss, parameters):
    a, b = (normal(4, 4, dtype=torch.float64, seed=seed) for seed in range(2))
    for name, value in parameters.items():
        learnt = a.new_tensor(value).requires_grad_()
        assert torch.autograd.gradcheck(lambda x, name=name: loss(a, b, **parameters | {name: x}), learnt)


def test_a_target_gets_no_gradient():
    x, target = normal(6, 8), normal(6, 8, seed=1, grad=True)
    assert not layer.byol_loss(x, target).requires_grad
    assert not layer.cosine_embedding_loss(x, x, target[:, 0]).requires_grad


@pytest.mark.sim
@each_record(lambda op: sum(x.requires_grad for x in tensors_for(op).values()) > 1)
def test_only_the_gradients_that_are_needed_are_made(op):
    def backward(frozen):
        tensors = tensors_for(op)
        for name in frozen:
            tensors[name].requires_grad_(False)
        with cupysim.trace() as trace:
            (result,) = call(op, tensors)
            result.backward(normal(*result.shape))
        written = sum(launch.bytes_written for launch in trace.launches)
        return {name: x.grad for name, x in tensors.items() if x.grad is not None}, written

    every, written_for_all = backward(())
    for name in every:
        alone, written = backward(every.keys() - {name})
        assert list(alone) == [name]
        accuracy.close(array(alone[name]), array(every[name]))
        assert written < written_for_all


@pytest.mark.sim
def test_a_loss_of_each_row_saves_little_and_scores_once():
    z1, z2 = normal(200, 16, grad=True), normal(200, 16, seed=1, grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        with cupysim.trace(execute=False) as forward:
            loss = layer.nt_xent_loss(z1, z2, precision="high", reduction="none")
        with cupysim.trace(execute=False) as backward:
            loss.sum().backward()
    assert [x.shape for x in saved if x is not z1 and x is not z2] == [(400, 9)]
    scorings = [sum("LossForward" in launch.name for launch in each.launches) for each in (forward, backward)]
    assert scorings[0] > 0 == scorings[1]


@pytest.mark.parametrize(
    ("loss", "formula", "bounds"),
    [
        (layer.byol_loss, rows.byol, accuracy.ROUNDED_ONCE),
        (layer.nt_xent_loss, pair_formulas.nt_xent, accuracy.PAIRS),
    ],
    ids=["byol_loss", "nt_xent_loss"],
)
def test_a_grad_scalers_factor_is_applied_before_rounding(loss, formula, bounds):
    """Unscaled, these gradients would be float16's last subnormals."""
    x, y = (normal(64, 32, seed=seed).mul(3000).half() for seed in range(2))
    scaler = torch.amp.GradScaler(DEVICE)
    scaler.scale(loss(x.requires_grad_(), y)).backward()
    exact = x.detach().cpu().double().requires_grad_()
    (65536 * formula(exact, y.cpu().double())).backward()
    accuracy.close(array(x.grad), array(exact.grad), bounds)


def test_a_grad_scaler_sees_an_overflow_and_skips_the_step():
    weight = normal(8, 8, grad=True)
    before, optimizer = weight.detach().clone(), torch.optim.SGD([weight], lr=0.1)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**40)
    with torch.autocast(DEVICE, torch.float16):
        loss = layer.nt_xent_loss(normal(6, 8, seed=1) @ weight, normal(6, 8, seed=2) @ weight)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (loss.dtype, scaler.get_scale()) == (torch.float32, 2.0**39)
    assert torch.equal(weight, before)


def test_mixed_types_promote_and_each_gradient_has_its_inputs_type():
    x, alpha = normal(6, 8, dtype=torch.bfloat16, grad=True), normal(8, seed=1, grad=True)
    temperature = on_device(torch.tensor(0.5, dtype=torch.float64)).requires_grad_()
    with Recorded() as recorded:
        activated = layer.prelu(x, alpha)
        layer.info_nce_loss(x, activated, temperature=temperature).backward()
    assert activated.dtype == torch.float32
    opcheck(recorded, ("test_faketensor",))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(reentrant):
    def loss(a, b):
        return layer.nt_xent_loss(layer.gelu(a), b) + layer.barlow_twins_loss(a, layer.swiglu(a, b))

    plain, recomputed = ([normal(6, 8, seed=seed, grad=True) for seed in range(2)] for _ in range(2))
    loss(*plain).backward()
    checkpoint(loss, *recomputed, use_reentrant=reentrant).backward()
    torch.testing.assert_close([x.grad for x in recomputed], [x.grad for x in plain], rtol=0, atol=0)


@pytest.mark.parametrize("loss", [layer.nt_xent_loss, layer.barlow_twins_loss])
def test_a_retained_graph_gives_the_same_gradient_again(loss):
    a = normal(6, 8, grad=True)
    value = loss(a, normal(6, 8, seed=1))
    assert torch.equal(*(torch.autograd.grad(value, a, retain_graph=True)[0] for _ in range(2)))


@pytest.mark.parametrize(
    "function", [layer.nt_xent_softmax, lambda z: layer.cross_correlation(z.detach(), z)]
)
def test_a_function_without_a_gradient_refuses_to_lose_one(function):
    z = normal(6, 6, grad=True)
    with pytest.raises(TypeError, match="must not require grad"):
        function(z)
    with torch.no_grad():
        assert torch.equal(function(z), function(z.detach()))


@torchs_own_warning
@each_record(is_differentiable)
def test_forward_mode_is_refused_and_never_taken_for_zero(op):
    tensors = tensors_for(op)
    for name in [name for name, x in tensors.items() if x.requires_grad]:
        x = tensors[name].detach()
        with (
            forward_ad.dual_level(),
            pytest.raises(NotImplementedError, match=f"{name} must have no tangent"),
        ):
            call(op, tensors | {name: forward_ad.make_dual(x, torch.ones_like(x))})


@torchs_own_warning
def test_jvp_with_respect_to_a_temperature_is_refused():
    z, temperature = normal(4, 8), torch.tensor(0.5, device=DEVICE)
    with pytest.raises(NotImplementedError, match="temperature must have no tangent"):
        torch.func.jvp(lambda t: layer.nt_xent_loss(z, z, temperature=t), (temperature,), (temperature,))


def tangent(function, x):
    return torch.func.jvp(function, (x,), (torch.ones_like(x),))[1]


NESTED = {
    "twice": lambda x: tangent(lambda x: tangent(layer.silu, x), x),
    "only the outer": lambda x: tangent(lambda x: tangent(lambda y: y * layer.silu(x), x.detach()), x),
    "a sum of the outer": lambda x: tangent(lambda x: tangent(lambda y: y * layer.silu(x + 1), x), x),
    "around vmap": lambda x: tangent(torch.vmap(layer.silu), x),
}


@torchs_own_warning
@pytest.mark.parametrize("name", NESTED)
def test_a_tangent_of_an_outer_transform_is_refused(name):
    with pytest.raises(NotImplementedError, match="silu: x must have no tangent"):
        NESTED[name](normal(4, 8))


@torchs_own_warning
@pytest.mark.parametrize("name", ["only the outer", "around vmap"])
def test_and_so_it_is_under_compile(name):
    torch.compiler.reset()
    with pytest.raises(Exception, match="x must have no tangent"):
        torch.compile(NESTED[name], fullgraph=True, backend="aot_eager")(normal(4, 8))


@torchs_own_warning
def test_a_constant_may_pass_under_two_transforms():
    x, constant = normal(4, 8), normal(4, 8, seed=1)
    got = tangent(lambda x: tangent(lambda y: y * y * layer.silu(constant + 1), x), x)
    torch.testing.assert_close(got, 2 * F.silu(constant + 1))


def test_info_nce_is_a_linear_layer_and_cross_entropy():
    hidden, weight = normal(4, 8, grad=True), normal(5, 8, seed=1, grad=True)
    fused = layer.info_nce_loss(hidden, weight, targets=PICKS, temperature=1, normalize=False)
    plain = F.cross_entropy(F.linear(hidden, weight), PICKS)
    torch.testing.assert_close(*([x, *torch.autograd.grad(x, (hidden, weight))] for x in (fused, plain)))
