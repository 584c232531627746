"""Runs a function in several processes, which form a process group on loopback."""

import datetime
import gc
import importlib
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import cupysim
from cupyops._runtime import launch
from tests.process import python

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PATIENCE = datetime.timedelta(minutes=5)
MODES = ["eager", pytest.param("inductor", marks=pytest.mark.full)]
NCCL = pytest.param("nccl", marks=pytest.mark.gpu)
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def prepared(function, mode):
    torch.compiler.reset()
    return function if mode == "eager" else torch.compile(function, fullgraph=True, backend=mode)


def on_ranks(function, ranks, folder, *words, backend="gloo"):
    """What `function(rank, *words)` returns on each rank. With NCCL each rank takes a GPU of its own."""
    if backend == "nccl" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    name = function.__module__, function.__name__
    python("-m", __name__, *name, backend, ranks, folder, *words, **_LOOPBACK)
    return [torch.load(folder / f"{rank}.pt", map_location="cpu") for rank in range(ranks)]


def _start_ranks(module, name, backend, ranks, folder, *words):
    """Imports take longer than most of these tests, so the ranks share them unless CUDA forbids a fork."""
    method = "fork" if cupysim.installed() else "spawn"
    gc.set_threshold(100_000)  # as conftest.py does
    importlib.import_module(module)
    gc.freeze()
    lock = torch.multiprocessing.get_context(method).Lock()
    arguments = module, name, backend, int(ranks), Path(folder), words, lock
    torch.multiprocessing.start_processes(_be_a_rank, arguments, int(ranks), start_method=method)


def _take_turns_to_compile(lock):
    """The ranks need each kernel at the same moment. One compiles it, and the others find it on disk."""
    compiled = launch._compiled

    def in_turn(kernel, device):
        with lock:
            return compiled(kernel, device)

    launch._compiled = in_turn


def _be_a_rank(rank, module, name, backend, ranks, folder, words, lock):
    if backend == "nccl":
        torch.cuda.set_device(rank)
    if cupysim.installed():  # on a card, loading a kernel may wait for a collective, and so for another rank
        _take_turns_to_compile(lock)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=PATIENCE)
    torch.save(getattr(importlib.import_module(module), name)(rank, *words), folder / f"{rank}.pt")
    dist.barrier()
    # torch.compile keeps the group alive, and a gloo thread that is still busy aborts an orderly exit.
    os._exit(0)


if __name__ == "__main__":
    _start_ranks(*sys.argv[1:])
