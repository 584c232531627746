"""Arithmetic for the shapes of results and states, whose sizes may be torch's symbols.

A comparison of a symbol ties a compiled graph to one outcome, or fails if the size depends on data.
"""

from typing import Any


def smaller(a: Any, b: Any) -> int:
    if isinstance(a, int):
        a, b = b, a
    size: int = min(a, b) if isinstance(a, int) else a.__sym_min__(b)
    return size


def larger(a: Any, b: Any) -> int:
    if isinstance(a, int):
        a, b = b, a
    size: int = max(a, b) if isinstance(a, int) else a.__sym_max__(b)
    return size


def one_if_less(a: int, b: int) -> int:
    return smaller(larger(b - a, 0), 1)


def broadcast(a: int, b: int) -> int:
    """As in torch, a symbol is taken not to be 1."""
    if isinstance(a, int):
        return b if a == 1 else a
    return a if isinstance(b, int) and b == 1 else b
