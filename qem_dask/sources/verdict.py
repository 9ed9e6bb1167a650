"""What is remembered of earlier verifications of a .qem.

A header says whether its file was verified when it was written. Verifying later must not change the file,
which may be an only copy and has parity, so that is remembered beside it, in NAME.qem.verified.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from qem_dask.errors import SourceError
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.qem import BodyReader
from qem_dask.sources.source import Source
from qem_dask.storage.urls import Url

ENDING = ".verified"
_LARGEST_RECORD = 4096


class Verdict(NamedTuple):
    """The record of a verification that a file passed after it was written."""

    body: str  # a digest of the counts that were compared
    date: str
    fingerprint: str  # of the source, as in `Origin`
    location: str
    left_out: list[str]  # what the copy was found to lack, which may be more than its header says

    @classmethod
    def beside(cls, place: Path | Url, digests: Sequence[str]) -> "Verdict | None":
        """Read the record of a file with this body. One that is damaged, or another file's, is ignored."""
        with suppress(OSError, SourceError, ValueError, TypeError, RecursionError):
            if isinstance(place, Url):
                text = place.with_ending(ENDING).open().read(_LARGEST_RECORD)
            elif os.path.isfile(path := verdict_path(place)):  # a pipe would block
                with path.open("rb") as file:
                    text = file.read(_LARGEST_RECORD)
            else:
                return None
            verdict = cls(**json.loads(text))
            return verdict if verdict.body == body_digest(digests) else None
        return None


def verdict_path(path: Path) -> Path:
    return path.with_name(path.name + ENDING)


def body_digest(digests: Sequence[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def was_verified(source: Source) -> bool | None:
    """Tell whether a .qem was ever verified against its original. None if nothing says, as for a source."""
    if not isinstance(source, EncodedSource):
        return None
    reader, origin = source.reader, source.description.origin
    when_written = origin.verified if origin else None
    if not when_written and isinstance(reader, BodyReader) and Verdict.beside(reader.path, reader.digests):
        return True
    return when_written


def known_omissions(copy: EncodedSource) -> list[str]:
    """List what a .qem lacks of its source: by its header, and by its latest verification."""
    reader, origin = copy.reader, copy.description.origin
    verdict = Verdict.beside(reader.path, reader.digests) if isinstance(reader, BodyReader) else None
    found = verdict.left_out if verdict and isinstance(verdict.left_out, list) else []
    return list(dict.fromkeys([*(origin.left_out if origin else ()), *map(str, found)]))
