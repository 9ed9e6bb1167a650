"""A source file as it was when planning began."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from qem_dask.errors import SourceError, SourceUnreadableError
from qem_dask.system import open_file
from qem_dask.text import reason

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class SourceFile(NamedTuple):
    path: Path
    size: int
    modified_ns: int
    # These two tell more, but other hosts may see other values for the same file.
    changed_ns: int
    inode: int

    @classmethod
    def at(cls, path: Path) -> "SourceFile":
        with reading(path):
            status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    @property
    def expectation(self) -> tuple[str, int, int]:
        """What a worker on any host must find."""
        return str(self.path), self.size, self.modified_ns

    def check_unchanged(self, *, same_host: bool = False) -> None:
        now = SourceFile.at(self.path)
        if (now.size, now.modified_ns) != (self.size, self.modified_ns) or (same_host and now != self):
            raise SourceError(
                f"{self.path} changed while it was being read. "
                "Wait until the acquisition or the copy has finished, then run again."
            )

    def opened(self) -> AbstractContextManager[int]:
        return opened_for_reading(self.path)

    def sha256(self) -> str:
        with self.opened() as descriptor, open(descriptor, "rb", buffering=0, closefd=False) as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        self.check_unchanged()
        return digest


def starts_as_hdf5(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE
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
