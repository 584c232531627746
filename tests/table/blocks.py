"""Barlow Twins, the moving average, the masks, gather_rows and enqueue.

References are the textbook formulas, and for the masks their docstrings transcribed into Python integers.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import cupyops as ops
from tests import accuracy
from tests.support import BOOL, NUMBERS
from tests.table.record import Op, by_torch, loss_type, normal, scalar, with_backward


def cross_correlation(z1, z2, standardize=False, eps=1e-5):
    if standardize:
        z1, z2 = (z - z[0].detach() for z in (z1, z2))  # so that a large mean costs no digits
        z1, z2 = ((z - z.mean(0)) / (z.var(0, correction=0) + eps).sqrt() for z in (z1, z2))
    return z1.T @ z2 / len(z1)


def barlow_twins(z1, z2, lambda_param=5e-3, eps=1e-5):
    correlation = cross_correlation(z1, z2, True, eps)
    identity = torch.eye(len(correlation), dtype=torch.bool)
    return (1 - correlation[identity]).square().sum() + lambda_param * correlation[~identity].square().sum()


def philox(counter, key):
    """Philox4x32-10 on a 128-bit counter and a 64-bit key."""
    x = [counter >> shift & 0xFFFFFFFF for shift in (0, 32, 64, 96)]
    for step in range(10):
        k0, k1 = (key + step * 0x9E3779B9) % 2**32, ((key >> 32) + step * 0xBB67AE85) % 2**32
        (high0, low0), (high1, low1) = divmod(x[0] * 0xD2511F53, 2**32), divmod(x[2] * 0xCD9E8D57, 2**32)
        x = [high1 ^ x[1] ^ k0, low1, high0 ^ x[3] ^ k1, low0]
    return x


def random_mask(shape, drop_ratio, seed, offset=0):
    words = [philox(p // 4, seed)[p % 4] for p in range(offset, offset + math.prod(shape))]
    return np.reshape(words, shape) / 2**32 >= drop_ratio


def random_token_mask(batch, length, mask_ratio, seed, offset=0, num_prefix=0):
    n = length - num_prefix
    kept = num_prefix + math.floor(n * (1 - mask_ratio) + 1e-9)
    orders = np.empty((batch, length), np.int64)
    for r in range(batch):
        keep, masked = list(range(num_prefix)), []
        for j in range(n):
            low, high, *_ = philox(2**64 * (offset + r) + 2**63 + j, seed)
            chosen = (low + 2**32 * high) * (n - j) // 2**64 < kept - len(keep)
            (keep if chosen else masked).append(num_prefix + j)
        orders[r] = keep + masked
    return orders[:, :kept], orders[:, kept:], np.argsort(orders, axis=1)


def gather_rows(table, indices, check=True):
    return table[indices] if table.ndim == 2 else table[np.arange(len(table))[:, None], indices]


def enqueue(queue, keys, position):
    queue = queue.copy()
    queue[(position + np.arange(len(keys))) % len(queue)] = keys
    return queue


def vit_shapes(width):
    """Those of the parameters of a 24-layer vision transformer: ViT-L/16 at a width of 1024."""
    norm = [(width,), (width,)]
    linear = [[(m * width, n * width), (m * width,)] for m, n in ((3, 1), (1, 1), (4, 1), (1, 4))]
    layer = [*norm, *linear[0], *linear[1], *norm, *linear[2], *linear[3]]
    return [(1, 1, width), (1, 197, width), (width, 3, 16, 16), (width,), *24 * layer, *norm]


def twice_the_rows(make):
    return lambda rng, shape: make(rng, (2 * shape[0], shape[1]))


def tall(rng, shape):
    return normal(rng, (max(shape), min(shape)))


# Barlow Twins standardises columns, so each has a scale of its own.
check_barlow_gradient = partial(accuracy.close, bounds=accuracy.BARLOW, axis=0)
check_correlation = partial(accuracy.close, bounds=accuracy.CORRELATIONS)


def barlow(view, **more):
    forward = Op(
        ops.barlow_twins_loss,
        {"z1": view, "z2": view},
        by_torch(barlow_twins),
        check=accuracy.loss_value,
        result_type=loss_type,
        takes_empty=False,
        **more,
    )
    return with_backward(
        forward, ops.barlow_twins_loss_backward, barlow_twins, scalar, 2, check_barlow_gradient
    )


def gather(check):
    arrays = {"table": normal, "indices": lambda rng, shape: rng.integers(0, shape[0], 2 * shape[0])}
    forward = Op(ops.gather_rows, arrays, gather_rows, {"check": check}, check=accuracy.exact, waits=check)
    _, backward = with_backward(forward, ops.gather_rows_backward, gather_rows, twice_the_rows(normal), 1)
    return [replace(forward, types=(*NUMBERS, BOOL)), backward]


VIEWS = {"z1": normal, "z2": normal}

OPS = [
    *barlow(normal),  # the n × n form, at the generic tests' shapes
    *barlow(tall, options={"lambda_param": 0.3, "eps": 0.1}),  # the d × d form
    Op(ops.cross_correlation, VIEWS, by_torch(cross_correlation)),
    Op(
        ops.cross_correlation,
        VIEWS,
        by_torch(cross_correlation),
        {"standardize": True},
        check=check_correlation,
        takes_empty=False,
    ),
    Op(
        ops.ema_update,
        {"target": normal, "online": normal},
        lambda target, online, momentum: momentum * target + (1 - momentum) * online,
        {"momentum": 0.9},
        writes=("target",),
    ),
    Op(
        ops.random_mask,
        {},
        random_mask,
        {"shape": (37, 131), "drop_ratio": 0.3, "seed": 7, "offset": 5},
        types=(BOOL,),
    ),
    Op(
        ops.random_token_mask,
        {},
        random_token_mask,
        {"batch": 11, "length": 70, "mask_ratio": 0.75, "seed": 7, "offset": 5, "num_prefix": 1},
        types=(np.dtype(np.int64),),
    ),
    *gather(check=True),
    *gather(check=False),
    Op(
        ops.enqueue,
        {"queue": twice_the_rows(normal), "keys": normal},
        enqueue,
        {"position": 35},  # so that the keys wrap, at the generic tests' shapes
        types=(*NUMBERS, BOOL),
        check=accuracy.exact,
        takes_empty=False,
        writes=("queue",),
    ),
]
