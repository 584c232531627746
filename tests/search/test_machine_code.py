"""The Search kernels through the real compiler: every architecture, tensor cores, and no spills."""

import cupy
import numpy as np
import pytest

import cupyops as ops
from tests.search.cases import card, integers, normal, on, on_device, planned
from tests.selection import cross
from tests.support import FLOATS, bfloat16, float16, float32
from tests.toolchain import ARCHITECTURES, SPILL_FREE, is_fused, launched_kernels, machine_code, sound_code

pytestmark = pytest.mark.extended
IDS = integers(8, 3)
LISTS = integers(16, 8).reshape(8, 2)
CALLS = {
    "topk": lambda z, **more: on_device(ops.topk_similarity, z, z, **more),
    "topk_ids": lambda z, **more: on_device(
        ops.topk_similarity, z, z, query_ids=IDS, corpus_ids=IDS, match="other", **more
    ),
    "bounded": lambda z, **more: on_device(ops.topk_similarity, z, z, max_score=0.5, exclude=LISTS, **more),
    "earlier": lambda z, **more: on_device(
        ops.topk_similarity, z, z, query_ids=IDS, corpus_ids=IDS, match="earlier", **more
    ),
    "rank": lambda z, **more: on_device(ops.positive_rank, z, z, **more),
    "rank_by_index": lambda z, **more: on_device(ops.positive_rank, z, z, ties="index", **more),
    "answers": lambda z, **more: on_device(ops.positive_rank, z, z, targets=LISTS, **more),
    "kmeans": lambda z, precision="high", **more: on_device(
        ops.kmeans, z, 2, iterations=1, precision=precision, **more
    ),
    "batch_hard": lambda z, **more: on_device(ops.batch_hard_triplet_loss_backward, 1.0, z, IDS, **more),
    "koleo": lambda z, metric, **more: on_device(ops.koleo_loss_backward, 1.0, z, **more),
}
METRICS = ("cosine", "euclidean")  # "dot" has the kernels of "cosine"


def kernels_of(name, metric, dtype, width, path, **options):
    with on(path), launched_kernels() as kernels:
        CALLS[name](normal(8, width, dtype), metric=metric, **options)
    return kernels


@pytest.mark.parametrize(
    ("name", "metric", "dtype", "architecture"),
    cross(CALLS, METRICS, FLOATS, (75, *SPILL_FREE), essential=(CALLS, ["cosine"], [bfloat16], [90])),
)
def test_the_cublas_path_and_what_both_share(name, metric, dtype, architecture):
    for precision in ("highest", "high") if dtype == float32 else ("highest",):
        for kernel in kernels_of(name, metric, dtype, 72, "blocks", precision=precision):
            sound_code(kernel, architecture)


@pytest.mark.parametrize(
    ("name", "metric", "dtype", "width", "architecture"),
    [
        *cross(
            *(CALLS, METRICS, (float16, bfloat16), (64, 128, 192, 256), SPILL_FREE),
            usual=[("topk_ids", "cosine", bfloat16, 128, 90)],
            essential=(CALLS, ["cosine"], [bfloat16], [128], [90]),
        ),
        *cross(CALLS, ["cosine"], [bfloat16], [128], sorted({*ARCHITECTURES[1:]} - {*SPILL_FREE})),
    ],
)
def test_the_tensor_core_path(name, metric, dtype, width, architecture):
    (sweep,) = (k for k in kernels_of(name, metric, dtype, width, "tiles") if is_fused(k))
    sound_code(sweep, architecture)


@pytest.mark.parametrize(
    ("query_type", "metric", "path", "architecture"),
    cross(
        *(("int8", "float32"), ("dot", "hamming"), ("stream", "blocks"), SPILL_FREE),
        essential=(["int8"], ["dot", "hamming"], ["stream"], [90]),
    ),
)
def test_codes_and_candidates(query_type, metric, path, architecture):
    codes = np.ones((8, 80), np.int8)
    query = codes if metric == "hamming" else codes.astype(query_type)
    with on(path), launched_kernels() as kernels:
        for filters in ({}, {"max_score": 0.0}, {"candidates": LISTS}):
            on_device(ops.topk_similarity, query, codes, metric=metric, **filters)
    for kernel in kernels:
        sound_code(kernel, architecture)


@pytest.mark.sim
@pytest.mark.parametrize(
    ("name", "metric", "width", "architecture"),
    cross(
        *(("topk", "topk_ids", "rank"), METRICS, (128, 256, 768), ARCHITECTURES[1:]),
        usual=[("topk", "cosine", 128, 90), ("topk_ids", "euclidean", 768, 100)],
    ),
)
def test_a_large_search_has_a_loop_under_32_kb_and_no_spill(name, metric, width, architecture):
    function = ops.positive_rank if name == "rank" else ops.topk_similarity
    ids = cupy.ndarray(4096, np.int64)
    options = {"query_ids": ids, "corpus_ids": ids, "match": "other"} if name == "topk_ids" else {}
    shared_bytes = {80: 163, 86: 99, 120: 99}.get(architecture, 227) << 10
    with card(shared_bytes=shared_bytes), on("tiles"):
        launches = planned(function, bfloat16, (4096, width), (4096, width), metric=metric, **options)
    (sweep,) = {each.kernel for each in launches if is_fused(each.kernel)}
    code = machine_code(sweep, architecture)
    assert not code.spills
    # What follows the last exit is out of line. An instruction has 16 bytes.
    in_line = max(i for i, opcode in enumerate(code.instructions) if opcode == "EXIT")
    assert 16 * in_line < 32_000
