"""Compiles C into the per-user cache."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

FLAGS = [
    *(
        "-O2",
        "-ftree-vectorize",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        "-fopenmp-simd",
        "-fwrapv",
        "-fno-strict-aliasing",
    ),
    # Every rounding must be the one that the PTX asks for; errno and exception flags only block vectorising.
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    *(("-march=native", "-mprefer-vector-width=512") if platform.machine() == "x86_64" else ()),
]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cupysim"


def shared_library(files: dict[str, str]) -> Path:
    """Returns the library built from `files` (name to text), compiling it unless it is cached."""
    key = repr((sorted(files.items()), FLAGS, platform.machine(), __cpu_features__))
    library = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if library.exists():
        return library

    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(compiler[0]):
        raise RuntimeError(f"cupysim needs a C compiler and found no {compiler[0]!r}: install gcc, or set CC")
    library.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Building aside and renaming lets processes race: none of them ever sees half a library.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        sources = [name for name in files if name.endswith(".c")]
        command = [*compiler, *FLAGS, *sources, "-o", "built.so", "-lm"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(
                f"cupysim could not compile its C code:\n{shlex.join(command)}\n{result.stderr}"
            )
        Path(folder, "built.so").replace(library)
    return library
