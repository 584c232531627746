"""The profile: what `python -m cupyops tune` and `autotune()` have found on each kind of card.

It is a cache. Whatever is wrong with the file, the defaults serve.
"""

import contextlib
import hashlib
import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cupy

from .sources import KERNELS

_HEADER = '{"cupyops profile": 1, "cards": {'
_LOCK_SECONDS = 30
# The thresholds that are timed, each with the values that it may take.
LAUNCH_SIZES = {
    "map_packs_per_thread": (1, 2, 4),
    "blocks_per_multiprocessor": (4, 8, 16),
    "reduce_slab_packs_per_thread": (1, 2, 4),
    "row_min_block": (64, 128, 256),
}


class Timing(NamedTuple):
    """The winner for one kind of work, at sizes near these."""

    kind: str
    rows: int
    columns: int
    width: int
    winner: str  # only ever compared with the names of the candidates


class Entry(NamedTuple):
    """One card's part of the profile."""

    passed: tuple[str, ...] = ()  # mainloops
    refused: tuple[str, ...] = ()  # mainloops and tiles
    timings: tuple[Timing, ...] = ()  # newest first
    launch_sizes: tuple[tuple[str, int], ...] = ()

    def updated(self, news: "Entry") -> "Entry":
        verdicts = {*news.passed, *news.refused}
        timed = {each[:-1] for each in news.timings}
        return Entry(
            (*(each for each in self.passed if each not in verdicts), *news.passed),
            (*(each for each in self.refused if each not in verdicts), *news.refused),
            (*news.timings, *(each for each in self.timings if each[:-1] not in timed)),
            tuple(dict(self.launch_sizes + news.launch_sizes).items()),
        )

    @classmethod
    def parse(cls, data: Any) -> "Entry":
        """From JSON. Raises ValueError or TypeError unless all of it is sound."""
        raw = cls(**data)
        timings = tuple(Timing(*each) for each in raw.timings)
        entry = cls(tuple(raw.passed), tuple(raw.refused), timings, tuple(dict(raw.launch_sizes).items()))
        sound = (
            all(isinstance(each, str) for each in (*entry.passed, *entry.refused))
            and all(
                tuple(map(type, x)) == (str, int, int, int, str) and min(x[1:4]) > 0 for x in entry.timings
            )
            and all(
                type(size) is int and size in LAUNCH_SIZES.get(name, ()) for name, size in entry.launch_sizes
            )
        )
        if not sound:
            raise ValueError("an entry holds values that cupyops never writes")
        return entry


def path() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "cupyops" / "profile.json"
    return Path(os.path.expanduser(os.environ.get("CUPYOPS_PROFILE") or default))


@cache
def card_key(device: int) -> str:
    """A part of a card has its name but fewer multiprocessors, so those count too."""
    card = cupy.cuda.runtime.getDeviceProperties(device)
    kind = f"{card['name'].decode()}, sm_{card['major']}{card['minor']} x {card['multiProcessorCount']}"
    return f"{kind}, kernels {_kernels_hash()}, NVRTC {'.'.join(map(str, cupy.cuda.nvrtc.getVersion()))}"


def _kernels_hash() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(KERNELS.rglob("*.cu*"))))).hexdigest()[:16]


def entry_of(device: int) -> Entry:
    entries = _entries()
    return entries.get(card_key(device), Entry()) if entries else Entry()


def adopt(device: int, news: Entry) -> None:
    """Changes this process's copy. The caller drops the plans."""
    _entries()[card_key(device)] = entry_of(device).updated(news)


@cache
def _entries() -> dict[str, Entry]:
    """This process's copy, which is read once."""
    try:
        data = json.loads(path().read_text(encoding="utf-8"))
        version = data["cupyops profile"]
        cards = data["cards"] if version == 1 else {}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, LookupError, RecursionError) as error:
        _warn(f"cannot be read ({error!r}), so the defaults are in use")
        return {}
    try:
        return {key: Entry.parse(entry) for key, entry in cards.items()}
    except (ValueError, TypeError, AttributeError) as error:
        _warn(f"is damaged ({error}), so the defaults are in use")
        return {}


def save(device: int, news: Entry, *, replace: bool = False) -> bool:
    """Adds to the card's entry in the file, or with `replace` starts that anew. Gives whether it could."""
    import filelock  # slow to import, and most processes never save

    try:
        file = path().resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{file}.lock", timeout=_LOCK_SECONDS):
            entries = dict(_saved_entries(file))
            key = card_key(device)
            entries[key] = news if replace else entries.get(key, Entry()).updated(news)
            lines = (f"{json.dumps(key)}: {json.dumps(entry._asdict())}" for key, entry in entries.items())
            _write(file, "\n".join([_HEADER, ",\n".join(lines), "}}\n"]))
    except (OSError, RuntimeError) as error:
        _warn(f"cannot be written ({error}), so other processes will not get what this one has found")
        return False
    return True


def _saved_entries(file: Path) -> Iterator[tuple[str, Entry]]:
    """Each has a line of its own, so that damage to one costs no other card its entry."""
    if not file.exists():
        return
    if not file.is_file() or not file.stat().st_mode & 0o200:
        raise OSError("it is read-only")
    text = file.read_text(encoding="utf-8", errors="replace")
    if '"cupyops profile"' not in text[:64] and not _HEADER.startswith(text):
        raise OSError("it is some other file")
    try:
        pieces = [json.dumps(dict([item]))[1:-1] for item in json.loads(text)["cards"].items()]
    except (ValueError, LookupError, AttributeError):
        pieces = text.splitlines()
    for piece in pieces:
        with contextlib.suppress(ValueError, TypeError):
            ((key, data),) = json.loads(f"{{{piece.rstrip(',')}}}").items()
            yield key, Entry.parse(data)


def _write(file: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        new = Path(folder) / file.name
        new.write_text(text, encoding="utf-8")
        new.replace(file)


_warned: set[Path] = set()


def _warn(problem: str) -> None:
    if path() not in _warned:
        _warned.add(path())
        warnings.warn(f"cupyops: the profile {path()} {problem}", RuntimeWarning, stacklevel=2)
