"""torch.distributed's collectives on equal parts, by one name in every supported release."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..._runtime.ranks import Collective

# torch 2.13 renamed two, and warns of the names that 2.11 has.
_IS_RENAMED = hasattr(dist, "all_gather_single")
_NAMES = {
    "gather": "all_gather_single" if _IS_RENAMED else "all_gather_into_tensor",
    "scatter": "reduce_scatter_single" if _IS_RENAMED else "reduce_scatter_tensor",
    "trade": "all_to_all_single",
}


def run(
    collective: Collective, result: Tensor, source: Tensor, group: "dist.ProcessGroup", **options: Any
) -> Any:
    return getattr(dist, _NAMES[collective])(result, source, group=group, **options)
