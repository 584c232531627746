"""The Reduce engine: sums, means and extremes over any axes."""

from .run import reduce

__all__ = ["reduce"]
