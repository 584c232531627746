"""One rank's memory and traffic in a group of any size, on torch's fake process group."""

import itertools
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

import cupysim

MIB = 1 << 20
COLLECTIVES = (
    *("all_gather", "all_gather_single", "all_gather_into_tensor", "all_to_all", "all_to_all_single"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor", "all_reduce"),
)


class Counted(NamedTuple):
    peak: int  # with the gradients
    sent: int  # the other ranks' share of each collective's larger array, and twice that for an all-reduce
    flops: int  # of cuBLAS
    launches: list
    collectives: list  # the bytes of each


@contextmanager
def as_one_of(ranks):
    dist.init_process_group("fake", store=FakeStore(), rank=ranks // 2, world_size=ranks)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def count(work):
    """Our kernels are skipped."""
    sent = []

    def counting(name):
        collective = getattr(dist, name)

        def counted(*arguments, **options):
            sizes = (
                sum(x.nbytes for x in tree_leaves(each) if isinstance(x, torch.Tensor)) for each in arguments
            )
            sent.append(max(sizes) * (1 + (name == "all_reduce")))
            return collective(*arguments, **options)

        return counted

    with (
        mock.patch.multiple(dist, **{name: counting(name) for name in COLLECTIVES if hasattr(dist, name)}),
        torch.profiler.profile(profile_memory=True) as profile,
        cupysim.trace(execute=False) as trace,
    ):
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    share = 1 - 1 / dist.get_world_size()
    return Counted(
        peak, round(share * sum(sent)), sum(each.flops for each in trace.launches), trace.launches, sent
    )


def count_clip_module(kind, rows, ranks, **options):
    with as_one_of(ranks) as group:
        loss = kind(local_loss=True, gather_with_grad=True, rank=group.rank(), world_size=ranks, **options)
        image, text = (torch.zeros(rows, 768, requires_grad=True) for _ in range(2))
        scale = torch.tensor(14.0, requires_grad=True)
        return count(lambda: loss(image, text, scale).backward())
