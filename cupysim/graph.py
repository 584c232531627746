"""A captured graph: device work that is kept, to be done at each launch."""

import ctypes
import weakref
from collections.abc import Callable
from typing import TypeAlias

from .errors import KernelFault
from .native import Kernel, machine

Work: TypeAlias = Callable[[int], object]  # it takes the stream to run on

_loaded: weakref.WeakValueDictionary[int, Kernel] = weakref.WeakValueDictionary()


class Graph:
    """Its nodes run in the order of their capture, which is one that their dependencies allow."""

    def __init__(self) -> None:
        self._nodes: list[tuple[int, Work]] = []  # each with its device

    def __len__(self) -> int:
        return len(self._nodes)

    def add(self, work: Work) -> int:
        """The new node's number."""
        self._nodes.append((machine.cuda_getDevice(), work))
        return len(self._nodes) - 1

    def launch(self, stream: int) -> None:
        current = machine.cuda_getDevice()
        try:
            for device, work in self._nodes:
                machine.set_device(device)
                work(stream)
        finally:
            machine.set_device(current)


def handle_of(kernel: Kernel) -> int:
    """Its address, from which a graph can tell whether its module is still loaded."""
    _loaded[ctypes.addressof(kernel)] = kernel
    return ctypes.addressof(kernel)


def kernel_work(address: int, configuration: tuple[int, ...], arguments: int) -> Work:
    """A launch with copies of its arguments. `configuration` is the grid, the block and the shared bytes."""
    kernel = weakref.ref(_loaded[address])
    name, count = _loaded[address].name.decode(), _loaded[address].parameter_count
    # Read as the c_char_p that it is declared as, the table would end at its first zero.
    table = ctypes.c_void_p.from_address(address + Kernel.parameters.offset).value or 0
    sizes = (ctypes.c_uint32 * (2 * count)).from_address(table)[1::2]
    sources = (ctypes.c_size_t * count).from_address(arguments)
    copies = [ctypes.string_at(source, size) for source, size in zip(sources, sizes, strict=True)]
    pointers = (ctypes.c_char_p * count)(*copies)

    def launch(stream: int) -> None:
        if kernel() is None:
            raise KernelFault(f"a graph launches a kernel whose module was unloaded\n  kernel {name}")
        machine.cuda_launchKernel(address, *configuration, stream, pointers)

    return launch
