"""Operands that are read where they lie give the results of staged ones."""

import numpy as np
import pytest

import cupyops as ops
from tests.contrastive.cases import make, on
from tests.selection import cross
from tests.support import bfloat16, float16, host, laid_out, rounded

pytestmark = pytest.mark.each_mainloop

PATHS = ("tiles", "windowed_tiles", "wide_tiles", "wide_windowed_tiles", "blocks")


def results(case, layout):
    arguments = case.on_device() | {"weight": laid_out(case.arguments["weight"], layout)}
    value, gradients = ops.value_and_grad(case.loss, grad=1024.0)(**arguments)
    return host(value), [host(each) for each in gradients]


@pytest.mark.parametrize(
    ("path", "dtype", "width"),
    cross(
        PATHS,
        (bfloat16, float16),
        (8, 64, 72, 128, 200, 256, 264),
        usual=[(path, bfloat16, 72) for path in PATHS] + [("windowed_tiles", float16, 200)],
    ),
)
def test_class_weights_in_any_layout(path, dtype, width):
    case = make("arcface", 80, width, dtype)  # 200 classes, so that a transposed row is whole packs
    with on(path):
        dense, transposed, strided = (results(case, each) for each in ("dense", "transposed", "second_half"))
        staged = results(case, "misaligned")
    for each in (dense, transposed, strided, staged):
        case.verify(*each, case.embeddings, 1024.0)
    if path != "blocks":  # cuBLAS may sum another layout in another order
        assert dense[0] == transposed[0] == strided[0]


@pytest.mark.parametrize("path", ["tiles", "wide_tiles", "wide_windowed_tiles"])
@pytest.mark.parametrize(("dtype", "reach"), [(float16, 7), (bfloat16, 15)], ids=str)
def test_class_weights_of_very_different_lengths(dtype, reach, path):
    """Their inverse norms scale the dlogits, where a staged row's scale is always near 1."""
    case = make("arcface", 48, 72, dtype)
    weight = case.arguments["weight"]
    lengths = np.exp(np.linspace(-reach, reach, len(weight)))[:, None]
    weight = rounded(rounded(weight, np.float64) * lengths, dtype)
    weight[-1] = 0
    with on(path):
        case.but(weight=weight).check(("z",), 64.0)
