"""Modules that replace lightly's, open_clip's and pytorch-metric-learning's losses, by a changed import.

Each has its namesake's arguments, value, gradients and `state_dict`. None imports the library that it
replaces. In the examples, `device` is "cuda", or "cpu" on the simulator.
"""

from ._classifiers import ArcFaceLoss, CosFaceLoss
from ._dino import DINOLoss, KoLeoLoss
from ._image_text import ClipLoss, SigLipLoss
from ._metric import MultiSimilarityLoss, SupConLoss
from ._sharded import ShardedArcFaceLoss
from ._two_views import BarlowTwinsLoss, NTXentLoss, VICRegLoss

__all__ = [
    "ArcFaceLoss",
    "BarlowTwinsLoss",
    "ClipLoss",
    "CosFaceLoss",
    "DINOLoss",
    "KoLeoLoss",
    "MultiSimilarityLoss",
    "NTXentLoss",
    "ShardedArcFaceLoss",
    "SigLipLoss",
    "SupConLoss",
    "VICRegLoss",
]
