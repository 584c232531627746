"""adamw_update on whole models, against torch's AdamW in float64."""

import itertools
import math
import warnings

import cupy
import numpy as np
import pytest
import torch

import cupyops as ops
import cupysim
from tests import accuracy
from tests.support import (
    FLOATS,
    LAYOUTS,
    bfloat16,
    device,
    float16,
    float32,
    float64,
    host,
    laid_out,
    rounded,
    widened,
)

pytestmark = pytest.mark.filterwarnings("ignore:adamw_update. 16-bit")

NAMES = ("params", "grads", "exp_avg", "exp_avg_sq")
WRITTEN = ("params", "exp_avg", "exp_avg_sq")
SINGLE, MIXED = (float32,) * 4, (float32, bfloat16, float32, float32)
# Every term moves the result by far more than a rounding.
OPTIONS = {"lr": 0.05, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.5}


def model(shapes, types=SINGLE, layouts=("dense",) * 4):
    """Nothing cancels in its step, so each element has a bound in ulps."""
    rng = np.random.default_rng(0)
    return {
        name: [laid_out(rounded(rng.uniform(1, 2, shape), dtype), layout) for shape in shapes]
        for name, dtype, layout in zip(NAMES, types, layouts, strict=True)
    }


def tensors(arrays):
    return [torch.tensor(widened(host(x))) for x in arrays]


def torch_step(optimizer, grads, max_grad_norm):
    params = optimizer.param_groups[0]["params"]
    for p, grad in zip(params, grads, strict=True):
        p.grad = grad
    if max_grad_norm:
        # clip_grad_norm_'s own sum is a dozen ulps off, which is more than float64's bound here.
        norm = math.sqrt(math.fsum(torch.cat([grad.ravel() for grad in grads]).square().tolist()))
        torch.nn.utils.clip_grads_with_norm_(params, max_grad_norm, torch.tensor(norm, dtype=torch.float64))
    optimizer.step()
    return {"params": params} | {name: [optimizer.state[p][name] for p in params] for name in WRITTEN[1:]}


def verify(lists, max_grad_norm=None, step=3, **options):
    params, grads, *moments = (tensors(lists[name]) for name in NAMES)
    optimizer = torch.optim.AdamW(params, **OPTIONS | options)
    for p, m, v in zip(params, *moments, strict=True):
        optimizer.state[p] = {"step": torch.tensor(step - 1.0), "exp_avg": m, "exp_avg_sq": v}
    expected = torch_step(optimizer, grads, max_grad_norm)
    assert ops.adamw_update(**lists, step=step, max_grad_norm=max_grad_norm, **OPTIONS | options) is None
    for name in WRITTEN:
        for got, exact in zip(lists[name], expected[name], strict=True):
            accuracy.ulps(2, 4)(host(got), exact.numpy())


def bits(lists):
    return [host(x).tobytes() for arrays in lists.values() for x in arrays]


@pytest.mark.parametrize(("dtype", "bound"), [(float32, 1.5e-6), (float64, 6e-15)], ids=str)
@pytest.mark.parametrize("max_grad_norm", [None, 5.0])
def test_follows_torch_over_100_steps(dtype, bound, max_grad_norm):
    """With the default options and a schedule. The gradients' norm is on either side of the limit."""
    rng, shapes = np.random.default_rng(0), [(7, 9), (130,), ()]
    lists = {"params": [device(rng.normal(size=shape), dtype) for shape in shapes]}
    lists |= {name: [cupy.zeros(shape, dtype) for shape in shapes] for name in WRITTEN[1:]}
    optimizer = torch.optim.AdamW(tensors(lists["params"]))
    for step in range(1, 101):
        lr = optimizer.param_groups[0]["lr"] = 0.01 * min(step / 10, 1)
        size = 10 ** rng.uniform(-2, 1)
        grads = [device(size * rng.normal(0.3, 1, shape), dtype) for shape in shapes]
        expected = torch_step(optimizer, tensors(grads), max_grad_norm)
        ops.adamw_update(**lists, grads=grads, step=step, lr=lr, max_grad_norm=max_grad_norm)
    for name in WRITTEN:
        got, exact = (
            np.concatenate([np.ravel(x) for x in xs]) for xs in (tensors(lists[name]), expected[name])
        )
        assert np.abs(got - exact).max() <= bound * np.abs(exact).max()


def type_cases():
    usual = [SINGLE, MIXED, (bfloat16,) * 4]
    others = [(float16,) * 4, (float64,) * 4, (float32, float16, bfloat16, float32), (bfloat16, *SINGLE[1:])]
    others += [FLOATS[i:] + FLOATS[:i] for i in range(4)]
    return usual + [pytest.param(types, marks=pytest.mark.full) for types in others]


@pytest.mark.parametrize("types", type_cases(), ids=lambda types: "-".join(map(str, types)))
@pytest.mark.parametrize("max_grad_norm", [None, 150.0])
def test_sizes_around_packs_and_blocks(types, max_grad_norm):
    shapes = [(), (0,), (1,), (3, 0), (7,), (2047,), (32, 64), (4097,), (8192,), (3, 5, 1100)]
    verify(model(shapes, types), max_grad_norm)


@pytest.mark.parametrize("count", [100, 101, 252, 253, 1100])
def test_more_arrays_than_one_launch_holds(count):
    verify(model([(1 + i % 5,) for i in range(count)]), max_grad_norm=20.0)


def test_types_and_layouts_may_differ_and_grads_stay_as_they_are():
    layouts = [*itertools.product(["dense", "transposed"], repeat=4), *zip(*[LAYOUTS] * 4, strict=True)]
    layouts += [tuple(name if k == i else "dense" for k in range(4)) for name in LAYOUTS for i in range(4)]
    parts = [model([(9, 11)], *case) for case in zip(itertools.cycle([SINGLE, MIXED]), layouts)]
    lists = {name: [part[name][0] for part in parts] for name in NAMES}
    before = bits({"grads": lists["grads"]})
    verify(lists, max_grad_norm=50.0)
    assert bits({"grads": lists["grads"]}) == before


@pytest.mark.parametrize(
    "starts", [(1, 1, 1, 1), (3, 0, 0, 0), (0, 2, 0, 0), (0, 0, 1, 0), (0, 0, 0, 3)], ids=str
)
def test_neighbours_in_flat_buffers(starts):
    flat, cuts = model([(30000,)]), list(itertools.pairwise([0, 8, 13, 4101, 27001]))
    before = {name: host(flat[name][0]) for name in NAMES}
    verify(
        {
            name: [flat[name][0][i + a : i + b] for a, b in cuts]
            for name, i in zip(NAMES, starts, strict=True)
        },
        99.0,
    )
    for name, start in zip(NAMES, starts, strict=True):
        outside = np.r_[:start, start + 27001 : 30000]
        np.testing.assert_array_equal(host(flat[name][0])[outside], before[name][outside])


@pytest.mark.parametrize("name", WRITTEN)
def test_grads_that_overlap_are_read_first(name):
    lists = model([(5000,)] * 2)
    for grads in (lists[name], lists[name][::-1], [x[::-1] for x in lists[name]], [lists["grads"][0]] * 2):
        verify(lists | {"grads": grads}, max_grad_norm=100.0)


@pytest.mark.parametrize(
    "options",
    [{"betas": (0.0, 0.0)}, {"lr": 0.0}, {"eps": 0.0, "weight_decay": 0.0}, {"step": 1}, {"step": 10**7}],
    ids=str,
)
def test_options_at_their_ends(options):
    verify(model([(50,)]), **options)


def test_a_norm_below_the_limit_changes_no_bit():
    first, second = model([(50,), (9000,)]), model([(50,), (9000,)])
    ops.adamw_update(**first, step=1, lr=0.1)
    ops.adamw_update(**second, step=1, lr=0.1, max_grad_norm=1000)
    assert bits(first) == bits(second)


@pytest.mark.parametrize("size", [1e-7, 1e30])
def test_clipping_a_norm_near_its_epsilon_or_whose_square_overflows(size):
    lists = model([(50,), (9000,)]) | {"exp_avg": [cupy.zeros(n, float32) for n in (50, 9000)]}
    verify(lists | {"grads": [device(size * host(x)) for x in lists["grads"]]}, max_grad_norm=min(size, 1))


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize(("name", "value"), [("grads", np.nan), ("grads", np.inf), ("params", -np.inf)])
def test_values_that_are_not_finite_spread_as_in_torch(name, value, max_grad_norm):
    lists = model([(3,), (9,)])
    verify(lists | {name: [device([1, value, 1]), lists[name][1]]}, max_grad_norm)


@pytest.mark.parametrize(("size", "eps"), [(3e-18, 1e-20), (5e-20, 1e-30), (0, 1e-40), (1e20, 1e-8)])
def test_squares_at_both_ends_of_float32(size, eps):
    """v is subnormal, or g² overflows where v does not. torch's own float32 is the reference."""
    lists = {name: cupy.zeros(1, float32) for name in NAMES} | {
        "params": device([1]),
        "grads": device([size]),
    }
    optimizer = torch.optim.AdamW([torch.ones(1)], lr=0.1, eps=eps)
    for step in (1, 2, 3):
        expected = torch_step(optimizer, [torch.full((1,), float(size))], None)
        ops.adamw_update(**lists, step=step, lr=0.1, eps=eps)
    for name in WRITTEN:
        np.testing.assert_allclose(host(lists[name]), expected[name][0], rtol=1e-6)


def test_a_small_decay_is_not_rounded_to_the_spacing_of_one():
    rng = np.random.default_rng(0)
    start = rounded(rng.uniform(1, 2, 9000), float32)
    lists = {name: cupy.zeros(9000, float32) for name in NAMES} | {"params": device(start)}
    ops.adamw_update(**lists, step=1, lr=1e-5, weight_decay=0.009)
    accuracy.ulps(1e-6)(host(lists["params"]), widened(start) * (1 - 9e-8))


@pytest.mark.sim
def test_block_order_changes_no_bit():
    seen = set()
    for order in ("forward", "reverse"):
        lists = model([(30000,), (5,), (20000,)])
        with cupysim.block_order(order):
            ops.adamw_update(**lists, step=1, lr=0.1, max_grad_norm=1)
        seen.add(tuple(bits(lists)))
    assert len(seen) == 1


def test_any_iterables_and_only_empty_arrays():
    first, second = model([(5,), (3,)]), model([(5,), (3,)])
    ops.adamw_update(**first, step=2, lr=0.5)
    ops.adamw_update(**{name: iter(x) for name, x in second.items()}, step=np.int64(2), lr=np.float32(0.5))
    assert bits(first) == bits(second)
    assert ops.adamw_update(**model([(0,)]), step=1, lr=0.1, max_grad_norm=1) is None


def test_16_bit_state_warns_once_and_at_the_callers_line():
    with pytest.warns(RuntimeWarning, match="16-bit params or exp_avg_sq stall") as caught:
        ops.adamw_update(**model([(4,), (4,)], (bfloat16,) * 4), step=1, lr=0.1)
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        ops.adamw_update(**model([(4,)], MIXED), step=1, lr=0.1)


@pytest.mark.parametrize("name", NAMES)
def test_only_params_and_exp_avg_sq_warn_of_16_bits(name):
    lists = model([(4,)], [bfloat16 if each == name else float32 for each in NAMES])
    with warnings.catch_warnings(record=True, action="always") as caught:
        ops.adamw_update(**lists, step=1, lr=0.1)
    assert len(caught) == (name in ("params", "exp_avg_sq"))


def last(name, change):
    """Changes the last array of one list."""
    return lambda lists: {name: [*lists[name][:-1], change(lists)]}


BAD_CALLS = [
    (ValueError, r"step must be in \[1,", lambda lists: {"step": 0}),
    (TypeError, "step must be an integer", lambda lists: {"step": 1.0}),
    (ValueError, "lr must be finite", lambda lists: {"lr": -1}),
    (TypeError, "lr must be a real number on the host", lambda lists: {"lr": device(0.1)}),
    (ValueError, r"betas must be two numbers in \[0, 1\)", lambda lists: {"betas": (0.9, 1)}),
    (ValueError, "betas must be two numbers", lambda lists: {"betas": (np.nan, 0.9)}),
    (ValueError, "betas must be two numbers", lambda lists: {"betas": (0.9,)}),
    (TypeError, "betas must be a tuple", lambda lists: {"betas": 0.9}),
    (ValueError, "eps must be finite", lambda lists: {"eps": -1e-8}),
    (ValueError, "weight_decay must be finite", lambda lists: {"weight_decay": np.inf}),
    (ValueError, "max_grad_norm must be positive", lambda lists: {"max_grad_norm": 0}),
    (ValueError, "params must hold an array", lambda lists: dict.fromkeys(NAMES, ())),
    (ValueError, "grads must hold 103 arrays like params", lambda lists: {"grads": lists["grads"][1:]}),
    (TypeError, "exp_avg must .*values", lambda lists: {"exp_avg": dict(enumerate(lists["exp_avg"]))}),
    (ValueError, r"exp_avg_sq\[0\] must not overlap exp_avg\[0\]", lambda x: {"exp_avg_sq": x["exp_avg"]}),
    (
        ValueError,
        r"exp_avg\[102\] must not overlap params\[102\]",
        last("exp_avg", lambda x: x["params"][-1]),
    ),
    (ValueError, r"params must .* \[0\] and \[102\]", last("params", lambda x: x["params"][0])),
    (ValueError, r"grads\[102\] must have shape \(4,\)", last("grads", lambda x: device(np.ones((1, 4))))),
    (TypeError, r"exp_avg\[102\] must be float", last("exp_avg", lambda x: device(np.ones(4), np.int32))),
    (TypeError, r"grads\[102\] must be a CUDA array", last("grads", lambda x: None)),
    (
        ValueError,
        r"exp_avg_sq\[102\] must not overlap itself",
        last("exp_avg_sq", lambda x: cupy.broadcast_to(device(1), (4,))),
    ),
]


@pytest.mark.parametrize(("error", "message", "changes"), BAD_CALLS)
def test_a_bad_entry_anywhere_writes_nothing(error, message, changes):
    """The last array would go into the second launch."""
    lists = model([(4,)] * 103)
    before = bits(lists)
    with pytest.raises(error, match=f"^adamw_update: {message}"):
        ops.adamw_update(**lists | {"step": 1, "lr": 0.1} | changes(lists))
    assert bits(lists) == before
