"""The matmul engine: the scores A Bᵀ of two sets of rows, handed to a consumer instead of being stored.

`operand` prepares the rows, `config` says how a pass may run, `choice` picks among the `tiles`, and
`product` records it. The losses over all
pairs, the searches and maxsim are its consumers. `batched` serves the public `matmul`, on cuBLAS alone.
"""

from .arrays import matrix, vector
from .choice import fuses, resident_width
from .config import Config, Kind, Pass
from .operand import Operand, RowShare, can_read_in_place, record_stage, share_rows
from .product import Consumer, Matmul

__all__ = [
    "Config",
    "Consumer",
    "Kind",
    "Matmul",
    "Operand",
    "Pass",
    "RowShare",
    "can_read_in_place",
    "fuses",
    "matrix",
    "record_stage",
    "resident_width",
    "share_rows",
    "vector",
]
