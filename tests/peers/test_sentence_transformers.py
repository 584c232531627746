"""The two ranking losses against the classes that they derive from, on one rank."""

import inspect
import itertools
from unittest import mock

import pytest
import sentence_transformers
import torch
import tqdm
from sentence_transformers import util
from sentence_transformers.sentence_transformer import losses

import cupysim
from cupyops.torch import sentence_transformers as ours
from tests.modules.test_precision import precisions
from tests.peers import comparison
from tests.peers.comparison import BOUNDS, DEVICE, assert_agree, compiled, error, rounded, views
from tests.peers.encoders import (
    DIRECTIONS,
    HARDNESS_MODES,
    NAMES,
    FromEmbeddings,
    columns,
    encoder,
    pair,
    step,
)
from tests.selection import cross
from tests.test_docs import run_docstring

each_loss = pytest.mark.parametrize("name", NAMES)
each_direction = pytest.mark.parametrize("options", DIRECTIONS.values(), ids=DIRECTIONS)


@each_loss
@each_direction
@pytest.mark.parametrize("count", [2, 3, 4])
def test_directions_and_hard_negatives(name, options, count):
    assert_agree(*(step(loss, columns(count)) for loss in pair(name, **options)))


@each_loss
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 5.0, "gather_across_devices": True},
        {"scale": 1.0, "similarity_fct": util.dot_score},
        {"scale": 300.0, "similarity_fct": util.dot_score, **DIRECTIONS["doc_to_doc"]},  # exp would overflow
        {"hardness_mode": "all_negatives"},
        {"hardness_strength": 2.0},
        {"matryoshka": True},
        {"matryoshka": True, **DIRECTIONS["all four"]},
    ],
    ids=" ".join,
)
def test_options(name, options):
    both = pair(name, **options)
    assert_agree(*(step(loss, columns(3)) for loss in both))
    with torch.no_grad():
        assert error(*(loss(columns(3, seed=1), None) for loss in both)) < comparison.FLOAT32


@pytest.mark.parametrize("mode", HARDNESS_MODES)
@each_direction
@pytest.mark.parametrize(("name", "count"), [(NAMES[0], 4), (NAMES[1], 2), (NAMES[1], 3)])
def test_hardness(name, count, options, mode):
    both = pair(name, scale=5.0, hardness_mode=mode, hardness_strength=4.0, **options)
    assert_agree(*(step(loss, columns(count)) for loss in both))


def with_similarity(name):
    model = encoder()
    model.similarity_fn_name = name
    return model


@each_loss
@pytest.mark.parametrize("similarity", ["cosine", "dot"])
def test_a_models_own_similarity(name, similarity):
    options = {"hardness_mode": "hard_negatives", "hardness_strength": 2.0}
    both = pair(name, scale=2.0, similarity_fct=with_similarity(similarity).similarity, **options)
    assert both[0].get_config_dict() == both[1].get_config_dict()
    assert_agree(*(step(loss, columns(3)) for loss in both))


@each_loss
@pytest.mark.parametrize("mode", [None, *HARDNESS_MODES])
def test_a_gap_leaves_out_candidates_in_every_direction(name, mode):
    """The peer has no such option, so its similarity lowers those candidates out of its softmax."""
    options = {"scale": 5.0, "hardness_mode": mode, "hardness_strength": 4.0, **DIRECTIONS["all four"]}
    inputs = {"embeddings": [*views(0), views(0)[1] + 0.5 * views(1)[0]]}
    limits = util.pairwise_cos_sim(*inputs["embeddings"][:2]) - 0.1
    calls = itertools.count()

    def lowered(x, y):
        call = next(calls)
        s = util.cos_sim(x, y)
        above = s > (limits[:, None] if call < 2 else limits)  # the last two calls have the anchors in y
        if call in (0, 2):
            above.fill_diagonal_(False)  # the positive pairs
        return s - 100 * above

    own = getattr(ours, name)(encoder(), max_negative_gap=-0.1, **options)
    theirs = losses.MultipleNegativesRankingLoss(encoder(), similarity_fct=lowered, **options)
    assert_agree(*(comparison.step(FromEmbeddings(loss), inputs) for loss in (own, theirs)))
    assert own.get_config_dict()["max_negative_gap"] == -0.1


def test_hardness_a_gap_and_a_models_similarity_compile():
    options = {"hardness_mode": "in_batch_negatives", "hardness_strength": 4.0, "max_negative_gap": 0.1}
    model = encoder()
    own = FromEmbeddings(ours.MultipleNegativesRankingLoss(model, similarity_fct=model.similarity, **options))
    inputs = {"embeddings": [*views(0), views(1)[0]]}
    assert_agree(comparison.step(compiled(own), inputs), comparison.step(own, inputs), 0)


def test_mini_batches_by_tokens():
    both = pair("CachedMultipleNegativesRankingLoss", mini_batch_num_tokens=7, show_progress_bar=True)
    assert both[0].get_config_dict() == both[1].get_config_dict()
    assert_agree(*(step(loss, columns(3)) for loss in both))


@each_loss
@pytest.mark.parametrize("mode", BOUNDS)
@pytest.mark.parametrize("directions", ["query_to_doc", "all four"])
def test_embeddings_follow_the_peer_eagerly_and_compiled(name, mode, directions):
    own, theirs = map(FromEmbeddings, pair(name, **DIRECTIONS[directions]))
    inputs = exact = {"embeddings": [*views(0), views(1)[0]]}
    if mode == "bfloat16":
        inputs, exact = rounded(inputs, torch.bfloat16), rounded(inputs, torch.float32)
    got = comparison.step(own, inputs, mode != "float32")
    assert_agree(got, comparison.step(theirs, exact), BOUNDS[mode])
    torch.testing.assert_close(comparison.step(compiled(own), inputs, mode != "float32"), got, rtol=0, atol=0)


@each_loss
def test_a_whole_step_under_autocast(name):
    """The encoder's bfloat16 products set the bound."""
    own, theirs = pair(name, matryoshka=True)
    assert_agree(step(own, columns(3), autocast=True), step(theirs, columns(3)), 2e-2)


def peak_bytes(loss, pairs, dtype, autocast):
    """Of the cached loss and its backward pass, beyond the embeddings. Our kernels are skipped."""
    loss.mini_batch_size = 64
    reps = [[x.requires_grad_() for x in torch.zeros(pairs, 768, dtype=dtype).split(64)] for _ in range(2)]
    with (
        # The peer stops after two mini-batches, which can only lower its peak.
        mock.patch.object(tqdm, "trange", lambda *bounds, **_: range(*bounds)[:2]),
        torch.profiler.profile(profile_memory=True) as profile,
        cupysim.trace(execute=False),
        torch.autocast(DEVICE, torch.bfloat16, enabled=autocast),
    ):
        loss.calculate_loss(reps, with_backward=True)
    assert all(x.grad is not None for column in reps for x in column)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.sim
@pytest.mark.parametrize(
    ("pairs", "mode"),
    cross((4096, 6144, 8192, 16384, 32768), BOUNDS, usual=list(itertools.product((4096, 8192), BOUNDS))),
)
def test_the_cached_loss_takes_no_more_memory_than_the_peer(pairs, mode):
    """The peer's Trainer autocasts the model alone, so there the loss runs as in the mode "float32"."""
    dtype = torch.bfloat16 if mode == "bfloat16" else torch.float32
    own, theirs = (
        peak_bytes(loss, pairs, dtype, mode != "float32")
        for loss in pair("CachedMultipleNegativesRankingLoss")
    )
    assert own <= theirs


@each_loss
def test_a_scale_that_is_set_later_counts(name):
    both = pair(name)
    for loss in both:
        loss.scale = 3.0
    assert_agree(*(step(loss, columns(2)) for loss in both))


@each_loss
@pytest.mark.parametrize(
    "options",
    [
        {"similarity_fct": util.euclidean_sim},
        {"similarity_fct": with_similarity("manhattan").similarity},
        {"similarity_fct": with_similarity("cosine").similarity_pairwise},
        {"max_negative_gap": float("nan")},
    ],
)
def test_refusals_name_the_option(name, options):
    message = f"{name}: {next(iter(options))} must"
    with pytest.raises(ValueError, match=message):
        getattr(ours, name)(encoder(), **options)
    loss = getattr(ours, name)(encoder())
    for option, value in options.items():
        setattr(loss, option, value)
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        loss(columns(2), None)


@each_loss
def test_one_column_is_refused(name):
    with pytest.raises(ValueError, match=r"at least (2|two)"):
        pair(name)[0](columns(1), None)


@each_loss
def test_state_dicts_load_in_both_directions(name):
    for direction in (1, -1):
        source, target = pair(name)[::direction]
        for x in source.state_dict().values():
            x.normal_(std=0.2)
        target.load_state_dict(source.state_dict(), strict=True)
        assert_agree(step(target, columns(2)), step(source, columns(2)))


@each_loss
def test_the_signature_is_the_peers_and_two_keywords(name):
    own, theirs = (
        [(x.name, x.default, x.kind) for x in inspect.signature(getattr(library, name)).parameters.values()]
        for library in (ours, losses)
    )
    keyword = inspect.Parameter.KEYWORD_ONLY
    assert own == [*theirs, ("max_negative_gap", None, keyword), ("precision", "auto", keyword)]
    assert issubclass(getattr(ours, name), getattr(losses, name))


@each_loss
def test_docstring_examples_print_what_they_say(name):
    model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=DEVICE)
    run_docstring(getattr(ours, name), sentence_transformers=sentence_transformers, model=model, **vars(ours))


@each_loss
@pytest.mark.parametrize(("options", "meant"), [({}, "high"), ({"precision": "highest"}, "highest")])
def test_precision_reaches_every_operator(name, options, meant):
    loss = getattr(ours, name)(encoder(), **options)
    assert precisions(lambda: loss(columns(3), None)) == {meant}
