"""Small calls at ragged sizes that reach every consumer, each against NumPy in float64."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np

import cupyops as ops

from .._runtime.dtypes import DType
from .._runtime.tuning import override

NARROW, WIDE = 120, 328  # neither is a whole number of steps, and the second has more than a ring holds
SCALE = 8.0
# Of an error's norm over the result's, by the type. Each is a few roundings to that type.
_TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-5}
_GRAD = 1024.0  # keeps float16 gradients normal


class WrongResult(Exception):
    pass


class Rows:
    """Random rows, as the device has them and in float64."""

    def __init__(self, shape: Sequence[int], dtype: DType, seed: int, order: Any = "C") -> None:
        rounded = np.random.default_rng(seed).normal(size=shape).astype(dtype)
        self.on_device = cupy.asarray(np.asarray(rounded, order=order))
        self.exact = rounded.astype(np.float64)
        self._norms = np.linalg.norm(self.exact, axis=-1, keepdims=True)
        self.unit = self.exact / self._norms

    def gradient(self, of_unit: np.ndarray) -> np.ndarray:
        radial = self.unit * np.sum(of_unit * self.unit, axis=-1, keepdims=True)
        return _GRAD * (of_unit - radial) / self._norms


def _compare(what: str, got: cupy.ndarray, expected: Any, dtype: DType) -> None:
    error = np.linalg.norm(got.get().astype(np.float64) - expected) / np.linalg.norm(expected)
    if not error <= _TOLERANCES[dtype.name]:
        raise WrongResult(f"{what} is off by {error:.1e}")


def _cross_entropy(logits: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """The rows' mean, and its gradient. No logit is above SCALE, so they need no shift."""
    rows = np.arange(len(logits))
    sums = np.exp(logits).sum(axis=1, keepdims=True)
    dlogits = np.exp(logits) / sums
    dlogits[rows, targets] -= 1
    return np.mean(np.log(sums[:, 0]) - logits[rows, targets]), dlogits / len(logits)


def _compare_loss(results: Any, a: Rows, b: Rows, value: float, dlogits: np.ndarray) -> None:
    dtype = a.on_device.dtype
    got, (da, db) = results
    _compare("the loss", got, value, dtype)
    _compare("the first gradient", da, a.gradient(SCALE * dlogits @ b.unit), dtype)
    _compare("the second gradient", db, b.gradient(SCALE * dlogits.T @ a.unit), dtype)


def _with_gradients(loss: Callable[..., Any]) -> Callable[..., Any]:
    return ops.value_and_grad(loss, grad=_GRAD)


def clip(width: int, dtype: DType, rows: int = 650) -> None:
    a, b = (Rows((rows, width), dtype, seed) for seed in (0, 1))
    logits = SCALE * a.unit @ b.unit.T
    (of_rows, drows), (of_columns, dcolumns) = (
        _cross_entropy(x, np.arange(rows)) for x in (logits, logits.T)
    )
    results = _with_gradients(ops.clip_loss)(a.on_device, b.on_device, SCALE)
    _compare_loss(results, a, b, (of_rows + of_columns) / 2, (drows + dcolumns.T) / 2)


def info_nce(width: int, dtype: DType) -> None:
    a = Rows((201, width), dtype, 0)
    b = Rows((650, width), dtype, 1)
    results = _with_gradients(ops.info_nce_loss)(a.on_device, b.on_device, temperature=1 / SCALE)
    _compare_loss(results, a, b, *_cross_entropy(SCALE * a.unit @ b.unit.T, np.arange(201)))


def guided(width: int, dtype: DType) -> None:
    """The guide's cosines are 0 or 1, so rounding decides nothing. It leaves out each row's own group."""
    a, b = (Rows((330, width), dtype, seed) for seed in (0, 1))
    groups = np.arange(330) % 7
    guide = cupy.asarray(np.eye(width, dtype=dtype)[groups])
    left_out = (groups[:, None] == groups) & ~np.eye(330, dtype=bool)
    logits = np.where(left_out, -np.inf, SCALE * a.unit @ b.unit.T)
    options = {"guide_query": guide, "guide_key": guide, "max_negative_gap": -0.5, "temperature": 1 / SCALE}
    results = _with_gradients(ops.info_nce_loss)(a.on_device, b.on_device, **options)
    _compare_loss(results, a, b, *_cross_entropy(logits, np.arange(330)))


def transposed_classes(width: int, dtype: DType) -> None:
    a = Rows((201, width), dtype, 0)
    b = Rows((648, width), dtype, 1, order="F")
    labels = np.arange(201) * 3
    loss = _with_gradients(ops.margin_softmax_loss)
    results = loss(a.on_device, b.on_device, cupy.asarray(labels), scale=SCALE, arc_margin=0.0)
    _compare_loss(results, a, b, *_cross_entropy(SCALE * a.unit @ b.unit.T, labels))


def symmetric(width: int, dtype: DType) -> None:
    z = Rows((650, width), dtype, 0)
    logits = SCALE * z.unit @ z.unit.T
    np.fill_diagonal(logits, -np.inf)
    value, dlogits = _cross_entropy(logits, np.roll(np.arange(650), 325))
    with override(pairs_min_symmetric_rows=0):
        loss = _with_gradients(ops.nt_xent_loss)
        got, gradients = loss(z.on_device[:325], z.on_device[325:], temperature=1 / SCALE)
    _compare("the loss", got, value, dtype)
    for gradient, expected in zip(
        gradients, np.split(z.gradient(SCALE * (dlogits + dlogits.T) @ z.unit), 2), strict=True
    ):
        _compare("a gradient", gradient, expected, dtype)


def search(width: int, dtype: DType, queries: int = 201) -> None:
    query = Rows((queries, width), dtype, 0)
    corpus = Rows((1100, width), dtype, 1)
    scores = query.unit @ corpus.unit.T
    best, _ = ops.topk_similarity(query.on_device, corpus.on_device, k=5)
    _compare("the top scores", best, -np.sort(-scores)[:, :5], np.dtype(np.float32))
    ranks = ops.positive_rank(query.on_device, corpus.on_device)
    _compare("the ranks", ranks, (scores > scores.diagonal()[:, None]).sum(axis=1), np.dtype(np.float16))


def filtered_search(width: int, dtype: DType) -> None:
    """Sorted ids make it skip tiles."""
    z = Rows((650, width), dtype, 0)
    ids = np.arange(650) // 130
    scores = z.unit @ z.unit.T
    same = dict.fromkeys(("query_ids", "corpus_ids"), cupy.asarray(ids))
    best, _ = ops.topk_similarity(z.on_device, z.on_device, k=5, match="same", max_score=0.5, **same)
    wanted = np.where((ids[:, None] == ids) & (scores <= 0.5), scores, -1)
    _compare("the top scores", best, -np.sort(-wanted)[:, :5], np.dtype(np.float32))


def answers(width: int, dtype: DType) -> None:
    z = Rows((650, width), dtype, 0)
    targets = np.arange(603).reshape(201, 3)
    scores = z.unit[:201] @ z.unit.T
    expected = (scores[:, None] > np.take_along_axis(scores, targets, 1)[..., None]).sum(axis=2)
    ranks = ops.positive_rank(z.on_device[:201], z.on_device, targets=cupy.asarray(targets))
    _compare("the ranks", ranks, expected, np.dtype(np.float16))


def kmeans(width: int, dtype: DType) -> None:
    """Every point is a centroid too."""
    z = Rows((650, width), dtype, 0).on_device
    _, labels = ops.kmeans(z, 650, init=z[::-1], iterations=0, precision="high")
    _compare("the labels", labels, np.arange(650)[::-1], np.dtype(np.float32))


def nearest_rows(width: int, dtype: DType) -> None:
    z = Rows((650, width), dtype, 0)
    cosines = z.unit @ z.unit.T
    np.fill_diagonal(cosines, -np.inf)
    expected = -np.mean(np.log(2 - 2 * cosines.max(axis=1))) / 2
    _compare("the loss", ops.koleo_loss(z.on_device), expected, np.dtype(np.float32))


def maxsim(width: int, dtype: DType, tokens: int = 150) -> None:
    query = Rows((7, 29, width), dtype, 0)
    docs = Rows((750 // tokens, tokens, width), dtype, 1)
    expected = np.einsum("asd,btd->abst", query.exact, docs.exact, optimize=True).max(axis=3).sum(axis=2)
    _compare("the scores", ops.maxsim(query.on_device, docs.on_device), expected, np.dtype(np.float32))


def own_documents(width: int, dtype: DType) -> None:
    query = Rows((5, 29, width), dtype, 0)
    docs = Rows((5, 2, 150, width), dtype, 1)
    expected = np.einsum("asd,aktd->akst", query.exact, docs.exact, optimize=True).max(axis=3).sum(axis=2)
    _compare("the scores", ops.maxsim(query.on_device, docs.on_device), expected, np.dtype(np.float32))


def product(*, captured: bool = False) -> None:
    """Its inner size is long and ragged, which some releases of cuBLAS have cut short."""
    a, b = (Rows((37, 11_528), np.dtype(np.float16), seed) for seed in (0, 1))
    result = ops.matmul(a.on_device, b.on_device.T)
    if captured:
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            result = ops.matmul(a.on_device, b.on_device.T)
            graph = stream.end_capture()
            graph.launch()
            stream.synchronize()
    _compare("the product", result, a.exact @ b.exact.T, np.dtype(np.float16))


class Check(NamedTuple):
    name: str
    run: Callable[[], None]
    candidate: int = 0


def _check(
    function: Callable[..., None], width: int, dtype: str, candidate: int = 0, **options: int
) -> Check:
    name = f"{function.__name__.replace('_', ' ')}, width {width}, {dtype}"
    return Check(name, partial(function, width, np.dtype(dtype), **options), candidate)


# Between them they reach every shape of tile, both operands transposed, and both 16-bit types.
_FUSED = (
    _check(clip, NARROW, "bfloat16"),
    _check(clip, WIDE, "bfloat16"),
    _check(symmetric, NARROW, "bfloat16"),
    _check(info_nce, 250, "float16", 1),
    _check(info_nce, WIDE, "float16", 1),
    _check(guided, WIDE, "bfloat16"),
    _check(transposed_classes, NARROW, "bfloat16"),
    _check(transposed_classes, WIDE, "bfloat16", 2),
    _check(search, NARROW, "bfloat16"),
    _check(search, WIDE, "bfloat16"),
    _check(filtered_search, WIDE, "bfloat16"),
    _check(answers, NARROW, "bfloat16"),
    _check(kmeans, NARROW, "bfloat16"),
    _check(nearest_rows, NARROW, "bfloat16", 2),
    _check(maxsim, NARROW, "bfloat16", tokens=30),
    _check(maxsim, WIDE, "bfloat16"),
    _check(own_documents, NARROW, "bfloat16"),
)
CHECKS = {
    "sm90": _FUSED,
    "sm80": _FUSED,
    "stream": [_check(search, WIDE, dtype, queries=5) for dtype in ("bfloat16", "float32")],
    "cublas": (
        Check("a long product", product),
        _check(clip, WIDE, "bfloat16"),
        *(_check(each, NARROW, "float32") for each in (clip, search, nearest_rows, maxsim, own_documents)),
    ),
    "captured cublas": [Check("a product in a CUDA graph", partial(product, captured=True))],
}


def run(path: str, check: Check) -> None:
    """Nothing is split, so that each block goes round its ring of stages."""
    forced = path if path in ("sm90", "sm80", "cublas") else ""
    with override(mainloop=forced, refused=(), candidate=check.candidate, max_splits=1):
        check.run()
