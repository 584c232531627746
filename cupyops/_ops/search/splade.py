"""The declaration of `splade_pool`, and its public functions."""

import cupy

from ..._engines.map import record_assign
from ..._engines.maxsim import splade
from ..._engines.maxsim.texts import Texts
from ..._engines.maxsim.winners import MAX_TOKENS, TOKEN_TYPE
from ..._op.arguments import Precision
from ..._op.declaration import Arguments, Op, Request, Spec, Task
from ..._op.rowwise import on_device
from ..._runtime.call import Array, Call, Operand
from ..._runtime.dtypes import compute_type, promote
from ..._runtime.plan import Plan
from .maxsim import Mask


class _SpladePool(Op):
    is_loss = True
    saves_always = False
    saved_arrays = 2

    def check(self, call: Call, args: Arguments) -> None:
        hidden = args.hidden.shape
        weight = args.weight.shape
        if len(hidden) != 3:
            raise ValueError(call.message("hidden", "have shape (texts, tokens, width)", hidden))
        if len(weight) != 2:
            raise ValueError(call.message("weight", "have shape (words, width)", weight))
        if weight[1] != hidden[2]:
            raise ValueError(call.message("weight", f"have width {hidden[2]} like hidden", weight[1]))
        if args.bias is not None:
            call.shape("bias", args.bias.shape, weight[:1], "the rows of weight")
        if args.mask is not None:
            call.shape("mask", args.mask.shape, hidden[:2], "the tokens of hidden")
        if max(hidden[1:]) > MAX_TOKENS:
            raise ValueError(call.message("hidden", "have a length and a width of at most 2^30", hidden))
        if weight[0] > MAX_TOKENS:
            raise ValueError(call.message("weight", "have at most 2^30 rows", weight))

    def result(self, args: Arguments) -> Spec:
        dtype = compute_type(promote([args.hidden.dtype, args.weight.dtype]))
        return Spec((*args.hidden.shape[:1], *args.weight.shape[:1]), dtype)

    def state(self, args: Arguments) -> list[Spec]:
        """For each text and word, the token that won and the slope of the activation."""
        result = self.result(args)
        return [result._replace(dtype=TOKEN_TYPE), result]

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        state = splade.State(*request.state)
        if state.slopes.size == 0:
            for gradient in request.gradients.values():
                record_assign(plan, gradient, 0)
            return
        if not request.resumed:
            hidden = Texts(args.hidden, args.mask)
            kept = state if request.differentiated else None
            splade.pool(plan, hidden, args.weight, args.bias, args.precision, request.value, kept)
        if request.gradients:
            grad = on_device(plan, request.grad, state.slopes.dtype).broadcast_to(state.slopes.shape)
            splade.gradients(plan, args.hidden, args.weight, state, grad, request.gradients)


SPLADE_POOL = _SpladePool(gradients=("hidden", "weight", "bias"))


@SPLADE_POOL.declares
def splade_pool(
    hidden: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    mask: Mask | None = None,
    precision: Precision = "highest",
) -> cupy.ndarray:
    """log(1 + relu(maxₜ hidden[b, t] · weight[v] + bias[v])), without the (B, T, V) array of logits.

    Args:
        hidden: (B, T, D), the tokens that a masked language model gives its output embedding.
        weight: (V, D), that embedding, as a linear layer stores it.
        bias: (V,), of any float type.
        mask: (B, T), bool or integers. A token counts where it is not 0; by default all do. A text in which
            no token counts gets zeros.
        precision: "high" rounds float32 rows to float16 for their products alone. So does "auto" where TF32
            is allowed, and on tensors under autocast.

    Returns:
        (B, V) weights of the words: float32, or float64 if hidden or weight is.

    Example:
        >>> hidden = cupy.asarray([[[1, 0], [0, 2]]], np.float32)
        >>> weight = cupy.asarray([[1, 0], [1, 1], [-1, -1]], np.float32)
        >>> [round(x, 4) for x in cupyops.splade_pool(hidden, weight)[0].tolist()]  # log 2, log 3, 0
        [0.6931, 1.0986, 0.0]

    Formal et al., "SPLADE v2: Sparse Lexical and Expansion Model for Information Retrieval", 2021.
    """
    return SPLADE_POOL.forward(hidden, weight, bias, mask, precision)


def splade_pool_backward(
    grad: Operand,
    hidden: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    mask: Mask | None = None,
    precision: Precision = "highest",
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `splade_pool` with respect to hidden and weight, and to bias if it is given.

    `grad` broadcasts to (B, V). Each maximum passes its gradient to one token, the first of any that tie.
    """
    task = Task(False, ("hidden", "weight") if bias is None else SPLADE_POOL.gradients)
    arguments = hidden, weight, bias, mask, precision
    return tuple(SPLADE_POOL.on_arrays("splade_pool_backward", arguments, task, grad))
