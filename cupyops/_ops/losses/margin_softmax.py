"""ArcFace and CosFace, with no whole copy of the class weights and no matrix of logits."""

import math
from typing import Annotated, Any, TypeAlias

import cupy

from ..._engines.pairs import Epilogue, Objective
from ..._op.arguments import Finite, Integers, Positive, Precision, Reduction, within
from ..._op.declaration import Arguments
from ..._op.pairwise import PairsLoss
from ..._runtime.call import Array, Call, Operand, Real

_Radians: TypeAlias = Annotated[Real, within(0, math.pi)]
_MAX_HELD_GRADIENT_BYTES = 128 << 20  # not tunable, since it decides what autograd saves


class _MarginSoftmax(PairsLoss):
    def check(self, call: Call, args: Arguments) -> None:
        super().check(call, args)
        call.shape("labels", args.labels.shape, args.z.shape[:1])

    def allows_grads_in_forward(self, named: dict[str, Any]) -> bool:
        """Not if the weights' unrounded gradient would be large."""
        gradient_bytes: int = 4 * math.prod(named["weight"].shape)
        return super().allows_grads_in_forward(named) and gradient_bytes <= _MAX_HELD_GRADIENT_BYTES

    def problem(self, args: Arguments, first_key: int) -> dict[str, Any]:
        m = args.arc_margin
        return {
            "scalars": [args.scale],
            "parameters": {
                "cos_m": m.then(math.cos),
                "sin_m": m.then(math.sin),
                "m": m,
                "cos_margin": args.cos_margin,
            },
            "targets": args.labels,
            "target_rows": args.weight.shape[0],
        }


_EPILOGUE = Epilogue(
    "margin_softmax.cuh",
    "MarginSoftmax",
    partial=3,
    constants=1,
    exponential=True,
    keeps=True,
    empty_mean_is_zero=True,
)
MARGIN_SOFTMAX = _MarginSoftmax(Objective(_EPILOGUE, streams=True), ("z", "weight"))


@MARGIN_SOFTMAX.declares
def margin_softmax_loss(
    z: Array,
    weight: Array,
    labels: Integers,
    *,
    scale: Positive = 64.0,
    arc_margin: _Radians = 0.5,
    cos_margin: Finite = 0.0,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
) -> cupy.ndarray:
    """The cross-entropy of scale · cos θ over the classes, with margins on the label's angle and cosine.

    θ is the angle between a row of z and a row of weight. The label's cos θ becomes cos(θ + m) − cos_margin.

    Args:
        z: (N, D) embeddings.
        weight: (classes, D). Only the directions of its rows matter, as of z's.
        labels: (N,) integers. One outside [0, classes) gives NaN in its term.
        scale: the multiplier of the cosines, above 0.
        arc_margin: m, in radians from 0 to π. Where θ > π − m, cos θ − m sin m stands in for cos(θ + m).
        cos_margin: the defaults are ArcFace, and arc_margin=0, cos_margin=0.35 is CosFace.
        reduction: "mean", "sum" or "none". The mean of no rows is 0.
        precision: "high" rounds float32 rows to float16 for their products alone. So does "auto" where TF32
            is allowed, and on tensors under autocast.

    Returns:
        A scalar, or (N,) for "none": float32, or float64 for float64 input.

    Example:
        >>> z, weight = cupy.asarray([[1, 0]], np.float32), cupy.asarray([[2, 0], [0, 3]], np.float32)
        >>> loss = cupyops.margin_softmax_loss(z, weight, cupy.asarray([0]), scale=2.0)
        >>> round(float(loss), 4)  # log(1 + exp(−2 cos 0.5))
        0.1595

    Deng et al., "ArcFace: Additive Angular Margin Loss for Deep Face Recognition", 2019;
    Wang et al., "CosFace: Large Margin Cosine Loss for Deep Face Recognition", 2018.
    """
    return MARGIN_SOFTMAX.forward(z, weight, labels, scale, arc_margin, cos_margin, reduction, precision)


def margin_softmax_loss_backward(
    grad: Operand,
    z: Array,
    weight: Array,
    labels: Integers,
    *,
    scale: Positive = 64.0,
    arc_margin: _Radians = 0.5,
    cos_margin: Finite = 0.0,
    reduction: Reduction = "mean",
    precision: Precision = "highest",
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `margin_softmax_loss` with respect to z and weight. They are finite at θ = 0."""
    return MARGIN_SOFTMAX.backward(
        grad, z, weight, labels, scale, arc_margin, cos_margin, reduction, precision
    )
