"""The host's time for a call through cupyops.torch, beside the same call on CuPy arrays.

python examples/host_time.py
python -m cupysim examples/host_time.py    # without a GPU: kernels are skipped
"""

import argparse
import contextlib
import timeit
from collections.abc import Callable
from typing import Any

import cupy
import torch

import cupyops
import cupyops.torch
import cupysim

parser = argparse.ArgumentParser(description="Host time of cupyops.torch")
parser.add_argument("--rounds", type=int, default=300, help="the best one counts")
rounds = parser.parse_args().rounds

device = "cuda" if torch.cuda.is_available() else "cpu"  # on cupysim, CPU tensors stand in


@torch.library.custom_op("host_time::nothing", mutates_args=())
def nothing(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x)


nothing.register_autograd(lambda ctx, grad: grad)


def calls(ops: Any, convert: Callable[[torch.Tensor], Any]) -> dict[str, Callable[[], object]]:
    x, y, z = (convert(torch.randn(64, 32, device=device)) for _ in range(3))
    target, online = ([convert(torch.randn(32, device=device)) for _ in range(294)] for _ in range(2))
    return {
        "silu": lambda: ops.silu(x),
        "triplet_margin_loss": lambda: ops.triplet_margin_loss(x, y, z),
        "nt_xent_loss": lambda: ops.nt_xent_loss(x, y, precision="high"),
        "ema_update, 294 pairs": lambda: ops.ema_update(target=target, online=online, momentum=0.99),
    }


plain, learnt = torch.ones(8, device=device), torch.ones(8, device=device, requires_grad=True)
columns = {
    "CuPy arrays": calls(cupyops, cupy.from_dlpack),
    "tensors": calls(cupyops.torch, lambda x: x) | {"an empty custom op": lambda: nothing(plain)},
    "with grad": calls(cupyops.torch, torch.Tensor.requires_grad_)
    | {"an empty custom op": lambda: nothing(learnt)},
}
best: dict[tuple[str, str], float] = {}
for _ in range(rounds):  # in turns, so that a busy spell of the machine falls on all alike
    with cupysim.trace(execute=False) if cupysim.installed() else contextlib.nullcontext():
        for column, timed in columns.items():
            for row, call in timed.items():
                call()
                microseconds = 1e6 * timeit.timeit(call, number=5) / 5
                best[row, column] = min(best.get((row, column), microseconds), microseconds)
    torch.cuda.synchronize()

print(f"{'µs on the host':24}", *(f"{column:>12}" for column in columns))
for row in columns["tensors"]:
    print(f"{row:24}", *(f"{best[row, c]:12.0f}" if (row, c) in best else " " * 12 for c in columns))
