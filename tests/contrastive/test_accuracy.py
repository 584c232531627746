"""Values and all gradients against float64, on both paths, where the textbook formulas break too."""

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests import accuracy
from tests.contrastive.cases import (
    ALL_FORMS,
    PATHS,
    Case,
    each_form_type_and_path,
    forms_with,
    main_types,
    make,
    on,
)
from tests.support import bfloat16, device, float16, float32, float64, host, rounded, widened

pytestmark = pytest.mark.each_mainloop

LOSS_SCALE = 1024.0


def main_or_nt_xent(form, dtype, path):
    if path.startswith(
        "wide_tiles_in"
    ):  # these compile the most, so one form of each kind stands for the rest
        return dtype == bfloat16 and form in ("nt_xent", "retrieval", "clip", "siglip")
    return main_types(form, dtype, path) or form == "nt_xent"


@each_form_type_and_path(
    main_or_nt_xent, ALL_FORMS, [path for path in PATHS if "windowed" not in path and path != "large_blocks"]
)
def test_ragged_sizes_across_block_borders(form, dtype, path):
    with on(path):
        for rows in (2, 64, 139):
            make(form, rows, 100, dtype).check(grad=LOSS_SCALE)


@pytest.mark.parametrize("temperature", [0.005, 0.07, 10.0])
@each_form_type_and_path(main_or_nt_xent, ALL_FORMS)
def test_temperatures(form, dtype, path, temperature):
    with on(path):
        make(form, 45, 128, dtype, temperature).check(grad=LOSS_SCALE)


@pytest.mark.parametrize("temperature", [0.07, 0.5])
@each_form_type_and_path(main_or_nt_xent, ALL_FORMS)
def test_trained_pairs(form, dtype, path, temperature):
    case = make(form, 45, 128, dtype, temperature, noise=0.1)
    with on(path):
        case.check(grad=LOSS_SCALE)
        # A mean would hide the smallest terms.
        if form in ("nt_xent", "moco", "retrieval", "mined", "arcface"):
            case.but(reduction="none").check(())
        if form == "supcon":  # one positive each, which takes nearly all the probability
            case.but(labels=np.tile(np.arange(45), 2)).check(grad=LOSS_SCALE)


@each_form_type_and_path(main_types, ("nt_xent", "clip", "info_nce", "siglip", "arcface"))
def test_a_collapsed_model(form, dtype, path):
    """At the start of training all rows point one way, and the projection removes most of each sum."""
    case = make(form, 45, 128, float64)
    rows = {name: rounded(1 + 0.2 * case.arguments[name], dtype) for name in case.embeddings}
    with on(path):
        case.but(**rows).check(case.embeddings, LOSS_SCALE)


@pytest.mark.parametrize("path", ["large_blocks", "split_tiles", "wide_tiles"])
def test_float16_keeps_the_tiny_probabilities_of_thousands_of_rows(path):
    """Each negative's is about 1e-7, which float16 barely holds. Short rows keep the gradients in range."""
    case = make("nt_xent", 1030, 128, float16, 0.06, noise=0.1).but(reduction="sum")
    with on(path):
        case.but(**{name: case.arguments[name] / 128 for name in case.embeddings}).check()


@pytest.mark.parametrize("noise", [0.1, None])
@each_form_type_and_path(lambda *case: False, ALL_FORMS, ("large_blocks", "split_tiles", "wide_tiles"))
def test_thousands_of_rows(form, dtype, path, noise):
    limited = (form, dtype, noise) == ("supcon", float32, 0.1)  # as in the next test
    with on(path):
        make(form, 1100, 128, dtype, 0.07, noise).check(grad=2.0**16, element_slack=4 if limited else 1)


@pytest.mark.parametrize(
    ("dtype", "path", "temperature", "bound"),
    [
        (bfloat16, "tiles", 0.07, 1e-2),
        (bfloat16, "wide_tiles", 0.07, 1e-2),
        (float32, "blocks", 0.5, 1e-5),
        # The documented limit: float32 logits barely tell the positives apart.
        (float32, "blocks", 0.07, 3e-4),
        pytest.param(float16, "tiles", 0.07, 2e-3, marks=pytest.mark.full),
        pytest.param(float64, "blocks", 0.07, 1e-10, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_supcon_with_several_nearly_parallel_positives(dtype, path, temperature, bound):
    rng, labels = np.random.default_rng(0), np.arange(128) % 32
    z = rounded(rng.normal(size=(32, 128))[labels] + 0.1 * rng.normal(size=(128, 128)), dtype)
    case = Case(ops.supcon_loss, {"z": z, "labels": labels, "temperature": temperature})
    with on(path):
        value, (got, _) = case.run(case.differentiable, 2.0**16)
    exact_value, (exact,) = case.expected(("z",), 2.0**16)
    accuracy.loss_value(value, exact_value)
    assert np.linalg.norm(rounded(got, float64) - exact) <= bound * np.linalg.norm(exact)
    # The limit shows in single elements too, which are off by up to 2e-3 in float32 and 5e-12 in float64.
    slack = {(float32, 0.07): 200, (float64, 0.07): 30}.get((dtype, temperature), 1)
    accuracy.elementwise(got, exact, accuracy.local_scale(exact), accuracy.PAIRS, slack)


@pytest.mark.parametrize("width", [3, 64, 65, 190, 256, 257])
@each_form_type_and_path(lambda *case: case == ("nt_xent", bfloat16, "tiles"), ALL_FORMS)
def test_widths_around_each_tile(form, dtype, path, width):
    with on(path):
        make(form, 45, width, dtype).check(grad=LOSS_SCALE)


@pytest.mark.parametrize("width", [1, 1023, 1024, 1025, 8192, 70001])
@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_any_width(dtype, width):
    """Unit rows of width 1 have no gradient to compare, so those are left as they are."""
    make("nt_xent", 5, width, dtype).but(normalize=width > 1).check(("z1", "z2"))


@each_form_type_and_path(main_types)
def test_without_normalizing(form, dtype, path):
    with on(path):
        make(form, 45, 72, dtype, temperature=8.0).but(normalize=False).check(grad=LOSS_SCALE)


@each_form_type_and_path(main_types, forms_with("reduction"))
def test_each_term_takes_its_own_gradient(form, dtype, path):
    case = make(form, 45, 72, dtype).but(reduction="none")
    grad = np.random.default_rng(1).normal(size=len(case.expected(())[0]))
    with on(path):
        case.check(grad=rounded(grad, float16))
        case.check(grad=grad[:1])
        case.but(reduction="sum").check(grad=-2.0)


@pytest.mark.parametrize("scale", [-4.0, 0.0])
@each_form_type_and_path(main_types, ("clip", "siglip"))
def test_any_logit_scale(form, dtype, path, scale):
    with on(path):
        make(form, 45, 72, dtype).but(logit_scale=scale).check()


@each_form_type_and_path(main_types, ("retrieval",), ("blocks", "strips", "tiles", "wide_tiles_in_strips"))
def test_each_gradient_alone(form, dtype, path):
    case = make(form, 45, 72, dtype).learnable()
    case = case.but(negative_ids=case.arguments["key_ids"][1:46])
    with on(path):
        for wrt in (*((name,) for name in case.differentiable), ("negatives", "query"), ()):
            case.check(wrt)


@pytest.mark.sim
@each_form_type_and_path(main_types, ("nt_xent", "siglip", "supcon"))
def test_with_the_worst_approximate_instructions(form, dtype, path):
    with on(path), cupysim.perturb_approx():
        make(form, 45, 128, dtype, 0.07, noise=0.1).check()


def test_a_parameters_gradient_whose_terms_cancel_is_accurate_as_a_sum():
    """The positives' pull on this bias equals the negatives' push, to three digits."""
    case = make("siglip", 37, 65, float32)
    _, (got,) = case.run(("logit_bias",))
    image, text = (widened(case.arguments[name]) for name in case.embeddings)
    cosines = image @ text.T / np.outer(np.linalg.norm(image, axis=1), np.linalg.norm(text, axis=1))
    logits = case.arguments["logit_scale"] * cosines + case.arguments["logit_bias"]
    terms = (1 / (1 + np.exp(-logits)) - np.eye(37)) / 37
    assert abs(terms.sum()) < 1e-3 * np.abs(terms).sum()
    accuracy.summed(got, terms.sum(), np.abs(terms).sum())


def test_siglip_keeps_many_tiny_terms():
    """Each is below float32's epsilon, so log(1 + term) would be 0. Together they are most of the loss."""
    case = make("siglip", 600, 128, float32, noise=0.01).but(logit_scale=30.0, logit_bias=-19.0)
    value, _ = case.run(())
    assert value == pytest.approx(case.expected(())[0], rel=2e-5, abs=0)


A = [[1, 2, 0], [0, 1, 3], [2, -1, 1], [-1, 0, 2]]
B = [[1, 1, 0], [1, 1, 2], [2, 0, -1], [0, -1, 2]]


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_values_of_lightly_pytorch_metric_learning_and_open_clip(dtype):
    a, b, labels = device(A, dtype), device(B, dtype), cupy.asarray([0, 0, 1, 1, 0, 0, 1, 1])
    nt_xent, (dtemperature,) = ops.value_and_grad(ops.nt_xent_loss, "temperature")(a, b, temperature=0.5)
    values = {
        1.19622111: nt_xent,
        0.96712984: dtemperature,
        0.78093026: ops.info_nce_loss(a, b, temperature=0.5),
        0.75816773: ops.clip_loss(a, b, 2.0),
        2.25602010: ops.siglip_loss(a, b, 10.0, -10.0),
        2.09971428: ops.supcon_loss(device(A + B, dtype), labels, temperature=0.5),
    }
    tolerance = 1e-6 if dtype == float32 else 1e-8
    assert [host(value) for value in values.values()] == pytest.approx(list(values), rel=tolerance)


@pytest.mark.parametrize("path", ["blocks", "tiles", "wide_tiles"])
def test_a_zero_row_in_float16(path):
    case = Case(ops.nt_xent_loss, {"z1": np.float16([[0, 0], [0, 1]]), "z2": np.float16([[1, 0], [0, 1]])})
    with on(path):
        value, (dz1, dz2) = case.run(("z1", "z2"))
    assert value == pytest.approx(0.66907853, rel=1e-6)
    assert not dz1[0].any() and np.isfinite(dz1).all() and np.isfinite(dz2).all()


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_the_maximum_is_taken_after_masking(dtype):
    identity = device(np.eye(4), dtype)
    assert host(ops.nt_xent_loss(identity[:2], identity[2:], temperature=0.005)) == pytest.approx(np.log(3))


@pytest.mark.parametrize(("dtype", "reach"), [(float16, 9), (bfloat16, 15), (float32, 15)], ids=str)
def test_rows_of_very_different_lengths(dtype, reach):
    """In float16 the squares of the longest overflow. Each row's gradient must be right by itself."""
    case = make("nt_xent", 45, 128, float64)
    lengths = np.exp(np.linspace(-reach, reach - 2, 45))[:, None]
    case = case.but(**{name: rounded(case.arguments[name] * lengths, dtype) for name in ("z1", "z2")})
    _, gradients = case.run(case.differentiable, 64.0)
    _, expected = case.expected(case.differentiable, 64.0)
    for got, exact in zip(gradients[:2], expected, strict=False):
        for row in range(45):
            accuracy.close(got[row], exact[row], accuracy.PAIRS)


@pytest.mark.parametrize("temperature", [0.02, 0.013, 0.005])
@each_form_type_and_path(main_types, ("nt_xent", "clip"), ("tiles", "wide_tiles"))
def test_rows_whose_largest_logits_lie_far_apart(form, dtype, path, temperature):
    """One row has a negative at a cosine of 0.9. At 0.005 no shared shift could serve it and the others."""
    case = make(form, 45, 128, float64, temperature)
    first, second = (case.arguments[name] for name in case.embeddings)
    second[1] = first[0] / np.linalg.norm(first[0]) + 0.5 * second[1] / np.linalg.norm(second[1])
    with on(path):
        case.but(**{name: rounded(case.arguments[name], dtype) for name in case.embeddings}).check()
