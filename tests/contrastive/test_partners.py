"""Positives that come from an index, negatives that are left out by value, and copies of a positive."""

import numpy as np
import pytest

import cupyops as ops
from tests import accuracy
from tests.contrastive.cases import Case, each_form_type_and_path, main_types, make, on
from tests.support import INTEGERS, bfloat16, float16, float32, float64, rounded

pytestmark = pytest.mark.each_mainloop

each_path = each_form_type_and_path(main_types, ("mined",))


@each_path
def test_all_queries_may_share_a_target_and_outnumber_the_keys(form, dtype, path):
    case = make(form, 70, 72, dtype)
    few = {name: case.arguments[name][:3] for name in ("key", "key_ids")}
    with on(path):
        case.but(targets=np.full(70, 69)).check()
        case.but(targets=np.arange(70) % 3, **few).check()
        case.but(in_batch_negatives=False, negative_ids=case.arguments["key_ids"][::-1].copy()).check()


@pytest.mark.parametrize("integer", INTEGERS, ids=str)
def test_targets_of_any_type_that_count_up_give_the_bits_of_none(integer):
    case = make("info_nce", 20, 8, float32)
    aimed = case.but(key_offset=0, targets=np.arange(3, 23, dtype=integer))
    (value, gradients), (expected, expected_gradients) = (each.run(case.embeddings) for each in (aimed, case))
    assert value == expected
    np.testing.assert_array_equal(*map(np.concatenate, (gradients, expected_gradients)))


@pytest.mark.parametrize("bad", [-1, 20, 2**32 + 1])
@each_form_type_and_path(main_types, ("mined", "arcface"))
def test_an_index_out_of_range_gives_nan_in_its_term_alone(form, dtype, path, bad):
    """A target of 20 would be the first of the negatives, and 2³² + 1 would wrap to 1."""
    case = make(form, 20, 72, dtype).but(reduction="none")
    name, first = ("targets", "query") if form == "mined" else ("labels", "z")
    if form == "arcface":
        case = case.but(weight=case.arguments["weight"][:20])
    with on(path):
        terms, (gradient,) = case.run((first,))
        case.arguments[name][7], terms[7], gradient[7] = bad, np.nan, np.nan
        got, (got_gradient,) = case.run((first,))
    np.testing.assert_array_equal(got, terms)
    np.testing.assert_array_equal(rounded(got_gradient, float64), rounded(gradient, float64))


@pytest.mark.parametrize("gap", [-0.9, -0.1, 0.0])
@each_path
def test_a_gap_may_be_negative(form, dtype, path, gap):
    with on(path):
        make(form, 45, 72, dtype, noise=0.5).but(max_negative_gap=gap).check()
        make(form, 45, 72, dtype, 8.0).but(max_negative_gap=10 * gap, normalize=False).check()


@each_path
def test_a_gap_that_leaves_no_negative_gives_zero(form, dtype, path):
    case = make(form, 20, 72, dtype).but(max_negative_gap=-2.5)
    with on(path):
        value, gradients = case.run(case.differentiable)
    assert value == 0 and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(
    ("dtype", "path", "precision"),
    [
        (float32, "blocks", "highest"),
        (bfloat16, "tiles", "highest"),
        (float32, "tiles", "high"),
        (bfloat16, "wide_tiles", "highest"),
    ],
    ids=str,
)
def test_at_a_gap_of_zero_a_copy_of_the_positive_is_not_above_it(dtype, path, precision):
    case = make("mined", 45, 72, dtype, 0.01, noise=0.1)
    key, options = case.arguments["key"], {"precision": precision, "reduction": "none"}
    case = case.but(negatives=key, targets=np.arange(45), key_ids=np.arange(45), **options)
    with on(path):
        kept, _ = case.but(max_negative_gap=0.0).run(())
        left_out, _ = case.but(max_negative_gap=-1e-3).run(())
    assert kept == pytest.approx(np.log(2), rel=1e-4 if precision == "highest" else 2e-2)
    assert left_out.max() < 1e-10


@each_form_type_and_path(main_types, ("retrieval",))
def test_loss_and_gradient_agree_on_a_nan_negative_that_ids_leave_out(form, dtype, path):
    case = make(form, 20, 72, dtype).but(key_ids=np.zeros(23, int), negative_ids=np.arange(20))
    case.arguments["negatives"][0] = np.nan
    with on(path):
        value, (gradient,) = case.run(("query",))
    assert np.isnan(value) and np.isnan(rounded(gradient, float64)).all()


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("path", ["large_blocks", "split_tiles", "wide_tiles"])
@pytest.mark.parametrize(
    ("dtype", "precision"), [(bfloat16, "highest"), (float16, "highest"), (float32, "high")], ids=str
)
def test_a_duplicate_key(dtype, precision, path, copies):
    """The copy's gradient all but cancels the positive's, so the two must be rounded alike.

    What is left is the documented limit of float32 itself, which is off by 2e-3 to 3e-3 here.
    """
    key, noise = np.random.default_rng(0).normal(size=(2, 128, 128))
    key[1 : 1 + copies] = key[0]
    rows = {"query": rounded(key + 0.5 * noise, dtype), "key": rounded(key, dtype)}
    case = Case(ops.info_nce_loss, {**rows, "temperature": 0.05, "precision": precision})
    with on(path):
        _, (dquery, dkey) = case.run(("query", "key"), 2.0**14)
    _, (exact_dquery, exact_dkey) = case.expected(("query", "key"), 2.0**14)
    accuracy.normwise(dquery, exact_dquery, held_to=bfloat16)
    accuracy.normwise(dkey, exact_dkey, held_to=float16 if precision == "high" else dtype)
