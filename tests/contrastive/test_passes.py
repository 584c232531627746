"""The engine's interface for autograd: the two passes apart, and a rank's share of a batch."""

import cupy
import numpy as np
import pytest

import cupysim
from tests import accuracy, passes
from tests.contrastive.cases import ALL_FORMS, PARAMETERS, each_form_type_and_path, main_types, make, on
from tests.support import float32, host, rounded
from tests.table.contrastive import LOSS_OF_FORM


def state_shape(form, rows):
    """For `rows` rows of the first argument."""
    record = LOSS_OF_FORM[form]
    return record.terms_per_row * rows, record.state_size


GATHERED = {
    "nt_xent": ("z1", "z2"),
    "moco": ("key",),
    "retrieval": ("key", "key_ids"),
    "clip": ("image", "text"),
    "siglip": ("text",),
    "supcon": ("z", "labels"),
}


@each_form_type_and_path(main_types, ALL_FORMS)
def test_backward_from_the_state_gives_the_bits_of_one_evaluation(form, dtype, path):
    case = make(form, 50, 72, dtype).learnable()
    arguments, wrt = case.on_device(), case.differentiable
    with on(path):
        value, (state,) = passes.forward(case.loss, arguments)
        gradients = passes.backward(case.loss, arguments, [state], cupy.asarray(np.float32(3)), wrt)
        together = case.run(wrt, 3.0)
    case.verify(*together, wrt, 3.0)
    rows = len(case.arguments[case.embeddings[0]])
    assert (state.shape, state.dtype) == (state_shape(form, rows), value.dtype)
    assert [host(x).tobytes() for x in (value, *gradients)] == [
        x.tobytes() for x in (together[0], *together[1])
    ]


@pytest.mark.sim
@pytest.mark.parametrize(
    ("wrt", "gemms"), [(("temperature",), 0), (("query",), 2), (("key",), 0), (("negatives", "query"), 3)]
)
def test_backward_does_only_what_is_asked(wrt, gemms):
    """MoCo's keys meet no negatives, so their gradient needs no logits."""
    case = make("moco", 20, 8, float32).learnable()
    value, state = passes.forward(case.loss, case.on_device())
    with cupysim.trace() as trace:
        gradients = passes.backward(case.loss, case.on_device(), state, 1.0, wrt)
    names = [launch.name for launch in trace.launches]
    assert names.count("cublas_gemm") == gemms
    assert not any("forward" in name.lower() for name in names)
    case.verify(host(value), [host(g) for g in gradients], wrt)


@pytest.mark.extended
@each_form_type_and_path(main_types, tuple(GATHERED))
def test_the_ranks_average_is_one_process(form, dtype, path):
    ranks, rows = 3, 45
    whole = make(form, ranks * rows, 72, dtype).learnable()
    if "key_offset" in whole.arguments:
        whole = whole.but(key_offset=0, **{k: whole.arguments[k][3:] for k in ("key", "key_ids")})
    if form == "supcon":  # the ranks count different numbers of rows
        whole = whole.but(z=whole.arguments["z"][::2], labels=np.minimum(np.arange(ranks * rows) % 100, 70))
    wrt, everyones = whole.differentiable, whole.on_device()
    split = [
        k for k in whole.arguments if k not in (*PARAMETERS, "negatives") and np.ndim(whole.arguments[k])
    ]
    mean, sums = 0, {name: np.zeros(whole.arguments[name].shape) for name in wrt}
    for rank in range(ranks):
        own = slice(rank * rows, (rank + 1) * rows)
        local = whole.but(**{name: whole.arguments[name][own] for name in split}).on_device()
        gathered = {name: everyones[name] for name in GATHERED[form]}
        with on(path):
            value, (state,) = passes.forward(whole.loss, local, gathered, rank)
            gradients = passes.backward(whole.loss, local, [state], 1.0, wrt, gathered, rank)
        assert state.shape == state_shape(form, rows)
        mean += host(value) / ranks
        for name, gradient in zip(wrt, gradients, strict=True):
            assert gradient.dtype == (value.dtype if name in gathered else whole.arguments[name].dtype)
            sums[name][own if name in split and name not in gathered else ...] += rounded(
                host(gradient), float
            )
    averages = [rounded(sums[name] / ranks, whole.arguments[name].dtype) for name in wrt]
    whole.verify(np.asarray(mean), averages, wrt)


def test_a_rank_gets_its_own_terms_first_view_first():
    whole = make("nt_xent", 12, 8, float32).but(reduction="none")
    local = whole.but(z1=whole.arguments["z1"][4:8], z2=whole.arguments["z2"][4:8]).on_device()
    gathered = {name: whole.on_device()[name] for name in ("z1", "z2")}
    own, grad = np.r_[4:8, 16:20], np.zeros(24, float32)
    grad[own] = np.linspace(-1, 2, 8)
    value, state = passes.forward(whole.loss, local, gathered, 1)
    terms, expected = whole.expected(("z1", "z2"), grad)
    accuracy.loss_value(host(value), terms[own])
    gradients = passes.backward(whole.loss, local, state, cupy.asarray(grad[own]), ("z1", "z2"), gathered, 1)
    for got, gradient in zip(gradients, expected, strict=True):
        accuracy.close(host(got), gradient, accuracy.PAIRS)
