"""SimCLR on scikit-learn's digits with lightly's projection head, and its loss replaced by one import.

pip install lightly scikit-learn
python examples/simclr_lightly.py
python -m cupysim examples/simclr_lightly.py    # without a GPU
"""

import argparse

import numpy as np
import torch
from lightly.models.modules import SimCLRProjectionHead
from torch import nn

from cupyops.demo import digits

parser = argparse.ArgumentParser(description="SimCLR on the digits, with lightly's head")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--batch", type=int, default=128)
parser.add_argument("--peer", action="store_true", help="use lightly's own loss, to compare")
options = parser.parse_args()

if options.peer:
    from lightly.loss import NTXentLoss
else:
    from cupyops.torch.nn import NTXentLoss

device = "cuda" if torch.cuda.is_available() else "cpu"  # on cupysim, CPU tensors stand in
torch.manual_seed(0)
rng = np.random.default_rng(0)
train, test = digits.load()

backbone = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 128))
model = nn.Sequential(backbone, SimCLRProjectionHead(128, 128, 64)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
criterion = NTXentLoss(temperature=0.5)


@torch.no_grad()
def accuracy() -> float:
    held_out, known = (backbone(torch.tensor(x.pixels, device=device)) for x in (test, train))
    similarity = nn.functional.normalize(held_out) @ nn.functional.normalize(known).T
    return digits.accuracy(similarity.cpu().numpy(), train, test)


print(f"accuracy before: {accuracy():.1%}")
for step in range(options.steps):
    images = rng.choice(train.pixels, options.batch, replace=False)
    z0, z1 = (model(torch.tensor(digits.random_views(images, rng), device=device)) for _ in range(2))
    loss = criterion(z0, z1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step < 10 or step % 50 == 0 or step == options.steps - 1:
        print(f"step {step}: loss {loss.item():.6f}")
print(f"accuracy after: {accuracy():.1%}")
