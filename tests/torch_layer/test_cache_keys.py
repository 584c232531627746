"""After a warm call, one that differs in a single field of its cache key gets a plan of its own."""

import cupy
import pytest
import torch
import torch.nn.functional as F

import cupyops
import cupyops.torch as layer
from cupyops._runtime import tuning
from tests.torch_layer.tensors import normal

ROWS, WIDTH = 512, 256  # enough for the kernels that load whole packs


def view(flat, start=0, rows=ROWS, pitch=WIDTH):
    return flat.as_strided((rows, WIDTH), (pitch, 1), start)


CHANGES = {
    "alignment": lambda flat: view(flat, start=1),
    "shape": lambda flat: view(flat, rows=ROWS + 1),
    "strides": lambda flat: view(flat, pitch=2 * WIDTH),
    "type": lambda flat: view(flat.double()),
}
# One of each engine that keeps plans of its own.
FUNCTIONS = {"silu": F.silu, "softmax": lambda x: x.softmax(-1), "sum": torch.sum}


def on_tensors(name, x):
    return getattr(layer, name)(x)


def on_arrays(name, x):
    return torch.from_dlpack(getattr(cupyops, name)(cupy.from_dlpack(x)))


@pytest.fixture(autouse=True)
def no_plans_yet():
    with tuning.override():
        yield


@pytest.mark.parametrize("field", CHANGES)
@pytest.mark.parametrize(
    ("run", "name"), [(on_tensors, "silu"), (on_tensors, "softmax"), *((on_arrays, x) for x in FUNCTIONS)]
)
def test_each_field_of_an_array(run, name, field):
    flat = normal(2 * ROWS * WIDTH).abs()
    for x in (view(flat), CHANGES[field](flat)):
        torch.testing.assert_close(run(name, x), FUNCTIONS[name](x.double()).to(x.dtype))


def test_a_sign_that_is_not_in_memory():
    x = normal(ROWS, WIDTH)
    for each in (x, x._neg_view()):
        torch.testing.assert_close(layer.silu(each), F.silu(each))


def test_an_options_value_and_its_type():
    x = normal(ROWS, WIDTH)
    for dim in (0, 1):
        torch.testing.assert_close(layer.softmax(x, dim=dim), x.softmax(dim))
    with pytest.raises(TypeError, match="dim must be an integer"):
        layer.softmax(x, dim=True)


def test_whether_a_float_is_zero():
    query, key = normal(6, 8), normal(6, 8, seed=1)
    cosines = F.normalize(query.double()) @ F.normalize(key.double()).T
    for hardness in (0.0, 3.0):
        logits = cosines / 0.5 + hardness * (cosines - cosines.diag().diag())
        got = layer.info_nce_loss(query, key, temperature=0.5, hardness=hardness)
        torch.testing.assert_close(got, -logits.log_softmax(1).diag().mean().float())
