"""Device time, host time and peak memory of a call. CuPy and torch share the default stream."""

import math
import statistics
import time
from contextlib import contextmanager
from unittest import mock

import cupy
import torch

import cupysim
from bench.contenders import DEVICE

_SECONDS = 0.1  # to spend on the rounds of one case
_MIN_ROUNDS, _MAX_ROUNDS = 5, 50
_HOST_ROUNDS, _HOST_CALLS = 30, 15
_clock = 0.0


def manual_clock():
    """pytest-benchmark's timer. It advances only by the times that `run_rounds` is given."""
    return _clock


def run_rounds(benchmark, measure, rounds):
    """Has pytest-benchmark record what `measure` returns as the seconds of each round."""

    def one_round():
        global _clock
        _clock += measure()

    benchmark.pedantic(one_round, rounds=rounds)


class Meter:
    def __init__(self, tiny):
        self._tiny = tiny
        self._flush_buffer = torch.randn(1 << (8 if tiny else 28), device=DEVICE)
        source = cupy.from_dlpack(self._flush_buffer)
        target = cupy.empty_like(source)
        self._flush_seconds = self._median(self._flush_buffer.sum)
        self.copy_bandwidth = 2 * source.nbytes / self._median(lambda: cupy.copyto(target, source))

    def run(self, benchmark, call):
        """Times a call. It must have run before, so that its kernels are already compiled."""
        peak = peak_bytes(call)
        host, wall = _back_to_back(call, 1 if self._tiny else _MIN_ROUNDS)
        benchmark.extra_info.update(
            peak_bytes=peak, host_seconds=host, wall_seconds=wall, copy_bandwidth=self.copy_bandwidth
        )
        flushes = 1 if self._tiny else math.ceil(2 * host / self._flush_seconds)
        rounds = 1 if self._tiny else _rounds(wall + flushes * self._flush_seconds)
        run_rounds(benchmark, lambda: self._device_seconds(call, flushes), rounds)

    def run_by_wall_clock(self, benchmark, call):
        """Like `run`, but a round is the wall time of calls made back to back, so host time counts too."""
        calls, peak = 1 if self._tiny else _MIN_ROUNDS, peak_bytes(call)
        samples = []

        def one_round():
            samples.append(_back_to_back(call, calls))
            return samples[-1][1]

        rounds = 1 if self._tiny else _rounds(calls * _back_to_back(call, calls)[1])
        run_rounds(benchmark, one_round, rounds)
        host, wall = map(statistics.median, zip(*samples, strict=True))
        benchmark.extra_info.update(
            peak_bytes=peak, host_seconds=host, wall_seconds=wall, copy_bandwidth=self.copy_bandwidth
        )

    def _median(self, call):
        return statistics.median(self._device_seconds(call, 1) for _ in range(_MAX_ROUNDS))

    def _device_seconds(self, call, flushes):
        """Reads a large buffer first, which flushes L2 and keeps the device busy while the host enqueues."""
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        for _ in range(flushes):
            self._flush_buffer.sum()
        start.record()
        call()
        end.record()
        end.synchronize()
        return cupy.cuda.get_elapsed_time(start, end) / 1000


def _rounds(seconds_per_round):
    return min(max(round(_SECONDS / seconds_per_round), _MIN_ROUNDS), _MAX_ROUNDS)


def _back_to_back(call, calls):
    """The median host time of a call, and the wall time per call until the device is done."""
    cupy.cuda.runtime.deviceSynchronize()
    host, start = [], time.perf_counter()
    for _ in range(calls):
        before = time.perf_counter()
        call()
        host.append(time.perf_counter() - before)
    cupy.cuda.runtime.deviceSynchronize()
    return statistics.median(host), (time.perf_counter() - start) / calls


class HostTimer:
    """Times calls on the host. The simulator's cuBLAS is slow Python, so the time in it is left out."""

    def __init__(self):
        self.gemms, self._gemm_seconds = 0, 0.0

    @contextmanager
    def without_simulated_gemms(self):
        if not cupysim.installed():
            yield
            return
        from cupy_backends.cuda.libs import cublas

        gemm = cublas.gemmStridedBatchedEx

        def timed_gemm(*arguments):
            start = time.perf_counter()
            gemm(*arguments)
            self._gemm_seconds += time.perf_counter() - start
            self.gemms += 1

        with mock.patch.object(cublas, "gemmStridedBatchedEx", timed_gemm):
            yield

    def compare(self, benchmark, call, peer):
        """Benchmarks `call`, and returns the seconds of its rounds and of the peer's.

        The two take turns, so that a busy spell on the machine slows both.
        """
        ours, theirs = [], []

        def one_round():
            theirs.append(self._median(peer))
            ours.append(self._median(call))
            return ours[-1]

        run_rounds(benchmark, one_round, _HOST_ROUNDS)
        return ours, theirs

    def _median(self, call):
        cupy.cuda.runtime.deviceSynchronize()  # a full launch queue would block the host
        seconds = []
        for _ in range(_HOST_CALLS):
            self._gemm_seconds = 0.0
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start - self._gemm_seconds)
        return statistics.median(seconds)


class _PoolPeak(cupy.cuda.MemoryHook):
    used = peak = 0

    def malloc_postprocess(self, mem_size, **_):
        self.used += mem_size
        self.peak = max(self.peak, self.used)

    def free_postprocess(self, mem_size, **_):
        self.used -= mem_size


def peak_bytes(call):
    """The most memory that the call holds at once in CuPy's pool and in torch's, its results included."""
    on_gpu = not cupysim.installed()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc), _PoolPeak() as pool:
        call()
    return pool.peak + (torch.cuda.max_memory_allocated() - before if on_gpu else 0)
