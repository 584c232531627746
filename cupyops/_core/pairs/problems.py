"""The five losses' argument checks. Each takes a Call and then the public function's arguments in order."""

from typing import Any, NamedTuple, TypeAlias

import cupy

from ..call import Array, Call, Operand, Shape
from ..dtypes import FLOATS, INTEGERS
from ..loss import REDUCTIONS

Parameter: TypeAlias = float | cupy.ndarray

_MAX_SIZE = 2**31 - 2**16  # kernels and cuBLAS count rows and columns in 32 bits, and round up to whole tiles


class Scorer(NamedTuple):
    """A struct of kernels_cu/pairs/scorers.cuh, with the number of values in its Stats and Weights."""

    name: str
    stats: int
    weights: int


_CROSS_ENTROPY = Scorer("CrossEntropy", 3, 2)
_TERM_VALUES = 6  # of a Term, before its weights


class Objective(NamedTuple):
    """What sets one loss apart from the others."""

    scorer: Scorer
    scored_inputs: int  # the leading inputs, each row of which has a term
    within: bool  # whether those rows meet each other, rather than only the rows of another input
    gathered: tuple[str, ...]  # the arguments that every rank needs of all ranks

    def state_shape(self, rows: int) -> Shape:
        return self.scored_inputs * rows, _TERM_VALUES + self.scorer.weights


OBJECTIVES = {
    "nt_xent_loss": Objective(_CROSS_ENTROPY, 2, True, ("z1", "z2")),
    "info_nce_loss": Objective(_CROSS_ENTROPY, 1, False, ("key", "key_ids")),
    "clip_loss": Objective(_CROSS_ENTROPY, 2, False, ("image", "text")),
    "siglip_loss": Objective(Scorer("Sigmoid", 3, 2), 1, False, ("text",)),
    "supcon_loss": Objective(Scorer("Supervised", 8, 5), 1, True, ()),
}


class Options(NamedTuple):
    """All of a Problem that is neither an array nor a parameter."""

    objective: Objective
    normalize: bool
    reduction: str
    scored: range  # the rows of the first input that have terms
    key_offset: int = 0  # row i of the first input has its positive at i + key_offset of the second
    in_batch_negatives: bool = True
    unrounded: tuple[str, ...] = ()  # the inputs whose gradients stay in the compute type


class Problem(NamedTuple):
    call: Call
    options: Options
    embeddings: dict[str, cupy.ndarray]
    parameters: dict[str, Parameter]  # temperature or logit_scale, then perhaps logit_bias
    ids: dict[str, cupy.ndarray]  # labels, or key_ids and then perhaps negative_ids

    @property
    def value_shape(self) -> Shape:
        options = self.options
        return options.objective.state_shape(len(options.scored))[:1] if options.reduction == "none" else ()

    def to_gather(self) -> dict[str, cupy.ndarray]:
        arrays = self.embeddings | self.ids
        return {name: arrays[name] for name in self.options.objective.gathered if name in arrays}

    def among(self, gathered: dict[str, cupy.ndarray], rank: int) -> "Problem":
        """This rank's share of the whole batch, given `to_gather()` of all ranks, joined along the rows."""
        first, second, *_ = self.embeddings
        rows = len(self.embeddings[second])
        options = self.options._replace(unrounded=tuple(gathered))
        if first in gathered:
            options = options._replace(scored=range(rank * rows, (rank + 1) * rows))
        else:
            options = options._replace(key_offset=options.key_offset + rank * rows)
        embeddings, ids = (
            {name: gathered.get(name, x) for name, x in own.items()} for own in (self.embeddings, self.ids)
        )
        return Problem(self.call, options, embeddings, self.parameters, ids)


def nt_xent_loss(
    call: Call, z1: Array, z2: Array, temperature: Operand, normalize: bool, reduction: str
) -> Problem:
    embeddings = _views(call, z1=z1, z2=z2)
    options = _options(call, "nt_xent_loss", embeddings, normalize, reduction)
    return Problem(call, options, embeddings, _parameters(call, temperature=temperature), {})


def info_nce_loss(
    call: Call,
    query: Array,
    key: Array,
    temperature: Operand,
    negatives: Array | None,
    in_batch_negatives: bool,
    key_offset: int,
    key_ids: Array | None,
    negative_ids: Array | None,
    normalize: bool,
    reduction: str,
) -> Problem:
    embeddings = _matrices(
        call, query=query, key=key, **({} if negatives is None else {"negatives": negatives})
    )
    queries, keys = len(embeddings["query"]), len(embeddings["key"])
    if keys < queries:
        raise ValueError(call.message("key", f"have at least the {queries} rows of query", keys))
    options = _options(call, "info_nce_loss", embeddings, normalize, reduction)._replace(
        key_offset=call.integer("key_offset", key_offset, 0, keys - queries),
        in_batch_negatives=call.flag("in_batch_negatives", in_batch_negatives),
    )
    if negatives is None and not options.in_batch_negatives:
        raise ValueError(call.message("negatives", "be given if in_batch_negatives is False", None))
    ids = {} if key_ids is None else {"key_ids": _ids(call, "key_ids", key_ids, keys)}
    if negative_ids is not None:
        for needed, value in (("negatives", negatives), ("key_ids", key_ids)):
            if value is None:
                raise ValueError(call.message(needed, "be given with negative_ids", None))
        ids["negative_ids"] = _ids(call, "negative_ids", negative_ids, len(embeddings["negatives"]))
    return Problem(call, options, embeddings, _parameters(call, temperature=temperature), ids)


def clip_loss(call: Call, image: Array, text: Array, logit_scale: Operand, normalize: bool) -> Problem:
    embeddings = _views(call, image=image, text=text)
    options = _options(call, "clip_loss", embeddings, normalize, "mean")
    return Problem(call, options, embeddings, _parameters(call, logit_scale=logit_scale), {})


def siglip_loss(
    call: Call, image: Array, text: Array, logit_scale: Operand, logit_bias: Operand, normalize: bool
) -> Problem:
    embeddings = _views(call, image=image, text=text)
    options = _options(call, "siglip_loss", embeddings, normalize, "mean")
    parameters = _parameters(call, logit_scale=logit_scale, logit_bias=logit_bias)
    return Problem(call, options, embeddings, parameters, {})


def supcon_loss(
    call: Call, z: Array, labels: Array, temperature: Operand, normalize: bool, reduction: str
) -> Problem:
    embeddings = _matrices(call, z=z)
    ids = {"labels": _ids(call, "labels", labels, len(embeddings["z"]))}
    options = _options(call, "supcon_loss", embeddings, normalize, reduction)
    return Problem(call, options, embeddings, _parameters(call, temperature=temperature), ids)


def _matrices(call: Call, **arguments: Array) -> dict[str, cupy.ndarray]:
    """Float arrays of shape (rows, width), with one width."""
    arrays = {name: call.array(name, value, FLOATS) for name, value in arguments.items()}
    first_name, first = next(iter(arrays.items()))
    rows = 0
    for name, x in arrays.items():
        if x.ndim != 2:
            raise ValueError(call.message(name, "have two axes, (rows, width)", f"shape {x.shape}"))
        if x.shape[1] != first.shape[1]:
            raise ValueError(call.message(name, f"have width {first.shape[1]} like {first_name}", x.shape[1]))
        rows += len(x)
        if max(rows, x.shape[1]) > _MAX_SIZE:
            needed = f"keep the width, and the rows of all inputs together, within {_MAX_SIZE}"
            raise ValueError(call.message(name, needed, f"shape {x.shape}"))
    return arrays


def _views(call: Call, **arguments: Array) -> dict[str, cupy.ndarray]:
    """Two matrices of one shape, whose rows are each other's positives."""
    arrays = _matrices(call, **arguments)
    (first_name, first), (second_name, second) = arrays.items()
    call.shape(second_name, second.shape, first.shape, like=first_name)
    return arrays


def _ids(call: Call, name: str, value: Array, rows: int) -> cupy.ndarray:
    ids = call.array(name, value, INTEGERS)
    call.shape(name, ids.shape, (rows,))
    return ids


def _parameters(call: Call, **arguments: Any) -> dict[str, Parameter]:
    parameters = {name: call.operand(name, value, FLOATS) for name, value in arguments.items()}
    for name, value in parameters.items():
        if not isinstance(value, cupy.ndarray):
            parameters[name] = (call.positive if name == "temperature" else call.real)(name, value)
        elif value.size != 1:
            raise ValueError(call.message(name, "have one element", f"shape {value.shape}"))
    return parameters


def _options(
    call: Call, loss: str, embeddings: dict[str, cupy.ndarray], normalize: bool, reduction: str
) -> Options:
    call.choice("reduction", reduction, REDUCTIONS)
    rows = len(next(iter(embeddings.values())))
    return Options(OBJECTIVES[loss], call.flag("normalize", normalize), reduction, range(rows))
