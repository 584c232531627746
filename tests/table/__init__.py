"""One record for each op, or for each of its variants. The generic tests cross them with everything else."""

import pytest

from tests.support import float32
from tests.table import (
    activations,
    batch_statistics,
    blocks,
    contrastive,
    elementwise,
    maxsim,
    reductions,
    rows,
    search,
    training,
    training_step,
)

OPS = [
    *elementwise.OPS,
    *activations.OPS,
    *reductions.OPS,
    *rows.OPS,
    *training.OPS,
    *blocks.OPS,
    *contrastive.OPS,
    *maxsim.OPS,
    *training_step.OPS,
    *batch_statistics.OPS,
    *search.OPS,
]


def usual_type(op):
    return float32 if float32 in op.types else op.types[0]


def each_op(where=lambda op: True):
    return pytest.mark.parametrize("op", [pytest.param(op, id=op.id) for op in OPS if where(op)])


def each_op_and_type(
    where=lambda op: True,
    usual=lambda op, dtype: op.thorough or dtype == usual_type(op),
    others=pytest.mark.full,
):
    """The cases outside `usual` get the marks `others`."""
    cases = [
        pytest.param(op, dtype, id=f"{op.id}-{dtype}", marks=() if usual(op, dtype) else others)
        for op in OPS
        if where(op)
        for dtype in op.types
    ]
    return pytest.mark.parametrize(("op", "dtype"), cases)
