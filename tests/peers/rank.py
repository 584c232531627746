"""What each of the two processes of test_two_ranks.py does: our losses and the peers', on its own rows."""

from itertools import product

import torch
from torch.utils._pytree import tree_map_only

from cupyops.torch import nn
from tests.peers import encoders, guides
from tests.peers.comparison import ROWS, WIDTH, Case, compiled, features, logits, step, two_views, views

RANKS, STEPS = 2, 2
OUT, Z = two_views("out0", "out1"), two_views("z_a", "z_b")
CLIP, SIGLIP = features(logit_scale=14.0), features(logit_scale=10.0, logit_bias=-10.0)
GATHER = {"gather_distributed": True}
SPLITS = {"short": (ROWS, 5), "empty": (0, ROWS)}  # the rows of each rank in a last batch
RANKINGS = ("query_to_doc", "all four")


def seed(rank, index):
    return 10 * rank + index  # its last digit is DINO's epoch


def cases(rank):
    ranks = {"rank": rank, "world_size": RANKS}
    return {
        "NTXentLoss": Case("NTXentLoss", OUT, GATHER),
        "bank": Case("NTXentLoss", OUT, GATHER | {"memory_bank_size": (30, WIDTH)}),
        "BarlowTwinsLoss": Case("BarlowTwinsLoss", Z, GATHER),
        "VICRegLoss": Case("VICRegLoss", Z, GATHER),
        "DINOLoss": Case("DINOLoss", logits(), {"output_dim": 24}),
        "local ClipLoss": Case("ClipLoss", CLIP, ranks | {"gather_with_grad": True, "local_loss": True}),
        "global ClipLoss": Case("ClipLoss", CLIP, ranks | {"gather_with_grad": True}),
        "SigLipLoss": Case("SigLipLoss", SIGLIP, ranks),
    }


def eager_cases(rank):
    ranks = {"rank": rank, "world_size": RANKS}
    return {
        **{
            kind: Case("SigLipLoss", SIGLIP, ranks | {"dist_impl": kind})
            for kind in ("bidir", "shift", "reduce")
        },
        "NTXentLoss alone": Case("NTXentLoss", OUT),
        "bank alone": Case("NTXentLoss", OUT, {"memory_bank_size": (30, WIDTH)}),
        "BarlowTwinsLoss alone": Case("BarlowTwinsLoss", Z),
        "VICRegLoss alone": Case("VICRegLoss", Z),
        "ClipLoss alone": Case("ClipLoss", CLIP),
    }


def last_batch(inputs, rank, split):
    rows = SPLITS[split][rank]
    return tree_map_only(torch.Tensor, lambda x: x[:rows] if x.ndim else x, inputs(seed(rank, 0)))


def embeddings(seed):
    return {"embeddings": [*views(seed), views(seed + 1)[0]]}


def rankings(name, label, **options):
    return map(encoders.FromEmbeddings, encoders.pair(name, **options, **encoders.DIRECTIONS[label]))


def of_module(case, rank, in_every_mode):
    def steps(module, autocast=False):
        return [step(module, case.inputs(seed(rank, i)), autocast) for i in range(STEPS)]

    ours, theirs = case.modules()
    runs = {"eager": steps(ours), "peer": steps(theirs)}
    if in_every_mode:
        runs |= {"compiled": steps(compiled(case.modules()[0])), "autocast": steps(case.modules()[0], True)}
    return runs


def of_ranking_loss(name, label, rank):
    ours, theirs = rankings(name, label, gather_across_devices=True)
    inputs = embeddings(seed(rank, 0))
    return {
        "peer": step(theirs, inputs),
        "compiled": step(compiled(ours), inputs),
        "autocast": step(ours, inputs, autocast=True),
        **{split: step(ours, last_batch(embeddings, rank, split)) for split in SPLITS},
    }


def of_further_options(rank):
    """Our step and the peer's, with a guide or with hardness weights."""
    found = {}
    model, guide = guides.text_encoder(), guides.text_encoder(guides.GUIDE_WIDTH)
    margin = {"margin": 0.02, "margin_strategy": "relative"}
    for name in guides.NAMES:
        both = guides.pair(name, model, guide, temperature=0.1, gather_across_devices=True, **margin)
        found[name] = [guides.step(loss, model, guides.texts(3, rank)) for loss in both]
    for mode in encoders.HARDNESS_MODES:
        options = {"hardness_mode": mode, "hardness_strength": 4.0, **encoders.DIRECTIONS["all four"]}
        both = encoders.pair("MultipleNegativesRankingLoss", gather_across_devices=True, **options)
        found[mode] = [encoders.step(loss, encoders.columns(4, rank)) for loss in both]
    return found


def findings(rank):
    found = {"modules": {}, "last batch": {}, "ranking": {}, "embeddings": {}}
    for name, case in (cases(rank) | eager_cases(rank)).items():
        found["modules"][name] = of_module(case, rank, name in cases(rank))
    for (name, case), split in product(cases(rank).items(), SPLITS):
        inputs = last_batch(case.inputs, rank, split)
        runs = found["last batch"][name, split] = [step(case.modules()[0], inputs)]
        if name in ("bank", "DINOLoss"):  # these count rows themselves
            runs.append(step(compiled(case.modules()[0]), inputs))

    settings = encoders.DIRECTIONS | {"matryoshka": {"matryoshka": True}}
    settings |= {"alone": {"gather_across_devices": False}}
    for name, (label, options) in product(encoders.NAMES, settings.items()):
        both = encoders.pair(name, **{"gather_across_devices": True} | options)
        found["ranking"][name, label] = [encoders.step(loss, encoders.columns(4, rank)) for loss in both]
        if label in RANKINGS:
            found["embeddings"][name, label] = of_ranking_loss(name, label, rank)
    found["options"] = of_further_options(rank)

    try:
        nn.SigLipLoss(rank=rank, world_size=3)(**SIGLIP(0))
    except ValueError as error:
        found["refusal"] = str(error)
    return found
