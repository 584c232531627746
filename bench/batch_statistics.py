"""The workloads of VICReg, SIGReg and Sinkhorn, each with its torch peer as it is usually written."""

import torch
from torch import randn
from torch.nn import functional as F

from bench.names import COMPILED, EAGER, Target
from bench.workloads import TWICE_EAGER, Workload, pairs, under_autocast

VIEWS, DIRECTIONS = 8, 1024


def vicreg_loss(z1, z2):
    loss = 25 * F.mse_loss(z1, z2)
    for z in (z1, z2):
        z = z - z.mean(0)
        covariance = z.T @ z / (len(z) - 1)
        off_diagonal = covariance.flatten()[:-1].view(len(covariance) - 1, -1)[:, 1:]
        loss = (
            loss
            + 12.5 * F.relu(1 - (z.var(0) + 1e-4).sqrt()).mean()
            + off_diagonal.square().sum() / z.shape[1]
        )
    return loss


def sigreg_loss(z, directions):
    t = torch.linspace(0, 3, 17, device=z.device)
    normal, angles = (-t.square() / 2).exp(), (z @ directions)[..., None] * t
    distance = (angles.cos().mean(-3) - normal).square() + angles.sin().mean(-3).square()
    return 2 * z.shape[-2] * torch.trapezoid(distance * normal, t).mean()


def sinkhorn_center(logits, temperature):
    """SwAV's rounds on the whole matrix in float32. The centre is what the columns were divided by."""
    q, centre = (logits.float() / temperature).exp(), 0
    for remaining in (2, 1, 0):
        sums = q.sum(0)
        centre = centre + temperature * sums.log()
        if remaining:
            q /= sums
            q /= q.sum(1, keepdim=True)
    return centre - centre.mean()


def views_and_directions(rows, width):
    directions = randn(width, min(DIRECTIONS, 2 * width), dtype=torch.float32)
    return {"z": randn(VIEWS, rows, width), "directions": F.normalize(directions, dim=0)}


def cosines(rows, width):
    return {"logits": randn(rows, width) / 16}


SIGREG_STEP = under_autocast(
    Workload(
        "sigreg-256",
        "sigreg_loss",
        views_and_directions,
        (256, 512),
        TWICE_EAGER,
        wrt=("z",),
        tiny=(24, 40),
        plain=sigreg_loss,
    ),
    precision=None,
)
VICREG_STEP = under_autocast(
    Workload(
        "vicreg-2048",
        "vicreg_loss",
        pairs("z1", "z2"),
        (2048, 8192),
        TWICE_EAGER,
        wrt=("z1", "z2"),
        plain=vicreg_loss,
    )
)
SINKHORN = Workload(
    "sinkhorn",
    "sinkhorn_center",
    cosines,
    (4096, 65536),
    [Target(2, (EAGER,)), Target(1, (COMPILED,))],
    {"temperature": 0.05},
    plain=sinkhorn_center,
)
