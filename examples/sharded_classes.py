"""ArcFace on scikit-learn's digits, with the classes sharded. It saves, and resumes on any number of ranks.

torchrun --standalone --nproc-per-node gpu examples/sharded_classes.py --checkpoint run
torchrun --standalone --nproc-per-node 2 -m cupysim examples/sharded_classes.py --checkpoint run    # no GPU
torchrun --standalone --nproc-per-node 3 -m cupysim examples/sharded_classes.py --checkpoint run    # goes on
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torch.distributed.nn  # torch would import it later, and its defaults would keep the group for good
from sklearn.datasets import load_digits
from torch import nn

from cupyops.torch.nn import ShardedArcFaceLoss

parser = argparse.ArgumentParser(description="ArcFace with sharded classes, on the digits")
parser.add_argument("--checkpoint", type=Path, required=True, help="a folder; training resumes from it")
parser.add_argument("--steps", type=int, default=100, help="of this run")
parser.add_argument("--batch", type=int, default=128, help="of all ranks together")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"  # on cupysim, CPU tensors stand in
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

pixels, digits = load_digits(return_X_y=True)
images = torch.tensor(pixels / 16, dtype=torch.float32, device=device)
labels = torch.tensor(digits, device=device)

torch.manual_seed(0)
encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32)).to(device)
criterion = ShardedArcFaceLoss(10, 32, scale=16).to(device)


def state(step: int) -> dict:
    return {"encoder": encoder.state_dict(), "classes": criterion.state_dict(), "step": step}


saved = state(0)
if options.checkpoint.exists():
    checkpoint.load(saved, checkpoint_id=options.checkpoint)
    encoder.load_state_dict(saved["encoder"])
    criterion.load_state_dict(saved["classes"])

# Only the encoder goes into DDP. Plain SGD has no state of its own to shard and save.
model = nn.parallel.DistributedDataParallel(encoder)
optimizer = torch.optim.SGD([*encoder.parameters(), *criterion.parameters()], lr=0.05)
steps = range(saved["step"], saved["step"] + options.steps)
for step in steps:
    batch = torch.randint(len(images), (options.batch,), generator=torch.Generator().manual_seed(step))
    own = batch[rank::ranks]
    loss = criterion(model(images[own]), labels[own])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0 or step in (steps[0], steps[-1]):
        dist.all_reduce(total := loss.detach())
        if rank == 0:
            print(f"step {step} on {ranks} ranks: loss {total.item() / ranks:.5f}", flush=True)

checkpoint.save(state(steps.stop), checkpoint_id=options.checkpoint)
del model  # it holds the group
dist.destroy_process_group()
