"""Counts the launches and the memory of a call without running its kernels, on arrays or through torch."""

import inspect
import itertools
import re
from typing import NamedTuple

import cupy
import numpy as np
import torch

import cupyops as ops
import cupysim
from tests.contrastive.cases import make
from tests.support import float32
from tests.table.contrastive import LOSSES


def kernel_name(launch):
    """Such as "stage_rows", or for the matmul engine its mainloop and its consumer: "KLoop Select"."""
    if found := re.search(
        r"6matmul.*?(Resident|KLoop|BlockReader|Stream).*?(Loss[A-Z][a-z]+|Select|Filtered|Maxima)",
        launch.name,
    ):
        return " ".join(found.groups())
    return re.search("[a-z]+_[a-z]+", launch.name)[0]


def kernel_names(trace):
    return [kernel_name(launch) for launch in trace.launches]


def is_fused(launch):
    return bool(re.search("6matmul.*(Resident|KLoop)", launch.name))


class Counted(NamedTuple):
    launches: list
    extra: int  # the peak memory beyond the gradients

    def gemms_worth(self, rows, columns, width):
        """Of cuBLAS alone: the products of a kernel that is skipped are not counted."""
        return sum(launch.flops for launch in self.launches) / (2 * rows * columns * width)


def count(library, name, dtype, shapes, wrt=(), **options):
    """A call, with the gradients of `wrt`, on arrays of these shapes. A vector holds labels."""
    types = {key: dtype if len(shape) > 1 else np.dtype(np.int64) for key, shape in shapes.items()}
    function = getattr(library, name)
    if library is ops:
        with cupysim.trace(execute=False):
            arrays = {key: cupy.ndarray(shape, types[key]) for key, shape in shapes.items()}
            with cupysim.trace(execute=False) as trace:
                (ops.value_and_grad(function, wrt) if wrt else function)(**arrays, **options)
        peak = trace.peak_bytes
    else:
        arrays = {
            key: torch.empty(shape, dtype=getattr(torch, types[key].name), requires_grad=key in wrt)
            for key, shape in shapes.items()
        }
        with torch.profiler.profile(profile_memory=True) as profile, cupysim.trace(execute=False) as trace:
            result = function(**arrays, **options)
            if wrt:
                torch.autograd.grad(result, [arrays[key] for key in wrt], torch.empty_like(result))
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    extra = peak - sum(arrays[key].nbytes for key in wrt)
    assert extra > 0 and not trace.syncs
    return Counted(trace.launches, extra)


def _sized(record):
    """The loss's arrays of rows, whether it takes labels, and the other arguments that it needs."""
    parameters = inspect.signature(record.function).parameters
    example = make(next(iter(record.forms)), 2, 1, float32).arguments
    needed = {name: example[name] for name, each in parameters.items() if each.default is each.empty}
    return record.gradients, "labels" in needed, {name: x for name, x in needed.items() if np.ndim(x) == 0}


PAIRS = {
    **{record.function.__name__: _sized(record) for record in LOSSES},
    "batch_hard_triplet_loss": (("z",), True, {}),
    "koleo_loss": (("z",), False, {}),
}
TWO_VIEWS = dict.fromkeys(("barlow_twins_loss", "vicreg_loss"), (("z1", "z2"), False, {}))


def count_loss(library, name, rows, width, dtype, gradients=True, **options):
    embeddings, labelled, needed = (PAIRS | TWO_VIEWS)[name]
    shapes = dict.fromkeys(embeddings, (rows, width)) | ({"labels": (rows,)} if labelled else {})
    return count(library, name, dtype, shapes, embeddings if gradients else (), **needed, **options)


def fills_an_h100(launch):
    """A multiprocessor holds only one block of Hopper's mainloop, so most of a wave will do."""
    return np.prod(launch.grid) >= (0.85 * 132 if "Sm90" in launch.name else 132)


def fits_its_cards(launch):
    """sm80's blocks must go twice into an A100, and once into the 99 KiB of capability 8.6."""
    return launch.shared_bytes <= (227 if "Sm90" in launch.name else 80) << 10
