"""Seeded random sizes and memory budgets, which cut the work into blocks, windows and splits in many ways."""

import numpy as np
import pytest

import cupyops as ops
from cupyops._runtime import tuning
from tests.contrastive import cases as pairs
from tests.maxsim import cases as maxsim
from tests.search import cases as search
from tests.selection import full
from tests.support import bfloat16, float32

pytestmark = pytest.mark.each_mainloop

each_seed = pytest.mark.parametrize("seed", [0, *map(full, range(1, 100))])
PATHS = {
    "cublas": {"mainloop": "cublas"},
    "resident": {"mainloop": ""},
    "k_loop": {"mainloop": "", "max_resident_width": 0},
}
each_path = pytest.mark.parametrize(
    ("path", "dtype"), [("cublas", float32), ("resident", bfloat16), ("k_loop", bfloat16)], ids=str
)


def within(rng, path, **ranges):
    """Each budget is drawn from its range, evenly in its logarithm."""
    budgets = {name: int(np.exp(rng.uniform(*np.log(bounds)))) for name, bounds in ranges.items()}
    return tuning.override(**PATHS[path], separate_temporaries=True, **budgets)


@pytest.mark.extended
@each_seed
@each_path
@pytest.mark.parametrize("form", pairs.ALL_FORMS)
def test_losses_over_all_pairs(form, path, dtype, seed):
    rng = np.random.default_rng([seed, pairs.ALL_FORMS.index(form)])
    case = pairs.make(form, int(rng.integers(2, 150)), 72, dtype, seed=seed)
    with within(
        rng,
        path,
        pairs_block_bytes=(2_000, 100_000),
        pairs_max_whole_row=(10, 1_000),
        pairs_window_bytes=(4_000, 100_000),
        pairs_splits_bytes=(1_000, 2_000_000),
        pairs_last_wave_bytes=(1_000, 2_000_000),
        pairs_split_cost_in_tiles=(0.5, 4),
    ):
        case.check(case.embeddings)
        case.check((case.embeddings[rng.integers(len(case.embeddings))],))


@each_seed
@each_path
def test_search(path, dtype, seed):
    rng = np.random.default_rng(seed)
    queries, rows, k = map(int, rng.integers(2, [150, 500, 40]))
    query, corpus = search.normal(queries, 67, dtype, seed), search.normal(rows, 67, dtype, seed + 1)
    with within(
        rng,
        path,
        search_window_bytes=(10_000, 200_000),
        search_block_bytes=(10_000, 200_000),
        search_state_bytes=(30_000, 1_000_000),
        search_list_room=(0.5, 128),
        search_split_cost_in_lists=(1, 4),
    ):
        search.verify_topk(query, corpus, k=k)
        search.verify_ranks(query, corpus, targets=search.integers(queries, rows))
        search.verify_loss(ops.batch_hard_triplet_loss, corpus, search.integers(rows, rows // 3 + 2))


@each_seed
@each_path
def test_maxsim(path, dtype, seed):
    rng = np.random.default_rng(seed)
    queries, docs = rng.integers(1, [[6, 40], [12, 80]]).tolist()
    with within(
        rng,
        path,
        maxsim_chunk_bytes=(5_000, 300_000),
        maxsim_block_bytes=(5_000, 300_000),
        maxsim_block_rows=(8, 200),
        maxsim_docs_per_thread=(1, 16),
    ):
        maxsim.verify(maxsim.make(queries, docs, 72, dtype))
        maxsim.verify(maxsim.make(queries, (queries[0], docs[0] // 4, docs[1]), 72, dtype))
