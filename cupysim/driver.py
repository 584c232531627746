"""CuPy's CUDA driver calls: modules and their kernels. Launching is in machine/driver.c."""

import ctypes
import itertools
import re
from pathlib import Path

import numpy as np
from cupy_backends.cuda.api import driver

from . import memory, native, ptx, tracing
from .card import Card
from .errors import KernelFault, PtxError
from .lower import lower


class LoadedModule:
    """A module on one device. Kernels are translated, and variables allocated, when first asked for."""

    def __init__(self, source: str, device: int) -> None:
        self._module, self._device = ptx.parse_module(source), device
        self._kernels: dict[str, native.Kernel] = {}
        self._variables: dict[str, np.ndarray] = {}

    def kernel(self, name: str) -> native.Kernel:
        if name not in self._kernels:
            kernel = lower(self._module, name, self.address_of)
            kernel.name_index, kernel.device = tracing.name_index(name), self._device
            self._kernels.setdefault(name, kernel)  # another thread may already have handed one out
        return self._kernels[name]

    def address_of(self, name: str) -> int:
        if name not in self._variables:
            if not (variable := self._module.variables.get(name)):
                raise PtxError(f"the module has no variable named {name}")
            padded = np.zeros(variable.size + 2 * variable.alignment, np.uint8)
            storage = padded[-padded.ctypes.data % variable.alignment :][: variable.size]
            memory.adopt(storage, storage.ctypes.data, variable.size, self._device)
            self._variables.setdefault(name, storage)
            self._initialize(storage, variable)
        return int(self._variables[name].ctypes.data)

    def _initialize(self, storage: np.ndarray, variable: ptx.Variable) -> None:
        items = ptx.split_list(re.sub(r"generic\(|[{})]", "", variable.initializer or ""))
        elements = storage.view(f"u{ptx.TYPE_BITS[variable.type] // 8}")
        if len(items) > len(elements):
            raise PtxError(f"{variable.name} has too many initial values")
        values = [
            self.address_of(item) if item in self._module.variables else ptx.parse_number(item, variable.type)
            for item in items
        ]
        elements[: len(values)] = np.array(values, np.uint64)


class Driver:
    """Each public method stands in for CuPy's wrapper of the same name."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._handles = itertools.count(1)
        self._modules: dict[int, LoadedModule] = {}

    def ctxGetDevice(self) -> int:
        return int(native.machine.cuda_getDevice())

    def ctxGetCurrent(self) -> int:
        return self.ctxGetDevice() + 1

    def moduleLoad(self, path: str) -> int:
        return self.moduleLoadData(Path(path).read_bytes())

    def moduleLoadData(self, image: bytes) -> int:
        if image.startswith((b"\x7fELF", b"\x50\xed\x55\xba")):
            raise PtxError("cupysim runs PTX, and this module is machine code (a cubin or a fatbin)")
        handle = next(self._handles)
        self._modules[handle] = LoadedModule(
            image.rstrip(b"\0").decode(errors="replace"), self.ctxGetDevice()
        )
        return handle

    def moduleUnload(self, module: int) -> None:
        del self._modules[module]

    def moduleGetFunction(self, module: int, name: str) -> int:
        return ctypes.addressof(self._modules[module].kernel(name))

    def moduleGetGlobal(self, module: int, name: str) -> int:
        return self._modules[module].address_of(name)

    def funcGetAttribute(self, attribute: int, function: int) -> int:
        kernel = native.Kernel.from_address(function)
        known = {
            driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: kernel.max_threads,
            driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: kernel.static_shared_bytes,
            driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: kernel.dynamic_shared_limit,
        }
        if attribute not in known:
            raise _unknown_attribute(attribute)
        return int(known[attribute])

    def funcSetAttribute(self, function: int, attribute: int, value: int) -> None:
        kernel = native.Kernel.from_address(function)
        if attribute == driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
            if not 0 <= value <= self._card.shared_bytes_opt_in - kernel.static_shared_bytes:
                raise KernelFault(
                    f"a card would refuse {value} dynamic and {kernel.static_shared_bytes} static bytes "
                    f"of shared memory: capability {self._card.capability} allows "
                    f"{self._card.shared_bytes_opt_in} in all\n  kernel {kernel.name.decode()}"
                )
            kernel.dynamic_shared_limit = value
        elif attribute != driver.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:  # only a hint
            raise _unknown_attribute(attribute)


def _unknown_attribute(attribute: int) -> NotImplementedError:
    names = (
        name
        for name, code in vars(driver).items()
        if name.startswith("CU_FUNC_ATTRIBUTE") and code == attribute
    )
    return NotImplementedError(f"cupysim lacks the function attribute {next(names, attribute)}")
