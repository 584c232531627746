"""precision="high": float32 rows, rounded to float16 for their products alone."""

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests.contrastive.cases import FORMS, Case, each_form, make, on
from tests.support import bfloat16, float16, float32, float64, host, rounded, tf32_in_cupy

pytestmark = pytest.mark.each_mainloop

each_path = pytest.mark.parametrize("path", ["blocks", "tiles", "wide_tiles"])


def high(form, temperature=0.07, noise=0.1, rows=45):
    return make(form, rows, 128, float32, temperature, noise).but(precision="high")


def with_norms(case, **spans):
    """Each input's norms spread evenly, on a log scale and in no order, over its span or else over `all`."""
    rng, changed = np.random.default_rng(1), {}
    for name in case.embeddings:
        x = case.arguments[name]
        norms = rng.permutation(np.geomspace(*spans.get(name, spans["all"]), len(x)))
        changed[name] = rounded(x * (norms / np.linalg.norm(x, axis=1))[:, None], float32)
    return case.but(**changed)


def unnormalised(case, temperature):
    """It is held to the bound of t = 0.07, since its logits are no larger than there."""
    softmax = "temperature" in case.arguments
    return case.but(
        normalize=False, **{"temperature": temperature} if softmax else {"logit_scale": 1 / temperature}
    )


def bits(case):
    value, gradients = case.run(case.differentiable)
    return [x.tobytes() for x in (value, *gradients)]


@each_path
@each_form
@pytest.mark.parametrize(("temperature", "noise"), [(0.07, None), (0.01, None), (0.07, 0.1), (0.07, 0.01)])
def test_untrained_and_trained_pairs_hold_float16s_bound(form, path, temperature, noise):
    case = high(form, temperature, noise)
    # SupCon's positives are rounded too, which shows in single elements once they are this close.
    bounds = {"held_to": float16, "element_slack": 4 if (form, noise) == ("supcon", 0.01) else 1}
    with on(path):
        case.check(**bounds)
        if form == "supcon":  # one positive each
            case.but(labels=np.tile(np.arange(45), 2)).check(**bounds)


@each_path
@each_form
def test_norms_from_a_millionth_to_a_billion(form, path):
    """Each row's gradient must be right by itself, though they differ by fifteen orders."""
    with on(path):
        with_norms(high(form), all=(1e-6, 1e9)).check(held_to=float16)


@each_path
@each_form
@pytest.mark.parametrize(
    ("span", "temperature"),
    [((1e-6, 1e9), 1e17), ((1e-6, 1e-6), 1e-13), ((1e9, 1e9), 1e17), ((1e-12, 1), 0.1)],
)
def test_any_norms_without_normalizing(form, path, span, temperature):
    """A short row's gradient is as large as a long row's, so no product of their norms may scale it."""
    case = unnormalised(with_norms(high(form, noise=0.3), all=span), temperature)
    with on(path):
        case.check(held_to=float16, slack=1)


@each_path
@pytest.mark.parametrize("form", ["moco", "clip", "siglip"])
def test_tiny_queries_against_huge_keys_without_normalizing(form, path):
    case = high(form, noise=0.3)
    case = unnormalised(with_norms(case, all=(1e9, 2e9), **{case.embeddings[0]: (1e-6, 2e-6)}), 400.0)
    with on(path):
        case.check(held_to=float16, slack=1)
        case.check(case.embeddings[-1:], held_to=float16, slack=1)


@each_path
def test_a_zero_row_and_a_zero_scale_without_normalizing(path):
    case = high("clip").but(normalize=False, logit_scale=0.01)
    case.arguments["image"][3] = 0
    with on(path):
        case.check(held_to=float16)
        case.but(logit_scale=0.0).check(held_to=float16)


@each_path
def test_positives_come_from_the_unrounded_rows(path):
    """These views differ by less than float16's spacing. With no negatives, all else is float32's."""
    case = make("siglip", 1, 128, float32, noise=3e-4).but(precision="high")
    with on(path):
        case.check(("logit_scale", "logit_bias"))
        case.but(normalize=False, logit_scale=0.01).check()


@each_path
@pytest.mark.parametrize(
    ("noise", "temperature", "bound"), [(0.3, 0.07, 8e-3), (0.1, 0.07, 6e-2), (0.03, 0.5, 2e-3)]
)
def test_supcon_with_several_nearly_parallel_positives(path, noise, temperature, bound):
    """The documented limit: its positives are among the rounded products, which barely tell them apart."""
    rng, labels = np.random.default_rng(0), np.arange(128) % 32
    z = rounded(rng.normal(size=(32, 128))[labels] + noise * rng.normal(size=(128, 128)), float32)
    case = Case(ops.supcon_loss, {"z": z, "labels": labels, "temperature": temperature, "precision": "high"})
    with on(path):
        _, (got, _) = case.run(case.differentiable)
    _, (exact,) = case.expected(("z",))
    assert np.linalg.norm(got - exact) <= bound * np.linalg.norm(exact)


@each_path
def test_16_bit_queries_beside_a_float32_queue(path):
    case = high("moco")
    case = case.but(
        query=rounded(case.arguments["query"], bfloat16), key=rounded(case.arguments["key"], float16)
    )
    with on(path):
        value, gradients = case.run(case.embeddings, 1024.0)
    assert [x.dtype for x in (value, *gradients)] == [float32, bfloat16, float16, float32]
    case.verify(value, gradients, case.embeddings, 1024.0, held_to=float16)


@each_path
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("poison", [np.nan, 1e30])
def test_a_bad_query_stays_in_its_row(path, normalize, poison):
    case = high("moco", 80.0).but(normalize=normalize, reduction="none")
    terms, (expected,) = case.expected(("query",))
    case.arguments["query"][7, 5], terms[7], expected[7] = poison, np.nan, np.nan
    with on(path):
        value, (gradient, _) = case.run(("query", "temperature"))
    np.testing.assert_allclose(value, terms, rtol=2e-3)
    np.testing.assert_allclose(gradient, expected, atol=2e-3 * np.nanmax(np.abs(expected)))


@pytest.mark.parametrize("dtype", [bfloat16, float16, float64], ids=str)
def test_other_types_ignore_it(dtype):
    case = make("nt_xent", 45, 128, dtype)
    assert bits(case.but(precision="high")) == bits(case)


def test_auto_follows_cupys_tf32_setting_and_highest_does_not():
    case = make("clip", 45, 128, float32)
    exact, rough = bits(case), bits(case.but(precision="high"))
    assert bits(case.but(precision="auto")) == exact != rough
    with tf32_in_cupy():
        assert [bits(case.but(precision=each)) for each in ("auto", "highest")] == [rough, exact]


@each_form
@pytest.mark.parametrize("value", ["medium", "HIGH", None, 1], ids=str)
def test_a_bad_value_is_told_the_three(form, value):
    case = make(form, 4, 3, float32).but(precision=value)
    with pytest.raises(
        ValueError, match=f"^{case.loss.__name__}: precision must be one of 'highest', 'high', 'auto', got"
    ):
        case.loss(**case.on_device())


def test_backward_takes_it_too():
    case = high("nt_xent")
    got = ops.nt_xent_loss_backward(cupy.asarray(np.float32(1)), **case.on_device())
    assert [host(x).tobytes() for x in got] == [x.tobytes() for x in case.run(case.embeddings)[1]]


@pytest.mark.sim
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("path", ["blocks", "split_tiles", "wide_tiles"])
@pytest.mark.parametrize("form", FORMS)
def test_the_launches_and_gemms_are_float16s(form, path, normalize):
    """Rows that are not normalised take one more launch, where cuBLAS multiplies the dlogits."""

    def launched(dtype):
        case = make(form, 45, 128, dtype).but(precision="high", normalize=normalize)
        arguments = case.on_device()
        with on(path), cupysim.trace() as trace:
            ops.value_and_grad(case.loss, case.differentiable)(**arguments)
        leveling = [each for each in trace.launches if "level_rows" in each.name]
        assert len(leveling) == (dtype == float32 and not normalize and path != "split_tiles")
        others = (each for each in trace.launches if each not in leveling)
        return [(each.flops, each.name == "cublas_gemm" and each.bytes_read) for each in others]

    assert launched(float32) == launched(float16)
