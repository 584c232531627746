"""Which mainloop a pass takes, and which of its tiles: by the card's profile, or else by rule."""

import math

from ..._runtime.dtypes import DType
from ..._runtime.launch import Hardware
from ..._runtime.layout import ceil_div, round_up
from ..._runtime.profile import Timing
from ..._runtime.splitting import filled_share, quickest_splits
from ..._runtime.tuning import TUNING
from .config import DEPTH, GROUP_WARPS, Config, Kind, Pass
from .tiles import OWN_ROWS, block_reader, sm80_tiles, sm90_tiles

MAINLOOPS = {"sm90": "9.0", "sm80": "8.0", "cublas": ""}  # each with the capability that it needs
SIMILAR_SIZES = 2  # the greatest ratio of two sizes for which one timing holds


def mainloops_of(card: Hardware) -> list[str]:
    """Those that the card has, best first. No later card has Hopper's tensor cores."""
    has = {"sm90": card.capability == (9, 0), "sm80": card.capability >= (8, 0), "cublas": True}
    return [name for name in MAINLOOPS if has[name]]


def usable_mainloops(dtype: DType, width: int, card: Hardware) -> list[str]:
    """For rows that are multiplied in `dtype`, best first. cuBLAS stays as the last resort."""
    forced = TUNING.mainloop
    if forced and forced not in MAINLOOPS:
        raise ValueError(f"CUPYOPS_MAINLOOP must be 'sm90', 'sm80' or 'cublas', got {forced!r}")
    if forced and forced not in mainloops_of(card):
        raise ValueError(
            f"CUPYOPS_MAINLOOP={forced} needs compute capability {MAINLOOPS[forced]}, "
            f"and this GPU has {'.'.join(map(str, card.capability))}"
        )
    if dtype.itemsize != 2:
        return ["cublas"]
    if forced:
        return [forced]
    # Hopper's mainloop has to prove itself on each kind of card.
    fused = [
        name
        for name in mainloops_of(card)[:-1]
        if name not in TUNING.refused and (name != "sm90" or name in TUNING.passed)
    ]
    # The data-centre Blackwells have tensor cores of their own kind, which only cuBLAS reaches.
    prefers_cublas = card.capability[0] in (10, 11) and width > TUNING.max_resident_width
    return ["cublas", *fused] if prefers_cublas else [*fused, "cublas"]


def fuses(dtype: DType, width: int, card: Hardware) -> bool:
    """Whether such rows take a fused mainloop, rather than cuBLAS."""
    return usable_mainloops(dtype, width, card)[0] != "cublas"


def widest_resident(dtype: DType, card: Hardware) -> int:
    """The widest rows that the resident mainloop takes, or 0. A loss on those needs no cuBLAS at all."""
    return TUNING.max_resident_width if fuses(dtype, 0, card) else 0


def resident_width(dtype: DType, width: int, card: Hardware) -> int:
    """The width to which the resident mainloop pads such rows; 0 if it does not take them."""
    padded = round_up(max(width, 1), DEPTH)
    return padded if padded <= widest_resident(dtype, card) else 0


def candidates(of: Pass, card: Hardware) -> list[Config]:
    """The Configs that can serve the pass on this card. Whether it is fused is settled for its whole plan."""
    if not fuses(of.dtype, of.width, card):
        return [block_reader(of)]
    width = resident_width(of.dtype, of.width, card)
    mainloops = usable_mainloops(of.dtype, of.width, card)
    # A tensor map cannot describe an empty matrix.
    found = sm90_tiles(of, card, width) if "sm90" in mainloops and of.rows and of.columns and of.width else []
    if "sm80" in mainloops or not found:
        found += sm80_tiles(of, card, width)
    if of.kind is Kind.MAXSIM_OWN:
        found = [each for each in found if each.rows == OWN_ROWS]
    return [each for each in found if each.tile not in TUNING.refused] or found


def timing_kind(of: Pass, card: Hardware) -> str:
    """The passes that have the same candidates, and like costs."""
    width = resident_width(of.dtype, of.width, card)
    mainloops = [name for name in usable_mainloops(of.dtype, of.width, card) if name != "cublas"]
    loop = f"resident {width}" if width else "K loop"
    among = f"forced {TUNING.mainloop}" if TUNING.mainloop else f"among {' and '.join(mainloops) or 'none'}"
    return f"{of.kind.name.lower()}, {loop}, {among}"


def nearest_timing(kind: str, of: Pass) -> tuple[Timing | None, float]:
    """The card's timing of that kind at the most similar sizes, and the greatest ratio of two of them."""

    def ratio(timing: Timing) -> float:
        pairs = zip(timing[1:4], (of.rows, of.columns, of.width), strict=True)
        return max(max(a, b) / max(min(a, b), 1) for a, b in pairs)

    nearest = min((each for each in TUNING.timings if each.kind == kind), key=ratio, default=None)
    return nearest, ratio(nearest) if nearest else math.inf


def default_config(of: Pass, card: Hardware) -> Config:
    """The winner at similar sizes. Else the best mainloop's first tile that suits, or its smallest."""
    found = candidates(of, card)
    timing, ratio = nearest_timing(timing_kind(of, card), of)
    winner = next((each for each in found if timing and each.tile == timing.winner), None)
    if winner and ratio <= SIMILAR_SIZES and TUNING.candidate is None:
        return winner
    found = [each for each in found if each.mainloop == (winner or found[0]).mainloop]
    if TUNING.candidate is not None:
        return found[min(TUNING.candidate, len(found) - 1)]
    smallest = min(found, key=lambda config: config.rows)

    def suits(config: Config) -> bool:
        """Whether its tiles fill the card, and are not mostly padding."""
        tiles = ceil_div(of.rows, config.rows) * ceil_div(of.columns, config.columns)
        padding = round_up(of.rows, config.rows) / round_up(of.rows, smallest.rows)
        if (
            config.mainloop == "sm90"
            and config.warps > 2 * GROUP_WARPS
            and not _fills_waves(config, of, card)
        ):
            return False  # the next tile is nearly as good
        return tiles >= card.multiprocessors and padding <= TUNING.max_tile_padding

    return next(filter(suits, found), smallest)


def _fills_waves(config: Config, of: Pass, card: Hardware) -> bool:
    slots = config.resident_blocks(of, card)
    blocks = ceil_div(of.rows, config.rows)
    steps = ceil_div(of.columns, config.columns)
    overhead = TUNING.pairs_split_cost_in_tiles
    splits = quickest_splits(steps, blocks=blocks, slots=slots, most=min(steps, slots), overhead=overhead)
    return filled_share(blocks * splits, slots) >= TUNING.full_waves
