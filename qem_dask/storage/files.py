"""Files that are only read: opening them, and noticing that one has changed."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from qem_dask.errors import IncompleteSourceError, SourceUnreadableError
from qem_dask.storage.system import changed_ns, open_file
from qem_dask.util.text import reason

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
PERMISSIONS = stat.S_IRWXU | stat.S_IRWXG | stat.S_IRWXO
# A path, and the size and time that it must have. Plain values, which any version can unpickle.
FileStamp = tuple[str, int | None, int | None]


class SourceFile(NamedTuple):
    path: Path
    size: int
    modified_ns: int
    # These two change with its bytes, whatever time it is given. But so they do with a chmod, a new hard link
    # or a remount, and other hosts may see other values.
    changed_ns: int
    inode: int
    mode: int = 0o600  # its permissions, without the setuid, setgid and sticky bits
    group: int = -1

    @classmethod
    def at(cls, path: Path) -> "SourceFile":
        with reading(path):
            status = path.stat()
            stamps = (status.st_size, status.st_mtime_ns, changed_ns(path, status), status.st_ino)
            return cls(path, *stamps, status.st_mode & PERMISSIONS, status.st_gid)

    @property
    def file_stamp(self) -> FileStamp:
        return str(self.path), self.size, self.modified_ns

    def check_unchanged(self) -> None:
        if self.at(self.path)[:3] != self[:3]:
            raise changed(self.path)

    def opened(self) -> AbstractContextManager[int]:
        return opened_for_reading(self.path)

    def sha256(self) -> str:
        with self.opened() as descriptor, open(descriptor, "rb", buffering=0, closefd=False) as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        self.check_unchanged()
        return digest


def changed(name: object) -> IncompleteSourceError:
    return IncompleteSourceError(
        f"{name} changed while it was being read. "
        "Wait until the acquisition or the copy has finished, then run again."
    )


def relative_name(path: Path, master: Path) -> str:
    """Return the path of a file as seen from the folder that holds `master`."""
    folder, parts = master.parts[:-1], path.parts
    if parts[: len(folder)] == folder and ".." not in parts:  # the usual case, and much cheaper
        return "/".join(parts[len(folder) :])
    return Path(os.path.relpath(path, master.parent)).as_posix()


def starts_with(path: Path, signature: bytes) -> bool:
    if os.path.isfile(path):  # a pipe would block
        with suppress(OSError), path.open("rb") as file:
            return file.read(len(signature)) == signature
    return False


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SourceUnreadableError(
            f"Cannot read {path}: {reason(error)}. Check the path, its permissions and its disk."
        ) from None


@contextmanager
def opened_for_reading(path: Path) -> Iterator[int]:
    with reading(path):
        descriptor = open_file(path)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
