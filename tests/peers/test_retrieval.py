"""The searches beside faiss and sentence-transformers' miner, and kmeans beside scikit-learn."""

import faiss
import numpy as np
import pytest
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from sentence_transformers.util import mine_hard_negatives, quantize_embeddings
from sklearn.cluster import KMeans

import cupyops.torch as ops
from tests.peers.comparison import DEVICE

WIDTH = 72
each_count = pytest.mark.parametrize("queries", [5, 40], ids=["streamed", "swept"])


def normal(rows, seed=0):
    return np.random.default_rng([rows, seed]).standard_normal((rows, WIDTH), np.float32)


def call(function, *arguments, **options):
    def moved(x):
        return torch.as_tensor(x, device=DEVICE) if isinstance(x, np.ndarray) else x

    results = function(*map(moved, arguments), **{name: moved(x) for name, x in options.items()})
    return [x.cpu().numpy() for x in results]


def searched(index, corpus, query, k, **options):
    index.add(corpus)
    return index.search(query, k, **options)


@each_count
@pytest.mark.parametrize("metric", ["dot", "euclidean"])
def test_a_masked_search_is_that_of_a_flat_index(queries, metric):
    query, corpus = normal(queries), normal(900)
    mask = np.arange(900) % 3 > 0
    index = (faiss.IndexFlatIP if metric == "dot" else faiss.IndexFlatL2)(WIDTH)
    selector = faiss.IDSelectorBatch(np.flatnonzero(mask))
    expected, places = searched(index, corpus, query, 10, params=faiss.SearchParameters(sel=selector))
    scores, indices = call(ops.topk_similarity, query, corpus, metric=metric, corpus_mask=mask)
    np.testing.assert_array_equal(indices, places)
    np.testing.assert_allclose(scores if metric == "dot" else scores**2, expected, rtol=2e-6)


@each_count
def test_int8_codes_rank_as_the_rows_that_they_stand_for(queries):
    """The manual's recipe. The offsets add the same to all of a query's scores."""
    query, corpus = normal(queries), normal(900)
    ranges = np.stack([corpus.min(0), corpus.max(0)])
    codes = quantize_embeddings(corpus, "int8", ranges=ranges)
    steps = (ranges[1] - ranges[0]) / 255
    offsets = ranges[0] + 128.5 * steps
    expected, places = searched(faiss.IndexFlatIP(WIDTH), codes * steps + offsets, query, 10)
    scores, indices = call(ops.topk_similarity, query * steps, codes, metric="dot")
    np.testing.assert_array_equal(indices, places)
    np.testing.assert_allclose(scores + (query @ offsets)[:, None], expected, rtol=2e-6)


@each_count
@pytest.mark.parametrize("precision", ["ubinary", "binary"])
def test_hamming_is_a_binary_index(queries, precision):
    query, corpus = (quantize_embeddings(normal(rows), precision) for rows in (queries, 900))
    expected, places = searched(faiss.IndexBinaryFlat(WIDTH), corpus.view(np.uint8), query.view(np.uint8), 10)
    scores, indices = call(ops.topk_similarity, query, corpus, metric="hamming")
    np.testing.assert_array_equal(-scores, expected)
    np.testing.assert_array_equal(indices, places)


@pytest.mark.parametrize(
    "bounds", [{"relative_margin": 0.05}, {"max_score": 0.4, "min_score": 0.05}], ids=["margin", "bounds"]
)
def test_mining_gives_the_peers_negatives(bounds):
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=DEVICE)
    names = [name for name in dir(np.ndarray) if not name.startswith("_")][:40]
    anchors = [f"numpy {name}" for name in names]
    corpus = [f"the array's {name} member" for name in names] + [f"torch {name}" for name in names]
    mined = mine_hard_negatives(
        Dataset.from_dict({"anchor": anchors, "positive": corpus[:40]}),
        model,
        corpus=corpus,
        range_max=len(corpus),
        num_negatives=3,
        verbose=False,
        **bounds,
    )
    query, rows = model.encode(anchors), model.encode(corpus)
    if "relative_margin" in bounds:
        bounds = {"max_score": 0.95 * (query * rows[:40]).sum(1)}
    _, indices = call(ops.topk_similarity, query, rows, 3, exclude=np.arange(40)[:, None], **bounds)
    ours = [(anchor, corpus[i]) for anchor, row in zip(anchors, indices, strict=True) for i in row]
    assert len(ours) == 120 and ours == list(zip(mined["anchor"], mined["negative"], strict=True))


@pytest.mark.parametrize("iterations", [1, 6])
def test_kmeans_takes_scikit_learns_rounds(iterations):
    x = normal(600) + 3 * normal(5, 1)[np.arange(600) % 5]
    peer = KMeans(12, init=x[:12], n_init=1, max_iter=iterations, tol=0).fit(x)
    centroids, labels = call(ops.kmeans, x, 12, init=x[:12], iterations=iterations)
    assert len(set(labels)) == 12 and peer.n_iter_ == iterations
    np.testing.assert_array_equal(labels, peer.labels_)
    np.testing.assert_allclose(centroids, peer.cluster_centers_, atol=5e-6)
