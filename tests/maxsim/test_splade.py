"""splade_pool's values and gradients: sizes, masks, ties, special values and bad input."""

import cupy
import numpy as np
import pytest
import torch

import cupyops as ops
import cupyops.torch as layer
import cupysim
from tests import accuracy
from tests.maxsim.cases import bits, each_way, on, to_11_bits
from tests.maxsim.test_values import zeros
from tests.selection import INDUCTOR
from tests.support import LAYOUTS, bfloat16, float32, float64, host, laid_out, rounded, widened
from tests.table.maxsim import check_pooled
from tests.torch_layer.tensors import DEVICE, array, tensor

pytestmark = pytest.mark.each_mainloop

LEARNT = ("hidden", "weight", "bias")


def make(texts, tokens, words, width, dtype, without=()):
    """About half of the words are shut."""
    rng = np.random.default_rng(0)
    inputs = {
        "hidden": rounded(rng.normal(size=(texts, tokens, width)), dtype),
        "weight": rounded(rng.normal(size=(words, width)) / max(width, 1) ** 0.5, dtype),
        "bias": rounded(rng.normal(size=words) - 2, dtype),
        "mask": rng.random((texts, tokens)) < 0.7,
    }
    return {name: x for name, x in inputs.items() if name not in without}


def run(inputs, grad=1.0, layout="dense", **options):
    """The values and the gradients."""
    arrays = {name: laid_out(x, layout) for name, x in inputs.items()}
    grad = laid_out(grad, layout) if isinstance(grad, np.ndarray) else grad
    values, gradients = ops.value_and_grad(ops.splade_pool, grad=grad)(**arrays, **options)
    return [host(x) for x in (values, *gradients)]


def verify(inputs, layout="dense", precision="highest"):
    """With "high", the logits are those of the rounded rows, and the gradients sums of the rows as given."""
    shape = len(inputs["hidden"]), len(inputs["weight"])
    grad = np.random.default_rng(1).normal(size=shape).astype(float32)
    values, *gradients = results = run(inputs, grad, layout, precision=precision)
    names = [name for name in LEARNT if name in inputs]
    assert [x.dtype for x in gradients] == [inputs[name].dtype for name in names]

    exact = {name: widened(x) for name, x in inputs.items()}
    multiplied = exact | {name: to_11_bits(exact[name]) for name in LEARNT[:2] if precision == "high"}
    tensors = {name: torch.tensor(x) for name, x in multiplied.items()}
    logits = torch.nn.functional.linear(*(tensors[name] for name in names)).requires_grad_()
    # As the paper has it: the activation of every logit, and then the maximum.
    counts = tensors["mask"][..., None] if "mask" in tensors else 1
    expected = (logits.relu().log1p() * counts).max(1).values
    check_pooled(values, expected.detach().numpy(), **multiplied)
    dlogits = torch.autograd.grad(expected, logits, torch.tensor(widened(grad)))[0].numpy()
    references = dlogits @ exact["weight"], np.tensordot(dlogits, exact["hidden"], ((0, 1), (0, 1)))
    for got, reference in zip(gradients, (*references, dlogits.sum((0, 1))), strict=False):
        accuracy.close(got, reference)
    return results


@each_way
def test_sizes_around_tiles_and_warps(path, dtype, precision):
    with on(path):
        verify(make(3, 50, 300, 128, dtype), precision=precision)
        verify(make(2, 115, 37, 128, dtype, without=("bias", "mask")), precision=precision)


@pytest.mark.parametrize(("path", "dtype"), [("tiles", bfloat16), ("blocks", float32)], ids=str)
def test_chunks_blocks_and_splits(path, dtype):
    small = {"maxsim_chunk_bytes": 600, "maxsim_block_bytes": 4000, "maxsim_block_rows": 20}
    with on(path, **small, maxsim_docs_per_thread=1):
        verify(make(131, 7, 45, 64, dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    verify(make(3, 9, 21, 64, bfloat16), layout)


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_mixed_types_as_under_autocast(precision):
    inputs = make(3, 9, 21, 64, float32)
    inputs |= {"hidden": rounded(inputs["hidden"], bfloat16), "bias": rounded(inputs["bias"], bfloat16)}
    assert verify(inputs, precision=precision)[0].dtype == float32


def test_padding_is_never_seen_and_a_text_without_tokens_does_not_get_the_bias():
    inputs = make(3, 50, 21, 128, bfloat16)
    inputs["bias"] = np.abs(inputs["bias"])
    inputs["mask"][1] = False
    inputs["mask"][2, :40] = False
    values, dhidden, *_ = verify(inputs)
    assert not values[1].any() and values[::2].all() and not dhidden[~inputs["mask"]].any()
    clean = bits(run(inputs))
    inputs["hidden"][~inputs["mask"]] = np.nan
    assert bits(run(inputs)) == clean


def test_a_tie_goes_to_the_first_token_that_counts():
    inputs = make(9, 9, 21, 64, bfloat16, without=["bias"])
    inputs["hidden"][:] = inputs["hidden"][0, 0]
    inputs["mask"] = np.arange(9) >= np.arange(9)[:, None]
    np.testing.assert_array_equal(run(inputs)[1].any(2), np.eye(9, dtype=bool))


def test_special_logits():
    """The products are 0, so the bias is the logit. A shut word passes nothing on, even of a NaN."""
    inputs = make(1, 9, 6, 64, float32, without=["mask"])
    inputs["weight"][:] = 0
    inputs["bias"][:] = 0, -1, -np.inf, 1e-20, np.inf, np.nan
    values, _, dweight, dbias = run(inputs, np.array([[np.nan, np.inf, np.nan, 2, 2, 2]], float32))
    accuracy.exact(values[0], np.array([0, 0, 0, 1e-20, np.inf, np.nan], float32))
    accuracy.exact(dbias, np.array([0, 0, 0, 2, 0, np.nan]))
    assert not dweight[:3].any() and np.isnan(dweight[5]).all()


def test_a_nan_in_a_token_that_counts_reaches_all_words_of_its_text():
    inputs = make(3, 9, 21, 64, bfloat16, without=["mask"])
    inputs["hidden"][1, 4, 7] = np.nan
    assert np.isnan(run(inputs)[0]).sum(1).tolist() == [0, 21, 0]


@pytest.mark.parametrize("empty", range(3))
def test_no_texts_tokens_or_words_give_zeros(empty):
    texts, tokens, words = (0 if axis == empty else 2 + axis for axis in range(3))
    inputs = make(texts, tokens, words, 8, float32)
    results = run(inputs | {"bias": np.ones(words, float32)})
    assert [x.shape for x in results] == [(texts, words), *(inputs[name].shape for name in LEARNT)]
    assert not any(x.any() for x in results)


def test_rows_without_a_width_give_the_bias():
    inputs = make(2, 3, 2, 0, float32, without=["mask"]) | {"bias": np.array([3, -1], float32)}
    values, *_, dbias = run(inputs)
    accuracy.close(values, np.log([[4.0, 1.0]] * 2))
    assert dbias.tolist() == [0.5, 0]


@pytest.mark.parametrize("without", [(), ("bias",)], ids=str)
@pytest.mark.parametrize(("dtype", "precision"), [(bfloat16, "highest"), (float32, "high")], ids=str)
def test_all_entries_agree_to_the_bit(dtype, precision, without):
    inputs = make(3, 50, 37, 128, dtype, without)
    expected = bits(run(inputs, precision=precision))
    arrays = {name: cupy.asarray(x) for name, x in inputs.items()} | {"precision": precision}
    apart = ops.splade_pool(**arrays), *ops.splade_pool_backward(1.0, **arrays)
    assert bits(map(host, apart)) == expected
    assert both_passes(torch.autocast(DEVICE, torch.bfloat16)(layer.splade_pool), inputs, "auto") == expected


def both_passes(function, inputs, precision="highest"):
    tensors = {name: tensor(x).requires_grad_(name in LEARNT) for name, x in inputs.items()}
    values = function(**tensors, precision=precision)
    values.sum().backward()
    return bits(map(array, (values, *(x.grad for x in tensors.values() if x.requires_grad))))


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_one_graph_serves_every_batch_and_length(backend):
    torch.compiler.reset()
    compiled = torch.compile(layer.splade_pool, fullgraph=True, dynamic=True, backend=backend)
    for step, size in enumerate([(3, 9), (6, 30)]):
        inputs = make(*size, 21, 64, float32)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert both_passes(compiled, inputs) == bits(run(inputs))


@pytest.mark.sim
def test_block_order_changes_no_bit():
    inputs = make(3, 50, 300, 128, bfloat16)
    expected = bits(run(inputs))
    with cupysim.block_order("reverse"):
        assert bits(run(inputs)) == expected


@pytest.mark.parametrize(
    "grad",
    [np.full((), 0.5, float64), np.full((3, 1), 0.5, bfloat16), np.full(21, 0.5, float32)],
    ids=lambda x: str(x.shape),
)
def test_grad_broadcasts_and_has_any_float_type(grad):
    inputs = make(3, 9, 21, 64, float32)
    assert bits(run(inputs, grad)) == bits(run(inputs, np.full((3, 21), 0.5, float32)))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (lambda: {"hidden": zeros(5, 8)}, ValueError, r"hidden must have shape \(texts, tokens, width\)"),
        (lambda: {"hidden": zeros(3, 5, 8, dtype=np.int32)}, TypeError, "hidden must be"),
        (lambda: {"hidden": zeros(1, 2**31, 8)}, ValueError, r"hidden must .* at most 2\^30"),
        (lambda: {"weight": zeros(8)}, ValueError, r"weight must have shape \(words, width\)"),
        (lambda: {"weight": zeros(8, 4)}, ValueError, "weight must have width 8 like hidden, got 4"),
        (lambda: {"weight": zeros(2**31, 8)}, ValueError, r"weight must have at most 2\^30 rows"),
        (lambda: {"bias": zeros(1, 4)}, ValueError, r"bias must have shape \(4,\)"),
        (lambda: {"mask": zeros(5, 3, dtype=bool)}, ValueError, r"mask must have shape \(3, 5\)"),
        (lambda: {"mask": zeros(3, 5)}, TypeError, "mask must be bool or an integer type"),
        (lambda: {"grad": zeros(4, 3)}, ValueError, r"grad must broadcast to shape \(3, 4\)"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    with pytest.raises(error, match=f"^splade_pool_backward: {words}"):
        ops.splade_pool_backward(**{"grad": 1.0, "hidden": zeros(3, 5, 8), "weight": zeros(4, 8)} | changes())


def test_the_gradient_of_an_absent_bias_is_refused():
    with pytest.raises(ValueError, match="bias must be given if wrt names it"):
        ops.value_and_grad(ops.splade_pool, "bias")(zeros(3, 5, 8), zeros(4, 8))
