"""What cupyops.torch.nn does that needs no peer to check. tests/peers has the comparisons."""

import importlib
import inspect
import sys

import pytest
import torch

from cupyops.torch import nn
from tests.test_docs import run_docstring
from tests.torch_layer.tensors import DEVICE, Recorded, normal, tf32

Z, LABELS = torch.zeros(4, 8), torch.arange(4)


@pytest.mark.parametrize("name", nn.__all__)
def test_docstring_examples_print_what_they_say(name):
    run_docstring(getattr(nn, name), torch=torch, device=DEVICE, **vars(nn))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("NTXentLoss", {"temperature": -0.5}),
        ("NTXentLoss", {"memory_bank_size": 4096}),
        ("NTXentLoss", {"memory_bank_size": (-1, 8)}),
        ("NTXentLoss", {"memory_bank_size": (4, 8, 2)}),
        ("NTXentLoss", {"precision": "medium"}),
        ("DINOLoss", {"center_mode": "sinkhorn"}),
        ("DINOLoss", {"student_temp": 0}),
        ("KoLeoLoss", {"p": 1}),
        ("ClipLoss", {"gather_with_grad": False, "world_size": 2}),
        ("SigLipLoss", {"dist_impl": "ring"}),
        ("SupConLoss", {"collect_stats": True}),
        ("SupConLoss", {"distance": torch.nn.PairwiseDistance()}),
        ("MultiSimilarityLoss", {"alpha": 0}),
        ("ArcFaceLoss", {"margin": 200, "num_classes": 3, "embedding_size": 8}),
    ],
    ids=lambda x: x if isinstance(x, str) else next(iter(x)),
)
def test_an_option_is_refused_by_name(name, options):
    with pytest.raises(ValueError, match=f"{name}: {next(iter(options))} must"):
        getattr(nn, name)(**options)


CALLS = {
    "indices_tuple": lambda: nn.SupConLoss()(Z, LABELS, (LABELS,) * 4),
    "ref_emb": lambda: nn.MultiSimilarityLoss()(Z, LABELS, ref_emb=Z, ref_labels=LABELS),
    "ref_labels": lambda: nn.ArcFaceLoss(4, 8)(Z, LABELS, ref_labels=LABELS),
    "labels": lambda: nn.CosFaceLoss(4, 8)(Z),
    "logit_scale": lambda: nn.ClipLoss()(normal(4, 8), normal(4, 8), normal(4)),
    "logit_bias": lambda: nn.ClipLoss()(Z, Z, 1.0, torch.zeros(4)),
    "rank and world_size": lambda: nn.SigLipLoss(world_size=2)(Z, Z, 1.0, 0.0),
    "out0": lambda: nn.NTXentLoss(memory_bank_size=(6, 9))(Z, Z),
    "out1": lambda: nn.NTXentLoss(memory_bank_size=(6, 8))(Z[:2], Z),
    "teacher_out": lambda: nn.DINOLoss(8).update_center(Z),
    "student_out": lambda: nn.DINOLoss(8)([Z], [Z, Z[:2]]),
    "z_b": lambda: nn.VICRegLoss()(Z.view(2, 2, 8), Z.view(4, 1, 8)),
}


@pytest.mark.parametrize("argument", CALLS)
def test_an_argument_of_a_call_is_refused_by_name(argument):
    with pytest.raises((ValueError, TypeError), match=f": {argument} must"):
        CALLS[argument]()


@pytest.mark.parametrize(
    "name", [name for name in nn.__all__ if "precision" in inspect.signature(getattr(nn, name)).parameters]
)
@pytest.mark.parametrize(("precision", "meant"), [("high", "high"), ("auto", "high"), ("highest", "highest")])
def test_precision_reaches_the_operator(name, precision, meant):
    z = torch.empty(4, 8, device="meta")
    others = {"ClipLoss": (z, 2.0), "SigLipLoss": (z, 2.0, 0.0), "KoLeoLoss": ()}
    others |= dict.fromkeys(["NTXentLoss", "BarlowTwinsLoss", "VICRegLoss"], (z,))
    module = getattr(nn, name)(*(4, 8) if "Face" in name else (), precision=precision)
    with tf32("new"), Recorded() as recorded:
        module(z, *others.get(name, [LABELS]))
    options = {x for _, arguments in recorded.calls for x in arguments if isinstance(x, str)}
    assert recorded.calls and ("high" in options) == (meant == "high")


@pytest.mark.parametrize("rows", [0, 1, 3, 4, 6, 7, 20])
def test_the_bank_drops_keys_past_its_end(rows):
    memory = nn.NTXentLoss(memory_bank_size=(6, 2)).memory_bank
    expected, pointer = memory.bank.clone(), 0
    for _ in range(4):
        keys = torch.randn(rows, 2)
        memory.write(keys)
        expected[pointer : pointer + rows] = keys[: 6 - pointer]
        pointer = pointer + rows if pointer + rows < 6 else 0
        assert torch.equal(memory.bank, expected)
        assert memory.bank_ptr.tolist() == [pointer]


def test_a_refused_call_leaves_the_centre_alone():
    module = nn.DINOLoss(8).to(DEVICE)
    with pytest.raises(ValueError, match="at least 2 views"):
        module([normal(4, 8)], [normal(4, 8)])
    assert not module.center.any()


def test_an_empty_batch_leaves_the_centre_alone():
    module = nn.DINOLoss(8).to(DEVICE)
    module.center.fill_(0.25)
    assert module(normal(2, 0, 8), normal(2, 0, 8)).isnan()
    assert module.center.eq(0.25).all()


def test_a_16_bit_centre_is_averaged_in_float32_and_rounded_once():
    module = nn.DINOLoss(64, center_momentum=0.5).to(DEVICE).bfloat16()
    module.center.copy_(normal(1, 1, 64))
    teacher = normal(3, 343, 64, dtype=torch.bfloat16, seed=1) + 1  # bfloat16 cannot count 1029 rows
    expected = (module.center.double() + teacher.double().mean((0, 1))) / 2
    module.update_center(teacher)
    assert torch.equal(module.center, expected.bfloat16())


def test_the_teacher_gets_no_gradient():
    teacher, student = normal(2, 4, 8, grad=True), normal(2, 4, 8, seed=1, grad=True)
    nn.DINOLoss(8).to(DEVICE)(teacher, student).backward()
    assert teacher.grad is None and student.grad.any()


def test_class_weights_keep_their_type_and_an_empty_batch_gives_zero():
    module, z = nn.ArcFaceLoss(4, 8).to(DEVICE), normal(0, 8, dtype=torch.bfloat16, grad=True)
    loss = module(z, LABELS[:0])
    loss.backward()
    assert loss.item() == 0 and not module.W.grad.any()
    assert module.W.dtype == torch.float32


@pytest.mark.parametrize(
    "make", [lambda: nn.NTXentLoss(memory_bank_size=(6, 8)), lambda: nn.ArcFaceLoss(4, 8)], ids=["bank", "W"]
)
def test_state_on_the_host_follows_the_inputs(make):
    """Also from a first call in inference mode. The meta device shows it without a GPU."""
    module, z = make(), torch.empty(4, 8, device="meta", requires_grad=True)
    second = LABELS if isinstance(module, nn.ArcFaceLoss) else z
    with torch.inference_mode():
        module(z, second)
    assert {(x.is_meta, x.is_inference()) for x in (*module.parameters(), *module.buffers())} == {
        (True, False)
    }
    module(z, second).backward()


def test_the_ranking_losses_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    monkeypatch.delitem(sys.modules, "cupyops.torch.sentence_transformers", raising=False)
    with pytest.raises(ImportError, match=r'pip install "sentence-transformers\[train\]'):
        importlib.import_module("cupyops.torch.sentence_transformers")
