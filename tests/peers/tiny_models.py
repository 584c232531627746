"""Language models with random weights, texts for them, and a few steps of a Trainer."""

import numpy as np
import torch
import transformers
from datasets import Dataset

from tests.peers.comparison import DEVICE, WIDTH

WORDS = [f"w{i}" for i in range(40)]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]


def save_language_model(folder, kind="bert"):
    """Without dropout, so that two copies take the same steps."""
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    if kind == "distilbert":
        dropout = {"dropout": 0.0, "attention_dropout": 0.0}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(VOCABULARY), pad_token_id=0, initializer_range=0.2, **sizes, **dropout
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(config)
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias, -0.8, 0.3)
    model.save_pretrained(folder)
    vocabulary = {word: i for i, word in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=32).save_pretrained(folder)
    return str(folder)


def texts(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(2, 9))) for _ in range(count)]


def trained(trainer, arguments, model, loss, folder, **more_columns):
    """The losses of three steps, and the parameters' change, which SGD keeps linear in the gradients."""
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    columns = {name: texts(12, seed) for seed, name in enumerate(("query", "positive", "negative"))}
    settings = arguments(
        str(folder),
        max_steps=3,
        per_device_train_batch_size=4,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=DEVICE == "cpu",
    )
    running = trainer(model, settings, train_dataset=Dataset.from_dict(columns | more_columns), loss=loss)
    running.train()
    return {
        "losses": torch.tensor([each["loss"] for each in running.state.log_history if "loss" in each]),
        "change": torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before,
    }
