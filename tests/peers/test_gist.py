"""The two GIST losses against the classes that they derive from, and the ranking losses in the Trainer."""

import copy
import inspect
import itertools

import pytest
import sentence_transformers
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import losses

import cupysim
from cupyops.torch import sentence_transformers as ours
from tests.modules.test_precision import precisions
from tests.peers import comparison, encoders
from tests.peers.comparison import BOUNDS, DEVICE, ROWS, assert_agree, compiled, normal, rounded, views
from tests.peers.guides import GUIDE_WIDTH, NAMES, WORDS, pair, step, text_encoder, texts
from tests.selection import full
from tests.test_docs import run_docstring

each_loss = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(scope="module")
def model():
    return text_encoder()


@pytest.fixture(scope="module")
def guide():
    return text_encoder(GUIDE_WIDTH)


@each_loss
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"margin": 0.02},
        {"margin": 0.05, "margin_strategy": "relative"},
        {"contrast_anchors": False},
        {"contrast_positives": False},
        {"contrast_anchors": False, "contrast_positives": False, "gather_across_devices": True},
        {"matryoshka": True},
    ],
    ids=" ".join,
)
def test_options(name, count, options, model, guide):
    both = pair(name, model, guide, temperature=0.1, **options)
    assert_agree(*(step(loss, model, texts(count)) for loss in both))
    assert all(x.grad is None for x in guide.parameters())


@each_loss
def test_the_defaults_and_more_columns_of_hard_negatives(name, model, guide):
    """Only the peer's cached loss takes four columns."""
    own = pair(name, model, guide)[0]
    theirs = pair("CachedGISTEmbedLoss", model, guide, mini_batch_num_tokens=20)[1]
    assert_agree(step(own, model, texts(4)), step(theirs, model, texts(4)))


@each_loss
def test_a_guide_with_another_tokenizer(name, model):
    both = pair(name, model, text_encoder(GUIDE_WIDTH, WORDS[::-1]), temperature=0.1)
    assert both[0].must_retokenize
    assert_agree(*(step(loss, model, texts(3)) for loss in both))


def test_unpadded_texts_reach_a_guide_with_another_tokenizer(model):
    loss = ours.GISTEmbedLoss(model, text_encoder(GUIDE_WIDTH, WORDS[::-1]))
    padded = model.preprocess(texts(1)[0])
    mask = padded["attention_mask"]
    starts = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
    unpadded = {"input_ids": padded["input_ids"][mask.bool()][None], "cu_seq_lens_q": starts}
    assert torch.equal(loss._for_guide(unpadded)["input_ids"], loss._for_guide(padded)["input_ids"])


class FromEmbeddings(encoders.FromEmbeddings):
    def forward(self, embeddings):
        return self.loss.calculate_loss([[x] for x in embeddings], [[x] for x in self.guides])


@pytest.mark.parametrize("mode", ["float32", full("autocast"), full("bfloat16")])
def test_embeddings_follow_the_peer_eagerly_and_compiled(mode, model, guide):
    """Some of the guide's positive pairs have cosines below 0, where a relative margin must still lower."""
    options = {"temperature": 0.05, "margin": 0.5, "margin_strategy": "relative"}
    both = pair("CachedGISTEmbedLoss", copy.deepcopy(model), copy.deepcopy(guide), **options)
    own, theirs = map(FromEmbeddings, both)
    theirs.loss.mini_batch_size = ROWS
    own.guides = theirs.guides = [normal(ROWS, GUIDE_WIDTH, seed=20 + i).bfloat16().float() for i in range(3)]
    inputs = exact = {"embeddings": [*views(0), views(1)[0]]}
    if mode == "bfloat16":
        inputs, exact = rounded(inputs, torch.bfloat16), rounded(inputs, torch.float32)
    got = comparison.step(own, inputs, mode != "float32")
    assert_agree(got, comparison.step(theirs, exact), BOUNDS[mode])
    assert_agree(comparison.step(compiled(own), inputs, mode != "float32"), got, 0)


@pytest.mark.parametrize("name", [*NAMES, *encoders.NAMES])
def test_the_trainer_follows_the_peer(name, model, guide, tmp_path):
    """Plain SGD, so that the weights' change is the sum of the gradients."""
    dataset = Dataset.from_dict(dict(zip(("anchor", "positive", "negative"), texts(3, rows=24), strict=True)))
    found = []
    for library in (ours, losses):
        trained = copy.deepcopy(model)
        if name in NAMES:
            options = {"guide": guide, "temperature": 0.1, "margin": 0.01}
        else:
            options = {"hardness_mode": "hard_negatives", "hardness_strength": 5.0}
            options["similarity_fct"] = trained.similarity
        settings = SentenceTransformerTrainingArguments(
            tmp_path,
            max_steps=2,
            per_device_train_batch_size=ROWS,
            optim="sgd",
            learning_rate=0.1,
            max_grad_norm=0,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            use_cpu=DEVICE == "cpu",
        )
        loss = getattr(library, name)(trained, **options)
        result = SentenceTransformerTrainer(trained, settings, dataset, loss=loss).train()
        change = [(x - y).flatten() for x, y in zip(trained.parameters(), model.parameters(), strict=True)]
        found.append({"loss": torch.tensor(result.training_loss), "change": torch.cat(change).detach()})
    assert found[0]["change"].any()
    assert_agree(*found)


@pytest.mark.sim
@pytest.mark.parametrize(("pairs", "most_mib"), [(2048, 140), full(20480, 1200)])
def test_the_cached_loss_takes_linear_memory(pairs, most_mib, model, guide):
    """Beyond the embeddings, with the kernels skipped. The logits of 20,480 pairs would be 4,800 MiB."""
    loss = ours.CachedGISTEmbedLoss(model, guide)
    reps = [[torch.empty(pairs, 768, requires_grad=True)] for _ in range(2)]
    guides = [[torch.empty(pairs, 384)] for _ in range(2)]
    with torch.profiler.profile(profile_memory=True) as profile, cupysim.trace(execute=False):
        loss.calculate_loss(reps, guides, with_backward=True)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert peak <= most_mib << 20


@each_loss
@pytest.mark.parametrize("options", [{"margin": float("nan")}, {"temperature": 0.0}, {"precision": "low"}])
def test_a_wrong_option_is_named(name, options, model, guide):
    with pytest.raises(ValueError, match=f"{name}: {next(iter(options))} must"):
        getattr(ours, name)(model, guide, **options)


@each_loss
def test_a_call_refuses_one_column_and_another_similarity(name, model, guide):
    loss = getattr(ours, name)(model, guide)
    with pytest.raises(ValueError, match="at least two columns"):
        step(loss, model, texts(1))
    loss.similarity_fct = torch.nn.PairwiseDistance()
    with pytest.raises(ValueError, match=f"{name}: similarity_fct must"):
        step(loss, model, texts(2))


@each_loss
def test_the_signature_the_state_and_the_model_card_are_the_peers(name, model, guide):
    own, theirs = (
        [(x.name, x.default, x.kind) for x in inspect.signature(getattr(library, name)).parameters.values()]
        for library in (ours, losses)
    )
    assert own == [*theirs, ("precision", "auto", inspect.Parameter.KEYWORD_ONLY)]
    own, theirs = pair(name, model, guide)
    assert isinstance(own, type(theirs))
    assert own.state_dict().keys() == theirs.state_dict().keys()
    assert own.get_config_dict() == theirs.get_config_dict()


def test_docstring_examples_print_what_they_say():
    model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=DEVICE)
    names = {"sentence_transformers": sentence_transformers, "model": model, **vars(ours)}
    for name in NAMES:
        run_docstring(getattr(ours, name), **names)


@each_loss
@pytest.mark.parametrize(("options", "meant"), [({}, "high"), ({"precision": "highest"}, "highest")])
def test_precision_reaches_every_operator(name, options, meant, model, guide):
    loss = getattr(ours, name)(model, guide, **options)
    features = [sentence_transformers.util.batch_to_device(model.preprocess(x), DEVICE) for x in texts(2)]
    assert precisions(lambda: loss(features, None)) == {meant}
