"""DINO on scikit-learn's digits: a student learns to match its own moving average on another view.

python examples/dino.py
python -m cupysim examples/dino.py    # without a GPU
"""

import argparse
import copy

import numpy as np
import torch
from torch import nn

import cupyops.torch as ops
from cupyops.demo import digits

parser = argparse.ArgumentParser(description="DINO on the digits")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--batch", type=int, default=128)
options = parser.parse_args()

PROTOTYPES = 1024
device = "cuda" if torch.cuda.is_available() else "cpu"  # on cupysim, CPU tensors stand in
torch.manual_seed(0)
rng = np.random.default_rng(0)
train, test = digits.load()


class Network(nn.Module):
    """Its logits are the cosines of an embedding with the prototypes."""

    def __init__(self) -> None:
        super().__init__()
        layers = nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 64)
        self.encoder, self.prototypes = nn.Sequential(*layers), nn.Linear(64, PROTOTYPES, bias=False)

    def embed(self, pixels: np.ndarray) -> torch.Tensor:
        return ops.normalize(self.encoder(torch.tensor(pixels, device=device)))

    def forward(self, pixels: np.ndarray) -> torch.Tensor:
        return self.embed(pixels) @ ops.normalize(self.prototypes.weight).T


student = Network().to(device)
teacher = copy.deepcopy(student).requires_grad_(False)
optimizer = torch.optim.AdamW(student.parameters(), lr=2e-3)
center = torch.zeros(PROTOTYPES, device=device)


def accuracy() -> float:
    _, neighbours = ops.topk_similarity(*(teacher.embed(x.pixels) for x in (test, train)), digits.NEIGHBOURS)
    return digits.accuracy_of_neighbours(neighbours.cpu().numpy(), train, test)


print(f"accuracy before: {accuracy():.1%}")
for step in range(options.steps):
    images = rng.choice(train.pixels, options.batch, replace=False)
    views = np.stack([digits.random_views(images, rng) for _ in range(2)])
    targets = teacher(views)  # (views, batch, prototypes)
    # The teacher's low temperature keeps its targets from going flat, and the centre from going all alike.
    loss = ops.dino_loss(student(views), targets, teacher_temperature=0.04, center=center)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    center.lerp_(targets.mean((0, 1)), 0.1)
    ops.ema_update(target=teacher, online=student, momentum=0.98)
    if step % 50 == 0 or step == options.steps - 1:
        print(f"step {step}: loss {loss.item():.3f}")
print(f"accuracy after: {accuracy():.1%}")
