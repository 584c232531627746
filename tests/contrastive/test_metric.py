"""What is particular to margin_softmax_loss and multi_similarity_loss."""

import math

import numpy as np
import pytest

import cupyops as ops
from tests.contrastive.cases import Case, each_form_type_and_path, main_types, make, on
from tests.support import float16, float32, float64, rounded

pytestmark = pytest.mark.each_mainloop

arcface = each_form_type_and_path(main_types, ("arcface",))


@pytest.mark.parametrize(("arc", "cos"), [(0.5, 0.0), (0.0, 0.35), (0.3, 0.2), (0.0, 0.0)])
@arcface
def test_margins_at_the_usual_scale(form, dtype, path, arc, cos):
    with on(path):
        for noise in (None, 0.7):
            make(form, 45, 72, dtype, 1 / 64, noise).but(arc_margin=arc, cos_margin=cos).check()


@each_form_type_and_path(
    main_types, ("arcface",), ("windowed_blocks", "windowed_tiles", "wide_windowed_tiles")
)
def test_classes_in_several_windows(form, dtype, path):
    case = make(form, 53, 72, dtype)
    case = case.but(labels=np.random.default_rng(0).integers(0, 132, 53))
    with on(path):
        for wrt in (("z", "weight"), ("z",), ("weight",)):
            case.check(wrt)
        case.but(reduction="none").check(grad=np.linspace(-1, 2, 53, dtype=float32))


@each_form_type_and_path(
    main_types, ("arcface",), ("windowed_blocks", "windowed_tiles", "wide_windowed_tiles")
)
def test_a_last_window_of_any_length(form, dtype, path):
    """A short one has room for more rows in a block, or needs fewer splits, than the others."""
    case = make(form, 53, 72, dtype)
    with on(path):
        for classes in range(41, 132, 8):
            case.but(weight=case.arguments["weight"][:classes], labels=np.arange(53) * 7 % classes).check()


@arcface
def test_angles_from_nearly_0_to_nearly_pi(form, dtype, path):
    """Past π − m the formula changes. At small angles 1 − cos² θ would lose the sine."""
    angles = np.array([0.02, 0.1, 1.0, 2.0, math.pi - 0.55, math.pi - 0.45, 3.1])
    weight = np.eye(72)[:9]
    z = np.cos(angles)[:, None] * weight[:7] + np.sin(angles)[:, None] * np.eye(72)[20:27]
    arguments = {"z": rounded(z, dtype), "weight": rounded(weight, dtype), "labels": np.arange(7)}
    with on(path):
        Case(ops.margin_softmax_loss, {**arguments, "scale": 4.0, "reduction": "none"}).check()


@arcface
def test_a_row_on_its_class_has_only_the_other_classes_gradient(form, dtype, path):
    """There θ has no direction, and the textbook formula gives NaN."""
    weight = make(form, 9, 72, dtype).arguments["weight"]
    case = Case(ops.margin_softmax_loss, {"z": weight[:9], "weight": weight, "labels": np.arange(9)})
    case = case.but(scale=4.0)
    with on(path):
        value, gradients = case.run(("z", "weight"))
    case.but(arc_margin=0.0, cos_margin=1 - math.cos(0.5)).verify(value, gradients, ("z", "weight"))


@each_form_type_and_path(main_types, ("arcface", "multi_similarity", "supcon"))
def test_the_mean_of_no_rows_is_zero(form, dtype, path):
    case = make(form, 5, 72, dtype)
    case = case.but(z=case.arguments["z"][:0], labels=case.arguments["labels"][:0])
    with on(path):
        value, gradients = case.run(case.differentiable)
    assert value == 0 and not any(gradient.any() for gradient in gradients)


def test_with_no_classes_every_label_is_out_of_range():
    case = make("arcface", 5, 8, float32)
    value, (dz, dweight) = case.but(weight=np.zeros((0, 8), float32)).run(("z", "weight"))
    assert np.isnan(value) and (dz.shape, dweight.shape) == ((5, 8), (0, 8))


@each_form_type_and_path(main_types, ("multi_similarity",))
def test_rows_without_positives_or_without_negatives(form, dtype, path):
    case = make(form, 20, 72, dtype, noise=0.5).but(alpha=3.0, beta=50.0, base=0.25)
    with on(path):
        for labels in (np.minimum(np.arange(40), 30), np.zeros(40, int), np.arange(40)):
            case.but(labels=labels).check()


@each_form_type_and_path(main_types, ("arcface", "multi_similarity"))
def test_a_nan_row_shows_in_the_loss_and_in_its_gradient(form, dtype, path):
    case = make(form, 20, 72, dtype)
    case.arguments["z"][3, 5] = np.nan
    with on(path):
        value, (gradient,) = case.run(("z",))
    rows = np.isnan(rounded(gradient, float64)).all(1)
    assert np.isnan(value) and np.flatnonzero(rows).tolist() == ([3] if form == "arcface" else [*range(40)])


@pytest.mark.parametrize("path", ["blocks", "tiles", "wide_tiles"])
@pytest.mark.parametrize("form", ["mined", "arcface", "multi_similarity"])
@pytest.mark.parametrize("noise", [None, 0.3])
def test_high_precision_holds_float16s_bound(form, path, noise):
    with on(path):
        make(form, 45, 128, float32, 0.07, noise).but(precision="high").check(held_to=float16)
