"""Memory for the calls that a CUDA graph captures.

A graph keeps addresses, not arrays. So what a captured call allocates must go to no one else while the graph
can be launched, although the call frees its workspace on return and the caller may drop a result.
"""

import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeAlias

import cupy

Allocator: TypeAlias = Callable[[int], cupy.cuda.MemoryPointer]

_LEGACY_STREAM = 1  # and 0
_CAPTURE_UNSUPPORTED = 900  # cudaError_t

_for_unknown_graphs: list["_GraphPool"] = []


def is_capturing(stream: int) -> bool:
    return stream > _LEGACY_STREAM and cupy.cuda.runtime.streamIsCapturing(stream)


class GraphAllocator(ABC):
    """An allocator whose memory, if it is taken during a capture, stays the graph's when it is freed."""

    @abstractmethod
    def __call__(self, size: int) -> cupy.cuda.MemoryPointer: ...


class _GraphPool(GraphAllocator):
    """One graph's blocks. Its later calls reuse those that its earlier ones freed, if the size is the same.

    CuPy's MemoryPool would not do: it gives up free blocks when memory is short, and never when it dies.
    """

    def __init__(self, source: Allocator) -> None:
        self._source = source
        self.idle: defaultdict[int, list[cupy.cuda.MemoryPointer]] = defaultdict(list)

    def __call__(self, size: int) -> cupy.cuda.MemoryPointer:
        try:
            block = self.idle[size].pop()
        except IndexError:
            block = self._new_block(size)
        memory = cupy.cuda.UnownedMemory(block.ptr, size, _Loan(self, size, block), block.device_id)
        return cupy.cuda.MemoryPointer(memory, 0)

    def _new_block(self, size: int) -> cupy.cuda.MemoryPointer:
        try:
            return self._source(size)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status == _CAPTURE_UNSUPPORTED:
                error.add_note("cupyops: A captured call allocates. Use begin_capture's default mode.")
            raise


class _Loan:
    """A block in use. A result that outlives its graph keeps only its own block."""

    def __init__(self, pool: _GraphPool, size: int, block: cupy.cuda.MemoryPointer) -> None:
        self._pool, self._size, self._block = weakref.ref(pool), size, block

    def __del__(self) -> None:
        if pool := self._pool():
            pool.idle[self._size].append(self._block)


def _cuda_malloc(size: int) -> cupy.cuda.MemoryPointer:
    return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)


def _new_pool(source: Allocator) -> _GraphPool:
    # A captured cudaMallocAsync that is never freed would let the graph be launched only once.
    pooled = isinstance(getattr(source, "__self__", None), cupy.cuda.MemoryAsyncPool)
    return _GraphPool(_cuda_malloc if pooled or source is cupy.cuda.malloc_async else source)


def _pool_of(stream: cupy.cuda.Stream, source: Allocator) -> _GraphPool:
    # `begin_capture` puts this list on its stream, and `end_capture` hands it to the Graph, which only keeps
    # it alive. The public way into it is a host function, which would stall every launch.
    kept = getattr(stream, "_graph_host_funcargs", None)
    if kept is None:  # the stream joined a capture by an event, or another library began it
        _for_unknown_graphs.append(pool := _new_pool(source))
        return pool
    for each in kept:
        if isinstance(each, _GraphPool):
            return each
    kept.append(pool := _new_pool(source))
    return pool


def enter_graph_memory(stream: cupy.cuda.Stream) -> ExitStack:
    """Until the result is closed, this thread allocates for the graph that `stream` is captured into."""
    scope = ExitStack()
    if not isinstance(allocator := cupy.cuda.get_allocator(), GraphAllocator):
        scope.enter_context(cupy.cuda.using_allocator(_pool_of(stream, allocator)))
    return scope
