"""MaxSim, the late-interaction score of ColBERT."""

from torch import Tensor

from ..._op.arguments import Precision
from ..._ops.search.maxsim import MAXSIM
from .._binder import Binding
from .._interop.docs import with_shared_docs

_maxsim = Binding(MAXSIM)


@with_shared_docs
def maxsim(
    query: Tensor,
    docs: Tensor,
    *,
    query_mask: Tensor | None = None,
    doc_mask: Tensor | None = None,
    precision: Precision = "highest",
) -> Tensor:
    """(A, S, D) and (B, T, D) give the (A, B) scores Σₛ maxₜ query[a, s] · docs[b, t].

    With (A, B, T, D) `docs`, each query meets only its own. Autograd keeps the inputs and the A B S indices
    of the tokens that won; a tie goes to the first.

    Example:
        >>> query = torch.eye(2, device="cuda")[None]
        >>> docs = torch.tensor([[[3.0, 1.0], [2.0, 4.0]], [[-1.0, -2.0], [9.0, 9.0]]], device="cuda")
        >>> mask = torch.tensor([[1, 1], [1, 0]], device="cuda")
        >>> cupyops.torch.maxsim(query, docs, doc_mask=mask).tolist()  # 3 + 4, −1 − 2
        [[7.0, -3.0]]
    """
    return _maxsim(query, docs, query_mask, doc_mask, precision)
