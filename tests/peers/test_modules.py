"""Each module of cupyops.torch.nn against its peer, on one rank."""

import copy
import inspect

import pytest
import torch
from pytorch_metric_learning import distances, reducers, regularizers

from cupyops.torch import nn
from tests.peers.comparison import (
    BOUNDS,
    CLASSES,
    DEVICE,
    FLOAT32,
    PEERS,
    ROWS,
    WIDTH,
    Case,
    assert_agree,
    compiled,
    error,
    features,
    labelled,
    logits,
    rounded,
    step,
    two_views,
    views,
)
from tests.process import python

OUT, Z = two_views("out0", "out1"), two_views("z_a", "z_b")
HEAD = {"num_classes": CLASSES, "embedding_size": WIDTH}
WARM_UP = {"output_dim": 24, "teacher_temp": 0.07, "warmup_teacher_temp_epochs": 3}

# As near to the defaults as each module allows.
USUAL = {
    "NTXentLoss": Case("NTXentLoss", OUT),
    "bank": Case("NTXentLoss", OUT, {"memory_bank_size": (30, WIDTH)}),
    "BarlowTwinsLoss": Case("BarlowTwinsLoss", Z),
    "VICRegLoss": Case("VICRegLoss", Z),
    "DINOLoss": Case("DINOLoss", logits(), WARM_UP),
    "KoLeoLoss": Case("KoLeoLoss", two_views("x")),
    "ClipLoss": Case("ClipLoss", features(logit_scale=14.0)),
    "SigLipLoss": Case("SigLipLoss", features(logit_scale=10.0, logit_bias=-10.0)),
    "SupConLoss": Case("SupConLoss", labelled),
    "MultiSimilarityLoss": Case("MultiSimilarityLoss", labelled),
    "ArcFaceLoss": Case("ArcFaceLoss", labelled, HEAD),
    "CosFaceLoss": Case("CosFaceLoss", labelled, HEAD),
}


def with_keywords(inputs, **more):
    return lambda seed: inputs(seed) | more


def small_views(*shape):
    """Their variances are on both sides of VICReg's hinge."""
    return lambda seed: dict(zip(("z_a", "z_b"), (0.55 * x for x in views(seed, *shape)), strict=True))


PENALTIES = {
    "embedding_regularizer": regularizers.LpRegularizer(),
    "embedding_reg_weight": 0.3,
    "weight_regularizer": regularizers.RegularFaceRegularizer(),
    "weight_reg_weight": 2.0,
}
BY_NAME = reducers.MultipleReducers({"loss": reducers.SumReducer()})
OPTIONS = {
    "temperature": Case("NTXentLoss", OUT, {"temperature": 0.1, "gather_distributed": True}),
    "bank that a batch fills": Case("NTXentLoss", OUT, {"memory_bank_size": [2 * ROWS, WIDTH]}),
    "bank below a batch": Case("NTXentLoss", OUT, {"temperature": 0.2, "memory_bank_size": (5, WIDTH)}),
    "bank of no rows": Case("NTXentLoss", OUT, {"memory_bank_size": (0, WIDTH)}),
    "lambda_param": Case("BarlowTwinsLoss", Z, {"lambda_param": 0.3, "gather_distributed": True}),
    "weights": Case(
        "VICRegLoss", small_views(), {"lambda_param": 2, "mu_param": 30, "nu_param": 3, "eps": 0.1}
    ),
    "positions": Case("VICRegLoss", small_views(ROWS, 2, 3, WIDTH), {"gather_distributed": True}),
    "temperatures": Case(
        "DINOLoss",
        logits(),
        WARM_UP | {"warmup_teacher_temp": 0.02, "student_temp": 0.2, "center_momentum": 0.5},
    ),
    "teacher_temp": Case("DINOLoss", logits(teacher_temp=0.05), WARM_UP),
    "no epoch": Case("DINOLoss", logits(epoch=None), WARM_UP),
    "no warm-up": Case("DINOLoss", logits(), WARM_UP | {"warmup_teacher_temp_epochs": 0}),
    "output_dict": Case(
        "ClipLoss",
        with_keywords(features(logit_scale=[14.0]), output_dict=True),
        {"local_loss": True, "gather_with_grad": True, "cache_labels": True},
    ),
    "rows that are not unit": Case(
        "ClipLoss", with_keywords(two_views("image_features", "text_features"), logit_scale=0.1)
    ),
    "chunk_size": Case(
        "SigLipLoss",
        with_keywords(two_views("image_features", "text_features"), logit_scale=0.1, logit_bias=-2.0),
        {"cache_labels": True, "dist_impl": "shift", "chunk_size": 5},
    ),
    "no bias": Case(
        "SigLipLoss", with_keywords(features(logit_scale=3.0, logit_bias=None), output_dict=True)
    ),
    "plain products": Case(
        "SupConLoss",
        labelled,
        {"temperature": 9.0, "distance": distances.DotProductSimilarity(normalize_embeddings=False)},
    ),
    "mean of all rows": Case(
        "SupConLoss", labelled, {"reducer": reducers.MeanReducer(), "collect_stats": False}
    ),
    "threshold": Case(
        "MultiSimilarityLoss",
        labelled,
        {"alpha": 3, "beta": 20, "base": 0.2, "reducer": reducers.ThresholdReducer(low=0.6)},
    ),
    "penalties": Case("ArcFaceLoss", labelled, HEAD | PENALTIES | {"margin": 80, "scale": 10}),
    "class weights": Case(
        "ArcFaceLoss",
        labelled,
        HEAD | PENALTIES | {"reducer": reducers.ClassWeightedReducer(torch.arange(1.0, CLASSES + 1))},
    ),
    "reducers by name": Case("CosFaceLoss", labelled, HEAD | PENALTIES | {"reducer": BY_NAME}),
    "weight_init_func": Case(
        "CosFaceLoss",
        labelled,
        HEAD
        | {"margin": 0.1, "scale": 8, "distance": distances.CosineSimilarity()}
        | {"weight_init_func": torch.nn.init.xavier_uniform_},
    ),
}
STEPS = range(4)  # the bank wraps, and the warm-up ends


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


@each(USUAL)
@pytest.mark.parametrize("mode", BOUNDS)
def test_steps_follow_the_peer_eagerly_and_compiled(case, mode):
    """Under autocast the embeddings are float32 after a normalisation, and bfloat16 after a linear layer."""
    (ours, theirs), (twin, theirs_in_autocast) = case.modules(), case.modules()
    twin, autocast = compiled(twin), mode != "float32"
    for seed in STEPS:
        inputs = exact = case.inputs(seed)
        if mode == "bfloat16":
            inputs, exact = rounded(inputs, torch.bfloat16), rounded(inputs, torch.float32)
        got, expected = step(ours, inputs, autocast), step(theirs, exact)
        assert got["loss"].dtype == torch.float32
        assert_agree(got, expected, BOUNDS[mode])
        assert_agree(step(twin, inputs, autocast), got, 0)
        if autocast:  # no worse than the peer, whose products are then bfloat16
            peers = step(theirs_in_autocast, inputs, autocast)
            assert_agree(got, expected, max(FLOAT32, *(error(peers[k], expected[k]) for k in got)))


@each(USUAL)
@pytest.mark.full
def test_inductor_follows_the_peer(case):
    ours, theirs = case.modules()
    ours = compiled(ours, "inductor")
    for seed in STEPS:
        assert_agree(step(ours, case.inputs(seed)), step(theirs, case.inputs(seed)))


@pytest.mark.parametrize("argument", ["epoch", "teacher_temp"])
def test_a_schedule_of_dinos_temperature_needs_few_graphs(argument):
    """With fullgraph=True, a ninth graph is an error."""
    ours, theirs = Case("DINOLoss", logits(), WARM_UP | {"warmup_teacher_temp_epochs": 10}).modules()
    ours = compiled(ours)
    for i in range(12):
        inputs = logits(**{"epoch": None, argument: i if argument == "epoch" else 0.04 + i / 400})(i)
        assert_agree(step(ours, inputs), step(theirs, inputs))


@each(OPTIONS)
def test_options(case):
    ours, theirs = case.modules()
    for seed in STEPS:
        assert_agree(step(ours, case.inputs(seed)), step(theirs, case.inputs(seed)))


@pytest.mark.parametrize("name", ["NTXentLoss", "SupConLoss"])
def test_a_temperature_can_be_learnt(name):
    case = USUAL[name]
    ours, theirs = (
        case._replace(options={"temperature": torch.nn.Parameter(torch.tensor(0.3))}).modules()[i]
        for i in (0, 1)
    )
    got = step(ours, case.inputs(0))
    assert "gradient of temperature" in got
    assert_agree(got, step(theirs, case.inputs(0)))


@each(USUAL)
def test_state_dicts_load_in_both_directions(case):
    for direction in (1, -1):
        source, target = case.modules()[::direction]
        for x in source.state_dict().values():
            x.copy_(0.1 * torch.randn_like(x))
        target.load_state_dict(copy.deepcopy(source.state_dict()), strict=True)
        torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
        assert_agree(step(target, case.inputs(0)), step(source, case.inputs(0)))


def parameters(function):
    return [(x.name, x.default) for x in inspect.signature(function).parameters.values() if x.name != "self"]


@pytest.mark.parametrize("name", [name for name in nn.__all__ if name != "ShardedArcFaceLoss"])  # no peer
def test_every_argument_of_the_peer_is_there_with_its_default(name):
    ours, theirs = getattr(nn, name), PEERS[name]
    assert parameters(ours.forward) == parameters(theirs.forward)
    own = [x for x in parameters(theirs) if x[0] not in ("args", "kwargs")]
    if name == "CosFaceLoss":
        own = parameters(PEERS["ArcFaceLoss"])[:2] + own
    assert parameters(ours)[: len(own)] == own
    # pytorch-metric-learning hands the other keywords on to its base classes.
    bases = [kind for kind in theirs.__mro__[1:] if kind.__module__.startswith("pytorch_metric_learning")]
    inherited = {x for kind in bases for x in parameters(kind.__init__)}
    inherited = {x for x in inherited if x[0] not in {"args", "kwargs", "mat_based_loss", *dict(own)}}
    assert set(parameters(ours)[len(own) :]) - {("precision", "auto")} == inherited


@pytest.mark.parametrize(
    ("name", "distance"),
    [
        ("SupConLoss", distances.LpDistance()),
        ("SupConLoss", distances.CosineSimilarity(power=2)),
        ("SupConLoss", distances.CosineSimilarity(p=1)),
        ("MultiSimilarityLoss", distances.DotProductSimilarity(normalize_embeddings=False)),
    ],
)
def test_other_distances_are_refused(name, distance):
    with pytest.raises(ValueError, match=f"{name}: distance must be None or CosineSimilarity"):
        getattr(nn, name)(distance=distance)


def test_the_bank_is_written_only_when_the_queries_get_a_gradient():
    banks = []
    for module in USUAL["bank"].modules():
        queries, keys = views(0)
        module(queries, keys.requires_grad_())
        with torch.no_grad():
            module(queries.requires_grad_(), keys)
        assert module.memory_bank.bank_ptr.item() == 0
        module.eval()(queries, keys)
        assert module.memory_bank.bank_ptr.item() == ROWS
        banks.append(dict(module.named_buffers()))
    assert_agree(*banks)


@pytest.mark.parametrize("name", ["SupConLoss", "MultiSimilarityLoss"])
@pytest.mark.parametrize("labels", [[3] * ROWS, list(range(ROWS)), [0], [0, 0], [0, 1], []], ids=str)
def test_batches_that_lack_positives_or_negatives(name, labels):
    inputs = {"embeddings": views(0)[0][: len(labels)], "labels": torch.tensor(labels, dtype=torch.int64)}
    torch.testing.assert_close(*(step(module, inputs) for module in USUAL[name].modules()))


def test_clip_gives_its_bias_a_zero_gradient():
    inputs = features(logit_scale=14.0, logit_bias=-3.0)(0)
    got, expected = (step(module, inputs) for module in USUAL["ClipLoss"].modules())
    assert got.pop("gradient of logit_bias") == 0
    assert expected.pop("gradient of logit_bias").abs() < 1e-6
    assert_agree(got, expected)


def test_koleo_adds_eps_to_the_distance_alone():
    case = Case("KoLeoLoss", two_views("x"), {"eps": 0.1})
    ours, theirs = case.modules()
    theirs.pairwise_distance.eps = 0.0
    assert_agree(step(ours, case.inputs(0)), step(theirs, case.inputs(0)))


@pytest.mark.parametrize("name", ["ArcFaceLoss", "CosFaceLoss"])
def test_logits_and_margin_of_the_classifiers(name):
    ours, theirs = USUAL[name].modules()
    torch.testing.assert_close(*(module.get_logits(views(0)[0]) for module in (ours, theirs)))
    assert ours.margin == pytest.approx(theirs.margin)


def test_the_unreduced_terms_come_as_the_peer_gives_them():
    case = Case("CosFaceLoss", labelled, HEAD | PENALTIES | {"reducer": reducers.DoNothingReducer()})
    got, expected = (module(**case.inputs(0)) for module in case.modules())
    assert {k: x.pop("reduction_type") for k, x in got.items()} == {
        k: x.pop("reduction_type") for k, x in expected.items()
    }
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-5)


def test_open_clips_own_training_task_takes_the_loss():
    from open_clip import CLIP
    from open_clip.task import CLIPTask

    torch.manual_seed(0)
    vision = {"layers": 1, "width": 16, "head_width": 8, "patch_size": 4, "image_size": 8}
    text = {"layers": 1, "width": 16, "heads": 2, "context_length": 4, "vocab_size": 20}
    model = CLIP(WIDTH, vision, text, output_dict=True).to(DEVICE)
    batch = {"image": torch.randn(ROWS, 3, 8, 8).to(DEVICE), "text": torch.randint(20, (ROWS, 4)).to(DEVICE)}
    found = []
    for loss in (nn.ClipLoss(), None):
        losses, _ = CLIPTask(model, loss=loss, verbose=False).training_forward(batch)
        gradients = torch.autograd.grad(losses["loss"], list(model.parameters()))
        found.append(
            {k: x.detach() for k, x in losses.items()} | {"all": torch.cat([x.flatten() for x in gradients])}
        )
    assert_agree(*found)


def test_importing_the_modules_loads_no_peer():
    peers = "lightly open_clip pytorch_metric_learning sentence_transformers transformers torchvision"
    loaded = python("-c", "import sys, cupyops.torch.nn; print(*sys.modules)", simulate=False).stdout.split()
    assert "cupyops.torch.nn" in loaded
    assert not set(loaded) & set(peers.split())
