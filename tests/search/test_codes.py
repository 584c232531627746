"""Searches of int8 codes and of packed bits."""

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests.search.cases import integers, normal, on, on_device, verify_ranks, verify_topk
from tests.search.test_resources import MIB, MILLION
from tests.selection import full
from tests.support import bfloat16, float16, float32, float64, host, laid_out, traffic

pytestmark = pytest.mark.each_mainloop

int8, uint8 = np.dtype(np.int8), np.dtype(np.uint8)


def codes(rows, width, dtype=int8, seed=0):
    return np.random.default_rng([rows, seed]).integers(0, 256, (rows, width)).astype(uint8).view(dtype)


def count_for(path):
    return 13 if "stream" in path else 70


@pytest.mark.parametrize(
    ("dtype", "path"),
    [
        (bfloat16, "cramped_tiles"),
        (int8, "cramped_stream"),
        (float32, "cramped_stream"),
        (float32, "cramped_blocks"),
        full(int8, "wide_tiles"),
        full(float16, "tiles"),
        full(float16, "stream"),
        full(float64, "blocks"),
        full(float64, "stream"),
    ],
    ids=str,
)
@pytest.mark.parametrize("metric", ["cosine", "dot", full("euclidean")])
def test_int8_counts_as_its_numbers(dtype, path, metric):
    query = codes(count_for(path), 80) if dtype == int8 else normal(count_for(path), 80, dtype)
    corpus = codes(700, 80, seed=1)
    corpus[:2] = [[-128], [127]]
    with on(path):
        scores, _ = verify_topk(query, corpus, metric=metric)
    assert scores.dtype == (float64 if dtype == float64 else float32)


@pytest.mark.parametrize("path", ["cramped_tiles", "cramped_stream", full("wide_tiles"), full("blocks")])
@pytest.mark.parametrize(
    ("width", "dtype"), [(16, uint8), (16, int8), full(1, uint8), full(131, uint8)], ids=str
)
def test_hamming_is_exact_with_its_many_ties(path, width, dtype):
    query, corpus = codes(count_for(path), width, dtype), codes(700, width, dtype, 1)
    with on(path):
        scores, _ = verify_topk(query, corpus, k=20, metric="hamming")
        verify_topk(query, corpus, metric="hamming", largest=False)
        verify_topk(
            query, corpus, metric="hamming", max_score=scores[:, 10].copy(), min_score=float(scores.min())
        )
    differing = np.unpackbits(query[0].view(uint8) ^ corpus.view(uint8), axis=1).sum(1)
    assert scores.dtype == float32 and scores[0, 0] == -int(differing.min())


@pytest.mark.parametrize("path", ["tiles", "stream"])
@pytest.mark.parametrize(("metric", "width"), [("dot", 80), ("hamming", 16)])
def test_ranks(path, metric, width):
    query, keys = codes(count_for(path), width), codes(700, width, seed=1)
    with on(path):
        verify_ranks(query, keys, metric=metric, targets=integers(len(query), 700), ties="index")


@pytest.mark.parametrize("layout", ["transposed", "reversed", full("misaligned"), full("ragged")])
@pytest.mark.parametrize(("metric", "width"), [("dot", 80), ("hamming", 16)])
def test_any_layout_gives_the_same_bits(layout, metric, width):
    query, corpus = codes(13, width), codes(300, width, seed=1)
    expected = verify_topk(query, corpus, metric=metric)
    got = ops.topk_similarity(laid_out(query, layout), laid_out(corpus, layout), metric=metric)
    assert all((host(x) == y).all() for x, y in zip(got, expected, strict=True))


def test_candidates_are_rescored_from_codes():
    verify_topk(normal(3, 80), codes(300, 80), metric="dot", candidates=integers(150, 300).reshape(3, 50))


@pytest.mark.sim
@pytest.mark.parametrize(("metric", "width"), [("dot", 768), ("hamming", 96)])
def test_few_queries_read_the_corpus_once_at_its_own_size(metric, width):
    query, corpus = codes(1, width), codes(6_000_000 // width, width, seed=1)
    with cupysim.trace() as trace:
        on_device(ops.topk_similarity, query, corpus, metric=metric)
    assert corpus.nbytes < traffic(trace) <= 1.15 * corpus.nbytes
    assert any(each.flops for each in trace.launches) == (metric == "dot")  # on tensor cores


@pytest.mark.sim
@pytest.mark.parametrize("rows", [MILLION, 10 * MILLION])
@pytest.mark.parametrize(("metric", "width"), [("dot", 768), ("hamming", 96)])
@pytest.mark.parametrize(("queries", "most"), [(16, 16), (4096, 160)])
def test_the_corpus_is_never_converted_whole(queries, most, metric, width, rows):
    with cupysim.trace(execute=False):
        query, corpus = (cupy.ndarray((count, width), int8) for count in (queries, rows))
        with cupysim.trace(execute=False) as trace:
            ops.topk_similarity(query, corpus, metric=metric)
    assert trace.peak_bytes < most * MIB


@pytest.mark.parametrize(
    ("types", "metric", "message"),
    [
        ((float32, uint8), "hamming", "query must be packed bits"),
        ((uint8, float16), "hamming", "corpus must be packed bits"),
        ((uint8, int8), "hamming", "corpus must be uint8 like query"),
        ((float32, uint8), "dot", "corpus must be int8, .* unless metric is 'hamming'"),
        ((float32, np.int16), "dot", "corpus must be .*int8, uint8, float16"),
    ],
)
def test_a_wrong_type_is_named(types, metric, message):
    with pytest.raises(TypeError, match=message):
        on_device(ops.topk_similarity, *(np.zeros((2, 8), each) for each in types), metric=metric)
