"""Which mainloop a pass takes, and which of its tiles."""

from ..._runtime.dtypes import DType
from ..._runtime.launch import Hardware
from ..._runtime.layout import ceil_div, round_up
from ..._runtime.tuning import TUNING
from .config import DEPTH, Config, Pass
from .tiles import block_reader, sm80_tiles, sm90_tiles

MAINLOOPS = {"sm90": "9.0", "sm80": "8.0", "cublas": ""}  # each with the capability that it needs


def mainloops_of(card: Hardware) -> list[str]:
    """Those that the card has, best first. No later card has Hopper's tensor cores."""
    has = {"sm90": card.capability == (9, 0), "sm80": card.capability >= (8, 0), "cublas": True}
    return [name for name in MAINLOOPS if has[name]]


def mainloop(dtype: DType, width: int, card: Hardware) -> str:
    """For rows that are multiplied in `dtype`."""
    forced = TUNING.mainloop
    if forced and forced not in MAINLOOPS:
        raise ValueError(f"CUPYOPS_MAINLOOP must be 'sm90', 'sm80' or 'cublas', got {forced!r}")
    if forced and forced not in mainloops_of(card):
        raise ValueError(
            f"CUPYOPS_MAINLOOP={forced} needs compute capability {MAINLOOPS[forced]}, "
            f"and this GPU has {'.'.join(map(str, card.capability))}"
        )
    if dtype.itemsize != 2 or card.capability < (8, 0):
        return "cublas"
    # The data-centre Blackwells have tensor cores of their own kind, which only cuBLAS reaches.
    prefers_cublas = card.capability[0] in (10, 11) and width > TUNING.max_resident_width
    return forced or ("cublas" if prefers_cublas else "sm80")


def fuses(dtype: DType, width: int, card: Hardware) -> bool:
    """Whether such rows take a fused mainloop, rather than cuBLAS."""
    return mainloop(dtype, width, card) != "cublas"


def widest_resident(dtype: DType, card: Hardware) -> int:
    """The widest rows that the resident mainloop takes, or 0. A loss on those needs no cuBLAS at all."""
    return TUNING.max_resident_width if fuses(dtype, 0, card) else 0


def resident_width(dtype: DType, width: int, card: Hardware) -> int:
    """The width to which the resident mainloop pads such rows; 0 if it does not take them."""
    padded = round_up(max(width, 1), DEPTH)
    return padded if padded <= widest_resident(dtype, card) else 0


def candidates(of: Pass, card: Hardware) -> list[Config]:
    """The Configs that can serve the pass on this card, by the mainloop that is chosen for it."""
    chosen = mainloop(of.dtype, of.width, card)
    if chosen == "cublas":
        return [block_reader(of)]
    width = resident_width(of.dtype, of.width, card)
    # A tensor map cannot describe an empty matrix.
    if chosen == "sm90" and of.rows and of.columns and of.width:
        return sm90_tiles(of, card, width)
    return sm80_tiles(of, card, width)


def default_config(of: Pass, card: Hardware) -> Config:
    """The first candidate whose tiles fill the card and are not mostly padding, or else the smallest."""
    found = candidates(of, card)
    if TUNING.candidate is not None:
        return found[min(TUNING.candidate, len(found) - 1)]
    smallest = min(found, key=lambda config: config.rows)

    def suits(config: Config) -> bool:
        tiles = ceil_div(of.rows, config.rows) * ceil_div(of.columns, config.columns)
        padding = round_up(of.rows, config.rows) / round_up(of.rows, smallest.rows)
        return tiles >= card.multiprocessors and padding <= TUNING.max_tile_padding

    return next(filter(suits, found), smallest)
