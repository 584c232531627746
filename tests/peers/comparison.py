"""Runs one of our modules beside its real peer, and compares all that a training step can see."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import lightly.loss
import open_clip.loss
import pytorch_metric_learning.losses
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import cupysim
from cupyops.torch import nn

DEVICE = "cpu" if cupysim.installed() else "cuda"
ROWS, WIDTH, CLASSES = 12, 16, 5
PEERS = {
    name: getattr(library, name)
    for library, names in {
        lightly.loss: "NTXentLoss BarlowTwinsLoss VICRegLoss DINOLoss KoLeoLoss",
        open_clip.loss: "ClipLoss SigLipLoss",
        pytorch_metric_learning.losses: "SupConLoss MultiSimilarityLoss ArcFaceLoss CosFaceLoss",
    }.items()
    for name in names.split()
}

# ‖ours − peer's‖ / ‖peer's‖, where the peer runs in float32 on the same stored inputs.
FLOAT32 = 1e-5
BOUNDS = {"float32": FLOAT32, "autocast": 2e-3, "bfloat16": 6e-3}


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def views(seed, *shape):
    """Two noisy copies of the same rows, of many lengths."""
    shape = shape or (ROWS, WIDTH)
    return [normal(*shape, seed=3 * seed) + 1.5 * normal(*shape, seed=3 * seed + i) for i in (1, 2)]


def two_views(*names):
    return lambda seed: dict(zip(names, views(seed), strict=False))


def features(**scalars):
    def inputs(seed):
        image, text = (torch.nn.functional.normalize(x) for x in views(seed))
        tensors = {name: x if x is None else torch.tensor(x, device=DEVICE) for name, x in scalars.items()}
        return {"image_features": image, "text_features": text, **tensors}

    return inputs


def labelled(seed):
    """The last class has one row. The labels stay on the host, as a data loader gives them."""
    labels = torch.tensor([0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 0, 4]).roll(seed)
    return {"embeddings": views(seed)[0], "labels": labels}


def logits(**more):
    """Two global and two local views. The epoch is the step."""

    def inputs(seed):
        teacher, student = (
            0.1 * normal(2, ROWS, 24, seed=seed) + 0.3,
            0.2 * normal(4, ROWS, 24, seed=seed + 50),
        )
        return {"teacher_out": list(teacher), "student_out": list(student), "epoch": seed % 10, **more}

    return inputs


class Case(NamedTuple):
    name: str
    inputs: Callable[[int], dict]  # the call's keywords, from a seed
    options: dict = {}  # noqa: RUF012

    def modules(self):
        """Ours and the peer's. They draw the same random state from the same seed."""
        made = []
        for kind in (getattr(nn, self.name), PEERS[self.name]):
            torch.manual_seed(0)
            made.append(kind(**self.options).to(DEVICE))
        return made


def step(module, inputs, autocast=False):
    """By name: the loss, the gradients of the inputs and the parameters, and the buffers afterwards."""

    def leaf(x):
        return x.detach().clone().requires_grad_(x.is_floating_point())

    inputs = {k: x if k == "teacher_out" else tree_map_only(torch.Tensor, leaf, x) for k, x in inputs.items()}
    module.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16) if autocast else contextlib.nullcontext():
        result = module(**inputs)
    found = dict(result) if isinstance(result, dict) else {"loss": result}
    (3 * sum(found.values())).backward()
    plain = getattr(module, "_orig_mod", module)
    for name, given in (*inputs.items(), *plain.named_parameters()):
        if leaves := [x for x in tree_leaves(given) if getattr(x, "requires_grad", False)]:
            found[f"gradient of {name}"] = torch.stack([x.grad for x in leaves])
    if all(x.numel() for x in plain.buffers()):  # without a bank, lightly's pointer is uninitialised
        found |= plain.named_buffers()
    return {name: x.detach().clone() for name, x in found.items()}


def error(got, expected):
    assert got.shape == expected.shape
    return float((got.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30))


def assert_agree(ours, theirs, bound=FLOAT32):
    assert ours.keys() == theirs.keys()
    errors = {name: error(ours[name], theirs[name]) for name in ours}
    assert all(each <= bound for each in errors.values()), errors


def rounded(inputs, dtype):
    """The embeddings rounded to bfloat16, and held in `dtype`."""
    return tree_map_only(torch.Tensor, lambda x: x.bfloat16().to(dtype) if x.ndim > 1 else x, inputs)


def compiled(module, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, backend=backend)
