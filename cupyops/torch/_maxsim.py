"""MaxSim, the late-interaction score of ColBERT."""

from torch import Tensor

from .._ops.arguments import Precision
from .._ops.maxsim import MAXSIM
from ._binder import Binding

_maxsim = Binding(MAXSIM)


def maxsim(
    query: Tensor,
    docs: Tensor,
    *,
    query_mask: Tensor | None = None,
    doc_mask: Tensor | None = None,
    precision: Precision = "highest",
) -> Tensor:
    """(A, S, D) and (B, T, D) give the (A, B) scores Σₛ maxₜ query[a, s] · docs[b, t].

    A token counts where its mask is not 0, and a document without any scores 0. Autograd keeps the inputs
    and the (B, A, S) indices of the tokens that won; a tie goes to the first.
    """
    return _maxsim(query, docs, query_mask, doc_mask, precision)
