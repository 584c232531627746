"""SimCLR on scikit-learn's digits, in an ordinary torch loop whose loss comes from cupyops.

python examples/simclr.py
python -m cupysim examples/simclr.py    # without a GPU
"""

import argparse

import numpy as np
import torch
from torch import nn

import cupyops.torch as ops
from cupyops.demo import digits

parser = argparse.ArgumentParser(description="SimCLR on the digits")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--batch", type=int, default=128)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"  # on cupysim, CPU tensors stand in
torch.manual_seed(0)
rng = np.random.default_rng(0)
train, test = digits.load()

encoder = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 128))
model = nn.Sequential(encoder, nn.GELU(), nn.Linear(128, 64)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)


@torch.no_grad()
def accuracy() -> float:
    held_out, known = (ops.normalize(encoder(torch.tensor(x.pixels, device=device))) for x in (test, train))
    return digits.accuracy((held_out @ known.T).cpu().numpy(), train, test)


print(f"accuracy before: {accuracy():.1%}")
for step in range(options.steps):
    images = rng.choice(train.pixels, options.batch, replace=False)
    z1, z2 = (model(torch.tensor(digits.random_views(images, rng), device=device)) for _ in range(2))
    loss = ops.nt_xent_loss(z1, z2, temperature=0.5, precision="high")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0 or step == options.steps - 1:
        print(f"step {step}: loss {loss.item():.3f}")
print(f"accuracy after: {accuracy():.1%}")
