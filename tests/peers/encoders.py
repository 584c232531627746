"""A small sentence encoder, and the losses of cupyops.torch.sentence_transformers beside their peers."""

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

from cupyops.torch import sentence_transformers as ours
from tests.peers.comparison import DEVICE, ROWS, WIDTH, normal

NAMES = ["CachedMultipleNegativesRankingLoss", "MultipleNegativesRankingLoss"]
HARDNESS_MODES = ("in_batch_negatives", "hard_negatives", "all_negatives")
TO_DOC = ("query_to_doc",)
DIRECTIONS = {
    "query_to_doc": {},
    "query_to_query": {"directions": (*TO_DOC, "query_to_query")},
    "doc_to_query": {"directions": (*TO_DOC, "doc_to_query")},
    "doc_to_doc": {"directions": (*TO_DOC, "doc_to_doc")},
    "all four": {"directions": (*TO_DOC, "query_to_query", "doc_to_query", "doc_to_doc")},
    "per_direction": {"directions": (*TO_DOC, "doc_to_query"), "partition_mode": "per_direction"},
}


def encoder():
    """Real modules of the peer's: the mean of given token embeddings, then a dense layer."""
    torch.manual_seed(0)
    return SentenceTransformer(modules=[modules.Pooling(WIDTH), modules.Dense(WIDTH, WIDTH)], device=DEVICE)


def pair(name, matryoshka=False, **options):
    """Our loss and the peer's, each on its own copy of the encoder."""
    made = []
    for library in (ours, losses):
        model = encoder()
        loss = getattr(library, name)(model, **options, **{"mini_batch_size": 5} if "Cached" in name else {})
        made.append(losses.MatryoshkaLoss(model, loss, [WIDTH, 8], [1.0, 0.5]) if matryoshka else loss)
    return made


class FromEmbeddings(torch.nn.Module):
    """Either ranking loss without its model."""

    def __init__(self, loss):
        super().__init__()
        self.loss = loss.requires_grad_(False)

    def forward(self, embeddings):
        if hasattr(self.loss, "calculate_loss"):
            return self.loss.calculate_loss([list(x.split(5)) for x in embeddings])
        return self.loss.compute_loss_from_embeddings(embeddings, None)


def columns(count, seed=0):
    """The features of a batch. The columns of one sample are alike, as hard negatives are."""
    shared, mask = (
        normal(ROWS, 3, WIDTH, seed=10 * seed),
        torch.ones(ROWS, 3, dtype=torch.int64, device=DEVICE),
    )
    tokens = [shared + 1.5 * normal(ROWS, 3, WIDTH, seed=10 * seed + 1 + i) for i in range(count)]
    return [{"token_embeddings": x, "attention_mask": mask} for x in tokens]


def step(loss, features, autocast=False):
    """The loss, and the gradients of the encoder."""
    loss.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        value = loss(features, None)
    (3 * value).backward()
    return {"loss": value.detach(), "gradients": torch.cat([x.grad.flatten() for x in loss.parameters()])}
