"""The contrastive losses. A rank's rows meet those of all ranks, which come in slices or all at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._engines.pairs import fits_one_slice
from ..._op.declaration import Task
from ..._op.over_ranks import SlicedLoss
from ..._op.pairwise import PairsLoss
from ..._runtime.dtypes import product_type, promote
from .._binder import passes
from .._binder.group import Group
from .._binder.over_ranks import GroupCall, LossOverRanks, rows_at_run_time, run_pass
from .._binder.ranks import Gathering, counted_names, owners_of, sent_names, with_ranks
from .._interop.bridge import CUPY_TYPES, TORCH_TYPES
from .._interop.call import TorchCall
from .._interop.distributed import joined
from .._interop.roll_call import compare, float_bits, type_code


class Contrastive(LossOverRanks):
    """A graph cannot know whether the rows will come in slices, so both cases save the same list of tensors.

    That is a header, the state, a kept slice, and then either the gradients or the gathered arrays. Those
    that a case does not need have no rows. The header has the ranks' sizes, and last whether the rows came
    in slices.
    """

    op: PairsLoss

    def __init__(self, op: PairsLoss) -> None:
        super().__init__(op)
        self._sliced = SlicedLoss(op)
        # CLIP's columns have terms, so in slices it sends one tower, and makes one set of logits.
        self._shares_logits = op.objective.sides_with_terms == 2 and not op.objective.within

    def takes_unknown_gradients(self) -> bool:
        return False

    def replaced(self, call: GroupCall) -> list[str]:
        return [name for name, x in call.named.items() if isinstance(x, Tensor)] if call.wrt else []

    def forward(self, call: GroupCall) -> list[Tensor]:
        named = call.named
        sent = self._sent(call)
        counted = {name: named[name] for name in counted_names(self.op, sent)}
        rows, alike = compare(TorchCall(self.op.name), call.group, counted, self._conditions_for_slices(call))
        of_all = sum(
            sum(each) for name, each in zip(sent, rows, strict=False) if name in self.op.differentiable
        )
        large = self._shares_logits or not fits_one_slice(of_all, call.first.shape[1])
        in_slices = alike and large
        header = torch.tensor([*rows, [in_slices] * call.group.size()], device="cpu")
        gathered = (
            {}
            if in_slices
            else {name: joined(named[name], each, call.group) for name, each in zip(sent, rows, strict=False)}
        )
        at_once = self._has_gradients_at_once(call)

        if in_slices:
            task = Task(save=bool(call.wrt), ranks=self._group(call, header))
            value, *state = run_pass(self._sliced, task, named, None, None)
            last: list[Tensor] = []
        else:
            task = Task(wrt=call.wrt, unscaled=True) if at_once else Task(save=bool(call.wrt))
            value, *results = self._run_gathered(call, task, header, gathered, None, None)
            state, last = ([], results) if at_once else (results, list(gathered.values()))
        if not call.wrt:
            return [value]
        copies = [
            x.clone(memory_format=torch.contiguous_format) if state or not x.ndim else _no_rows(x)
            for x in map(named.get, self.replaced(call))
            if x is not None
        ]
        unused = [_no_rows(x) for x in self._saved_like(call, value)]
        return [value, *copies, header, *state, *unused[len(state) : 2], *(last or unused[2:])]

    def fake_forward(self, call: GroupCall) -> list[Tensor]:
        value = self.empty(call, self.op.result(self.specs(call.named)))
        if not call.wrt:
            return [value]
        rows = len(counted_names(self.op, self._sent(call))) + 1
        header = value.new_empty((rows, call.group.size()), dtype=torch.int64, device="cpu")
        copies, saved = (
            [rows_at_run_time(x) if x.ndim else torch.empty_like(x) for x in tensors]
            for tensors in ([call.named[name] for name in self.replaced(call)], self._saved_like(call, value))
        )
        return [value, *copies, header, *saved]

    def backward(self, call: GroupCall, grad: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        header, state, kept, *last = saved
        task = Task(False, call.wrt, resumed=True)
        if header[-1, 0]:
            gradients = run_pass(
                self._sliced,
                task._replace(ranks=self._group(call, header)),
                call.named,
                grad,
                None,
                state,
                kept,
            )
            return [x.to(call.named[name].dtype) for name, x in zip(call.wrt, gradients, strict=True)]
        sent = self._sent(call)
        if self._has_gradients_at_once(call):
            gradients = [x * grad for x in last]
        else:
            gradients = self._run_gathered(
                call, task, header, dict(zip(sent, last, strict=True)), grad, None, state
            )
        values = [
            *call.named.values(),
            *(call.named[name] if name in sent else None for name in self.op.gathered or ()),
        ]
        owners = owners_of(self.op, values, Gathering(call.group.group_name, header[:-1]), call.wrt)
        return [owner.receive(x) for owner, x in zip(owners.values(), gradients, strict=True)]

    def _sent(self, call: GroupCall) -> list[str]:
        return sent_names(self.op, call.named, call.local)

    def _has_gradients_at_once(self, call: GroupCall) -> bool:
        """Whether a forward pass on gathered rows makes the gradients too."""
        return bool(call.wrt) and passes.grads_in_forward(self.op, list(call.named.values()))

    def _saved_like(self, call: GroupCall, value: Tensor) -> list[Tensor]:
        """Tensors with the types of what follows the header, and its sizes but for the rows."""
        named = call.named
        state = value.new_empty((0, self.op.objective.epilogue.term_size))
        if self._has_gradients_at_once(call):
            last = [
                value.new_empty((0, *x.shape[1:]) if x.ndim else ())
                for x in (named[name] for name in call.wrt)
            ]
        else:
            last = [named[name] for name in self._sent(call)]
        return [state, value.new_empty(0, dtype=torch.uint8), *last]

    def _conditions_for_slices(self, call: GroupCall) -> list[int]:
        """Ranks that differ in any of these gather all rows instead. So they do with a guide."""
        named = call.named
        if named.get("guide_query") is not None or call.group.size() == 1:
            return []
        embeddings = [named[name] for name in self.op.differentiable if self.op.rules[name].kind == "array"]
        common = promote(CUPY_TYPES[x.dtype] for x in embeddings if x is not None)
        conditions = [
            type_code(TORCH_TYPES[each]) for each in (common, product_type(common, named["precision"]))
        ]
        conditions += [named["normalize"], named.get("in_batch_negatives", True)]
        conditions.append(sum(1 << self.op.differentiable.index(name) for name in call.wrt))
        if self._shares_logits:  # a scale on the device makes the host wait for it
            scale = named["logit_scale"]
            conditions += [isinstance(scale, Tensor), float_bits(float(scale))]
        return conditions

    def _group(self, call: GroupCall, header: Tensor) -> Group:
        names = counted_names(self.op, self._sent(call))
        return Group.with_rows(call.group, dict(zip(names, header.tolist(), strict=False)))

    def _run_gathered(
        self, call: GroupCall, task: Task, header: Tensor, gathered: dict[str, Tensor], *others: Any
    ) -> list[Tensor]:
        arrays = [gathered.get(name) for name in self.op.gathered or ()]
        task = with_ranks(
            task, self.op, [*call.named.values(), *arrays], Gathering(call.group.group_name, header[:-1])
        )
        return run_pass(self.op, task, call.named, *arrays, *others)


def _no_rows(x: Tensor) -> Tensor:
    return x.new_empty((0, *x.shape[1:])) if x.ndim else x.new_zeros(())
