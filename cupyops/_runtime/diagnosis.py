"""When a compile or a cuBLAS call fails: what is wrong with the installation, and the cure."""

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType

import cupy
from cuda.pathfinder import find_nvidia_header_directory, load_nvidia_dynamic_lib


def cuda_major() -> int:
    """That of the CUDA which CuPy was built for."""
    return int(cupy.cuda.driver.get_build_version()) // 1000


def cache_folder() -> Path:
    return Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()


def _write_to_cache() -> bool:
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_folder()):
        return True


def faults() -> Iterator[str]:
    """A sentence for each part that does not work."""
    major = cuda_major()

    def install(part: str) -> str:
        return f'Install it with: pip install "cuda-toolkit[{part}]=={major}.*"'

    checks: list[tuple[Callable[[], object], str]] = [
        (
            cupy.cuda.runtime.getDeviceCount,
            f"No GPU answers. Check that `nvidia-smi` shows one, with a driver for CUDA {major} or later. "
            "Without a GPU, run: python -m cupysim your_script.py",
        ),
        (lambda: load_nvidia_dynamic_lib("nvrtc"), f"NVRTC is missing. {install('nvrtc')}"),
        (
            lambda: find_nvidia_header_directory("cudart"),
            f"CUDA's header set is missing. {install('cudart')}",
        ),
        (lambda: load_nvidia_dynamic_lib("cublas"), f"cuBLAS is missing. {install('cublas')}"),
        (
            _write_to_cache,
            f"The kernel cache {cache_folder()} cannot be written. "
            "Choose another folder with: export CUPY_CACHE_DIR=/a/writable/folder",
        ),
    ]
    for works, fault in checks:
        try:
            if works():
                continue
        except (OSError, RuntimeError):
            pass
        yield fault


class _Explained:
    """A context that adds the installation's faults to an error. A class, since it is on the hot path."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Exception):
            for fault in faults():
                error.add_note(f"cupyops: {fault}")


explained = _Explained()
