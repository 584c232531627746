"""CuPy's CUDA driver calls: modules and their kernels. Launching is in machine/driver.c."""

import itertools
import re
from pathlib import Path

from cupy_backends.cuda.api import driver

from . import graph, native
from .card import Card
from .errors import KernelFault
from .loader import LoadedModule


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
        target = re.search(rb"^\.target sm_(\d+)a", image, re.MULTILINE)
        if target and int(target[1]) != self._card.model.architecture:
            raise KernelFault(
                f"a card would refuse code for sm_{int(target[1])}a on capability {self._card.capability}"
            )
        handle = next(self._handles)
        self._modules[handle] = LoadedModule(image, self.ctxGetDevice())
        return handle

    def moduleUnload(self, module: int) -> None:
        del self._modules[module]

    def moduleGetFunction(self, module: int, name: str) -> int:
        return graph.handle_of(self._modules[module].kernel(name))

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
