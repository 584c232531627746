"""The multi-similarity loss."""

import cupy

from .._engines.pairs import Epilogue, Objective
from .._runtime.call import Array, Operand
from .arguments import Finite, Integers, Positive, Precision, Reduction
from .pairwise import LabelledLoss

_EPILOGUE = Epilogue(
    "multi_similarity.cuh",
    "MultiSimilarity",
    partial=6,
    coefficients=4,
    labelled=True,
    empty_mean_is_zero=True,
)
MULTI_SIMILARITY = LabelledLoss(Objective(_EPILOGUE, within=True), ("z",))


@MULTI_SIMILARITY.declares
def multi_similarity_loss(
    z: Array,
    labels: Integers,
    *,
    alpha: Positive = 2.0,
    beta: Positive = 50.0,
    base: Finite = 0.5,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
) -> cupy.ndarray:
    """Pulls a row's farthest positives in, and pushes its nearest negatives away. With cosines s, a term is

        log(1 + Σ_positives e^(−alpha (s − base))) / alpha + log(1 + Σ_negatives e^(beta (s − base))) / beta.

    Args:
        z: (N, D) embeddings.
        labels: (N,) integers. A row's positives are the other rows with its label.

    Returns:
        A scalar, or (N,) for reduction="none": float32, or float64 for float64. The mean of no rows is 0.

    >>> z = cupy.asarray([[1.0, 0.0], [2.0, 0.0], [0.0, 1.0]])
    >>> round(float(cupyops.multi_similarity_loss(z, cupy.asarray([7, 7, 3]))), 4)
    0.1044

    Wang et al., "Multi-Similarity Loss with General Pair Weighting for Deep Metric Learning", 2019.
    """
    return MULTI_SIMILARITY.forward(z, labels, alpha, beta, base, reduction, precision)


def multi_similarity_loss_backward(
    grad: Operand,
    z: Array,
    labels: Integers,
    *,
    alpha: Positive = 2.0,
    beta: Positive = 50.0,
    base: Finite = 0.5,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
) -> cupy.ndarray:
    """The gradient of `multi_similarity_loss` with respect to z."""
    return MULTI_SIMILARITY.backward(grad, z, labels, alpha, beta, base, reduction, precision)
