"""The workloads of adamw_update and matmul_backward, with their torch peers."""

import torch
from torch import rand, randn

from bench.names import EAGER, Target
from bench.workloads import Workload, near_copy, vit_lists

BETA1, BETA2, EPS, WEIGHT_DECAY = 0.9, 0.999, 1e-8, 0.01


def adamw_update(params, grads, exp_avg, exp_avg_sq, step, lr, max_grad_norm=None):
    """Each mode's fastest form: torch's fused kernel, or a formula for the compiler to fuse."""
    divisor = None
    if max_grad_norm:
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
        divisor = ((norm + 1e-6) / max_grad_norm).clamp(min=1)
    if not torch.compiler.is_compiling():
        steps = [torch.full((), float(step), device=params[0].device)] * len(params)
        options = {"beta1": BETA1, "beta2": BETA2, "weight_decay": WEIGHT_DECAY, "eps": EPS}
        options |= {"lr": lr, "amsgrad": False, "maximize": False, "grad_scale": divisor}
        torch._fused_adamw_(params, grads, exp_avg, exp_avg_sq, [], steps, **options)
        return
    grads = grads if divisor is None else torch._foreach_div(grads, divisor)
    torch._foreach_lerp_(exp_avg, grads, 1 - BETA1)
    torch._foreach_lerp_(exp_avg_sq, torch._foreach_mul(grads, grads), 1 - BETA2)
    roots = torch._foreach_sqrt(torch._foreach_div(exp_avg_sq, 1 - BETA2**step))
    torch._foreach_mul_(params, 1 - lr * WEIGHT_DECAY)
    torch._foreach_addcdiv_(params, exp_avg, torch._foreach_add(roots, EPS), -lr / (1 - BETA1**step))


def matmul_backward(grad, a, b):
    """What autograd does for a linear layer."""
    return grad @ b.T, a.flatten(0, 1).T @ grad.flatten(0, 1)


def linear_layer(batch, width):
    return {"grad": randn(batch, 197, 4 * width), "a": randn(batch, 197, width), "b": randn(width, 4 * width)}


def optimiser_step(name, floor_share, **options):
    return Workload(
        name,
        "adamw_update",
        vit_lists(params=randn, grads=randn, exp_avg=randn, exp_avg_sq=rand),
        (294, 1024),
        near_copy(floor_share),
        {"step": 10, "lr": 0.1, **options},
        types=("float32",),
        tiny=(16, 40),
        plain=adamw_update,
        writes=("params", "exp_avg", "exp_avg_sq"),
    )


ADAMW_WORKLOADS = [
    optimiser_step("adamw", 1),
    optimiser_step("adamw-clipped", 7 / 8, max_grad_norm=1.0),  # it reads the gradients twice
]
MATMUL_BACKWARD = Workload(
    "matmul_backward",
    "matmul_backward",
    linear_layer,
    (64, 1024),
    [Target(0.97, (EAGER,))],
    tiny=(3, 40),
    plain=matmul_backward,
)
