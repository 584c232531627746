"""Batches with nothing to contrast, values that are not finite, inputs as users have them, and mistakes."""

import cupy
import numpy as np
import pytest

import cupyops as ops
from tests.contrastive.cases import ALL_FORMS, each_form_type_and_path, main_types, make, on
from tests.support import (
    FLOATS,
    INTEGERS,
    bfloat16,
    device,
    float16,
    float32,
    float64,
    host,
    laid_out,
    rounded,
)

pytestmark = pytest.mark.each_mainloop


@each_form_type_and_path(main_types, ("nt_xent", "clip", "supcon"))
def test_one_pair_has_no_loss_and_no_gradient(form, dtype, path):
    case = make(form, 1, 72, dtype)
    with on(path):
        value, gradients = case.run(case.differentiable)
    assert value == 0 and not any(gradient.any() for gradient in gradients)


@each_form_type_and_path(main_types, ("moco",))
def test_an_empty_queue_or_no_queries(form, dtype, path):
    case = make(form, 5, 72, dtype)
    with on(path):
        case.but(negatives=case.arguments["negatives"][:0]).check()
        case.but(query=case.arguments["query"][:0], reduction="sum").check()


@pytest.mark.parametrize("form", ALL_FORMS)
def test_no_width(form):
    make(form, 5, 0, float32).check()


@each_form_type_and_path(main_types, ("supcon",))
def test_rows_without_positives_or_without_negatives(form, dtype, path):
    case = make(form, 20, 72, dtype)
    with on(path):
        case.but(labels=np.minimum(np.arange(40), 30)).check()
        case.but(labels=np.zeros(40, int)).check()
        value, gradients = case.but(labels=np.arange(40)).run(case.differentiable)
    assert value == 0 and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("ids", INTEGERS, ids=str)
def test_ids_of_any_type_and_strides(ids):
    """Negatives without ids equal no id, and ids that differ only in their high bits differ."""
    case, info = make("retrieval", 20, 8, float32), np.iinfo(ids)
    choices = np.array([0, info.min, info.max, 1 << info.bits - 2], ids)
    picks = np.arange(23) % 4
    expected = case.but(key_ids=np.unique(choices, return_inverse=True)[1][picks]).run(("query",))
    arguments = case.on_device() | {"key_ids": laid_out(choices[picks], "reversed")}
    value, (gradient,) = ops.value_and_grad(case.loss, "query")(**arguments)
    assert (host(value), host(gradient).tobytes()) == (expected[0], expected[1][0].tobytes())
    case.but(key_ids=np.zeros(23, int)).check(("query",))


def test_ids_of_two_types_compare_by_value():
    case = make("retrieval", 20, 8, float32)
    case.but(key_ids=np.int8([-1, 2, 3] * 8)[:23], negative_ids=np.int64([-1, 255, 2, 9] * 5)).check()


def test_a_float32_queue_beside_16_bit_queries():
    case = make("moco", 20, 72, float32)
    case = case.but(
        query=rounded(case.arguments["query"], bfloat16), key=rounded(case.arguments["key"], float16)
    )
    value, gradients = case.run(case.embeddings)
    assert [x.dtype for x in (value, *gradients)] == [float32, bfloat16, float16, float32]
    case.verify(value, gradients, case.embeddings, held_to=float32)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_parameter_keeps_its_shape_and_type_and_does_not_promote(dtype):
    case = make("siglip", 20, 8, float32).but(logit_scale=rounded([[4]], dtype), logit_bias=np.float64(-2))
    value, gradients = case.run(case.differentiable)
    described = [(x.shape, x.dtype) for x in (value, *gradients[2:])]
    assert described == [((), float32), ((1, 1), dtype), ((), float32)]
    case.verify(value, gradients[:2], case.embeddings)
    np.testing.assert_allclose(
        rounded(gradients[2], float64), case.expected(("logit_scale",))[1][0], rtol=2**-8
    )


@pytest.mark.parametrize("temperature", [0, -0.5, np.inf, np.nan])
@each_form_type_and_path(main_types, ("nt_xent", "supcon"))
def test_a_bad_temperature_on_the_device_gives_nan(form, dtype, path, temperature):
    for rows in (1, 20):
        case = make(form, rows, 72, dtype).but(temperature=np.float32([temperature]))
        with on(path):
            value, gradients = case.run(case.differentiable)
        assert all(np.isnan(rounded(x, float64)).all() for x in (value, *gradients))


# For a bad row of an argument, the gradients in which only that row is NaN. All others are NaN throughout.
ONLY_ITS_ROW = {
    ("info_nce", "query"): {"query"},
    ("retrieval", "query"): {"query"},
    # A key meets no query but its own.
    ("moco", "query"): {"query", "key"},
    ("moco", "key"): {"query", "key"},
    # No softmax ties a row's pairs together.
    ("siglip", "image"): {"image"},
    ("siglip", "text"): {"text"},
}


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
@each_form_type_and_path(lambda *case: main_types(*case) and case[0] != "info_nce")
def test_a_row_that_is_not_finite_or_whose_norm_overflows_gives_nan(form, dtype, path, poison, normalize):
    case = make(form, 20, 72, dtype).but(normalize=normalize)
    with on(path):
        _, clean = case.run(case.differentiable)
    for name in case.embeddings:
        rows = case.arguments[name].copy()
        rows[-1, 5] = rounded(poison if dtype != float64 else poison**10, dtype)
        with on(path):
            value, gradients = case.but(**{name: rows}).run(case.differentiable)
        assert np.isnan(value), name
        for wrt, got, before in zip(case.differentiable, gradients, clean, strict=True):
            expected = rounded(before, float64)
            expected[-1 if wrt in ONLY_ITS_ROW.get((form, name), ()) else ...] = np.nan
            np.testing.assert_array_equal(rounded(got, float64), expected, f"d{wrt} for a bad {name}")


def test_positives_whose_product_overflows_are_not_taken_for_masked():
    z, labels = device([[2e19, 0], [-2e19, 0], [0, 1], [0, 2]]), device([0, 0, 1, 1], int)
    assert np.isnan(host(ops.supcon_loss(z, labels, normalize=False)))


@each_form_type_and_path(main_types, ("moco",))
def test_nan_in_one_query_stays_in_its_row(form, dtype, path):
    case = make(form, 20, 72, dtype).but(reduction="none")
    with on(path):
        clean = case.run(case.differentiable)
        case.arguments["query"][0, 0] = case.arguments["key"][19, 0] = np.nan
        value, gradients = case.run(case.differentiable)
    assert np.isnan(value[[0, 19]]).all() and value[1:19].tobytes() == clean[0][1:19].tobytes()
    for got, before in zip(gradients[:2], clean[1], strict=False):
        assert np.isnan(rounded(got[[0, 19]], float64)).all()
        assert got[1:19].tobytes() == before[1:19].tobytes()


@each_form_type_and_path(main_types, ("nt_xent", "clip", "siglip"))
def test_logits_in_the_thousands(form, dtype, path):
    """Each softmax is one-hot, which stays so only if both passes round a logit alike."""
    case = make(form, 20, 72, dtype, temperature=0.01).but(normalize=False)
    with on(path):
        case.check()


def test_float16_overflow_of_the_gradient_shows():
    """A loss scaler lowers its scale when it sees this."""
    case = make("nt_xent", 20, 72, float16)
    value, gradients = case.run(case.differentiable, 2.0**40)
    assert np.isinf(gradients[0]).all() and np.isinf(gradients[1]).all()
    case.verify(value, gradients[2:], ("temperature",), 2.0**40)  # these two are float32


X, LABELS = np.ones((4, 3), float32), np.zeros(4, int)


@pytest.mark.parametrize(
    ("form", "changes", "error", "words"),
    [
        *(
            ("nt_xent", {"temperature": t}, ValueError, "temperature must be positive and finite")
            for t in (0, -1.0, np.inf, np.nan)
        ),
        ("supcon", {"temperature": "0.1"}, TypeError, "temperature must be a number or a CUDA array"),
        ("nt_xent", {"temperature": X}, ValueError, r"temperature must have one element, got shape \(4, 3\)"),
        ("clip", {"logit_scale": LABELS[:1]}, TypeError, "logit_scale must be float16"),
        ("siglip", {"logit_bias": 1j}, TypeError, "logit_bias must be"),
        ("nt_xent", {"z2": X[:3]}, ValueError, r"z2 must have shape \(4, 3\) like z1"),
        ("clip", {"text": X[:, :2]}, ValueError, "text must have width 3 like image, got 2"),
        ("supcon", {"z": X[None]}, ValueError, "z must have two axes"),
        ("supcon", {"labels": LABELS}, ValueError, r"labels must have shape \(8,\)"),
        ("supcon", {"labels": X[0]}, TypeError, "labels must be an integer type"),
        ("nt_xent", {"reduction": "avg"}, ValueError, "reduction must be one of"),
        ("clip", {"normalize": 1}, TypeError, "normalize must be True or False"),
        ("info_nce", {"key": X[:3]}, ValueError, "key must have at least the 4 rows of query, got 3"),
        ("info_nce", {"key_offset": 4}, ValueError, r"key_offset must be in \[0, 3\], got 4"),
        ("info_nce", {"key_offset": -1}, ValueError, "key_offset must be in"),
        ("info_nce", {"key_offset": 1.0}, TypeError, "key_offset must be an integer"),
        ("mined", {"key_offset": 1}, ValueError, "key_offset must be 0 if targets is given"),
        ("mined", {"targets": LABELS[:3]}, ValueError, r"targets must have shape \(4,\)"),
        ("mined", {"targets": X[:, 0]}, TypeError, "targets must be an integer type"),
        ("mined", {"max_negative_gap": np.nan}, ValueError, "max_negative_gap must be finite"),
        ("arcface", {"labels": LABELS[:3]}, ValueError, r"labels must have shape \(4,\)"),
        ("arcface", {"weight": X[:, :2]}, ValueError, "weight must have width 3 like z"),
        ("arcface", {"arc_margin": 28.6}, ValueError, "arc_margin must be finite and in"),
        ("arcface", {"scale": 0}, ValueError, "scale must be positive"),
        ("multi_similarity", {"alpha": -2}, ValueError, "alpha must be positive"),
        ("moco", {"negatives": None}, ValueError, "negatives must be given if in_batch_negatives is False"),
        ("moco", {"negatives": X[:, :2]}, ValueError, "negatives must have width 3"),
        ("moco", {"negative_ids": LABELS}, ValueError, "key_ids must be given with negative_ids"),
        ("info_nce", {"negative_ids": LABELS}, ValueError, "negatives must be given with negative_ids"),
        ("retrieval", {"negative_ids": LABELS[:3]}, ValueError, r"negative_ids must have shape \(4,\)"),
    ],
)
def test_mistakes_are_named(form, changes, error, words):
    case = make(form, 4, 3, float32).but(**changes)
    with pytest.raises(error, match=f"^{case.loss.__name__}: {words}"):
        case.loss(**case.on_device())


def test_mistakes_about_gradients_are_named():
    x = device(X)
    with pytest.raises(ValueError, match="negatives must be given if wrt names it"):
        ops.value_and_grad(ops.info_nce_loss, "negatives")(x, x)
    with pytest.raises(ValueError, match=r"^nt_xent_loss_backward: grad must broadcast to shape \(8,\)"):
        ops.nt_xent_loss_backward(x[:, 0], x, x, reduction="none")


def test_more_rows_than_32_bits_count_are_refused():
    x = device(X)
    with pytest.raises(ValueError, match=r"negatives must keep .* the rows of all inputs together, within"):
        ops.info_nce_loss(x, x, negatives=cupy.broadcast_to(x[0], (2**31, 3)))
