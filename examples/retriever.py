"""A retriever's whole life: de-duplicate, cluster, mine, fine-tune, and search in float, int8 and bits.

The task is to find a function's docstring from its name, in Python's standard library. Only the model is
downloaded.

pip install "sentence-transformers==6.*"
python examples/retriever.py
python -m cupysim examples/retriever.py    # without a GPU
"""

import argparse
import ast
import itertools
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.util import batch_to_device, quantize_embeddings
from tqdm import tqdm

import cupyops.torch as ops

parser = argparse.ArgumentParser(description="Prepare data for a sentence encoder, fine-tune it, and search")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--pairs", type=int, default=2000)
parser.add_argument("--clusters", type=int, default=16)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--batch", type=int, default=48)
options = parser.parse_args()


def names_and_docstrings() -> Iterator[tuple[str, str]]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.endswith("__"):
                words = (ast.get_docstring(node) or "").split("\n\n")[0].split()
                if len(words) >= 4:
                    yield " ".join(f"{path.stem} {node.name}".replace("_", " ").split()), " ".join(words[:32])


torch.manual_seed(0)
model = SentenceTransformer(options.model)
device = model.device
names, docstrings = zip(*itertools.islice(names_and_docstrings(), options.pairs), strict=True)


def encode(texts: tuple[str, ...], rows: torch.Tensor) -> torch.Tensor:
    chosen = [texts[i] for i in rows.tolist()]
    return model.encode(chosen, convert_to_tensor=True, normalize_embeddings=True, show_progress_bar=True)


def embed(texts: tuple[str, ...], rows: torch.Tensor) -> torch.Tensor:
    """With a gradient."""
    features = model.preprocess([texts[i] for i in rows.tolist()])
    return model(batch_to_device(features, device))["sentence_embedding"]


def ndcg(indices: torch.Tensor, answers: torch.Tensor) -> str:
    """Each query has one answer, so the best possible gain is 1."""
    discounts = 1 / torch.arange(2, indices.shape[1] + 2, device=device).log2()
    return f"{((indices == answers[:, None]) * discounts).sum(1).mean():.3f}"


# De-duplicate: a docstring goes if an earlier one is nearly the same.
ids = torch.arange(len(names), device=device)
corpus = encode(docstrings, ids)
scores, _ = ops.topk_similarity(
    corpus, corpus, 1, query_ids=ids, corpus_ids=ids, match="earlier", precision="high"
)
kept = ids[scores[:, 0] < 0.95]
corpus = corpus[kept]
print(f"de-duplicated: {len(kept)} of {len(ids)} pairs stay")

# From here on, an index is a place in `kept`. A quarter of the names are held out.
places = torch.randperm(len(kept)).to(device)
held_out, train = places.tensor_split([len(kept) // 4])
_, found = ops.topk_similarity(encode(names, kept[held_out]), corpus, precision="high")
print(f"nDCG@10 before: {ndcg(found, held_out)}")

# Cluster: a batch from one topic has harder in-batch negatives.
_, topics = ops.kmeans(corpus[train], options.clusters, metric="cosine", precision="high")
train = train[topics.argsort(stable=True)]
print(f"clustered: the topics have {topics.bincount().tolist()} pairs")

# Mine: the best wrong docstring that scores clearly below the right one, and is not held out.
queries = encode(names, kept[train])
positives = (queries * corpus[train]).sum(1)
_, hard = ops.topk_similarity(
    queries,
    corpus,
    1,
    max_score=positives - 0.05 * positives.abs(),
    exclude=train[:, None],
    corpus_mask=torch.isin(torch.arange(len(kept), device=device), train),
    precision="high",
)
print(f"mined: {(hard >= 0).sum()} of {len(train)} names have a hard negative")

# Fine-tune. The ids keep a negative that was mined for one name from counting against its own.
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, options.steps)
batches = list(zip(train.split(options.batch), hard.split(options.batch), strict=True))
order = itertools.islice(itertools.cycle(torch.randperm(len(batches)).tolist()), options.steps)
model.train()
for batch in (progress := tqdm(order, "fine-tuning", options.steps)):
    answers, negatives = batches[batch]
    negatives = negatives[negatives >= 0].unique()
    loss = ops.info_nce_loss(
        embed(names, kept[answers]),
        embed(docstrings, kept[answers]),
        negatives=embed(docstrings, kept[negatives]),
        key_ids=answers,
        negative_ids=negatives,
        temperature=0.05,
        precision="high",
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    progress.set_postfix(loss=loss.item())

# Search.
queries, corpus = encode(names, kept[held_out]), encode(docstrings, kept)
_, found = ops.topk_similarity(queries, corpus, precision="high")
print(f"nDCG@10 in float: {ndcg(found, held_out)}")

ranges = torch.stack(corpus.aminmax(dim=0))
codes = torch.as_tensor(quantize_embeddings(corpus, "int8", ranges=ranges.cpu().numpy()), device=device)
scaled = queries * (ranges[1] - ranges[0]) / 255
_, found = ops.topk_similarity(scaled, codes, metric="dot", precision="high")
print(f"nDCG@10 in int8: {ndcg(found, held_out)}")

bits = (torch.as_tensor(quantize_embeddings(x, "ubinary"), device=device) for x in (queries, corpus))
_, near = ops.topk_similarity(*bits, 40, metric="hamming")
print(f"nDCG@10 in bits: {ndcg(near[:, :10], held_out)}")
_, found = ops.topk_similarity(scaled, codes, metric="dot", candidates=near)
print(f"nDCG@10 in bits, rescored in int8: {ndcg(found, held_out)}")
