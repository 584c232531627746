"""MoCo on scikit-learn's digits, on several GPUs: a momentum encoder, and a queue that every rank fills.

torchrun --standalone --nproc-per-node gpu examples/moco.py
torchrun --standalone --nproc-per-node 2 -m cupysim examples/moco.py    # without a GPU
"""

import argparse
import copy
import os

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # torch would import it later, and its defaults would keep the group for good
from torch import nn

import cupyops.torch as ops
from cupyops.demo import digits

parser = argparse.ArgumentParser(description="MoCo on the digits")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--batch", type=int, default=64, help="of each rank")
parser.add_argument("--queue", type=int, default=1024)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"  # on cupysim, CPU tensors stand in
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
# With gloo beside NCCL, the ranks compare their batch sizes without waiting for the GPU.
dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")
torch.manual_seed(0)
rng = np.random.default_rng(dist.get_rank())
train, test = digits.load()

encoder = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 64))
online = nn.parallel.DistributedDataParallel(encoder.to(device))
target = copy.deepcopy(encoder).requires_grad_(False)
optimizer = torch.optim.AdamW(online.parameters(), lr=2e-3)
queue, position = torch.randn(options.queue, 64, device=device), 0


@torch.no_grad()
def report(when: str) -> None:
    if dist.get_rank() == 0:
        new, known = (ops.normalize(encoder(torch.tensor(x.pixels, device=device))) for x in (test, train))
        print(f"accuracy {when}: {digits.accuracy((new @ known.T).cpu().numpy(), train, test):.1%}")


report("before")
for step in range(options.steps):
    images = rng.choice(train.pixels, options.batch, replace=False)
    first, second = (torch.tensor(digits.random_views(images, rng), device=device) for _ in range(2))
    query, key = online(first), target(second)
    loss = ops.info_nce_loss(
        query, key, negatives=queue, in_batch_negatives=False, temperature=0.2, precision="high"
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    position = ops.enqueue(queue, key, position, group=dist.group.WORLD)
    ops.ema_update(target=target, online=online, momentum=0.95)
    if dist.get_rank() == 0 and (step % 50 == 0 or step == options.steps - 1):
        print(f"step {step}: loss {loss.item():.3f}, queue at {position}")
report("after")
del online  # it holds the group too, and a gloo thread that is still busy at exit aborts the process
dist.destroy_process_group()
