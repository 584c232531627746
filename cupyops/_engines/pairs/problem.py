"""What a loss asks of the Pairs engine."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._runtime.dtypes import DType, product_type, promote
from ..._runtime.layout import Shape
from ..._runtime.plan import HostFloat, View

MAX_SIZE = 2**31 - 2**16  # kernels and cuBLAS count rows and columns in 32 bits, and round up to whole tiles
_TERM_FIELDS = 7  # of a Term, besides its coefficients


class Epilogue(NamedTuple):
    """A struct as kernels_cu/pairs/epilogue.cuh describes."""

    header: str  # in kernels_cu/ops
    name: str
    partial: int  # the values in its Partial
    constants: int = 0  # its kConstants, and so on
    weights: int = 1
    labelled: bool = False
    exponential: bool = False
    keeps: bool = False
    log_sum_exp: bool = False  # whether its Partial is just the Exponentials of the logits
    separable: bool = False  # whether a logit's dlogit is the same whatever the row's other logits are
    counts_all_rows: bool = True  # in a mean; else only the rows that share their label with another
    empty_mean_is_zero: bool = False  # rather than NaN, where no term counts

    @property
    def coefficients(self) -> int:
        return self.constants + self.weights

    @property
    def term_size(self) -> int:
        return _TERM_FIELDS + self.coefficients

    def values_of(self, terms: View) -> View:
        """A Term's value follows its coefficients."""
        return terms.mT[self.coefficients]


class Objective(NamedTuple):
    """What sets one loss apart from the others."""

    epilogue: Epilogue
    sides_with_terms: int = 1  # 2 if each anchor's partner has a term too
    within: bool = False  # whether the rows with terms meet each other, rather than only other inputs' rows
    streams: bool = False  # whether its second and last input may be too large to copy whole

    def state_shape(self, anchors: int) -> Shape:
        return self.sides_with_terms * anchors, self.epilogue.term_size


class Problem(NamedTuple):
    objective: Objective
    inputs: Sequence[View]  # up to three, each (rows, width)
    anchors: range  # the rows of the first input that have terms
    anchors_by_rank: Sequence[int]  # how many, on this rank and on any others
    scalars: Sequence[View | HostFloat | float]  # the scale, then perhaps the bias
    scale_is_temperature: bool
    normalize: bool
    reduction: str
    precision: str
    parameters: Mapping[str, HostFloat]  # the data members of the epilogue, in order
    # The positive of the first input's row i is the second's row key_offset + i, or key_offset + targets[i].
    key_offset: int = 0
    targets: View | None = None
    target_rows: int = 0  # a target outside [0, target_rows) gives NaN
    in_batch_negatives: bool = True  # else the second input's rows serve as positives alone
    ids: Sequence[View] = ()  # of the leading inputs' rows; with targets, the first's are indexed by those
    # Negatives that beat the positive by more are left out. An array has a gap for each anchor.
    max_negative_gap: View | HostFloat | None = None
    guides: Sequence[View] = ()  # another model's rows for each input, on whose cosines the gap is taken

    @property
    def input_type(self) -> DType:
        return promote(x.dtype for x in self.inputs)

    @property
    def product_type(self) -> DType:
        return product_type(self.input_type, self.precision)


class Gradients(NamedTuple):
    """Where the gradients go. None is one that is not wanted."""

    grad_output: View | HostFloat | float | None
    inputs: Sequence[View | None]
    scalars: Sequence[View | None]
    later: bool  # whether a later call may resume from the state, and want any of them

    @property
    def wanted(self) -> list[int]:
        """The inputs that have a gradient to write."""
        return [i for i, x in enumerate(self.inputs) if x and x.size]

    def of_parameters(self, problem: Problem) -> bool:
        """Whether the forward pass must find those of the scale and the bias."""
        return any(self.scalars) or (self.later and any(isinstance(x, View) for x in problem.scalars))
