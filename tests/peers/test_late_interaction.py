"""colbert_scores, colbert_kd_scores and fuse_splade_head beside sentence-transformers' own code."""

import copy
import inspect
import pickle
from pathlib import Path

import pytest
import sentence_transformers as peer
import torch
from sentence_transformers.base.modules import Dense, Router, Transformer
from sentence_transformers.multi_vector_encoder import losses, scoring
from sentence_transformers.sparse_encoder import losses as sparse_losses
from sentence_transformers.sparse_encoder.modules import SparseStaticEmbedding, SpladePooling

from cupyops.torch import sentence_transformers as ours
from cupyops.torch._search.splade_head import DeferredLinear
from tests.peers.comparison import BOUNDS, DEVICE, FLOAT32, WIDTH, assert_agree, compiled, error, normal
from tests.peers.tiny_models import VOCABULARY, save_language_model, texts, trained
from tests.test_docs import run_docstring

SCORERS = ("colbert_scores", "colbert_kd_scores")
each_scorer = pytest.mark.parametrize("name", SCORERS)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("bert"))


def tokens():
    """Queries, documents and their masks. Padding holds zeros, and the values are those of bfloat16."""
    masks = normal(3, 5, seed=0) > -0.7, normal(3, 4, 9, seed=1) > -0.3
    masks[0][2] = False
    sides = (
        normal(*mask.shape, WIDTH, seed=2 + i).bfloat16() * mask[..., None] for i, mask in enumerate(masks)
    )
    return *(x.float() for x in sides), *masks


def scored(function, queries, documents, *masks, **options):
    leaves = [x.clone().requires_grad_() for x in (queries, documents)]
    scores = function(*leaves, *masks, **options)
    gradients = torch.autograd.grad(scores, leaves, normal(*scores.shape, seed=9))
    return {"scores": scores.detach(), "queries": gradients[0], "documents": gradients[1]}


MASKS = {
    "bool": lambda masks: masks,
    "none": lambda masks: (),
    "float": lambda masks: [x.float() for x in masks],
    "one for the batch": lambda masks: [x[:1].long() for x in masks],
}


@each_scorer
@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("length_normalize", [False, True])
def test_scores_and_gradients(name, masks, length_normalize):
    queries, documents, *given = tokens()
    if masks != "none":  # a mask alone must hide them
        queries, documents = queries + normal(3, 5, 1, seed=4), documents + normal(3, 4, 9, 1, seed=5)
    arguments = queries, documents, *MASKS[masks](given)
    options = {"length_normalize": length_normalize, "chunk_elements": 500}
    assert_agree(*(scored(getattr(each, name), *arguments, **options) for each in (ours, scoring)))


@each_scorer
@pytest.mark.parametrize("length_normalize", [False, True])
def test_an_empty_document_has_the_peers_score_and_no_gradient(name, length_normalize):
    *arguments, mask = tokens()
    mask[1, 2] = False
    own, theirs = (
        scored(getattr(each, name), *arguments, mask, length_normalize=length_normalize)
        for each in (ours, scoring)
    )
    assert own["scores"].min() <= -1e9 / 5
    torch.testing.assert_close(own, theirs, rtol=FLOAT32, atol=FLOAT32)


@each_scorer
def test_documents_of_no_length_have_the_peers_score(name):
    queries, documents, *_ = tokens()
    own, theirs = (getattr(each, name)(queries, documents[:, :, :0]) for each in (ours, scoring))
    assert torch.equal(own, theirs) and (own == -1e9).all()


@each_scorer
def test_lists_and_compiled_calls_give_the_same_bits(name):
    function = getattr(ours, name)
    expected = scored(function, *tokens())
    assert torch.equal(function(*map(list, tokens())), expected["scores"])
    torch.testing.assert_close(scored(compiled(function), *tokens()), expected, rtol=0, atol=0)


@each_scorer
def test_a_scorer_has_the_peers_signature_and_precision_and_a_true_example(name):
    own, theirs = (
        [(x.name, x.default, x.kind) for x in inspect.signature(getattr(each, name)).parameters.values()]
        for each in (ours, scoring)
    )
    assert own == [*theirs, ("precision", "auto", inspect.Parameter.KEYWORD_ONLY)]
    run_docstring(getattr(ours, name), **vars(ours))


@each_scorer
def test_a_scorer_names_bad_input(name):
    function = getattr(ours, name)
    queries, documents, queries_mask, _ = tokens()
    with pytest.raises(ValueError, match=rf"{name}: documents_embeddings must have shape \(groups,"):
        function(queries, documents[0])
    with pytest.raises(ValueError, match=rf"{name}: documents_mask must have shape \(3, 4, 9\)"):
        function(queries, documents, queries_mask, queries_mask)
    with pytest.raises(ValueError, match=f"{name}: queries_embeddings must be padded"):
        function([queries[0], queries[1, :2]], documents)
    with pytest.raises(TypeError, match=f"{name}: queries_embeddings must be a torch.Tensor"):
        function(queries.cpu().numpy(), documents)
    with pytest.raises(TypeError, match=f"{name}: documents_embeddings must be a float type"):
        function(queries, documents.long())
    with pytest.raises(ValueError, match=f"{name}: documents_embeddings must have width {WIDTH} like"):
        function(queries, documents[..., 1:])


def test_distillation_needs_a_group_for_each_query():
    queries, documents, *_ = tokens()
    with pytest.raises(ValueError, match="documents_embeddings must have a group for each of the 3 queries"):
        ours.colbert_kd_scores(queries, documents[:2])


@each_scorer
def test_the_listed_differences_on_padding(name):
    own, theirs = (getattr(each, name) for each in (ours, scoring))
    queries, documents, queries_mask, documents_mask = tokens()
    expected = own(queries, documents, queries_mask, documents_mask)

    spoilt = queries.masked_fill(~queries_mask[..., None], torch.nan), documents, queries_mask, documents_mask
    assert torch.equal(own(*spoilt), expected) and theirs(*spoilt).isnan().any()

    halved = queries, documents, 0.5 * queries_mask, documents_mask
    assert torch.equal(own(*halved), expected) and error(2 * theirs(*halved), expected) < FLOAT32


@pytest.mark.parametrize(
    ("name", "loss", "columns"),
    [
        ("colbert_scores", losses.MultiVectorMultipleNegativesRankingLoss, {}),
        ("colbert_scores", losses.CachedMultiVectorMultipleNegativesRankingLoss, {}),
        ("colbert_kd_scores", losses.MultiVectorDistillKLDivLoss, {"label": [[1.0, -1.0]] * 12}),
    ],
    ids=["ranking", "cached", "distillation"],
)
def test_a_scorer_in_the_trainer(name, loss, columns, bert, tmp_path):
    def train(library):
        torch.manual_seed(0)
        model = peer.MultiVectorEncoder(bert, device=DEVICE)
        criterion = loss(model, similarity_fct=getattr(library, name))
        kinds = peer.MultiVectorEncoderTrainer, peer.MultiVectorEncoderTrainingArguments
        return trained(*kinds, model, criterion, tmp_path, **columns)

    assert_agree(train(ours), train(scoring))


def language_model(folder):
    return Transformer(folder, transformer_task="fill-mask")


def plain(folder, *pooling):
    return [language_model(folder), SpladePooling(*pooling)]


def static_queries(folder):
    documents = plain(folder, "max", "log1p_relu")
    return [Router.for_query_document([SparseStaticEmbedding(documents[0].tokenizer)], documents)]


LAYOUTS = {
    "relu": plain,
    "log1p_relu": lambda folder: plain(folder, "max", "log1p_relu"),
    "in a router": static_queries,
    "after a router": lambda folder: [
        Router.for_query_document([language_model(folder)], [language_model(folder)]),
        SpladePooling(),
    ],
}


def encoders(modules):
    """A fused encoder, and a copy that is not."""
    model = peer.SparseEncoder(modules=modules, device=DEVICE)
    untouched = copy.deepcopy(model)
    assert ours.fuse_splade_head(model) is model
    return model, untouched


def embedded(model, autocast=False):
    """The embeddings of some documents, and the gradients."""
    model.zero_grad()
    features = peer.util.batch_to_device(model.preprocess(texts(6), task="document"), DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        features = model(features, task="document")
    embeddings = features["sentence_embedding"]
    embeddings.backward(normal(*embeddings.shape, seed=0).to(embeddings.dtype))
    gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
    return {"embeddings": embeddings.detach(), "gradients": torch.cat(gradients)}, features


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fused_encoder_agrees_and_saves_the_same_files(layout, bert, tmp_path):
    own, theirs = encoders(LAYOUTS[layout](bert))
    (got, features), (expected, _) = embedded(own), embedded(theirs)
    assert "token_embeddings" not in features
    assert 0.2 < (got["embeddings"] > 0).float().mean() < 0.9
    assert_agree(got, expected)
    assert own.get_embedding_dimension() == len(VOCABULARY)
    assert error(*(each.encode_query(texts(3)).to_dense() for each in (own, theirs))) < FLOAT32

    def saved(model, folder):
        model.save(str(folder), create_model_card=False)
        return {x.relative_to(folder): x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}

    assert saved(own, tmp_path / "own") == saved(theirs, tmp_path / "theirs")
    loaded = peer.SparseEncoder(str(tmp_path / "own"), device=DEVICE)
    assert not any("cupyops" in type(each).__module__ for each in loaded.modules())
    assert_agree(embedded(loaded)[0], expected)


@pytest.mark.parametrize("kind", ["distilbert", "modernbert", "roberta"])
def test_other_language_models(kind, tmp_path):
    assert_agree(*(embedded(each)[0] for each in encoders(plain(save_language_model(tmp_path, kind)))))


def test_under_autocast_the_embeddings_are_float32(bert):
    own, theirs = (embedded(each, autocast=True)[0]["embeddings"] for each in encoders(plain(bert)))
    assert own.dtype == torch.float32
    assert error(own, theirs) < BOUNDS["bfloat16"]


def test_a_bfloat16_model_gives_bfloat16_but_under_autocast(bert):
    own, theirs = (each.bfloat16() for each in encoders(plain(bert)))
    got, expected = (embedded(each)[0]["embeddings"] for each in (own, theirs))
    assert got.dtype == expected.dtype == torch.bfloat16
    assert error(got, expected) < BOUNDS["bfloat16"]
    assert embedded(own, autocast=True)[0]["embeddings"].dtype == torch.float32


@pytest.mark.full
def test_a_fused_encoder_compiles(bert):
    own, theirs = encoders(plain(bert))
    own.compile(backend="aot_eager")
    assert_agree(embedded(own)[0], embedded(theirs)[0])


def test_copies_are_fused_and_have_their_own_parameters(bert):
    own, theirs = encoders(plain(bert))
    copies = [copy.deepcopy(ours.fuse_splade_head(own)), pickle.loads(pickle.dumps(own))]
    torch.nn.init.zeros_(own[0].model.get_output_embeddings().weight)
    for each in copies:
        got, features = embedded(each)
        assert "token_embeddings" not in features
        assert_agree(got, embedded(theirs)[0])


def test_texts_in_one_long_sequence(bert):
    """As the peer packs them for FlashAttention."""

    def pooled(model):
        hidden = normal(1, 12, WIDTH, seed=0).requires_grad_()
        features = {
            "token_embeddings": model[0].model.get_output_embeddings()(hidden),
            "cu_seq_lens_q": torch.tensor([0, 3, 10, 12], dtype=torch.int32, device=DEVICE),
            "max_length_q": 7,
        }
        embeddings = model[1](features)["sentence_embedding"]
        return {"embeddings": embeddings.detach(), "hidden": torch.autograd.grad(embeddings.sum(), hidden)[0]}

    assert_agree(*map(pooled, encoders(plain(bert))))


def test_a_text_in_which_no_token_counts_gives_zeros(bert):
    mask = torch.tensor([[1, 1, 0], [0, 0, 0]], device=DEVICE)

    def pooled(model):
        logits = model[0].model.get_output_embeddings()(normal(2, 3, WIDTH, seed=0))
        return model[1]({"token_embeddings": logits, "attention_mask": mask})["sentence_embedding"].detach()

    own, theirs = map(pooled, encoders(plain(bert)))
    assert error(own, theirs) < FLOAT32 and own[0].any() and not own[1].any()


def test_a_new_output_embedding_takes_the_peers_code(bert):
    own, theirs = encoders(plain(bert))
    for model in (own, theirs):
        torch.manual_seed(0)
        model[0].model.set_output_embeddings(torch.nn.Linear(WIDTH, 7, device=DEVICE))
    assert_agree(embedded(own)[0], embedded(theirs)[0], 0)


@pytest.mark.parametrize("kind", [sparse_losses.SpladeLoss, sparse_losses.CachedSpladeLoss])
def test_a_fused_encoder_in_the_trainer(kind, bert, tmp_path):
    def train(model):
        ranking = sparse_losses.SparseMultipleNegativesRankingLoss(model)
        loss = kind(model, ranking, 0.1, 0.1)
        return trained(peer.SparseEncoderTrainer, peer.SparseEncoderTrainingArguments, model, loss, tmp_path)

    assert_agree(*map(train, encoders(plain(bert))))


def shared_with_a_sum(folder):
    shared = language_model(folder)
    return [Router.for_query_document([shared, SpladePooling("sum")], [shared, SpladePooling("max")])]


@pytest.mark.parametrize(
    "modules",
    [
        lambda folder: plain(folder, "sum"),
        lambda folder: [Transformer(folder), SpladePooling()],
        lambda folder: [language_model(folder), Dense(45, 45), SpladePooling()],
        shared_with_a_sum,
    ],
    ids=["sum", "no language model", "a layer between", "shared with a sum"],
)
def test_a_model_without_the_pair_is_refused(modules, bert):
    with pytest.raises(ValueError, match="fuse_splade_head: model must have a 'fill-mask' Transformer"):
        ours.fuse_splade_head(peer.SparseEncoder(modules=modules(bert), device=DEVICE))


def test_a_model_that_adds_to_its_logits_is_refused_and_left_as_it_was(tmp_path):
    model = peer.SparseEncoder(modules=plain(save_language_model(tmp_path, "esm")), device=DEVICE).train()
    with pytest.raises(
        ValueError, match="model must have logits that are the result of its output embedding"
    ):
        ours.fuse_splade_head(model)
    assert all(each.training and not isinstance(each, DeferredLinear) for each in model.modules())


def test_a_pooling_that_is_changed_to_a_sum_is_refused(bert):
    model, _ = encoders(plain(bert))
    model[1].pooling_strategy = "sum"
    with pytest.raises(ValueError, match="pooling_strategy must stay 'max'"):
        embedded(model)


def test_the_example_of_fuse_splade_head_prints_what_it_says(bert):
    run_docstring(ours.fuse_splade_head, model=peer.SparseEncoder(bert, device=DEVICE), **vars(ours))
