"""Cutting work into even parts."""

from .layout import ceil_div, round_up


def parts(rows: range, most: int, step: int = 1) -> list[range]:
    """As few as can be, cut at multiples of `step`. The first is the largest, and may always hold a step."""
    count = ceil_div(len(rows), max(most // step, 1) * step)
    size = round_up(ceil_div(len(rows), count), step)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def quickest_splits(steps: int, *, blocks: int, slots: int, most: int, overhead: float) -> int:
    """The number of splits of a loop that ends soonest. None of them is empty.

    Each split takes `blocks` thread blocks, of which `slots` run at once, and `overhead` steps' time beside
    its own steps.
    """

    def duration(splits: int) -> float:
        return ceil_div(blocks * splits, slots) * (ceil_div(steps, splits) + overhead)

    return ceil_div(steps, ceil_div(steps, min(range(1, max(most, 1) + 1), key=duration)))
