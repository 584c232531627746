"""VICReg, SIGReg and Sinkhorn. References are the papers' formulas, with every array that they name."""

from functools import partial

import numpy as np
import torch

import cupyops as ops
from tests import accuracy
from tests.support import bfloat16, float16, float32, float64
from tests.table.blocks import tall
from tests.table.record import Op, by_torch, loss_type, normal, scalar, with_backward

# The bounds on one element, set like those of tests/accuracy.py.
VICREG = {float64: 5e-14, float32: 6e-6, float16: 6e-3, bfloat16: 6e-3}
VICREG_LOSS = {float64: 3e-15, float32: 3e-7, float16: 2e-4, bfloat16: 2e-4}
SIGREG = {float64: 2e-14, float32: 1.5e-5, float16: 8e-6, bfloat16: 8e-6}
SIGREG_LOSS = {float64: 2e-15, float32: 2e-6}
CENTRES = {float64: 1.5e-14, float32: 1.5e-6}


def vicreg(z1, z2, lambda_param=25.0, mu_param=25.0, nu_param=1.0, eps=1e-4):
    loss = lambda_param * (z1 - z2).square().mean()
    for z in (z1, z2):
        z = z - z[0].detach()  # so that a large mean costs no digits
        z = z - z.mean(0)
        covariance, identity = z.T @ z / (len(z) - 1), torch.eye(z.shape[1], dtype=torch.bool)
        variance = z.square().sum(0) / (len(z) - 1)
        loss = loss + mu_param / 2 * (1 - (variance + eps).sqrt()).clamp(min=0).mean()
        loss = loss + nu_param * covariance[~identity].square().sum() / z.shape[1]
    return loss


def sigreg(z, directions, knots=17, t_max=3.0):
    """The integral over [-t_max, t_max] of an even function, by the trapezoid rule."""
    t = torch.linspace(0, t_max, knots, dtype=z.dtype)
    angles, normal = (z @ directions.detach())[..., None] * t, (-t.square() / 2).exp()
    distance = (angles.cos().mean(-3) - normal).square() + angles.sin().mean(-3).square()
    return z.shape[-2] * 2 * torch.trapezoid(distance * normal, t).mean()


def sinkhorn(logits, temperature=0.05, iterations=3):
    """The logarithm of the whole matrix is scaled in turn, and the centre is all that its columns lost."""
    log_q, centre = logits.flatten(0, -2), 0
    log_q = (log_q - log_q.max()) / temperature
    for _ in range(iterations):
        column_sums = log_q.logsumexp(0)
        log_q, centre = (log_q - column_sums).log_softmax(1), centre + temperature * column_sums
    return centre - centre.mean()


def directions(rng, shape):
    """Unit columns, more of them than a warp has threads."""
    columns = normal(rng, (shape[1], 45))
    return columns / np.linalg.norm(columns, axis=0)


def six_views(rng, shape):
    return normal(rng, (6, shape[0] // 3, shape[1]))


def uneven_columns(make):
    """So that the hinge on the deviation is open for some columns and closed for others."""
    return lambda rng, shape: (z := make(rng, shape)) * np.linspace(0.5, 1.5, z.shape[1])


check_vicreg_gradient = partial(accuracy.close, bounds=VICREG, axis=0)
check_sigreg_loss = partial(accuracy.loss_value, bounds=SIGREG_LOSS)
check_sigreg_gradient = partial(accuracy.close, bounds=SIGREG)
check_centre = partial(accuracy.close, bounds=CENTRES)


def vicreg_records(view, **options):
    def check(got, expected, z1, z2):
        """The record does not know the views' type, so this is the bound for 16 bits where they fit those."""
        narrow = any((z1.astype(dtype) == z1).all() for dtype in (float16, bfloat16))
        accuracy.loss_value(got, expected, VICREG_LOSS, held_to=float16 if narrow else None)

    arrays = dict.fromkeys(("z1", "z2"), uneven_columns(view))
    more = {"check": check, "check_inputs": True, "result_type": loss_type, "takes_empty": False}
    forward = Op(ops.vicreg_loss, arrays, by_torch(vicreg), options, **more)
    return with_backward(forward, ops.vicreg_loss_backward, vicreg, scalar, 2, check_vicreg_gradient)


def sigreg_records(z, **options):
    arrays, more = {"z": z, "directions": directions}, {"check": check_sigreg_loss, "result_type": loss_type}
    forward = Op(ops.sigreg_loss, arrays, by_torch(sigreg), options, **more)
    return with_backward(forward, ops.sigreg_loss_backward, sigreg, scalar, 1, check_sigreg_gradient)


def sinkhorn_record(logits, **options):
    more = {"check": check_centre, "result_type": loss_type, "takes_empty": False}
    return Op(ops.sinkhorn_center, {"logits": logits}, by_torch(sinkhorn), options, **more)


OPS = [
    *vicreg_records(normal),  # the n × n form, at the generic tests' shapes
    *vicreg_records(tall, lambda_param=2.0, mu_param=40.0, nu_param=3.0, eps=0.1),  # the d × d form
    *sigreg_records(normal),
    *sigreg_records(six_views, knots=20, t_max=5.0),  # more knots than a thread holds
    sinkhorn_record(normal),
    sinkhorn_record(six_views, temperature=0.3, iterations=5),
]
