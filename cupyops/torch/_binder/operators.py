"""A declared op as the operators `torch.ops.cupyops.<name>`, `<name>_backward` and perhaps `<name>_ahead`.

The last is the forward pass that makes the gradients too. All are adapters from a schema to `passes.py` and
`autograd.py`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._op.declaration import Arguments, Op, Spec, Task
from .._interop.bridge import TORCH_TYPES
from .._interop.call import TorchCall
from .._interop.cuda import on_stream
from .._interop.internals import forbid_recomputing, is_exporting, size_known_at_run_time
from .._interop.library import no_second_derivative, register
from . import autograd, passes
from .ranks import owners_of, return_to_owners, with_ranks
from .schema import Inputs, Schema


def _fixed_or_unknown(size: int) -> int:
    return size if isinstance(size, int) else size_known_at_run_time()


class Operators:
    def __init__(
        self, op: Op, schema: Schema, name: str, capturable: bool, communicates: bool = False
    ) -> None:
        self._op = op
        self._schema = schema
        define = partial(register, capturable=capturable, communicates=communicates, function=op.name)
        self._forward = define(name, schema.forward, self._run_forward, self._fake_forward)
        if op.differentiable:
            self._backward = define(
                f"{name}_backward", schema.backward, self._run_backward, self._fake_backward
            )
            self._forward.register_autograd(self._differentiate, setup_context=self._save_state)
            self._backward.register_autograd(self._refuse)
        if op.grads_in_forward:
            self._with_gradients = define(
                f"{name}_ahead", schema.with_gradients, self._run_with_gradients, self._fake_with_gradients
            )
            self._with_gradients.register_autograd(self._scale, setup_context=self._save_gradients)
            if op.overwritable:  # it takes no snapshot of them
                forbid_recomputing(self._with_gradients, self._reads_overwritable)

    def _reads_overwritable(self, arguments: Sequence[Any]) -> bool:
        named = dict(zip(self._schema.names_with_wrt, arguments, strict=False))
        return any(named.get(name) is not None for name in self._op.overwritable)

    def forward(self, inputs: Inputs) -> Tensor:
        results = self._forward(*self._schema.pack(inputs))
        value: Tensor = results[0] if self._op.saved_arrays else results
        return value

    def value_and_state(self, inputs: Inputs) -> list[Tensor]:
        return list(self._forward(*self._schema.pack(inputs)))

    def backward(
        self, inputs: Inputs, grad_output: Tensor, state: Sequence[Tensor], wrt: Sequence[str]
    ) -> list[Tensor]:
        gradients: list[Tensor] = self._backward(
            *self._schema.pack_with(inputs, wrt, grad_output, list(state))
        )
        return gradients

    def forward_with_gradients(self, inputs: Inputs, wrt: Sequence[str]) -> Tensor:
        value: Tensor = self._with_gradients(*self._schema.pack_with(inputs, wrt))[0]
        return value

    def _run_forward(self, *arguments: Any) -> Any:
        inputs = self._schema.unpack(arguments)
        return self._returned(self._run(Task(save=inputs.save), inputs, None, None))

    def _run_backward(self, *arguments: Any) -> list[Tensor]:
        # Under vmap, or in a graph exported without gradients, the forward pass did not know to save.
        inputs, wrt, (grad_output, state) = self._schema.unpack_with(arguments, 2)
        task = Task(False, wrt, resumed=inputs.save)
        gradients = self._run(task, inputs, grad_output, None, *(state if inputs.save else ()))
        return return_to_owners(self._op, inputs.values, inputs.gathering, wrt, gradients)

    def _run_with_gradients(self, *arguments: Any) -> list[Tensor]:
        inputs, wrt, _ = self._schema.unpack_with(arguments, 0)
        return self._run(Task(wrt=wrt, unscaled=True), inputs, None, None)

    def _run(self, task: Task, inputs: Inputs, *others: Any) -> list[Tensor]:
        values = (*inputs.values, *others)
        task = with_ranks(task, self._op, values, inputs.gathering)
        first = TorchCall(self._op.name).array(self._schema.names[0], values[0])
        results: list[Tensor] = on_stream(first.get_device(), passes.run, self._op, task, values, True)
        return results

    def _returned(self, results: list[Tensor]) -> Any:
        """The forward operator's results, with empty tensors for a state that was not saved."""
        unsaved = [results[0].new_empty(0) for _ in range(1 + self._op.saved_arrays - len(results))]
        return (*results, *unsaved) if self._op.saved_arrays else results[0]

    def _fake_forward(self, *arguments: Any) -> Any:
        inputs = self._schema.unpack(arguments)
        args = self._specs(inputs)
        state = self._op.state(args) if inputs.save else []
        if inputs.gathering and self._op.own_gradients:  # then the rows of all ranks shape the state
            state = [x._replace(shape=tuple(size_known_at_run_time() for _ in x.shape)) for x in state]
        elif self._op.own_gradients and is_exporting():  # torch would ask which form a free size gives it
            state = [x._replace(shape=tuple(map(_fixed_or_unknown, x.shape))) for x in state]
        return self._returned([self._empty(inputs, spec) for spec in (self._op.result(args), *state)])

    def _fake_backward(self, *arguments: Any) -> list[Tensor]:
        inputs, wrt, _ = self._schema.unpack_with(arguments, 2)
        args = self._specs(inputs)
        return [self._empty(inputs, self._op.gradient(args, name)) for name in wrt]

    def _fake_with_gradients(self, *arguments: Any) -> list[Tensor]:
        inputs, wrt, _ = self._schema.unpack_with(arguments, 0)
        args = self._specs(inputs, self._op.gathered_names)
        result = self._op.result(args)
        specs = [result, *(self._op.gradient(args, name)._replace(dtype=result.dtype) for name in wrt)]
        return [self._empty(inputs, spec) for spec in specs]

    def _specs(self, inputs: Inputs, gathered: Sequence[str] = ()) -> Arguments:
        """The arguments as Specs, by default without the gathered ones: a rank gets its own gradients."""
        call = TorchCall(self._op.name)
        named = dict(zip((*self._op.rules, *gathered), inputs.values, strict=False))
        specs = {
            n: Spec(tuple(x.shape), call.cupy_type(n, x)) for n, x in named.items() if isinstance(x, Tensor)
        }
        return Arguments(**named | specs)

    def _empty(self, inputs: Inputs, spec: Spec) -> Tensor:
        dtype = TORCH_TYPES[spec.dtype]
        if spec.like:
            return torch.empty_like(inputs.values[self._schema.value_names.index(spec.like)], dtype=dtype)
        first: Tensor = inputs.values[0]
        return first.new_empty(spec.shape, dtype=dtype)

    def _save_state(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        state = output[1:] if self._op.saved_arrays else ()
        values, gathering, save = self._schema.unpack(inputs)
        autograd.save_state(ctx, self._op, list(values), gathering, state if save else None, self.backward)
        ctx.mark_non_differentiable(*state)
        ctx.set_materialize_grads(False)  # or autograd would fill a tensor of zeros for each saved result

    def _differentiate(self, ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return autograd.backward(ctx, self._schema.names, grad_outputs)

    def _save_gradients(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        (values, gathering, _), wrt, _ = self._schema.unpack_with(inputs, 0)
        autograd.save_gradients(ctx, self._op, owners_of(self._op, values, gathering, wrt), output[1:])

    def _scale(self, ctx: Any, grad_outputs: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        return autograd.backward(ctx, self._schema.names_with_wrt, grad_outputs)

    def _refuse(self, ctx: Any, grad_outputs: object) -> NoReturn:
        raise no_second_derivative(self._op.name)
