"""Cases of info_nce_loss with a guide."""

import numpy as np
import torch

from tests.contrastive.cases import make
from tests.support import rounded, widened
from tests.table.pair_formulas import similarities

GUIDES = {"guide_query": "query", "guide_key": "key", "guide_negatives": "negatives"}


def guide_for(case, width, dtype, seed=1):
    """Another model's rows, of many lengths. It is unrelated to the first, so each chooses other pairs."""
    rng = np.random.default_rng(seed)
    rows = {name: len(case.arguments[of]) for name, of in GUIDES.items() if of in case.arguments}
    return {
        name: rounded(rng.normal(size=(count, width)) * np.exp(rng.uniform(-1, 1, (count, 1))), dtype)
        for name, count in rows.items()
    }


def gaps_for(case, dtype=np.float32):
    return rounded(np.random.default_rng(2).uniform(-0.2, 0.2, len(case.arguments["query"])), dtype)


def guided(rows, width, dtype, guide_width=24, guide_type=None, form="retrieval", seed=0):
    """The guide leaves out about half of the pairs."""
    case = make(form, rows, width, dtype, seed=seed)
    return case.but(**guide_for(case, guide_width, guide_type or dtype, seed + 1), max_negative_gap=0.0625)


def clear_of_ties(case):
    """With each query's gap moved to the middle between two of the guide's cosines.

    Among many pairs, some would lie within rounding of a fixed limit.
    """
    arguments = case.arguments
    query, *others = (torch.tensor(widened(arguments[name])) for name in GUIDES if name in arguments)
    s = similarities(query, torch.cat(others), True).numpy()
    own = np.arange(len(s))
    leads = s - s[own, arguments.get("targets", own + arguments.get("key_offset", 0))][:, None]
    leads = np.sort(np.pad(leads, ((0, 0), (1, 1)), constant_values=(-3, 3)))
    middles = (leads[:, 1:] + leads[:, :-1]) / 2
    distances = np.where(np.diff(leads) > 1e-4, abs(middles - arguments["max_negative_gap"]), np.inf)
    return case.but(max_negative_gap=middles[own, distances.argmin(1)].astype(np.float32))
