"""Device memory as the host sees it. A device address is also a host address."""

import weakref
from collections.abc import Callable

from .errors import KernelFault
from .native import machine

on_unknown_address: list[Callable[[int], None]] = []  # for those who put off adopting memory


def adopt(owner: object, address: int, size: int, device: int) -> Callable[[], object]:
    """Makes exactly `size` bytes of host memory an allocation of `device`, all of it counted as written.

    That lasts until `owner` is collected or the returned function is called, whichever is first. A range
    within memory that the device already has is allowed, and keeps that memory alive.
    """
    if not size:
        return lambda: None
    if not machine.adopt(address, size, device):
        raise ValueError(
            f"{size} bytes at {address:#x} overlap the edge of an allocation, or another device's"
        )
    return weakref.finalize(owner, machine.release, address)


def expose(address: int, size: int) -> None:
    """Prepares device memory for direct use by the host, whose reads and writes the simulator cannot see.

    Bytes that nothing has written become poison, and count as written from now on.
    """
    if size:
        check(address, size, "exposing")
        machine.copy_bytes(address, address, size)
        machine.mark_rows_written(address, size, 1, 0)


def check(address: int, size: int, action: str) -> None:
    """Faults unless the range lies within one allocation."""
    if machine.device_of(address) < 0:
        for adopt_late in on_unknown_address:
            adopt_late(address)
    if problem := machine.check_range(address, size):
        raise KernelFault(f"{action} {size} bytes at {address:#x}: {problem.decode()}")
