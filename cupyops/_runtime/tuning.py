"""The thresholds and sizes that plans choose by. No default has been tuned on hardware yet.

Each card has its own: the defaults, but for what the profile says of it. `TUNING` gives those of the card
that the thread is planning for.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

from . import profile

Planner = TypeVar("Planner", bound=Callable[..., Any])


def _forced_mainloop() -> str:
    forces_cublas = os.environ.get("CUPYOPS_FORCE_CUBLAS", "") not in ("", "0")
    return os.environ.get("CUPYOPS_MAINLOOP") or ("cublas" if forces_cublas else "")


@dataclass(frozen=True, slots=True)
class Tuning:
    # Work is split until each multiprocessor has this many blocks.
    blocks_per_multiprocessor: int = 8

    # Plans
    cached_steps: int = 1 << 15  # of all the ops' plans together; each keeps about 1 KiB on the host
    separate_temporaries: bool = False  # rather than one workspace, so that a sanitizer sees exact bounds

    # Map
    map_min_elements: int = 1 << 16  # smaller arrays take ElementwiseKernel
    map_max_axes: int = 5  # after merging
    map_min_ragged_packs: int = 4  # shorter rows off the pack boundaries are mostly edge
    map_min_tile_side: int = 16
    map_packs_per_thread: int = 2

    # Reduce
    reduce_min_elements: int = 1 << 14  # smaller arrays take ReductionKernel
    reduce_max_axes: int = 3  # of the kept and of the reduced axes each, after merging
    reduce_max_slab_bytes: int = 255  # dense slabs up to this size go through shared memory
    reduce_slab_packs_per_thread: int = 2
    reduce_max_unrolled_row: int = 4  # each length up to this has a kernel of its own
    reduce_max_steps: int = 32  # serial additions by one thread, which bound the rounding error
    reduce_partials_share: float = 0.04  # of the input's bytes, for writing and reading partial results

    # Row
    row_min_block: int = 128
    row_min_peeled_packs: int = 8  # shorter rows are not worth aligning
    row_min_split_chunks: int = 2  # each of a row's splits has at least this many chunks
    row_max_steps: int = 128  # rows that a team adds one by one, which bound the rounding error
    row_partials_share: float = 0.08  # of the rows' bytes, for writing and reading partial sums across rows

    # The matmul engine
    mainloop: str = _forced_mainloop()  # empty, unless one is forced
    passed: tuple[str, ...] = ()  # the mainloops that have passed their check on this card
    refused: tuple[str, ...] = ()  # the mainloops and tiles that have failed it
    timings: tuple[profile.Timing, ...] = ()
    max_resident_width: int = 256  # wider rows take the K loop; a larger value would not fit shared memory
    candidate: int | None = None  # the index of the Config that each pass takes, in place of the default
    max_splits: int = 1 << 16  # of a pass's columns
    max_tile_padding: float = 1.34  # a large tile's padded rows over the smallest tile's
    dense_packs_per_multiprocessor: int = 1024  # from so many on, a thread stages or finishes several
    full_waves: float = 0.85  # the share of the resident blocks' places that counts as full
    idle_wave_penalty: float = 1.1  # on the reckoned time of a launch whose waves are not
    readers_per_multiprocessor: int = 4  # thread blocks of the kernel that reads cuBLAS's scores

    # Pairs
    pairs_splits_bytes: int = 20 << 20  # of the results of a fused kernel whose loop is cut into splits
    pairs_split_cost_in_tiles: int = 3  # a block's start and end take about as long as this many tiles
    pairs_wide_split_cost_in_tiles: float = 0.5  # likewise in the K loop, whose tiles take much longer
    pairs_last_wave_bytes: int = 48 << 20  # of the sums of a backward pass's split launch
    pairs_unsplit_waves: float = 0.92  # waves that are this full are not worth a second launch
    pairs_min_tiles_for_two_launches: int = (
        64  # of the columns; with fewer, a launch costs more than idle blocks
    )
    pairs_min_symmetric_rows: int = 16384  # fewer rows do not pay for the launch that adds the columns' sums
    pairs_block_bytes: int = 128 << 20  # of one block of logits from cuBLAS, or of 16-bit dlogits
    pairs_max_whole_row: int = 32768  # columns; up to this a block has whole rows, and so about 1,024 or more
    pairs_lean_block_width: int = 768  # rows this wide keep cuBLAS busy on blocks the size of their sums
    pairs_window_bytes: int = 128 << 20  # of the sums of one window of class weights
    # Of all ranks' rows, that travel at once. The ranks must agree on it, so no profile may set it.
    pairs_slice_items: int = 6 << 20

    # maxsim
    maxsim_chunk_bytes: int = 64 << 20  # of the maxima, staged tokens or lists of the documents at work
    maxsim_block_bytes: int = 128 << 20  # of one block of products from cuBLAS
    maxsim_block_rows: int = 8192  # query tokens in such a block
    maxsim_split_cost: int = 192  # a block's start and end take about as long as this many tokens
    maxsim_docs_per_thread: int = 64  # serial additions in the query's gradient, which bound its rounding
    maxsim_cursor_bytes: int = 40 << 10  # of shared memory, for listing the rows that each token won

    # Search
    search_window_bytes: int = 64 << 20  # of the rows of one input that are staged at a time
    search_block_bytes: int = 128 << 20  # of one block of products from cuBLAS
    search_state_bytes: int = 192 << 20  # of what the queries of a chunk keep, in all splits
    search_split_chunk: int = 8192  # queries, where all would pass that; these still pay for staging the rows
    search_travel_bytes: int = (
        64 << 20
    )  # of all ranks' queries and results in one round; the ranks must agree
    search_spare_candidates: int = 8  # beyond k, that are scored from the unrounded rows
    search_list_room: int = 128  # candidates that a list has room for, at least, after it is pruned
    search_split_cost_in_lists: int = 4  # a split of fewer rows than fill this many lists is not worth it
    search_merged_lists: int = 16  # that one warp merges; more are merged in two levels
    search_sample_growth: int = 6  # splits share their thresholds each time the rows seen grow this much
    search_max_streamed_queries: int = 16  # which is all that the streaming mainloop holds

    # Barlow Twins, VICReg, SIGReg and Sinkhorn
    columns_min_rows_per_thread: int = 32  # which pay for a team's reduction
    sinkhorn_min_packs_per_thread: int = 4  # of each of its rows, likewise

    # ema_update, adamw_update, gather_rows and its gradient
    ema_packs_per_thread: int = 4
    adamw_packs_per_thread: int = 2  # of each of its four arrays
    adamw_norm_packs_per_thread: int = 8
    gather_words_per_thread: int = 4
    scatter_packs_per_thread: int = 2
    scatter_first_run: int = 128  # keys that are sorted by counting; a power of two
    scatter_merged_runs: int = 4  # in each launch; a power of two

    # The public matmul
    matmul_max_calls: int = 64  # batches that need more cuBLAS calls are copied into one stride instead
    matmul_copy_bytes: int = 8 << 20  # of one such copy, which must still save that many calls


_DEFAULTS = Tuning()
_overrides: dict[str, Any] = {}
_of_card: ContextVar[dict[str, Any] | None] = ContextVar("cupyops thresholds", default=None)
_cache_clearers: list[Callable[[], None]] = []


class _Current:
    def __getattr__(self, name: str) -> Any:
        values = _of_card.get() or _overrides
        return values[name] if name in values else getattr(_DEFAULTS, name)


TUNING = cast(Tuning, _Current())


@contextmanager
def planning_for(device: int, **trial: Any) -> Iterator[None]:
    """TUNING is that card's inside it. `trial` has values that a tuner tries out."""
    entry = profile.entry_of(device)
    found = {"passed": entry.passed, "refused": entry.refused, "timings": entry.timings}
    token = _of_card.set(found | dict(entry.launch_sizes) | _overrides | trial)
    try:
        yield
    finally:
        _of_card.reset(token)


def on_override(clear: Callable[[], None]) -> None:
    """Registers a cache whose contents depend on TUNING."""
    _cache_clearers.append(clear)


def drop_plans() -> None:
    for clear in _cache_clearers:
        clear()


def plan_cache(planner: Planner) -> Planner:
    """Remembers the plans of a function that depends only on its arguments."""
    cached = lru_cache(maxsize=4096)(planner)
    on_override(cached.cache_clear)
    return cast(Planner, cached)


def card_plan_cache(planner: Planner) -> Planner:
    """The same for one that depends on TUNING too. Its first argument is the device."""

    @wraps(planner)
    def for_card(device: int, *arguments: Any) -> Any:
        with planning_for(device):
            return planner(device, *arguments)

    return cast(Planner, plan_cache(for_card))


@contextmanager
def override(**values: Any) -> Iterator[None]:
    """Other thresholds on every card for a while, for tuning and for tests. Not thread-safe."""
    Tuning(**values)  # which refuses a wrong name
    before = dict(_overrides)
    _overrides.update(values)
    drop_plans()
    try:
        yield
    finally:
        _overrides.clear()
        _overrides.update(before)
        drop_plans()
