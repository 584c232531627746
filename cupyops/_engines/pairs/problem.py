"""What a loss asks of the Pairs engine."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._runtime.layout import Shape
from ..._runtime.plan import HostFloat, View

MAX_SIZE = 2**31 - 2**16  # kernels and cuBLAS count rows and columns in 32 bits, and round up to whole tiles
_TERM_FIELDS = 6  # of a Term, before its coefficients


class Epilogue(NamedTuple):
    """A struct as kernels_cu/pairs/epilogue.cuh describes."""

    header: str  # in kernels_cu/ops
    name: str
    partial: int  # the values in its Partial
    coefficients: int
    empty_mean_is_zero: bool = False  # rather than NaN, where no term counts

    @property
    def term_size(self) -> int:
        return _TERM_FIELDS + self.coefficients


class Objective(NamedTuple):
    """What sets one loss apart from the others."""

    epilogue: Epilogue
    sides_with_terms: int = 1  # 2 if each anchor's partner has a term too
    within: bool = False  # whether the rows with terms meet each other, rather than only other inputs' rows

    def state_shape(self, anchors: int) -> Shape:
        return self.sides_with_terms * anchors, self.epilogue.term_size


class Problem(NamedTuple):
    objective: Objective
    inputs: Sequence[View]  # up to three, each (rows, width)
    anchors: range  # the rows of the first input that have terms
    scalars: Sequence[View | HostFloat]  # the scale, then perhaps the bias
    scale_is_temperature: bool
    normalize: bool
    mean: bool
    precision: str
    key_offset: int = 0  # row i of the first input has its positive at i + key_offset of the second
    in_batch_negatives: bool = True  # else the second input's rows serve as positives alone
    ids: Sequence[View] = ()  # of the leading inputs' rows


class Gradients(NamedTuple):
    """The incoming gradient, and where the others go. None is one that is not wanted."""

    incoming: View | HostFloat | None
    inputs: Sequence[View | None]
    scalars: Sequence[View | None]
