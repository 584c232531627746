"""The functions for arrays only that a training step needs: matmul's gradients and AdamW."""

import numpy as np

import cupyops as ops
from tests.table import reductions
from tests.table.record import Op, normal, uniform, with_backward


def product(a, b, transpose_a=False, transpose_b=False):
    return (a.mT if transpose_a and a.ndim > 1 else a) @ (b.mT if transpose_b and b.ndim > 1 else b)


def product_gradients(forward, grad):
    return with_backward(forward, ops.matmul_backward, product, grad, 2)[1]


def adamw(params, grads, exp_avg, exp_avg_sq, step, lr, betas=(0.9, 0.999), eps=1e-8, **more):
    """From the formula, for the arrays of one parameter."""
    if max_norm := more.get("max_grad_norm"):
        grads = grads * np.minimum(1, max_norm / (np.linalg.norm(grads) + 1e-6))
    m = betas[0] * exp_avg + (1 - betas[0]) * grads
    v = betas[1] * exp_avg_sq + (1 - betas[1]) * grads**2
    direction = m / (1 - betas[0] ** step) / (np.sqrt(v / (1 - betas[1] ** step)) + eps)
    return (1 - lr * more.get("weight_decay", 0.01)) * params - lr * direction, m, v


def adamw_record(**options):
    arrays = {"params": normal, "grads": normal, "exp_avg": normal, "exp_avg_sq": uniform(0.5, 2)}
    return Op(ops.adamw_update, arrays, adamw, options, writes=("params", "exp_avg", "exp_avg_sq"))


PLAIN, TRANSPOSED_A, _ = (op for op in reductions.OPS if op.function is ops.matmul)
OPS = [
    product_gradients(PLAIN, lambda rng, shape: normal(rng, (shape[0], 9))),
    product_gradients(TRANSPOSED_A, lambda rng, shape: normal(rng, (shape[1], shape[1]))),
    adamw_record(step=3, lr=0.5),
    adamw_record(step=2, lr=0.5, betas=(0.3, 0.6), eps=0.1, weight_decay=0.2, max_grad_norm=10.0),
]
