"""The launches of a Problem: those around the logits, and the path that makes the logits."""

from collections.abc import Sequence
from typing import NamedTuple

from ..call import Shape
from ..dtypes import DType
from ..geometry import PACK_BYTES, WARP, Layout, Team, ceil_div, ceil_log2
from ..launch import Hardware, Launch, by_value
from ..tuning import TUNING, plan_cache
from .blocks import Blocks
from .problems import Options
from .table import TYPE_CODES, Summed, Table, arrange, range_words, summed_rows
from .tiles import Tiles, tiled

_THREADS, _TOTAL_THREADS = 256, 512
_TOTALS_BYTES = 40
_MAX_INPUTS, _MAX_SWEEPS = 3, 4


class Description(NamedTuple):
    """All that a plan may know of a Problem and of what is asked of it."""

    options: Options
    names: tuple[str, ...]  # of the inputs, then of the parameters
    inputs: tuple[Layout, ...]
    parameters: tuple[Layout | None, ...]  # None for a host float
    ids: tuple[Layout, ...]
    grad: Layout | None
    wrt: tuple[str, ...]


class Round(NamedTuple):
    """Makes the gradients of some of the inputs."""

    path: Blocks | Tiles
    finish: Launch


class Plan(NamedTuple):
    table: Table
    stage: Launch
    path: Blocks | Tiles  # for the forward pass
    terms: Launch | None  # None if there are no terms
    total: Launch
    rounds: tuple[Round, ...]
    summed_rows: int  # the most that a round needs
    gradients: dict[str, tuple[Shape, DType]]  # in the order of `wrt`


@plan_cache
def plan_pairs(problem: Description, device: Hardware) -> Plan:
    table = arrange(problem.options, problem.inputs, len(problem.ids))
    padded = tiled(table, device)
    table = padded or table
    results = [
        Layout.fresh(x.shape, table.compute if name in problem.options.unrounded else x.dtype)
        if x
        else Layout.fresh((), table.compute)
        for name, x in zip(problem.names, problem.inputs + problem.parameters, strict=True)
    ]
    asked = [problem.names.index(name) for name in problem.wrt]
    inputs = len(problem.inputs)
    wanted = tuple(i for i in asked if i < inputs and results[i].size)
    slopes = any(problem.parameters) or any(i >= inputs for i in asked)

    path = (Tiles if padded else Blocks)(table, wanted, slopes, device)
    paths = {wanted: path} if wanted else {}
    # Tiles share no work between inputs, so large ones take turns with the memory for their sums.
    large = summed_rows(path.summed) * table.pitch * table.compute.itemsize > TUNING.pairs_pieces_bytes
    if padded and large and not table.interleaved:
        paths = {(i,): Tiles(table, (i,), slopes, device) for i in wanted}
    rounds = []
    for group, its_path in paths.items():
        outputs = [results[i] if i in group else None for i in range(inputs)]
        rounds.append(Round(its_path, _finish(problem, table, outputs, its_path.summed)))
    return Plan(
        table,
        _stage(problem, table),
        path,
        _terms(table, path.pieces, slopes) if table.terms else None,
        _total(problem, table, bool(wanted), results[inputs:]),
        tuple(rounds),
        max((summed_rows(each.summed) for each in paths.values()), default=0),
        {problem.names[i]: (results[i].shape, results[i].dtype) for i in asked},
    )


def _stage(problem: Description, table: Table) -> Launch:
    team = _team(table.pitch * table.dtype.itemsize // PACK_BYTES, _THREADS)
    ids = problem.ids if len(table.inputs) == 1 else problem.ids[:1] + problem.ids  # queries read key_ids
    words = (
        *(*table.words, *team, table.width, problem.options.normalize),
        *_matrix_words(table, problem.inputs),
        *_operand_words(ids, _MAX_INPUTS),
        *_operand_words(problem.parameters, 2),
        "temperature" in problem.names,
    )
    kernel = table.kernel("stage.cu", "stage_rows", table.dtype)
    blocks = max(ceil_div(table.rows * team.size, _THREADS), 1)  # the parameters are staged in any case
    return Launch(
        kernel, blocks, _THREADS, by_value(words), team.shared_bytes(_THREADS, table.compute.itemsize)
    )


def _terms(table: Table, pieces: int, slopes: bool) -> Launch:
    team = _team(max(table.pitch * table.dtype.itemsize // PACK_BYTES, pieces), WARP)
    kernel = table.kernel("terms.cu", "make_terms", table.scorer_type(slopes), table.dtype)
    blocks = ceil_div(table.terms * team.size, _THREADS)
    return Launch(kernel, blocks, _THREADS, by_value((*table.words, *team, pieces)))


def _total(problem: Description, table: Table, weigh: bool, by_parameters: Sequence[Layout]) -> Launch:
    options, team = problem.options, Team(ceil_log2(_TOTAL_THREADS))
    # An empty mean is NaN, but SupCon's mean over no counted rows is 0.
    least_count = int(table.scorer.name == "Supervised" and table.terms > 0)
    words = (
        *(
            *table.words,
            *team,
            options.reduction == "mean",
            least_count,
            "temperature" in problem.names,
            weigh,
        ),
        *_operand_words([problem.grad, *by_parameters], 3),
    )
    kernel = table.kernel("terms.cu", "total_terms", table.dtype, table.scorer.weights)
    return Launch(
        kernel, 1, _TOTAL_THREADS, by_value(words), team.shared_bytes(_TOTAL_THREADS, _TOTALS_BYTES)
    )


def _finish(
    problem: Description, table: Table, outputs: Sequence[Layout | None], summed: Sequence[Summed]
) -> Launch:
    team = _team(ceil_div(table.width * table.compute.itemsize, PACK_BYTES), _THREADS)
    unused = [Summed(range(0), 0, 0)] * (_MAX_SWEEPS - len(summed))
    words = (
        *(*table.words, *team, table.width, problem.options.normalize),
        *_matrix_words(table, outputs),
        *(word for rows, *place in (*summed, *unused) for word in (*range_words(rows), *place)),
    )
    kernel = table.kernel("finish.cu", "finish_gradients", table.dtype)
    blocks = ceil_div(sum(x.shape[0] for x in outputs if x) * team.size, _THREADS)
    return Launch(
        kernel, blocks, _THREADS, by_value(words), team.shared_bytes(_THREADS, table.compute.itemsize)
    )


def _team(members: int, most: int) -> Team:
    return Team(ceil_log2(min(members, most)))


def _operand_words(operands: Sequence[Layout | None], count: int) -> list[int]:
    """The members of `count` Operands, each along the last axis of its array."""
    words = []
    for x in operands:
        words += [TYPE_CODES.index(x.dtype), (0, *x.strides(x.shape))[-1]] if x else [0, 0]
    return words + [0, 0] * (count - len(operands))


def _matrix_words(table: Table, matrices: Sequence[Layout | None]) -> list[int]:
    """The members of Matrices. One that is None has no rows."""
    words = []
    for x, rows in zip(matrices, table.inputs, strict=True):
        words += [len(rows), rows.start, x.strides(x.shape)[0], *_operand_words([x], 1)] if x else [0] * 5
    return words + [0] * 5 * (_MAX_INPUTS - len(matrices))
