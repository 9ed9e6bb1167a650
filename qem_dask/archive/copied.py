"""The other files in an archive: finding them by the logs of their copies, and checking them."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from qem_dask.archive.logs import COPY_LOG, QEM_NAME, logged_copies
from qem_dask.errors import DamagedFileError, SourceError
from qem_dask.reports.batch import PassedOver
from qem_dask.reports.other_files import OtherFile
from qem_dask.sources.walking import SNAPSHOTS, is_store, list_folder
from qem_dask.storage.files import SourceFile, pieces_of, reading, size_of
from qem_dask.storage.readback import forget_cached
from qem_dask.storage.urls import Url, reported
from qem_dask.util.fields import Json

GONE = f"is gone, though {COPY_LOG} says that it was copied. Put it back from a backup."
_ON_PURPOSE = "If that was done on purpose, remove its lines from the log."


class LoggedCopy(NamedTuple):
    """A file or link in an archive, with the latest line on it in the log. It is an item for `run_batch`."""

    source: Path | Url
    line: Json
    problem: str | None = None  # why `source`, which is then the log, cannot be read

    @property
    def output(self) -> None:
        return None

    @property
    def is_link(self) -> bool:
        return "link_to" in self.line

    @property
    def gone_message(self) -> str:
        return f"{self.source} {GONE} {_ON_PURPOSE}"

    @property
    def changed_message(self) -> str:
        return (
            f"{self.source} is damaged or was edited: it is not what {COPY_LOG} says was copied. "
            f"Put it back from a backup, or move it away and copy it again. {_ON_PURPOSE}"
        )

    def is_there(self) -> bool:
        """Tell whether the copy exists. A server has no links, so there the log stands for them."""
        if self.problem:
            raise SourceError(self.problem)
        if isinstance(self.source, Url):
            return self.is_link or self.source.exists()
        return os.path.lexists(self.source)

    def looks_edited(self) -> bool:
        """Tell whether the size, or on a disk the date, differs from the log's."""
        if isinstance(self.source, Url):
            return self.source.size() != self.line.get("bytes")
        file = SourceFile.at(self.source)
        return (file.size, file.modified_ns) != (self.line.get("bytes"), self.line.get("modified_ns"))

    def sha256(self) -> str:
        """Hash the file as its disk or server holds it, or a link's text."""
        if self.is_link:
            return hashlib.sha256(os.fsencode(f"link to {self._link_text()}")).hexdigest()
        if isinstance(self.source, Path):
            forget_cached(self.source)
        digest = hashlib.sha256()
        for piece in pieces_of(self.source):
            digest.update(piece)
        return digest.hexdigest()

    def is_as_logged(self, sha256: str) -> bool:
        """Tell whether the copy, which has this digest, fits its line. A private file's has only a size."""
        if self.is_link:
            return bool(self._link_text() == self.line["link_to"])
        if "sha256" in self.line:
            return bool(sha256 == self.line["sha256"])
        return "bytes" not in self.line or size_of(self.source) == self.line["bytes"]

    def validate(self) -> OtherFile | PassedOver:
        """Read the copy, and check it against its line."""
        if not self.is_there():
            return PassedOver(path=reported(self.source), reason=f"It {GONE} {_ON_PURPOSE}")
        if not self.is_as_logged(self.sha256()):
            raise DamagedFileError(self.changed_message)
        return OtherFile(
            source=reported(self.source),
            kind="link" if self.is_link else "file",
            status="valid",
            bytes=0 if self.is_link else size_of(self.source),
            verified=self.is_link or "sha256" in self.line,
        )

    def _link_text(self) -> str:
        """Read the link. One that a backup program has followed or a server serves has the logged text."""
        if isinstance(self.source, Url) or not self.source.is_symlink():
            return str(self.line["link_to"])
        with reading(self.source):
            return os.readlink(self.source)


def copies_below(folder: Path | Url) -> Iterator[LoggedCopy]:
    """Yield what the logs below a folder say was copied, in hidden folders too.

    A .qem and its parity are left out: they have checksums of their own, and `amend` may rewrite them.
    """
    listing = []
    with suppress(SourceError):  # it is a file, or the search for .qem files says why it cannot be read
        listing = list_folder(folder)  # type: ignore[type-var]
    log = next((place for place, _ in listing if place.name == COPY_LOG), None)
    if not log and is_store(folder):  # an export, whose chunks are many
        return
    lines = {}
    try:
        lines = logged_copies(log).files if log else {}
    except SourceError as error:
        yield LoggedCopy(log or folder, {}, str(error))
    for name, line in lines.items():
        if not QEM_NAME.fullmatch(name):
            yield LoggedCopy(folder.joinpath(name), line)
    for place, kind in listing:
        if not (kind or place.name in SNAPSHOTS or "link_to" in lines.get(place.name, ())):
            yield from copies_below(place)
