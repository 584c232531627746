"""Contrastive losses on (rows, width) arrays, in memory that is linear in the rows in both passes.

A cosine is the dot product of two rows, after each is divided by max(‖row‖, 1e-8).
"""

from typing import Any

import cupy

from ..._engines.pairs import MAX_SIZE, Epilogue, Objective
from ..._op.arguments import Bias, Integers, Precision, Reduction, Scalar, Temperature
from ..._op.declaration import Arguments
from ..._op.pairwise import Gap, Hardness, LabelledLoss, PairsLoss, TwoViewsLoss, check_one_width
from ..._runtime.call import Array, Call, Operand
from ..._runtime.plan import View

_CROSS_ENTROPY = Epilogue(
    "contrastive.cuh", "CrossEntropy", partial=3, constants=1, exponential=True, keeps=True, log_sum_exp=True
)
_HARDENED = _CROSS_ENTROPY._replace(header="hardness.cuh", name="HardenedCrossEntropy", log_sum_exp=False)
_SIGMOID = Epilogue("contrastive.cuh", "Sigmoid", partial=3, constants=1, keeps=True, separable=True)
_SUPERVISED = Epilogue(
    "contrastive.cuh",
    "Supervised",
    partial=8,
    constants=2,
    weights=3,
    labelled=True,
    exponential=True,
    counts_all_rows=False,
    empty_mean_is_zero=True,
)
_GUIDES = {"guide_query": "query", "guide_key": "key", "guide_negatives": "negatives"}


class _InfoNce(PairsLoss):
    overwritable = ("negatives", "negative_ids", "guide_negatives")
    same_rows = (("key", "key_ids", "guide_key"), ("negatives", "negative_ids", "guide_negatives"))

    def check(self, call: Call, args: Arguments) -> None:
        super().check(call, args)
        queries = args.query.shape[0]
        keys = args.key.shape[0]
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
        if isinstance(args.max_negative_gap, View):
            call.shape("max_negative_gap", args.max_negative_gap.shape, (queries,))
        if guides := self.arrays(args, tuple(_GUIDES)):
            self._check_guides(call, args, guides)

    def _check_guides(self, call: Call, args: Arguments, guides: dict[str, View]) -> None:
        first = next(iter(guides))
        if args.max_negative_gap is None:
            raise ValueError(call.message("max_negative_gap", f"be given with {first}", None))
        check_one_width(call, guides)
        if guides[first].shape[1] > MAX_SIZE:
            raise ValueError(call.message(first, f"have a width within {MAX_SIZE}", guides[first].shape[1]))
        for name, of in _GUIDES.items():
            rows = getattr(args, of)
            if name not in guides:
                if rows is not None:
                    raise ValueError(call.message(name, f"be given with {first} and {of}", None))
            elif rows is None:
                raise ValueError(call.message(of, f"be given with {name}", None))
            elif guides[name].shape[0] != rows.shape[0]:
                needed = f"have the {rows.shape[0]} rows of {of}"
                raise ValueError(call.message(name, needed, guides[name].shape[0]))

    def problem(self, args: Arguments, first_key: int) -> dict[str, Any]:
        offset = first_key + args.key_offset
        key_ids, negative_ids = (self.of_all_ranks(args, name) for name in ("key_ids", "negative_ids"))
        # A query has the id of its key.
        ids = [key_ids[range(offset, key_ids.shape[0])], key_ids, negative_ids] if key_ids else []
        hardened = args.hardness is not None
        return {
            "objective": Objective(_HARDENED) if hardened else self.objective,
            "parameters": {"hardness": args.hardness} if hardened else {},
            "key_offset": offset,
            "targets": args.targets,
            "target_rows": args.key.shape[0],
            "in_batch_negatives": args.in_batch_negatives,
            "ids": [*filter(None, ids)],
            "max_negative_gap": args.max_negative_gap,
            "guides": [self.of_all_ranks(args, name) for name in self.arrays(args, tuple(_GUIDES))],
        }


NT_XENT = TwoViewsLoss(
    Objective(_CROSS_ENTROPY, sides_with_terms=2, within=True), ("z1", "z2"), gathered=("z1", "z2")
)
INFO_NCE = _InfoNce(
    Objective(_CROSS_ENTROPY),
    ("query", "key"),
    ("negatives",),
    gathered=("key", "key_ids", "negatives", "negative_ids", "guide_key", "guide_negatives"),
)
CLIP = TwoViewsLoss(
    Objective(_CROSS_ENTROPY, sides_with_terms=2), ("image", "text"), gathered=("image", "text")
)
SIGLIP = TwoViewsLoss(Objective(_SIGMOID), ("image", "text"), gathered=("text",))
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
    """SimCLR's loss. Each of the 2N rows of two views must pick its partner out of all the others.

    With s the cosine of two rows, row i has the term log Σⱼ≠ᵢ exp(sᵢⱼ / t) − s(i, its partner) / t.

    Args:
        z1, z2: (N, D), the embeddings of two views. Row i of one is the partner of row i of the other.
        temperature: t, a positive host float, or one element on the device.
        normalize: if False, s is the dot product of the rows as given.
        reduction: "mean", "sum" or "none".
        precision: "high" rounds float32 rows to float16 for their products alone. So does "auto" where TF32
            is allowed, and on tensors under autocast.

    Returns:
        A scalar, or for "none" the (2N,) terms, z1's first: float32, or float64 for float64 input.

    Example:
        >>> z = cupy.asarray([[1, 0], [0, 1]], np.float32)
        >>> round(float(cupyops.nt_xent_loss(z, z, temperature=0.5)), 4)  # log(e² + 1 + 1) − 2
        0.2395

    Chen et al., "A Simple Framework for Contrastive Learning of Visual Representations", 2020.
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
    max_negative_gap: Gap | None = None,
    normalize: bool = True,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
    hardness: Hardness = 0.0,
    guide_query: Array | None = None,
    guide_key: Array | None = None,
    guide_negatives: Array | None = None,
) -> cupy.ndarray:
    """InfoNCE. Each query must pick its positive key out of the keys and the rows of `negatives`.

    With s the cosine of the query and a row, a term is log Σ exp(s / t) − s(its positive) / t. The sum is
    over the positive and all the rows that are not left out.

    Args:
        query: (N, D).
        key: (M, D). Query i's positive is key[i + key_offset], unless `targets` is given.
        temperature: t, a positive host float, or one element on the device.
        negatives: (Q, D), further rows that every query meets, such as a queue or hard negatives.
        in_batch_negatives: if False, the other keys are left out, as in MoCo. That needs `negatives`.
        key_offset: from 0 to M − N.
        key_ids: (M,) integers. The other keys that have the positive's id are left out.
        negative_ids: (Q,) integers, which do the same for `negatives`. They need `key_ids`.
        targets: (N,) integers that may repeat, in place of `key_offset`: the positive is key[targets[i]].
            One that is out of range gives NaN in its term.
        max_negative_gap: leaves out each row whose s is above the positive's by more than this, as a likely
            false negative. It is a host float, or (N,) floats with one for each query. It may be below 0, and
            the choice has no gradient.
        normalize: if False, s is the dot product of the rows as given.
        reduction: "mean", "sum" or "none".
        precision: "high" rounds float32 rows to float16 for their products alone. So does "auto" where TF32
            is allowed, and on tensors under autocast.
        hardness: at least 0. The logit s / t of every row but the positive gains hardness · s, an addend that
            has no gradient.
        guide_query, guide_key, guide_negatives: another model's embeddings of the same rows, in a width and a
            type of their own. They have no gradient. `max_negative_gap` is then required, and is taken on
            their cosines, whatever `normalize` is.

    Returns:
        A scalar, or (N,) for "none": float32, or float64 for float64 input.

    Example:
        >>> z, queue = cupy.asarray([[1, 0], [0, 1]], np.float32), cupy.asarray([[-1, 0]], np.float32)
        >>> loss = cupyops.info_nce_loss(z[:1], z, temperature=1.0, negatives=queue)
        >>> round(float(loss), 4)  # log(e + 1 + 1/e) − 1
        0.4076

    van den Oord, Li and Vinyals, "Representation Learning with Contrastive Predictive Coding", 2018;
    He et al., "Momentum Contrast for Unsupervised Visual Representation Learning", 2020.
    """
    candidates = negatives, in_batch_negatives, key_offset, key_ids, negative_ids, targets, max_negative_gap
    guides = guide_query, guide_key, guide_negatives
    return INFO_NCE.forward(
        query, key, temperature, *candidates, normalize, reduction, precision, hardness, *guides
    )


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
    max_negative_gap: Gap | None = None,
    normalize: bool = True,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
    hardness: Hardness = 0.0,
    guide_query: Array | None = None,
    guide_key: Array | None = None,
    guide_negatives: Array | None = None,
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `info_nce_loss` with respect to query and key."""
    candidates = negatives, in_batch_negatives, key_offset, key_ids, negative_ids, targets, max_negative_gap
    guides = guide_query, guide_key, guide_negatives
    return INFO_NCE.backward(
        grad, query, key, temperature, *candidates, normalize, reduction, precision, hardness, *guides
    )


@CLIP.declares
def clip_loss(
    image: Array,
    text: Array,
    logit_scale: Scalar,
    *,
    normalize: bool = True,
    precision: Precision = "highest",
) -> cupy.ndarray:
    """CLIP's loss. Each image must pick its text out of all the texts, and each text its image.

    With s the cosine of an image and a text, and L = logit_scale · s, it is the mean over i of
    (log Σⱼ exp Lᵢⱼ + log Σⱼ exp Lⱼᵢ) / 2 − Lᵢᵢ.

    Args:
        image, text: (N, D). Row i of one belongs with row i of the other.
        logit_scale: the multiplier itself, not its logarithm: a host float, or one element on the device.
        normalize: if False, s is the dot product of the rows as given.
        precision: "high" rounds float32 rows to float16 for their products alone. So does "auto" where TF32
            is allowed, and on tensors under autocast.

    Returns:
        A scalar: float32, or float64 for float64 input.

    Example:
        >>> z = cupy.asarray([[1, 0], [0, 1]], np.float32)
        >>> round(float(cupyops.clip_loss(z, z, 2.0)), 4)  # log(e² + 1) − 2
        0.1269

    Radford et al., "Learning Transferable Visual Models From Natural Language Supervision", 2021.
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
    logit_bias: Bias,
    *,
    normalize: bool = True,
    precision: Precision = "highest",
) -> cupy.ndarray:
    """SigLIP's loss, which asks of each image and each text whether they belong together.

    With s their cosine, it is Σᵢⱼ softplus(−yᵢⱼ (logit_scale · sᵢⱼ + logit_bias)) / N, where y is 1 on the
    diagonal and −1 elsewhere.

    Args:
        image, text: (N, D). Row i of one belongs with row i of the other.
        logit_scale: the multiplier itself, not its logarithm: a host float, or one element on the device.
        logit_bias: a host float, or one element on the device.
        normalize: if False, s is the dot product of the rows as given.
        precision: "high" rounds float32 rows to float16 for their products alone. So does "auto" where TF32
            is allowed, and on tensors under autocast.

    Returns:
        A scalar: float32, or float64 for float64 input.

    Example:
        >>> z = cupy.asarray([[1, 0], [0, 1]], np.float32)
        >>> round(float(cupyops.siglip_loss(z, z, 3.0, -1.0)), 4)  # softplus(−2) + softplus(−1)
        0.4402

    Zhai et al., "Sigmoid Loss for Language Image Pre-Training", 2023.
    """
    return SIGLIP.forward(image, text, logit_scale, logit_bias, normalize, precision)


def siglip_loss_backward(
    grad: Operand,
    image: Array,
    text: Array,
    logit_scale: Scalar,
    logit_bias: Bias,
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
    """The supervised contrastive loss, which draws together the rows that share a label.

    With s the cosine of two rows, row i has the term log Σⱼ≠ᵢ exp(sᵢⱼ / t) − mean of s / t over positives.

    Args:
        z: (N, D) embeddings.
        labels: (N,) integers. A row's positives are the other rows with its label. A row without any has the
            term 0, and the mean does not count it.
        temperature: t, a positive host float, or one element on the device.
        normalize: if False, s is the dot product of the rows as given.
        reduction: "mean", "sum" or "none". The mean of no rows is 0.
        precision: "high" rounds float32 rows to float16 for their products alone. So does "auto" where TF32
            is allowed, and on tensors under autocast.

    Returns:
        A scalar, or (N,) for "none": float32, or float64 for float64 input.

    Example:
        >>> z, labels = cupy.asarray([[1, 0], [2, 0], [0, 1]], np.float32), cupy.asarray([7, 7, 3])
        >>> round(float(cupyops.supcon_loss(z, labels, temperature=0.5)), 4)  # log(e² + 1) − 2
        0.1269

    Khosla et al., "Supervised Contrastive Learning", 2020.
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
