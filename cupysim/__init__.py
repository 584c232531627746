"""Runs unmodified CuPy without a GPU: real NVRTC compiles each kernel, and its PTX runs on the CPU.

It checks values, memory safety and traffic, and says nothing about time on a GPU.
Importing this package imports no CuPy and compiles nothing, so the imports below are all deferred.
"""

import os
import sys
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from .card import Card
from .errors import KernelFault, PtxError
from .imports import when_imported

if TYPE_CHECKING:
    from .tracing import Trace

__all__ = [
    "KernelFault",
    "PtxError",
    "block_order",
    "gpu_available",
    "install",
    "installed",
    "perturb_approx",
    "trace",
]

_card: Card | None = None


def install(
    devices: int = 1, capability: tuple[int, int] = (9, 0), multiprocessors: int | None = None
) -> None:
    """Replaces CUDA under CuPy for the rest of the process. Call it before `import cupy`.

    Each device reports a real card of that capability, by default with that card's `multiprocessors`.
    """
    global _card
    card = Card(devices, capability, multiprocessors)
    if card == _card:
        return
    if _card:
        raise RuntimeError(f"cupysim is already installed, as {_card}")
    if "cupy" in sys.modules:
        raise RuntimeError("cupysim.install() must come before the first `import cupy`")
    # Load PTX rather than machine code, and keep off the precompiled CUB kernels.
    os.environ.update(CUPY_COMPILE_WITH_PTX="1", CUPY_ACCELERATORS="")
    # NumPy serves the GEMMs. Between them its threads would spin, on the cores that the kernels need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    from cupy_backends.cuda.api import driver, runtime

    from . import native, seam
    from .driver import Driver
    from .runtime import Runtime
    from .tensor_map import serve_tensor_maps

    native.machine.set_error_types(KernelFault, runtime.check_status)
    seam.redirect(runtime, Runtime(card))
    seam.redirect(driver, Driver(card))

    import cupy.cuda.thrust
    from cupy_backends.cuda.libs import cublas, nvrtc

    from .cublas import Cublas

    seam.replace_attributes(cublas, Cublas())
    seam.replace_attributes(cupy.cuda.thrust, None)  # sorting is precompiled machine code
    # Only the PTX is wanted, also where a kernel names its own target.
    compile_program = nvrtc.compileProgram
    nvrtc.compileProgram = lambda program, options: compile_program(
        program, [each.replace("-arch=sm_", "-arch=compute_") for each in options]
    )
    cupy.cuda.set_allocator(None)  # the pool would round sizes up and reuse blocks, hiding overruns
    _card = card
    when_imported("torch", _bridge_torch)
    when_imported("cuda.bindings.driver", lambda: serve_tensor_maps(card))


def _bridge_torch() -> None:
    from . import torch_bridge

    torch_bridge.switch_on()


def installed() -> bool:
    return _card is not None


def gpu_available() -> bool:
    """Whether this process can use a real GPU, which it cannot once the simulator is installed."""
    from cupy_backends.cuda.api import runtime

    try:
        return not installed() and runtime.getDeviceCount() > 0
    except runtime.CUDARuntimeError:
        return False


def trace(execute: bool = True) -> "AbstractContextManager[Trace]":
    """Records the launches, waits and peak memory of all threads.

    With `execute=False` device work is checked and recorded but not done, and memory is not touched,
    so that peak memory and host time can be measured at full size. Kernels' counters are then zero.
    """
    _require_installed()
    from . import tracing

    return tracing.trace(execute)


def block_order(order: str) -> AbstractContextManager[None]:
    """With "reverse", runs the blocks of a grid and the warps of a block last to first."""
    _require_installed()
    from . import tracing

    return tracing.block_order(order)


def perturb_approx() -> AbstractContextManager[None]:
    """Gives float32 `.approx` instructions the greatest error that the PTX manual allows them."""
    _require_installed()
    from . import tracing

    return tracing.perturb_approx()


def _require_installed() -> None:
    if not installed():
        raise RuntimeError("this needs the simulator: call cupysim.install() before `import cupy`")
