"""The usual shapes at which `tune` times the candidates."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np

import cupyops as ops

from .._runtime.dtypes import BFLOAT16

_HOST_ITEMS = 1 << 24  # NumPy draws numbers slowly, so longer arrays repeat them

Call = Callable[[], Any]


def _normal(*shape: int, seed: int = 0) -> cupy.ndarray:
    # One short of a power of two, so that no two rows are alike.
    items = np.random.default_rng(seed).standard_normal(min(math.prod(shape), _HOST_ITEMS - 1), np.float32)
    return cupy.resize(cupy.asarray(items.astype(BFLOAT16)), shape)


def _loss(function: Callable[..., Any], rows: int, width: int, *more: float) -> Call:
    return partial(ops.value_and_grad(function), _normal(rows, width), _normal(rows, width, seed=1), *more)


def _topk(queries: int, rows: int, width: int) -> Call:
    return partial(ops.topk_similarity, _normal(queries, width), _normal(rows, width, seed=1))


def _maxsim(queries: int, docs: int, width: int) -> Call:
    return partial(ops.maxsim, _normal(queries, 32, width), _normal(docs, 180, width, seed=1))


# Each makes its inputs and gives the call. A timing holds for half and twice its sizes.
PRODUCTS: dict[str, Callable[[], Call]] = {
    **{
        f"NT-Xent, {rows} x 128": partial(_loss, ops.nt_xent_loss, rows, 128)
        for rows in (256, 1024, 4096, 16384)
    },
    **{
        f"CLIP, {rows} x 768": partial(_loss, ops.clip_loss, rows, 768, 20.0)
        for rows in (256, 1024, 4096, 16384)
    },
    **{
        f"InfoNCE, {rows} x 768": partial(_loss, ops.info_nce_loss, rows, 768)
        for rows in (256, 1024, 4096, 16384)
    },
    **{f"top-10, 4096 x 500,000 x {width}": partial(_topk, 4096, 500_000, width) for width in (128, 768)},
    "maxsim, 256 x 512 x 128": partial(_maxsim, 256, 512, 128),
}

# For each of the profile's launch sizes, a call whose time depends on it.
LAUNCHES: dict[str, Callable[[], Call]] = {
    "map_packs_per_thread": lambda: partial(ops.silu, _normal(16384, 4096)),
    "blocks_per_multiprocessor": lambda: partial(ops.sum, _normal(16384, 4096), axis=0),
    "reduce_slab_packs_per_thread": lambda: partial(ops.sum, _normal(1 << 24, 3), axis=1),
    "row_min_block": lambda: partial(ops.softmax, _normal(65536, 768)),
}
