"""The checks ahead of torch's dispatcher, which would convert a wrong argument or garble the error.

torch.compile traces them. All that depends on shapes and values is left to the functions on CuPy arrays.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._core.call import Call, _type_name


class TorchCall(Call):
    __slots__ = ()

    def tensor(self, argument: str, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(self.message(argument, "be a torch.Tensor", _type_name(value)))
        if unpack_dual(value).tangent is not None:  # a custom op would drop it without a word
            needed = "have no tangent, since there is no forward-mode derivative"
            raise NotImplementedError(self.message(argument, needed, "a dual tensor"))
        return value

    def optional(self, argument: str, value: Any) -> Tensor | None:
        return None if value is None else self.tensor(argument, value)

    def constant(self, argument: str, value: Any) -> Tensor:
        """An argument of a function that has no gradient."""
        if self.tensor(argument, value).requires_grad and torch.is_grad_enabled():
            needed = "not require grad, since there is no gradient (detach it, or use torch.no_grad)"
            raise TypeError(self.message(argument, needed, "a tensor that does"))
        return value

    def parameter(self, argument: str, value: Any) -> tuple[Tensor | None, float]:
        """A tensor or a host number, in the two places that an op has for it."""
        if isinstance(value, Tensor):
            return self.tensor(argument, value), 0.0
        return None, self.real(argument, value)

    def int64(self, argument: str, value: Any) -> int:
        return self.integer(argument, value, -(2**63), 2**63 - 1)

    def text(self, argument: str, value: Any) -> str:
        if not isinstance(value, str):
            raise ValueError(self.message(argument, "be a string", _type_name(value)))
        return value
