"""The per-user cache of compiled C and translated kernels. It is safe to delete, and to share."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cupysim"


def cached_file(key: bytes, suffix: str, make: Callable[[Path], object]) -> Path:
    """Returns the file for `key`. If there is none, `make` writes it, in an empty folder of its own."""
    path = cache_folder() / f"{hashlib.sha256(key).hexdigest()[:32]}{suffix}"
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Making it aside and renaming lets processes race: none of them ever sees half a file.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            make(Path(folder, path.name))
            Path(folder, path.name).replace(path)
    return path
