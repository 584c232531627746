"""Capturing work on CuPy's streams, and the functions that a graph must be able to hold."""

import contextlib
import gc

import cupy

SEARCHES = ("topk_similarity", "positive_rank", "kmeans", "maxsim", "splade_pool")
OTHERS = ("cross_entropy", "soft_cross_entropy", "nt_xent_softmax", "cross_correlation", "sinkhorn_center")


def is_loss_or_search(op):
    name = op.name.removesuffix("_backward")
    return name.endswith("_loss") or name in (*SEARCHES, *OTHERS)


@contextlib.contextmanager
def no_collection():
    """Without a pool, an earlier test's garbage would be a cudaFree, which a strict capture refuses."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def captured(stream, work, mode=None):
    """The graph, and what `work` returned."""
    with stream:
        stream.begin_capture(mode)
        try:
            results = work()
        except BaseException:
            with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
                stream.end_capture()
            raise
        return stream.end_capture(), results
