"""The Row engine: ops that reduce each row to a few statistics and make its outputs from them."""

from .plan import RowOp
from .run import run_rows

__all__ = ["RowOp", "run_rows"]
