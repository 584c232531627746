"""Format 1 of the modules' states. The files in format1/ are what users hold: never write them again."""

import math
from pathlib import Path

import pytest
import torch

from cupyops.torch import nn
from tests.torch_layer.tensors import DEVICE, normal

FOLDER = Path(__file__).with_name("format1")
WIDTH, CLASSES = 8, 5
MODULES = {
    "ArcFaceLoss": lambda: nn.ArcFaceLoss(CLASSES, WIDTH),
    "CosFaceLoss": lambda: nn.CosFaceLoss(CLASSES, WIDTH),
    "DINOLoss": lambda: nn.DINOLoss(WIDTH),
    "NTXentLoss": lambda: nn.NTXentLoss(torch.nn.Parameter(torch.tensor(0.5)), (6, WIDTH)),
    "SupConLoss": lambda: nn.SupConLoss(torch.nn.Parameter(torch.tensor(0.1))),
}
SHAPES = {
    "ArcFaceLoss": {"W": (WIDTH, CLASSES)},
    "CosFaceLoss": {"W": (WIDTH, CLASSES)},
    "DINOLoss": {"center": (1, 1, WIDTH)},
    "NTXentLoss": {"temperature": ()},
    "SupConLoss": {"temperature": ()},
}


def stored(name):
    return torch.load(FOLDER / f"{name}.pt", map_location=DEVICE, weights_only=True)


def classifier(module, state, target):
    z, labels = normal(4, WIDTH), torch.tensor([0, 4, 2, 2], device=DEVICE)
    cosines = torch.cosine_similarity(z.double()[:, :, None], state["W"].double(), dim=1)
    logits = torch.where(torch.nn.functional.one_hot(labels).bool(), target(cosines), cosines)
    return module(z, labels), torch.nn.functional.cross_entropy(64 * logits, labels)


def dino(module, state):
    teacher, student = 0.1 * normal(1, 4, WIDTH), normal(2, 4, WIDTH, seed=1)
    targets = ((teacher[0].double() - state["center"][0]) / 0.04).softmax(1)
    return module(teacher, student), torch.nn.functional.cross_entropy(student[1].double() / 0.1, targets)


def moco(module, state):
    queries, keys = (torch.nn.functional.normalize(normal(4, WIDTH, seed=i)) for i in (0, 1))
    cosines = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ module.memory_bank.bank.T], 1)
    return module(queries, keys), -(cosines.double() / state["temperature"]).log_softmax(1)[:, 0].mean()


def supcon(module, state):
    z, partners = torch.nn.functional.normalize(normal(4, WIDTH)), torch.tensor([1, 0, 3, 2], device=DEVICE)
    logits = (z.double() @ z.double().T / state["temperature"]).fill_diagonal_(-math.inf)
    return module(z, torch.tensor([5, 5, 9, 9])), torch.nn.functional.cross_entropy(logits, partners)


# The module's loss, and the formula's from the stored state.
LOSSES = {
    "ArcFaceLoss": lambda *given: classifier(*given, lambda c: (c.acos() + math.radians(28.6)).cos()),
    "CosFaceLoss": lambda *given: classifier(*given, lambda c: c - 0.35),
    "DINOLoss": dino,
    "NTXentLoss": moco,
    "SupConLoss": supcon,
}


@pytest.mark.parametrize("name", MODULES)
def test_a_stored_state_loads_and_means_what_it_did(name):
    module, state = MODULES[name]().to(DEVICE), stored(name)
    module.load_state_dict(state, strict=True)
    assert {key: x.shape for key, x in state.items()} == SHAPES[name]
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    with torch.no_grad():
        got, expected = LOSSES[name](module, state)
    assert got.item() == pytest.approx(expected.item(), rel=2e-6)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("ArcFaceLoss", (CLASSES, WIDTH)),
        ("CosFaceLoss", (WIDTH, 1)),  # it would broadcast
        ("DINOLoss", (WIDTH,)),
        ("DINOLoss", (1, 1, WIDTH + 1)),
        ("NTXentLoss", (2, 2)),
        ("SupConLoss", (3,)),
    ],
)
def test_a_state_of_the_wrong_shape_is_refused_and_changes_nothing(name, shape, assign):
    module, (key,) = MODULES[name](), SHAPES[name]
    before = module.state_dict()[key].clone()
    with pytest.raises(RuntimeError, match=f"size mismatch for {key}"):
        module.load_state_dict({key: torch.full(shape, 7.0)}, assign=assign)
    assert torch.equal(module.state_dict()[key], before)


def test_the_other_modules_and_the_memory_bank_store_nothing():
    others = [getattr(nn, name)() for name in set(nn.__all__) - {*MODULES, "ShardedArcFaceLoss"}]
    fixed_temperatures = [nn.NTXentLoss(memory_bank_size=(6, WIDTH)), nn.SupConLoss()]
    assert not any(module.state_dict() for module in others + fixed_temperatures)
