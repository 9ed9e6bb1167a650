"""The record of a verification that a .qem passed after it was written.

A header says whether its file was verified when it was written. Verifying later must not change the file,
which may be an only copy and has parity, so that is remembered beside it, in NAME.qem.verified.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from qem_dask.errors import SourceError
from qem_dask.format.envelope import body_digest
from qem_dask.storage.output import verdict_path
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
