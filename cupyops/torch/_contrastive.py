"""The contrastive losses. Besides its inputs, each saves a few numbers per row for the backward pass.

s is the dot product of two rows, after each is divided by max(‖row‖, 1e-8) unless `normalize` is False.
`temperature`, `logit_scale` and `logit_bias` are host floats or one-element tensors, which can be learnt.

With `group`, a rank scores its own rows against the rows of all ranks. The ranks' average of a mean loss,
and of its parameters' gradients, is then that of one process on the whole batch.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._core import pairs
from .._core.call import Call, Real
from .._core.loss import Reduction
from . import _distributed
from ._bridge import all_to_cupy, loss_type, to_cupy, to_torch
from ._checks import TorchCall
from ._operator import differentiable, names_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class _Loss:
    """One loss as a custom op.

    The op takes the loss's tensors, its parameters as tensors, the tensors gathered from all ranks, its
    parameters as host floats, its options, and the name of the group. What is not in use is None.
    """

    def __init__(self, name: str, tensors: str, parameters: tuple[str, ...], options: str) -> None:
        self.name, self.objective, self.parameters = name, pairs.OBJECTIVES[name], parameters
        self.tensors, self.options = names_of(tensors), names_of(options)
        schema = ", ".join(
            [
                tensors,
                *(f"Tensor? {parameter}" for parameter in parameters),
                *(f"Tensor? gathered_{tensor}" for tensor in self.objective.gathered),
                *(f"float host_{parameter}" for parameter in parameters),
                options,
                "str? group",
            ]
        )
        self.names = names_of(schema)
        self.op = differentiable(
            name, schema, self._forward, self._empty, self._backward, saved=1, capturable=False
        )

    def __call__(
        self,
        call: TorchCall,
        tensors: Sequence[Tensor | None],
        parameters: Sequence[Tensor | Real],
        options: Sequence[Any],
        group: "ProcessGroup | None",
    ) -> Tensor:
        places = [call.parameter(name, parameters[i]) for i, name in enumerate(self.parameters)]
        gathered: dict[str, Tensor] = {}
        if group is not None:
            given = {self.tensors[i]: x for i, x in enumerate(tensors) if x is not None}
            sent = {name: given[name] for name in self.objective.gathered if name in given}
            first = self.tensors[0]
            joined = _distributed.gather(call, group, sent, {} if first in sent else {first: given[first]})
            gathered = dict(zip(sent, joined, strict=True))
        return self.op(
            *tensors,
            *[tensor for tensor, _ in places],
            *[gathered.get(name) for name in self.objective.gathered],
            *[number for _, number in places],
            *options,
            None if group is None else group.group_name,
        )[0]

    def _problem(self, arguments: Sequence[Any]) -> pairs.Problem:
        given = dict(zip(self.names, all_to_cupy(arguments), strict=True))
        keywords = {name: given[name] for name in (*self.tensors, *self.options)}
        for name in self.parameters:
            keywords[name] = given[f"host_{name}"] if given[name] is None else given[name]
        problem: pairs.Problem = getattr(pairs.problems, self.name)(Call(self.name), **keywords)
        if given["group"] is None:
            return problem
        gathered = {name: given[f"gathered_{name}"] for name in problem.to_gather()}
        return problem.among(gathered, _distributed.process_group(given["group"]).rank())

    def _forward(self, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(map(to_torch, pairs.forward(self._problem(arguments))))

    def _empty(self, *arguments: Any) -> tuple[Tensor, ...]:
        first, tensors = arguments[0], arguments[: len(self.tensors)]
        dtype = loss_type(first, *(x for x in tensors if x is not None and x.is_floating_point()))
        state = self.objective.state_shape(first.shape[0] if first.ndim else 0)
        each_term = dict(zip(self.names, arguments, strict=True)).get("reduction") == "none"
        return first.new_empty(state[:1] if each_term else (), dtype=dtype), first.new_empty(
            state, dtype=dtype
        )

    def _backward(
        self, arguments: Sequence[Any], grad: Tensor, saved: list[Tensor], wrt: list[int]
    ) -> list[Tensor]:
        problem, names = self._problem(arguments), tuple(self.names[position] for position in wrt)
        gradients = list(map(to_torch, pairs.backward(problem, to_cupy(saved[0]), to_cupy(grad), names)))
        for i, position in enumerate(wrt):
            if names[i] in problem.options.unrounded:
                group = _distributed.process_group(arguments[-1])
                gradients[i] = _distributed.own_share(gradients[i], arguments[position], group)
        return gradients


_REDUCED = "bool normalize, str reduction"
_TOWERS = "Tensor image, Tensor text"

_nt_xent = _Loss("nt_xent_loss", "Tensor z1, Tensor z2", ("temperature",), _REDUCED)
_info_nce = _Loss(
    "info_nce_loss",
    "Tensor query, Tensor key, Tensor? negatives, Tensor? key_ids, Tensor? negative_ids",
    ("temperature",),
    f"bool in_batch_negatives, SymInt key_offset, {_REDUCED}",
)
_clip = _Loss("clip_loss", _TOWERS, ("logit_scale",), "bool normalize")
_siglip = _Loss("siglip_loss", _TOWERS, ("logit_scale", "logit_bias"), "bool normalize")
_supcon = _Loss("supcon_loss", "Tensor z, Tensor labels", ("temperature",), _REDUCED)


def nt_xent_loss(
    z1: Tensor,
    z2: Tensor,
    *,
    temperature: Tensor | Real = 0.5,
    normalize: bool = True,
    reduction: Reduction = "mean",
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """SimCLR's loss. Each of the 2N rows, z1's first, must pick its partner out of all the others."""
    call = TorchCall("nt_xent_loss")
    options = call.flag("normalize", normalize), call.text("reduction", reduction)
    return _nt_xent(call, (call.tensor("z1", z1), call.tensor("z2", z2)), (temperature,), options, group)


def info_nce_loss(
    query: Tensor,
    key: Tensor,
    *,
    temperature: Tensor | Real = 0.07,
    negatives: Tensor | None = None,
    in_batch_negatives: bool = True,
    key_offset: int = 0,
    key_ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    normalize: bool = True,
    reduction: Reduction = "mean",
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """The cross-entropy of query i for key[i + key_offset], among all keys and the rows of `negatives`.

    Without `in_batch_negatives` the other keys take no part, as in MoCo. Other keys and negatives whose
    integer id is the positive's are left out. With `group`, `key` and `key_ids` are gathered in rank order,
    `key_offset` counts within this rank's keys, and `negatives` stay this rank's own.
    """
    call = TorchCall("info_nce_loss")
    tensors = (
        call.tensor("query", query),
        call.tensor("key", key),
        call.optional("negatives", negatives),
        call.optional("key_ids", key_ids),
        call.optional("negative_ids", negative_ids),
    )
    options = (
        call.flag("in_batch_negatives", in_batch_negatives),
        call.int64("key_offset", key_offset),
        call.flag("normalize", normalize),
        call.text("reduction", reduction),
    )
    return _info_nce(call, tensors, (temperature,), options, group)


def clip_loss(
    image: Tensor,
    text: Tensor,
    logit_scale: Tensor | Real,
    *,
    normalize: bool = True,
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """The mean of the row-wise and the column-wise cross-entropy of logit_scale · s.

    `logit_scale` is the multiplier itself, not its logarithm.
    """
    call = TorchCall("clip_loss")
    towers = call.tensor("image", image), call.tensor("text", text)
    return _clip(call, towers, (logit_scale,), (call.flag("normalize", normalize),), group)


def siglip_loss(
    image: Tensor,
    text: Tensor,
    logit_scale: Tensor | Real,
    logit_bias: Tensor | Real,
    *,
    normalize: bool = True,
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """Σ softplus(−y (logit_scale · s + logit_bias)) / N over all pairs; y is 1 on the diagonal, else −1."""
    call = TorchCall("siglip_loss")
    towers = call.tensor("image", image), call.tensor("text", text)
    return _siglip(call, towers, (logit_scale, logit_bias), (call.flag("normalize", normalize),), group)


def supcon_loss(
    z: Tensor,
    labels: Tensor,
    *,
    temperature: Tensor | Real = 0.1,
    normalize: bool = True,
    reduction: Reduction = "mean",
) -> Tensor:
    """Supervised contrast: a row's positives are the other rows with its integer label.

    A row without positives has the term 0, and the mean does not count it.
    """
    call = TorchCall("supcon_loss")
    options = call.flag("normalize", normalize), call.text("reduction", reduction)
    return _supcon(call, (call.tensor("z", z), call.tensor("labels", labels)), (temperature,), options, None)
