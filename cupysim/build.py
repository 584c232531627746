"""Compiles C for this machine."""

import os
import platform
import shlex
import shutil
import subprocess
from functools import partial
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

from .cache import cached_file

FLAGS = [
    *("-O2", "-ftree-vectorize", "-fopenmp-simd", "-fwrapv", "-fno-strict-aliasing"),
    *("-shared", "-fPIC", "-fvisibility=hidden"),
    # Every rounding must be the one that the PTX asks for; errno and exception flags only block vectorising.
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    *(("-march=native", "-mprefer-vector-width=512") if platform.machine() == "x86_64" else ()),
]


def shared_library(files: dict[str, str]) -> Path:
    """Returns the library built from `files` (name to text), compiling it unless it is cached."""
    key = repr((sorted(files.items()), FLAGS, platform.machine(), __cpu_features__))
    return cached_file(key.encode(), ".so", partial(_compile, files))


def _compile(files: dict[str, str], library: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(compiler[0]):
        raise RuntimeError(f"cupysim needs a C compiler and found no {compiler[0]!r}: install gcc, or set CC")
    for name, text in files.items():
        library.with_name(name).write_text(text)
    sources = [name for name in sorted(files) if name.endswith(".c")]
    command = [*compiler, *FLAGS, *sources, "-o", library.name, "-lm"]
    result = subprocess.run(command, cwd=library.parent, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"cupysim could not compile its C code:\n{shlex.join(command)}\n{result.stderr}")
