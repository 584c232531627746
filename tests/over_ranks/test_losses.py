"""The losses with `group` on two and three ranks, in slices of a few rows, with collectives that end late."""

from functools import cache, partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cupyops
import cupyops.torch as layer
from cupyops._op import tuner
from cupyops._runtime import tuning
from tests.over_ranks.late import late_collectives
from tests.over_ranks.loss_cases import EMPTY_FIRST, EVEN, FORMS, UNEVEN, arguments, check
from tests.ranks import DEVICE, NCCL, on_ranks, prepared
from tests.selection import full
from tests.tuning.scripted import favouring


def in_slices(width, places=2):
    """The other bounds give several blocks and windows too."""
    items = places * dist.get_world_size() * (width + 32)
    small = {"pairs_block_bytes": 1024, "pairs_window_bytes": 64 * width}
    return tuning.override(pairs_slice_items=items, separate_temporaries=True, **small)


def every_form():
    for form in FORMS:
        for rows in (EVEN, UNEVEN, EMPTY_FIRST):
            with in_slices(8), late_collectives() as log:
                check(form, rows)
            assert (len(log) >= 16) == (form != "moco"), (form, rows, len(log))


def ranks_that_differ():
    """These keep to slices."""
    scales = [{"temperature": 0.25}, {"temperature": 0.5}, {"temperature": 1.0}]
    reductions = [{"reduction": each} for each in ("none", "sum", "mean")]
    with in_slices(8), late_collectives() as log:
        for form in FORMS:
            check(form, EVEN, grads=(3.0, 0.0, -0.5))
        check("info_nce", UNEVEN, changes=scales)
        check("nt_xent", EMPTY_FIRST, changes=reductions)
        check("nt_xent", EVEN, changes=reductions)
        check("supcon", EVEN, changes=reductions[::-1][:2] + reductions[1:2])
        for frozen in (["image"], ["text"], ["image", "text"]):
            check("clip", UNEVEN, frozen=frozen)
            check("siglip", UNEVEN, frozen=frozen)
    assert log
    # These gather all rows instead.
    with in_slices(8), late_collectives() as log:
        check("clip", UNEVEN, changes=[{"logit_scale": each} for each in (5.0, 2.0, 5.0)])
        check(
            "nt_xent", UNEVEN, changes=[{"normalize": each} for each in (True, False, True)], temperature=4.0
        )
        check("mined", EVEN, changes=[{"in_batch_negatives": each} for each in (True, False, True)])
    assert not log


def one_slice():
    with late_collectives() as log:
        check("nt_xent", UNEVEN, reduction="none")
        assert not log
        check("clip", UNEVEN)
    assert log.count("wait") == 4  # the rows, the Partials, the terms and the sums


def sharded_classes():
    reductions = [{"reduction": each} for each in ("none", "sum", "mean")]
    with in_slices(8), late_collectives():
        for rows in (UNEVEN, EMPTY_FIRST):
            check("arcface", rows)
        check("arcface", EVEN, changes=reductions, grads=(3.0, 0.0, -0.5))
        check("arcface", EVEN, frozen=["z"])
        check("arcface", EVEN, frozen=["weight"])
        types = torch.int64, torch.uint8, torch.int16
        check("arcface", EVEN, changes=[{"labels": torch.arange(16, dtype=each) % 11} for each in types])
    _, named = arguments("arcface", dist.get_rank(), 3, 8, torch.float64)
    z, weight = (named[name].to(DEVICE) for name in ("z", "weight"))
    labels = torch.tensor([-1, 0, 37], device=DEVICE)
    loss = partial(layer.margin_softmax_loss, group=dist.group.WORLD)
    assert loss(z, weight, labels, reduction="none").isnan().tolist() == [True, False, True]
    assert loss(z[:0], weight, labels[:0]) == 0


def on_tensor_cores():
    with in_slices(264), late_collectives():
        check("open_clip", UNEVEN, 264, torch.float32, precision="high", grads=(3.0, 1.0, 0.5))
    with in_slices(8), late_collectives():
        check("nt_xent", UNEVEN, 8, torch.bfloat16)


def a_gap_between_long_rows():
    """Rows are scaled for float16, and the gap is not. Whole numbers keep every product clear of it."""
    changes = []
    for rank, rows in enumerate(UNEVEN):
        _, named = arguments("mined", rank, rows, 8, torch.float32)
        changes.append({name: (4 * named[name]).round() for name in ("query", "key", "negatives")})
    options = {"normalize": False, "temperature": 64.0, "hardness": 0.0, "max_negative_gap": 8.5}
    with in_slices(8), late_collectives():
        check("mined", UNEVEN, 8, torch.float32, changes=changes, precision="high", **options)


def compiled(rank, mode, *forms):
    """One graph for a rank's own sizes takes slices or not, as the others' rows and the bounds decide."""
    for form in forms:
        prepare = cache(partial(prepared, mode=mode))
        check(form, UNEVEN, prepare=prepare)
        with in_slices(8), late_collectives() as log, torch.compiler.set_stance("fail_on_recompile"):
            check(form, UNEVEN, prepare=prepare)
        assert bool(log) == (form != "moco"), form  # a queue alone needs no other rank's rows
    with in_slices(8):
        check(
            "nt_xent",
            UNEVEN,
            prepare=None if dist.get_rank() else partial(prepared, mode=mode),
            reduction="none",
        )
    return rank


def second_derivatives_and_checkpoints():
    for bounds in (tuning.override, partial(in_slices, 8)):
        z = torch.randn(16, 8, device=DEVICE, dtype=torch.float64, requires_grad=True)
        loss = partial(layer.nt_xent_loss, z2=z.detach() + 1, group=dist.group.WORLD)
        with bounds():
            (gradient,) = torch.autograd.grad(loss(z), z, create_graph=True)
            repeated = torch.utils.checkpoint.checkpoint(loss, z, use_reentrant=False)
            assert torch.equal(torch.autograd.grad(repeated, z)[0], gradient)
            (batched,) = torch.autograd.grad(loss(z), z, z.new_tensor([1, 2]), is_grads_batched=True)
            assert torch.equal(batched, torch.stack([gradient, 2 * gradient]))
        with pytest.raises(NotImplementedError, match="no second derivative"):
            gradient.sum().backward()


def under_autotune():
    """A trial would run collectives that the other ranks do not."""
    no_trial = mock.patch.object(tuner.Listener, "trying", side_effect=AssertionError("a trial began"))
    with in_slices(8), favouring("cublas") as timed, no_trial, cupyops.autotune():
        check("nt_xent", UNEVEN, 8, torch.bfloat16)
    assert not timed


def usual(rank):
    every_form()
    ranks_that_differ()
    one_slice()
    sharded_classes()
    on_tensor_cores()
    a_gap_between_long_rows()
    second_derivatives_and_checkpoints()
    under_autotune()
    return rank


def in_each_type(rank, dtype, precision, width):
    width, dtype = int(width), getattr(torch, dtype)
    with in_slices(width, places=9), late_collectives():
        for form in (*FORMS, "arcface"):
            # Rounding would decide what the gap leaves out.
            gap = {"max_negative_gap": 2.0} if form == "mined" else {}
            check(form, UNEVEN, width, dtype, precision=precision, grads=(64.0, 32.0, 1.0), **gap)
        if precision == "high":
            check(
                "nt_xent",
                UNEVEN,
                width,
                dtype,
                changes=[{"precision": x} for x in ("high", "highest", "high")],
            )
    return rank


each_group = pytest.mark.parametrize(
    ("ranks", "backend"), [(3, "gloo"), full(2, "gloo"), pytest.param(2, "nccl", marks=NCCL.marks)]
)


@each_group
def test_each_rank_has_the_formulas_value_and_gradients(ranks, backend, tmp_path):
    """One test, so that the processes start once however the suite is spread over workers."""
    assert on_ranks(usual, ranks, tmp_path, backend=backend) == list(range(ranks))


@pytest.mark.extended
@each_group
def test_compiled(ranks, backend, tmp_path):
    found = on_ranks(compiled, ranks, tmp_path, "aot_eager", "clip", "mined", "arcface", backend=backend)
    assert found == list(range(ranks))


@pytest.mark.full
@pytest.mark.parametrize("width", [21, 264])
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [("float32", "highest"), ("float32", "high"), ("bfloat16", "highest"), ("float16", "highest")],
)
def test_the_other_types(dtype, precision, width, tmp_path):
    assert on_ranks(in_each_type, 2, tmp_path, dtype, precision, width) == [0, 1]


@pytest.mark.full
def test_inductor(tmp_path):
    assert on_ranks(compiled, 2, tmp_path, "inductor", *FORMS, "arcface") == [0, 1]
