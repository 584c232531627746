"""Small encoders of text, and the two GIST losses beside their peers."""

import tempfile

import torch
from sentence_transformers import SentenceTransformer, util
from sentence_transformers.sentence_transformer import losses, modules
from transformers import BertConfig, BertModel, BertTokenizer

from cupyops.torch import sentence_transformers as ours
from tests.peers.comparison import DEVICE, ROWS, WIDTH

NAMES = ["CachedGISTEmbedLoss", "GISTEmbedLoss"]
WORDS = [f"w{number}" for number in range(30)]
GUIDE_WIDTH = 24


def text_encoder(width=WIDTH, words=WORDS):
    """A BERT without layers or dropout."""
    torch.manual_seed(width)
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    sizes = {"hidden_size": width, "num_hidden_layers": 0, "num_attention_heads": 1}
    config = BertConfig(vocab_size=len(vocabulary), hidden_dropout_prob=0.0, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        # A model's `save_pretrained` writes nothing on ranks above 0.
        config.to_json_file(f"{folder}/config.json")
        torch.save(BertModel(config).state_dict(), f"{folder}/pytorch_model.bin")
        BertTokenizer(vocabulary).save_pretrained(folder)
        transformer = modules.Transformer(folder)
    return SentenceTransformer(modules=[transformer, modules.Pooling(width)], device=DEVICE)


def pair(name, model, guide, matryoshka=False, **options):
    """Our loss and the peer's, on the same models."""
    options |= {"mini_batch_size": 5} if "Cached" in name else {}
    made = [getattr(library, name)(model, guide, **options) for library in (ours, losses)]
    return [losses.MatryoshkaLoss(model, x, [WIDTH, 8], [1.0, 0.5]) for x in made] if matryoshka else made


def texts(count, seed=0, rows=ROWS):
    """Columns of texts of several lengths. Those of one sample share a word."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randint(len(WORDS), (count, rows, 6), generator=generator)
    drawn[:, :, 0] = drawn[0, :, 0]
    return [
        [" ".join(WORDS[i] for i in text[: 4 + n % 3]) for n, text in enumerate(x)] for x in drawn.tolist()
    ]


def step(loss, model, columns):
    """The loss, and the gradients of the model."""
    model.zero_grad()
    value = loss([util.batch_to_device(model.preprocess(column), DEVICE) for column in columns], None)
    (3 * value).backward()
    gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
    return {"loss": value.detach(), "gradients": torch.cat(gradients)}
