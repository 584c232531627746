"""The workloads of the norms and cross-entropies, each with its torch peer."""

from dataclasses import replace

import torch
from torch import rand, randn
from torch.nn import functional as F

from bench.workloads import NEVER_BEHIND, TWICE_EAGER, Workload, near_copy, under_autocast

TEMPERATURES = {"student_temperature": 0.1, "teacher_temperature": 0.04}
TINY = (24, 200)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def rms_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def log_softmax(x):
    return x.log_softmax(-1)


def logsumexp(x):
    return x.logsumexp(-1)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels)


def soft_cross_entropy(student, teacher, center, student_temperature, teacher_temperature):
    targets = F.softmax((teacher - center) / teacher_temperature, -1)
    return -(targets * F.log_softmax(student / student_temperature, -1)).sum(-1).mean()


def dino_loss(student, teacher, center, student_temperature, teacher_temperature):
    """Each softmax is taken once, and one product gives all pairs of views."""
    targets = F.softmax((teacher - center) / teacher_temperature, -1)
    sums = -torch.einsum("gbk,vbk->gv", targets, F.log_softmax(student / student_temperature, -1))
    return (sums.sum() - sums.diagonal().sum()) / (len(teacher) * (len(student) - 1) * student.shape[1])


def with_vectors(*names):
    return lambda rows, width: {"x": randn(rows, width)} | {name: randn(width) for name in names}


def labelled(rows, width):
    return {"logits": randn(rows, width), "labels": torch.randint(width, (rows,))}


def head_outputs(student_views=(), teacher_views=()):
    """Cosines with the prototypes, and a float32 centre."""
    return lambda rows, width: {
        "student": 2 * rand(*student_views, rows, width) - 1,
        "teacher": 2 * rand(*teacher_views, rows, width) - 1,
        "center": 0.1 * randn(width, dtype=torch.float32),
    }


def workload(plain, arrays, size, targets, **more):
    name = plain.__name__
    return Workload(f"{name}-{size[1]}", name, arrays, size, targets, plain=plain, tiny=TINY, **more)


def each_pass(plain, size, *vectors, floor_share=4 / 5):
    """The forward pass alone, and both passes, which read x twice."""
    forward = workload(plain, with_vectors(*vectors), size, near_copy())

    def with_grad(rows, width):
        return forward.arrays(rows, width) | {"grad": randn((rows,) if plain is logsumexp else (rows, width))}

    changes = {"arrays": with_grad, "targets": near_copy(floor_share), "wrt": ("x", *vectors)}
    return [forward, replace(forward, name=f"{forward.name}-both", **changes)]


def distillation_step(plain, arrays, size, targets):
    step = workload(plain, arrays, size, targets, options=TEMPERATURES, wrt=("student",))
    return under_autocast(step, precision=None)


NORM_WORKLOADS = [
    *each_pass(layer_norm, (65536, 1024), "weight", "bias"),
    *each_pass(rms_norm, (16384, 4096), "weight"),
]
CROSS_ENTROPY_WORKLOADS = [
    workload(cross_entropy, labelled, (65536, 1000), near_copy(), wrt=("logits",)),
    workload(cross_entropy, labelled, (2048, 256000), near_copy(2 / 3), wrt=("logits",)),
]
SOFTMAX_WORKLOADS = [
    *each_pass(log_softmax, (16384, 4096)),
    *each_pass(logsumexp, (16384, 4096), floor_share=2 / 3),
]
DINO_STEP = distillation_step(dino_loss, head_outputs((10,), (2,)), (128, 65536), TWICE_EAGER)
SOFT_CROSS_ENTROPY_STEP = distillation_step(soft_cross_entropy, head_outputs(), (4096, 8192), NEVER_BEHIND)
