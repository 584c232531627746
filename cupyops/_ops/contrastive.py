"""Contrastive losses on (rows, width) arrays, in memory that is linear in the rows in both passes.

s is the dot product of two rows, after each is divided by max(‖row‖, 1e-8) unless `normalize` is False.
`temperature`, `logit_scale` and `logit_bias` are host floats or one-element device arrays, and have
gradients on request. With precision="high", float32 rows are rounded to float16 for their products alone.
"""

from typing import Any

import cupy

from .._engines.pairs import Epilogue, Objective
from .._runtime.call import Array, Call, Operand
from .arguments import Finite, Integers, Precision, Reduction, Scalar, Temperature
from .declaration import Arguments
from .pairwise import LabelledLoss, PairsLoss

_CROSS_ENTROPY = Epilogue("contrastive.cuh", "CrossEntropy", partial=3, coefficients=2)
_SIGMOID = Epilogue("contrastive.cuh", "Sigmoid", partial=3, coefficients=2, separable=True)
_SUPERVISED = Epilogue(
    "contrastive.cuh",
    "Supervised",
    partial=8,
    coefficients=5,
    labelled=True,
    counts_all_rows=False,
    empty_mean_is_zero=True,
)


class _TwoViews(PairsLoss):
    """Two arrays of one shape, whose rows are each other's positives."""

    def check(self, call: Call, args: Arguments) -> None:
        super().check(call, args)
        (first_name, first), (second_name, second) = self.arrays(args).items()
        call.shape(second_name, second.shape, first.shape, like=first_name)


class _InfoNce(PairsLoss):
    overwritable = ("negatives", "negative_ids")
    same_rows = (("key", "key_ids"), ("negatives", "negative_ids"))

    def check(self, call: Call, args: Arguments) -> None:
        super().check(call, args)
        queries, keys = args.query.shape[0], args.key.shape[0]
        if args.targets:
            call.shape("targets", args.targets.shape, (queries,))
            if args.key_offset:
                raise ValueError(call.message("key_offset", "be 0 if targets is given", args.key_offset))
        elif keys < queries:
            raise ValueError(call.message("key", f"have at least the {queries} rows of query", keys))
        else:
            call.integer("key_offset", args.key_offset, 0, keys - queries)
        if args.negatives is None and not args.in_batch_negatives:
            raise ValueError(call.message("negatives", "be given if in_batch_negatives is False", None))
        if args.key_ids:
            call.shape("key_ids", args.key_ids.shape, (keys,))
        if args.negative_ids:
            for needed in ("negatives", "key_ids"):
                if getattr(args, needed) is None:
                    raise ValueError(call.message(needed, "be given with negative_ids", None))
            call.shape("negative_ids", args.negative_ids.shape, args.negatives.shape[:1])

    def problem(self, args: Arguments, first_key: int) -> dict[str, Any]:
        offset = first_key + args.key_offset
        key_ids, negative_ids = (self.of_all_ranks(args, name) for name in ("key_ids", "negative_ids"))
        # A query has the id of its key.
        ids = [key_ids[range(offset, key_ids.shape[0])], key_ids, negative_ids] if key_ids else []
        return {
            "key_offset": offset,
            "targets": args.targets,
            "target_rows": args.key.shape[0],
            "in_batch_negatives": args.in_batch_negatives,
            "ids": [*filter(None, ids)],
            "max_negative_gap": args.max_negative_gap,
        }


NT_XENT = _TwoViews(
    Objective(_CROSS_ENTROPY, sides_with_terms=2, within=True), ("z1", "z2"), gathered=("z1", "z2")
)
INFO_NCE = _InfoNce(
    Objective(_CROSS_ENTROPY),
    ("query", "key"),
    ("negatives",),
    gathered=("key", "key_ids", "negatives", "negative_ids"),
)
CLIP = _TwoViews(Objective(_CROSS_ENTROPY, sides_with_terms=2), ("image", "text"), gathered=("image", "text"))
SIGLIP = _TwoViews(Objective(_SIGMOID), ("image", "text"), gathered=("text",))
SUPCON = LabelledLoss(Objective(_SUPERVISED, within=True), ("z",), gathered=("z", "labels"))


@NT_XENT.declares
def nt_xent_loss(
    z1: Array,
    z2: Array,
    *,
    temperature: Temperature = 0.5,
    normalize: bool = True,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
) -> cupy.ndarray:
    """SimCLR's loss. Each of the 2N rows, z1's first, must pick its partner out of all the others.

    A term is the logsumexp of s / temperature over the other rows, minus the partner's s / temperature.
    """
    return NT_XENT.forward(z1, z2, temperature, normalize, reduction, precision)


def nt_xent_loss_backward(
    grad: Operand,
    z1: Array,
    z2: Array,
    *,
    temperature: Temperature = 0.5,
    normalize: bool = True,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `nt_xent_loss` with respect to z1 and z2."""
    return NT_XENT.backward(grad, z1, z2, temperature, normalize, reduction, precision)


@INFO_NCE.declares
def info_nce_loss(
    query: Array,
    key: Array,
    *,
    temperature: Temperature = 0.07,
    negatives: Array | None = None,
    in_batch_negatives: bool = True,
    key_offset: int = 0,
    key_ids: Integers | None = None,
    negative_ids: Integers | None = None,
    targets: Integers | None = None,
    max_negative_gap: Finite | None = None,
    normalize: bool = True,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
) -> cupy.ndarray:
    """The cross-entropy of query i for key[i + key_offset], among all keys and the rows of `negatives`.

    Without `in_batch_negatives` the other keys take no part, as in MoCo. `key` may have more rows than
    `query`. Other keys whose integer id is the positive's are left out, and given `negative_ids` so are
    such negatives.

    With `targets`, (N,) integers that may repeat, the positive is key[targets[i]]; a bad one gives NaN.
    `max_negative_gap` leaves out each negative whose s is above the positive's by more than that, as a
    likely false one. It may be negative, and the choice has no gradient.
    """
    candidates = negatives, in_batch_negatives, key_offset, key_ids, negative_ids, targets, max_negative_gap
    return INFO_NCE.forward(query, key, temperature, *candidates, normalize, reduction, precision)


def info_nce_loss_backward(
    grad: Operand,
    query: Array,
    key: Array,
    *,
    temperature: Temperature = 0.07,
    negatives: Array | None = None,
    in_batch_negatives: bool = True,
    key_offset: int = 0,
    key_ids: Integers | None = None,
    negative_ids: Integers | None = None,
    targets: Integers | None = None,
    max_negative_gap: Finite | None = None,
    normalize: bool = True,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `info_nce_loss` with respect to query and key."""
    candidates = negatives, in_batch_negatives, key_offset, key_ids, negative_ids, targets, max_negative_gap
    return INFO_NCE.backward(grad, query, key, temperature, *candidates, normalize, reduction, precision)


@CLIP.declares
def clip_loss(
    image: Array,
    text: Array,
    logit_scale: Scalar,
    *,
    normalize: bool = True,
    precision: Precision = "highest",
) -> cupy.ndarray:
    """The mean of the row-wise and the column-wise cross-entropy of logit_scale · s.

    `logit_scale` is the multiplier itself, not its logarithm.
    """
    return CLIP.forward(image, text, logit_scale, normalize, precision)


def clip_loss_backward(
    grad: Operand,
    image: Array,
    text: Array,
    logit_scale: Scalar,
    *,
    normalize: bool = True,
    precision: Precision = "highest",
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `clip_loss` with respect to image and text."""
    return CLIP.backward(grad, image, text, logit_scale, normalize, precision)


@SIGLIP.declares
def siglip_loss(
    image: Array,
    text: Array,
    logit_scale: Scalar,
    logit_bias: Scalar,
    *,
    normalize: bool = True,
    precision: Precision = "highest",
) -> cupy.ndarray:
    """Σ softplus(−y (logit_scale · s + logit_bias)) / N over all pairs; y is 1 on the diagonal, else −1."""
    return SIGLIP.forward(image, text, logit_scale, logit_bias, normalize, precision)


def siglip_loss_backward(
    grad: Operand,
    image: Array,
    text: Array,
    logit_scale: Scalar,
    logit_bias: Scalar,
    *,
    normalize: bool = True,
    precision: Precision = "highest",
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `siglip_loss` with respect to image and text."""
    return SIGLIP.backward(grad, image, text, logit_scale, logit_bias, normalize, precision)


@SUPCON.declares
def supcon_loss(
    z: Array,
    labels: Integers,
    *,
    temperature: Temperature = 0.1,
    normalize: bool = True,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
) -> cupy.ndarray:
    """Supervised contrast: a row's positives are the other rows with its integer label.

    A term is the logsumexp of s / temperature over the other rows, minus its mean over the positives.
    A row without positives has the term 0, and the mean does not count it.
    """
    return SUPCON.forward(z, labels, temperature, normalize, reduction, precision)


def supcon_loss_backward(
    grad: Operand,
    z: Array,
    labels: Integers,
    *,
    temperature: Temperature = 0.1,
    normalize: bool = True,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
) -> cupy.ndarray:
    """The gradient of `supcon_loss` with respect to z."""
    return SUPCON.backward(grad, z, labels, temperature, normalize, reduction, precision)
