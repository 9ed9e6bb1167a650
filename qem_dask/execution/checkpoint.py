"""Remembering which files a run has checked, so that the same command can resume after an interrupt.

An archive may be read-only, so the record lies in the user's cache. A run that reaches its end removes it:
the next one checks everything again.
"""

import hashlib
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from qem_dask.errors import SourceError
from qem_dask.storage.files import SourceFile
from qem_dask.storage.urls import Url

_LIFETIME_SECONDS = 3 * 86_400  # a weekend


class Checkpoint:
    """The stamps of the files that have passed. `command` is all that says what is checked, and how."""

    def __init__(self, *command: object) -> None:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._path = Path(cache, "qem_dask", f"{_digest(command)}.checkpoint")
        self._earlier: set[str] = set()

    # Without a cache that can be written, a run only starts from the first file again.

    def __enter__(self) -> Self:
        with suppress(OSError):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            for path in self._path.parent.glob("*.checkpoint"):
                if time.time() - path.stat().st_mtime > _LIFETIME_SECONDS:
                    path.unlink()
            self._earlier = set(self._path.read_text("latin-1").split())
        return self

    def __exit__(self, interrupt: object, *_: object) -> None:
        if interrupt is None:
            with suppress(OSError):
                self._path.unlink()

    def __contains__(self, stamp: str | None) -> bool:
        return stamp in self._earlier

    def add(self, stamp: str | None) -> None:
        if stamp:
            with suppress(OSError), self._path.open("a") as file:
                file.write(f"{stamp}\n")


def stamp_of(places: Iterable[Path | Url]) -> str | None:
    """Sum up the names, sizes and times of some files. Returns None if one is missing, or on a server."""
    stamps = set()
    for place in places:
        if isinstance(place, Url):
            return None
        try:
            file = SourceFile.at(place)
        except SourceError:
            return None
        stamps.add((*file.file_stamp, file.changed_ns))
    return _digest(sorted(stamps))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
