"""The Reduce engine: sums, means and extremes over any axes."""

from .run import reduce, sum_to_shape

__all__ = ["reduce", "sum_to_shape"]
