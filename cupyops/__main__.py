"""`python -m cupyops`: prints versions for a bug report, and checks that kernels compile and run."""

import argparse
import platform
import sys
from collections.abc import Sequence
from functools import partial
from importlib import metadata

import cupy
import numpy as np

import cupyops as ops

from ._engines.matmul.choice import usable_mainloops
from ._runtime import profile
from ._runtime.diagnosis import cache_folder, faults
from ._runtime.dtypes import FLOAT16
from ._runtime.launch import hardware
from ._runtime.tuning import planning_for
from ._tune import checks
from ._tune.command import tune

_PACKAGES = ("numpy", "ml-dtypes", "ml_dtypes", "torch", "cupy", "nvidia-cublas", "nvidia-cuda-nvrtc")


def _has_problems() -> bool:
    problems = list(faults())
    for problem in problems:
        print(f"problem: {problem}")
    return bool(problems)


def _mainloop(device: int) -> str:
    with planning_for(device):
        narrow, wide = (usable_mainloops(FLOAT16, width, hardware(device))[0] for width in (128, 768))
    entry = profile.entry_of(device)
    state = (
        "tuned"
        if entry.timings
        else "checked"
        if entry.passed
        else "not yet checked: run python -m cupyops tune"
    )
    refused = f"; refused: {', '.join(entry.refused)}" if entry.refused else ""
    return f"{narrow if narrow == wide else f'{narrow}, and {wide} for wide rows'} ({state}{refused})"


def _report() -> int:
    print(f"cupyops {ops.__version__}, Python {platform.python_version()}, {platform.platform()}")
    found = {f"{each.name} {each.version}" for each in metadata.distributions()}
    print("packages:", ", ".join(sorted(name for name in found if name.startswith(_PACKAGES))))
    print("kernel cache:", cache_folder())
    print("profile:", profile.path())
    if _has_problems():
        return 1

    runtime = cupy.cuda.runtime
    print(f"CUDA driver {runtime.driverGetVersion()}, runtime {runtime.runtimeGetVersion()}")
    for device in range(runtime.getDeviceCount()):
        card = runtime.getDeviceProperties(device)
        print(f"device {device}: {card['name'].decode()}, capability {card['major']}.{card['minor']}")
        try:
            print(f"  mainloop for 16-bit products: {_mainloop(device)}")
        except ValueError as error:  # of CUPYOPS_MAINLOOP
            print(f"problem: {error}")
            return 1
    got = ops.normalize(cupy.asarray([3, 4], np.float32)).get()
    works = np.allclose(got, [0.6, 0.8])
    print(f"normalize([3, 4]) gave {got}, which is {'right' if works else 'WRONG'}")
    loss = partial(checks.clip, checks.NARROW, FLOAT16, rows=40)
    for name, check in (("a cuBLAS product", checks.product), ("a 16-bit loss and its gradients", loss)):
        try:
            check()
            print(f"{name}: right")
        except checks.WrongResult as error:
            print(f"{name}: WRONG, {error}")
            works = False
    return 0 if works else 1


def main(arguments: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser(prog="python -m cupyops", description="Checks the installation.")
    tuning = parser.add_subparsers(dest="command").add_parser(
        "tune", help="check the kernels on this card, time their candidates, and save both in the profile"
    )
    tuning.add_argument("--quick", action="store_true", help="only check")
    tuning.add_argument("--device", type=int, default=0, metavar="N", help="(default: 0)")
    options = parser.parse_args(arguments)
    if not options.command:
        return _report()
    if _has_problems():
        return 1
    if not 0 <= options.device < (count := cupy.cuda.runtime.getDeviceCount()):
        tuning.error(f"--device must be from 0 to {count - 1}, got {options.device}")
    try:
        return tune(options.device, options.quick)
    except KeyboardInterrupt:
        print("\nInterrupted. The profile has the checks if they had ended, and no new timing.")
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
