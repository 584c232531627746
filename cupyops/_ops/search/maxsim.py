"""The declaration of `maxsim`, and its public functions."""

from typing import Annotated, TypeAlias

import cupy

from ..._engines.map import record_assign, record_copy
from ..._engines.maxsim import backward, forward, own_docs
from ..._engines.maxsim.texts import Texts
from ..._engines.maxsim.winners import MAX_TOKENS, NO_TOKEN, TOKEN_TYPE
from ..._op.arguments import Precision, Rule
from ..._op.declaration import Arguments, Op, Request, Spec
from ..._op.rowwise import on_device
from ..._runtime.call import Array, Call, Operand
from ..._runtime.dtypes import BOOLS, INTEGERS, TypeSet, compute_type, promote
from ..._runtime.plan import Plan

# Tokenizers give integers. A float mask is refused, since an additive one has 0 for the tokens that count.
_MASK_TYPES = TypeSet("bool or an integer type", BOOLS.dtypes | INTEGERS.dtypes)
Mask: TypeAlias = Annotated[Array, Rule("array", lambda call, name, x: call.array(name, x, _MASK_TYPES))]


class _MaxSim(Op):
    is_loss = True
    saves_always = False
    saved_arrays = 1

    def check(self, call: Call, args: Arguments) -> None:
        if args.query.ndim != 3:
            raise ValueError(call.message("query", "have shape (queries, tokens, width)", args.query.shape))
        queries, query_tokens, width = args.query.shape
        docs = args.docs.shape
        if docs[:-3] not in ((), (queries,)) or len(docs) < 3:
            needed = f"have shape (documents, tokens, width), or ({queries}, documents, tokens, width)"
            raise ValueError(call.message("docs", f"{needed} with each query's own", docs))
        for name, mask_name in (("query", "query_mask"), ("docs", "doc_mask")):
            if (mask := getattr(args, mask_name)) is not None:
                call.shape(mask_name, mask.shape, getattr(args, name).shape[:-1], f"the tokens of {name}")
        if docs[-1] != width:
            raise ValueError(call.message("docs", f"have width {width} like query", docs[-1]))
        if queries * query_tokens > MAX_TOKENS:
            raise ValueError(call.message("query", "have at most 2^30 tokens in all", args.query.shape))
        if max(docs[-2:]) > MAX_TOKENS:
            raise ValueError(call.message("docs", "have a length and a width of at most 2^30", docs))

    def result(self, args: Arguments) -> Spec:
        dtype = compute_type(promote([args.query.dtype, args.docs.dtype]))
        return Spec((*args.query.shape[:1], *args.docs.shape[-3:-2]), dtype)

    def state(self, args: Arguments) -> list[Spec]:
        """For each document and query token, the document's token that won."""
        if len(args.docs.shape) == 4:
            return [Spec((*args.docs.shape[:2], *args.query.shape[1:2]), TOKEN_TYPE)]
        return [Spec((*args.docs.shape[:1], *args.query.shape[:2]), TOKEN_TYPE)]

    def record(self, plan: Plan, args: Arguments, request: Request) -> None:
        (winners,) = request.state
        result = self.result(args)
        if args.query.size == 0 or args.docs.size == 0:
            for each in filter(None, (request.value, *request.gradients.values())):
                record_assign(plan, each, 0)
            if request.differentiated and not request.gradients:
                record_assign(plan, winners, NO_TOKEN)
            return
        if not request.resumed:
            query = Texts(args.query, args.query_mask)
            docs = Texts(args.docs, args.doc_mask)
            kept = winners if request.differentiated else None
            record = own_docs.record if args.docs.ndim == 4 else forward.record
            record(plan, query, docs, args.precision, request.value, kept)
        if not request.gradients:
            return

        grad = on_device(plan, request.grad, result.dtype)
        if grad.dtype != result.dtype:
            grad = record_copy(plan, grad, result.dtype)
        grad = grad.broadcast_to(result.shape)
        if out := request.gradients.get("query"):
            backward.query_gradient(plan, winners, grad, args.docs, out)
        if out := request.gradients.get("docs"):
            backward.docs_gradient(plan, winners, grad, args.query, out)


MAXSIM = _MaxSim(gradients=("query", "docs"))


@MAXSIM.declares
def maxsim(
    query: Array,
    docs: Array,
    *,
    query_mask: Mask | None = None,
    doc_mask: Mask | None = None,
    precision: Precision = "highest",
) -> cupy.ndarray:
    """scores[a, b] = Σₛ maxₜ query[a, s] · docs[b, t], without the (A, B, S, T) array of products.

    Args:
        query: (A, S, D) token embeddings, used as given. For cosines, `normalize` both inputs first.
        docs: (B, T, D) token embeddings. With (A, B, T, D), each query meets only its own B documents.
        query_mask: (A, S), bool or integers. A token counts where it is not 0; by default all do.
        doc_mask: (B, T) or (A, B, T), likewise. A document in which no token counts scores 0.
        precision: "high" rounds float32 tokens to float16 for their products alone. So does "auto" where TF32
            is allowed, and on tensors under autocast.

    Returns:
        (A, B) scores: float32, or float64 for float64 input.

    Example:
        >>> query = cupy.asarray([[[1, 0], [0, 1]]], np.float32)
        >>> docs = cupy.asarray([[[3, 1], [2, 4]], [[-1, -2], [9, 9]]], np.float32)
        >>> cupyops.maxsim(query, docs, doc_mask=cupy.asarray([[1, 1], [1, 0]])).tolist()  # 3 + 4, −1 − 2
        [[7.0, -3.0]]

    Khattab and Zaharia, "ColBERT: Efficient and Effective Passage Search via Contextualized Late Interaction
    over BERT", 2020.
    """
    return MAXSIM.forward(query, docs, query_mask, doc_mask, precision)


def maxsim_backward(
    grad: Operand,
    query: Array,
    docs: Array,
    *,
    query_mask: Mask | None = None,
    doc_mask: Mask | None = None,
    precision: Precision = "highest",
) -> tuple[cupy.ndarray, ...]:
    """The gradients of `maxsim` with respect to query and docs, for a `grad` that broadcasts to (A, B).

    Each maximum passes its gradient to one token of the document, the first of any that tie.
    """
    return MAXSIM.backward(grad, query, docs, query_mask, doc_mask, precision)
