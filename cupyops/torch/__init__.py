"""The activations, losses and building blocks of cupyops on CUDA tensors, with autograd and torch.compile."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        'cupyops.torch needs PyTorch 2.11 or later. Install it with\n    pip install "torch>=2.11"'
    ) from error

from ._activations import (
    elu,
    geglu,
    gelu,
    leaky_relu,
    log_softmax,
    logsumexp,
    normalize,
    prelu,
    relu,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
    swiglu,
)
from ._blocks import cross_correlation, gather_rows, nt_xent_softmax
from ._contrastive import clip_loss, info_nce_loss, nt_xent_loss, siglip_loss, supcon_loss
from ._ema import ema_update
from ._losses import (
    barlow_twins_loss,
    byol_loss,
    cosine_embedding_loss,
    cosine_similarity,
    sigreg_loss,
    sinkhorn_center,
    triplet_margin_loss,
    vicreg_loss,
)
from ._masks import random_mask, random_token_mask
from ._maxsim import maxsim
from ._metric import margin_softmax_loss, multi_similarity_loss
from ._queue import enqueue
from ._search import batch_hard_triplet_loss, koleo_loss, positive_rank, topk_similarity
from ._training import cross_entropy, dino_loss, layer_norm, rms_norm, soft_cross_entropy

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
    "supcon_loss",
    "swiglu",
    "topk_similarity",
    "triplet_margin_loss",
    "vicreg_loss",
]
