"""The tiles that each mainloop offers a pass, best first. None of them spills."""

from ..._runtime.launch import Hardware
from ..._runtime.layout import WARP
from .config import DEPTH, GROUP_WARPS, SLICE, Config, Kind, Pass

# The resident mainloop's tile for rows up to 64, 128 and 256 wide: the slabs of 16 rows that a warp takes,
# the columns, and whether the rows stay in registers. Each is the largest that does not spill. Two slabs
# halve the reads of shared memory, which would otherwise set the speed.
_RESIDENT = {
    Kind.FORWARD: ((2, 64, True), (2, 64, True), (1, 32, True)),
    Kind.FORWARD_WITH_IDS: ((2, 48, True), (2, 48, True), (1, 32, True)),
    Kind.FORWARD_WITH_LABELS: ((2, 48, False), (2, 48, False), (1, 32, True)),
    Kind.BACKWARD: ((2, 64, True), (2, 48, False), (1, 32, False)),
    Kind.BACKWARD_WITH_IDS: ((2, 32, False), (1, 64, False), (1, 32, False)),
    Kind.BACKWARD_WITH_LABELS: ((1, 48, False), (1, 48, False), (1, 32, False)),
    Kind.SYMMETRIC: ((2, 64, True), (2, 64, True), (1, 32, True)),
    Kind.SEARCH: ((2, 64, True), (2, 64, True), (1, 32, True)),
    Kind.HARDEST: ((2, 64, True), (2, 64, False), (1, 32, True)),
    Kind.FILTERED: ((1, 64, True), (1, 64, True), (1, 32, True)),
    Kind.MAXSIM: ((2, 64, True), (2, 64, True), (1, 32, True)),
    Kind.MAXSIM_SHORT: ((2, 32, True), (2, 32, True), (1, 32, True)),
    Kind.MAXSIM_OWN: ((1, 64, True), (1, 64, True), (1, 32, True)),
}
# A tile's rows all meet the documents of each query among them, so MAXSIM_OWN takes no taller tile than this.
OWN_ROWS = 64

# The K loop's tiles, best first. 256 × 128 reads a quarter less from L2 than 128 × 128. Two stages fit cards
# with 100 KB of shared memory, and 64 × 64 spreads a small product over more multiprocessors.
_K_LOOP = (
    Config("sm80", warps=8, rows=256, columns=128, stages=3, slices=2),
    Config("sm80", warps=8, rows=128, columns=128, stages=3, slices=2),
    Config("sm80", warps=8, rows=128, columns=128, stages=2, slices=2),
    Config("sm80", warps=4, rows=64, columns=64, stages=3),
    Config("sm80", warps=4, rows=64, columns=64, stages=2),
)
# These consumers would spill beside the 128 sums that a thread has of the largest tile.
_HEAVY = (Kind.FORWARD_WITH_LABELS, Kind.BACKWARD_WITH_LABELS, Kind.HARDEST, Kind.FILTERED)
_HEAVY_ON = {(10, 0): (*_HEAVY, Kind.FORWARD_WITH_IDS, Kind.BACKWARD_WITH_IDS)}

# On Hopper: the warpgroups, the columns, and the columns of a slice. A third warpgroup hides more latency and
# reads a third less from L2, but leaves each thread 160 registers, not 232. One spreads a small product.
_SM90_FORWARD = ((3, 128, 128), (2, 128, 128), (1, 64, 64))
_SM90_SLICED = ((3, 128, SLICE), (2, 128, SLICE), (1, 64, SLICE))
_SM90_BACKWARD = ((2, 128, 128), (2, 64, 64), (1, 64, 64))
_SM90_RESIDENT = {
    Kind.FORWARD: _SM90_FORWARD,
    Kind.FORWARD_WITH_IDS: _SM90_FORWARD,
    Kind.FORWARD_WITH_LABELS: _SM90_FORWARD[1:],
    Kind.BACKWARD: _SM90_BACKWARD,
    Kind.BACKWARD_WITH_IDS: _SM90_BACKWARD,
    Kind.BACKWARD_WITH_LABELS: _SM90_BACKWARD[1:],
    Kind.SYMMETRIC: _SM90_FORWARD[1:],
    Kind.SEARCH: _SM90_SLICED,
    Kind.HARDEST: _SM90_SLICED[1:],
    Kind.FILTERED: _SM90_SLICED[1:],
    Kind.MAXSIM: _SM90_SLICED,
    Kind.MAXSIM_SHORT: ((3, 128, 32), (2, 128, 32), (1, 64, 32)),
    Kind.MAXSIM_OWN: _SM90_SLICED,
}
# 128 × 256 reads a quarter less from L2 than 128 × 128, and a sixth less from shared memory.
_SM90_K_LOOP = ((2, 256, SLICE), (2, 128, SLICE), (1, 64, SLICE))
_BACKWARD = (Kind.BACKWARD, Kind.BACKWARD_WITH_IDS, Kind.BACKWARD_WITH_LABELS)
_SM90_MAX_SUMS = 176  # registers of a thread, for a backward pass's scores, weights and sums


def sm80_tiles(of: Pass, card: Hardware, resident_width: int) -> list[Config]:
    if resident_width:
        slabs, columns, in_registers = _RESIDENT[of.kind][min(resident_width // DEPTH, 3) - 1]
        # Two blocks of four warps overlap their phases. One of eight needs the tiles of B only once.
        tiles = [
            Config(
                "sm80",
                warps,
                warps * 16 * slabs,
                columns,
                resident_width=resident_width,
                in_registers=in_registers,
            )
            for warps in (4, 8)
        ]
    else:
        tiles = list(_K_LOOP[of.kind in _HEAVY_ON.get(card.capability, _HEAVY) :])
    warps = [each.warps * each.blocks_per_multiprocessor(of, card) for each in tiles]
    return [each for each, resident in zip(tiles, warps, strict=True) if resident == max(warps)]


def sm90_tiles(of: Pass, card: Hardware, resident_width: int) -> list[Config]:
    """Each with as many stages as fit, up to the number that covers the latency of memory."""
    tiles = []
    for groups, columns, slice_columns in _SM90_RESIDENT[of.kind] if resident_width else _SM90_K_LOOP:
        sums = 3 * columns // 4 + resident_width // 2
        if resident_width and of.kind in _BACKWARD and sums > _SM90_MAX_SUMS:
            continue
        shape = Config(
            "sm90",
            GROUP_WARPS * groups,
            64 * groups,
            columns,
            resident_width=resident_width,
            slices=columns // slice_columns,
        )
        rings = (shape._replace(stages=stages) for stages in range(4 if resident_width else 6, 1, -1))
        tiles += [each for each in rings if each.shared_bytes(of) <= card.shared_bytes][:1]
    return tiles


def block_reader(of: Pass) -> Config:
    if of.kind in (Kind.SEARCH, Kind.HARDEST, Kind.FILTERED):  # whole warps work on a query's list
        return Config("cublas", warps=8, rows=16, columns=256, lanes=WARP)
    # A thread loads 16 scores ahead.
    if of.kind is Kind.MAXSIM_SHORT:
        return Config("cublas", warps=8, rows=128, columns=32)
    return Config("cublas", warps=8, rows=64, columns=64)
