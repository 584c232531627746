"""SPLADE's pooling of a masked language model's logits."""

from torch import Tensor

from ..._op.arguments import Precision
from ..._ops.search.splade import SPLADE_POOL
from .._binder import Binding
from .._interop.docs import with_shared_docs

_splade_pool = Binding(SPLADE_POOL)


@with_shared_docs
def splade_pool(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    precision: Precision = "highest",
) -> Tensor:
    """(B, T, D), (V, D) and (V,) give (B, V): log(1 + relu(maxₜ hidden[b, t] · weight[v] + bias[v])).

    Autograd keeps the inputs and two (B, V) arrays. A tie goes to the first token.

    Example:
        >>> hidden = torch.tensor([[[1.0, 0.0], [0.0, 2.0]]], device="cuda")
        >>> weight = torch.tensor([[1.0, 0.0], [1.0, 1.0], [-1.0, -1.0]], device="cuda")
        >>> [round(x, 4) for x in cupyops.torch.splade_pool(hidden, weight)[0].tolist()]  # log 2, log 3, 0
        [0.6931, 1.0986, 0.0]
    """
    return _splade_pool(hidden, weight, bias, mask, precision)
