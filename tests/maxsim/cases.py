"""Inputs for maxsim, its two paths, and the check of a call against float64."""

import cupy
import numpy as np
import pytest
import torch

import cupyops as ops
from cupyops._runtime import tuning
from tests import accuracy
from tests.support import bfloat16, float16, float32, float64, host, laid_out, rounded, widened
from tests.table.maxsim import OPS, maxsim

FORWARD = OPS[0]
# Each way that products are made: the path, the inputs' type and the precision.
WAYS = [
    ("tiles", bfloat16, "highest"),
    ("tiles", float32, "high"),
    ("blocks", float32, "highest"),
    ("wide_tiles", bfloat16, "highest"),
    ("wide_tiles", float32, "high"),
    pytest.param("tiles", float16, "highest", marks=pytest.mark.full),
    pytest.param("blocks", float16, "highest", marks=pytest.mark.full),
    pytest.param("blocks", bfloat16, "highest", marks=pytest.mark.full),
    pytest.param("blocks", float32, "high", marks=pytest.mark.full),
    pytest.param("blocks", float64, "highest", marks=pytest.mark.full),
]
each_way = pytest.mark.parametrize(("path", "dtype", "precision"), WAYS, ids=str)


PATHS = {
    "tiles": {"mainloop": ""},
    "wide_tiles": {"mainloop": "", "max_resident_width": 0, "candidate": 0},  # the K loop's largest tile
    "blocks": {"mainloop": "cublas"},
}


def on(path, **more):
    return tuning.override(**PATHS[path], separate_temporaries=True, **more)


def make(queries, docs, width, dtype, masked=True):
    """`queries` and `docs` are (texts, tokens). Each query's own `docs` are (queries, texts, tokens)."""
    rng = np.random.default_rng(0)
    inputs = {
        "query": rounded(rng.normal(size=(*queries, width)), dtype),
        "docs": rounded(rng.normal(size=(*docs, width)), dtype),
    }
    if masked:
        inputs |= {"query_mask": rng.random(queries) < 0.8, "doc_mask": rng.random(docs) < 0.7}
    return inputs


def run(inputs, grad=1.0, layout="dense", **options):
    """The scores and both gradients."""
    arrays = {name: laid_out(x, layout) for name, x in inputs.items()}
    grad = cupy.asarray(grad) if isinstance(grad, np.ndarray) else grad
    scores, gradients = ops.value_and_grad(ops.maxsim, grad=grad)(**arrays, **options)
    return [host(x) for x in (scores, *gradients)]


def bits(results):
    return [x.tobytes() for x in results]


def to_11_bits(x):
    """float16's significand without its limited range."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 2**11), exponent - 11)


def verify(inputs, layout="dense", precision="highest"):
    """With "high", the scores and the winners are those of the rounded tokens, and the gradients are sums of
    the tokens as given."""
    shape = len(inputs["query"]), inputs["docs"].shape[-3]
    grad = np.random.default_rng(1).normal(size=shape).astype(float32)
    scores, *gradients = results = run(inputs, grad, layout, precision=precision)
    assert [x.dtype for x in gradients] == [inputs["query"].dtype, inputs["docs"].dtype]

    exact = {name: widened(x) for name, x in inputs.items()}
    multiplied = exact | {name: to_11_bits(exact[name]) for name in ("query", "docs") if precision == "high"}
    FORWARD.verify([scores], multiplied)
    tensors = {name: torch.tensor(x, requires_grad=name in ("query", "docs")) for name, x in exact.items()}
    choosers = [torch.tensor(multiplied[name]) for name in ("query", "docs")]
    maxsim(**tensors, chosen_by=choosers).backward(torch.tensor(widened(grad)))
    for got, name in zip(gradients, ("query", "docs"), strict=True):
        accuracy.close(got, tensors[name].grad.numpy())
    return results
