"""What is asked of the Search engine."""

from typing import Any, NamedTuple

from ..._runtime.dtypes import BFLOAT16, FLOATS, INT64, DType, compute_type, product_type, promote
from ..._runtime.plan import View
from ..matmul import Kind, matrix

MAX_K = 1024
MAX_PER_QUERY = 1024  # excluded rows, or answers
# The positions in these two are the C++ enums' values.
METRICS = ("cosine", "dot", "euclidean", "hamming")
MATCHES = ("other", "same", "earlier")
METRIC_CODES = "kCosine == 0 && kDot == 1 && kEuclidean == 2 && kHamming == 3"
MATCH_CODES = "kOtherIds == 0 && kSameIds == 1 && kEarlierIds == 2"
CORPUS_STEP = 256  # the corpus is cut only at multiples of this many rows


def common_type(query: DType, corpus: DType) -> DType:
    """In which two inputs are scored. Every float type holds int8 and bits exactly."""
    floats = [each for each in (query, corpus) if each in FLOATS]
    return promote(floats) if floats else BFLOAT16


class Problem(NamedTuple):
    query: View
    corpus: View  # of the same width; the very same View, with the same ids, if a batch searches itself
    metric: str
    precision: str
    query_ids: View | None = None
    corpus_ids: View | None = None
    largest: bool = True
    match: str = "other"  # what it asks of the ids, if there are any
    mask: View | None = None  # of the corpus
    shifts: View | None = None  # what "euclidean" adds to each row's products, in place of −‖row‖² / 2
    answers: View | None = None  # the row of each target, where those may lie before or after the corpus

    @property
    def has_bits(self) -> bool:
        return self.metric == "hamming"

    @property
    def width(self) -> int:
        return self.query.shape[1] * (8 if self.has_bits else 1)

    @property
    def metric_code(self) -> int:
        return METRICS.index(self.metric)

    @property
    def row_type(self) -> str:
        """The struct that reads either input's rows."""
        return "MatrixRow" if self.query.dtype in FLOATS and self.corpus.dtype in FLOATS else "CodedRow"

    def matrix(self, x: View) -> dict[str, Any]:
        return matrix(x, bits=self.has_bits)

    @property
    def input_type(self) -> DType:
        return common_type(self.query.dtype, self.corpus.dtype)

    @property
    def dtype(self) -> DType:
        """The type in which the rows are multiplied."""
        return product_type(self.input_type, self.precision)

    @property
    def compute(self) -> DType:
        return compute_type(self.input_type)

    def column_bytes(self, has_ids: bool) -> int:
        """What a sweep keeps in shared memory for each row of the corpus: its RowScale, and its id."""
        return 2 * self.compute.itemsize + INT64.itemsize * has_ids


class ListShape(NamedTuple):
    """The sizes of the lists in kernels_cu/search/lists.cuh."""

    kept: int = 0
    capacity: int = 0


class Selector(NamedTuple):
    """A struct as kernels_cu/search/sweep.cuh describes."""

    header: str  # in kernels_cu/search
    struct: str
    has_ids: bool
    state_bytes: int  # for each query and split
    split_cost: int  # the rows that take about as long as a split's start and end
    kind: Kind = Kind.SEARCH
    fingerprints: bool = False  # whether the corpus's ids are made from its rows
    match: str = "other"
    lists: ListShape = ListShape()
    per_query: int = 0  # excluded rows, or answers
    ties_by_index: bool = False
    states_by_split: bool = True  # False if the splits share one state

    @property
    def consumer(self) -> tuple[tuple[str, ...], str]:
        """The files and the name of the consumer that feeds it."""
        if self.kind is Kind.FILTERED:
            return (f"search/{self.header}", "search/filter.cuh"), "Filtered"
        return (f"search/{self.header}",), "Select"

    def sweep(self, queries: range, rows: range, splits: int) -> dict[str, Any]:
        """The Sweep of a launch that takes these places of the inputs."""
        return {
            "queries": len(queries),
            "rows": len(rows),
            "first_query": queries.start,
            "first_row": rows.start,
            "splits": splits,
            "fresh": rows.start == 0,
            "match": MATCHES.index(self.match),
            "per_query": self.per_query,
            "ties_by_index": self.ties_by_index,
            "lists": self.lists,
        }
