"""The activations, losses and building blocks of cupyops on CUDA tensors, with autograd and torch.compile."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        'cupyops.torch needs PyTorch 2.11 or later. Install it with\n    pip install "torch>=2.11"'
    ) from error

from .._runtime.pickles import serve_former_modules as _serve_former_modules
from ._elementwise.activations import (
    elu,
    geglu,
    gelu,
    leaky_relu,
    prelu,
    relu,
    selu,
    sigmoid,
    silu,
    softplus,
    swiglu,
)
from ._losses.barlow import barlow_twins_loss, cross_correlation
from ._losses.contrastive import clip_loss, info_nce_loss, nt_xent_loss, siglip_loss, supcon_loss
from ._losses.cosine import byol_loss, cosine_embedding_loss, cosine_similarity, normalize
from ._losses.cross_entropy import cross_entropy
from ._losses.distillation import dino_loss, soft_cross_entropy
from ._losses.margin_softmax import margin_softmax_loss
from ._losses.multi_similarity import multi_similarity_loss
from ._losses.sigreg import sigreg_loss
from ._losses.sinkhorn import sinkhorn_center
from ._losses.triplet import triplet_margin_loss
from ._losses.vicreg import vicreg_loss
from ._search.kmeans import kmeans
from ._search.maxsim import maxsim
from ._search.neighbours import batch_hard_triplet_loss, koleo_loss
from ._search.retrieval import positive_rank, topk_similarity
from ._search.splade import splade_pool
from ._training.ema import ema_update
from ._training.gather import gather_rows
from ._training.masks import random_mask, random_token_mask
from ._training.norms import layer_norm, rms_norm
from ._training.queue import enqueue
from ._training.softmax import log_softmax, logsumexp, nt_xent_softmax, softmax

__all__ = [
    "barlow_twins_loss",
    "batch_hard_triplet_loss",
    "byol_loss",
    "clip_loss",
    "cosine_embedding_loss",
    "cosine_similarity",
    "cross_correlation",
    "cross_entropy",
    "dino_loss",
    "elu",
    "ema_update",
    "enqueue",
    "gather_rows",
    "geglu",
    "gelu",
    "info_nce_loss",
    "kmeans",
    "koleo_loss",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "logsumexp",
    "margin_softmax_loss",
    "maxsim",
    "multi_similarity_loss",
    "normalize",
    "nt_xent_loss",
    "nt_xent_softmax",
    "positive_rank",
    "prelu",
    "random_mask",
    "random_token_mask",
    "relu",
    "rms_norm",
    "selu",
    "siglip_loss",
    "sigmoid",
    "sigreg_loss",
    "silu",
    "sinkhorn_center",
    "soft_cross_entropy",
    "softmax",
    "softplus",
    "splade_pool",
    "supcon_loss",
    "swiglu",
    "topk_similarity",
    "triplet_margin_loss",
    "vicreg_loss",
]

_serve_former_modules(__name__)
