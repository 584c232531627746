"""The Map engine: out[i] = f(inputs[i]) for a scalar function in kernels_cu/ops."""

from .run import assign, copied, record_assign, record_copy, unaliased

__all__ = ["assign", "copied", "record_assign", "record_copy", "unaliased"]
