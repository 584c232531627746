"""The schemas of an op's operators, from its declaration. Exported graphs hold them, so they only grow.

The forward operator takes the arrays; the scalars as tensors; the arrays gathered from all ranks; the scalars
as host floats; the options; then `save`, `group` and `rank_rows` if it has them. An unused one is None.
The backward operator takes all that, then `grad`, the `saved` state and the positions `wrt`. The operator
that makes the gradients in the forward pass takes the forward operator's arguments and `wrt`. In each, the
arguments that were `added` after the operator's release come last, with their defaults. A float `x` that may
be an array has a second argument for that, `x_array`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._op.declaration import Op
from .ranks import Gathering

_OPTION_TYPES = {"float": "float", "bool": "bool", "int": "int", "count": "SymInt", "str": "str"}


class Inputs(NamedTuple):
    """A call's arguments, as the passes take them."""

    values: Sequence[Any]
    gathering: Gathering | None
    save: bool


class Schema:
    def __init__(self, op: Op, added: Sequence[str], *, with_gathered: bool = True) -> None:
        """Without `with_gathered` it has only the op's own arguments."""
        gathered = op.gathered_names if with_gathered else []

        def of_kind(*kinds: str) -> list[str]:
            return [name for name, rule in op.rules.items() if rule.kind in kinds]

        def type_of(name: str) -> str:
            rule = op.rules[name]
            return _OPTION_TYPES.get(rule.kind, "Tensor") + "?" * rule.optional

        self._scalars = of_kind("scalar")
        self._floats_or_arrays = [name for name, rule in op.rules.items() if rule.or_array]
        self.value_names = [*op.rules, *gathered]
        types = {name: type_of(name) for name in of_kind("array")}
        types |= dict.fromkeys([*self._scalars, *gathered], "Tensor?")
        types |= {f"host_{name}": "float" for name in self._scalars}
        types |= {name: type_of(name) for name in of_kind(*_OPTION_TYPES)}
        types |= {f"{name}_array": "Tensor?" for name in self._floats_or_arrays}
        if with_gathered:
            types |= {} if op.saves_always else {"save": "bool"}
            types |= {} if op.gathered is None else {"group": "str?"}
        if gathered:
            types["rank_rows"] = "Tensor?"
            added = added if "rank_rows" in added else [*added, "rank_rows"]
        defaults = {name: {**op.defaults, "save": True}.get(name) for name in added}
        released = [name for name in types if name not in added]
        self._released = len(released)
        self._defaults = list(defaults.values())
        self.names = [*released, *added]
        self.names_with_wrt = [*released, "wrt", *added]

        first = [f"{types[name]} {name}" for name in released]
        last = [f"{types[name]} {name}={default!r}".replace("'", '"') for name, default in defaults.items()]
        self.arguments = ", ".join(first + last)
        self.with_gradients = f"({', '.join([*first, 'int[] wrt', *last])}) -> Tensor[]"
        self.forward = f"({self.arguments}) -> ({', '.join(['Tensor'] * (1 + op.saved_arrays))})"
        self.backward = (
            f"({', '.join([*first, 'Tensor grad, Tensor[] saved, int[] wrt', *last])}) -> Tensor[]"
        )

    def pack(self, inputs: Inputs) -> list[Any]:
        """The forward operator's arguments."""
        named = dict(zip(self.value_names, inputs.values, strict=True), save=inputs.save)
        named["group"], named["rank_rows"] = inputs.gathering or (None, None)
        for name in self._scalars:
            x = named[name]
            named[name], named[f"host_{name}"] = (x, 0.0) if isinstance(x, Tensor) else (None, x)
        for name in self._floats_or_arrays:
            x = named[name]
            named[name], named[f"{name}_array"] = (None, x) if isinstance(x, Tensor) else (x, None)
        return [named[name] for name in self.names]

    def unpack(self, arguments: Sequence[Any]) -> Inputs:
        """The inverse of `pack`. torch leaves out the last arguments where they have their defaults."""
        missing = self._defaults[len(arguments) - self._released :]
        named = dict(zip(self.names, (*arguments, *missing), strict=True))
        for name in self._scalars:
            if named[name] is None:
                named[name] = named[f"host_{name}"]
        for name in self._floats_or_arrays:
            if named[name] is None:
                named[name] = named[f"{name}_array"]
        values = [named[name] for name in self.value_names]
        group = named.get("group")
        gathering = None if group is None else Gathering(group, named.get("rank_rows"))
        return Inputs(values, gathering, bool(named.get("save", True)))

    def pack_with(self, inputs: Inputs, wrt: Sequence[str], *others: Any) -> list[Any]:
        """The arguments of an operator that also takes `others` and then `wrt`."""
        arguments = self.pack(inputs)
        end = self._released
        return [*arguments[:end], *others, [self.names.index(name) for name in wrt], *arguments[end:]]

    def unpack_with(
        self, arguments: Sequence[Any], others: int
    ) -> tuple[Inputs, tuple[str, ...], Sequence[Any]]:
        start = self._released
        end = self._released + others
        inputs = self.unpack([*arguments[:start], *arguments[end + 1 :]])
        return inputs, tuple(self.names[position] for position in arguments[end]), arguments[start:end]
