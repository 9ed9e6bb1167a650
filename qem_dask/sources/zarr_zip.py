"""A Zarr store in a zip, as abTEM and zarr's ZipStore write it."""

import io
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from qem_dask.errors import IncompleteSourceError, SourceError
from qem_dask.metadata.provenance import Omission
from qem_dask.storage.files import SourceFile, reading, starts_with
from qem_dask.storage.system import PRIVATE_FILE
from qem_dask.util.text import reason

ZIPPED_FORMAT = "zarr-zip"
_FIRST_MARK, _LAST_MARK, _LAST_RECORD_BYTES = b"PK\3\4", b"PK\5\6", 22


class _ReadByName(io.RawIOBase):
    """A file that is open only during each read, since Windows would not delete an open one."""

    def __init__(self, name: str) -> None:
        self._name, self._position = name, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        with open(self._name, "rb") as file:
            file.seek(self._position)
            content = file.read(size)
        self._position += len(content)
        return content


def release_file(archive: zipfile.ZipFile) -> None:
    """Close the file of a zip whose list of contents has been read. Its members can still be read."""
    assert archive.fp
    assert archive.filename
    archive.fp.close()
    archive.fp = _ReadByName(archive.filename)  # type: ignore[assignment]


class _OpenZip(zipfile.ZipFile):
    """A zip that is open for reading, and is opened again on a worker that it is sent to."""

    def __init__(self, path: Path | str) -> None:
        super().__init__(path)
        release_file(self)

    def __reduce__(self) -> tuple[type["_OpenZip"], tuple[str | None]]:
        return _OpenZip, (self.filename,)


class Member(NamedTuple):
    """A file in a zip."""

    archive: SourceFile
    opened_archive: _OpenZip
    name: str
    size: int

    @property
    def path(self) -> Path:
        """What messages call the file."""
        return self.archive.path / self.name

    def check_unchanged(self) -> None:
        self.archive.check_unchanged()


StoreFile = SourceFile | Member


def is_zip(path: Path) -> bool:
    return path.is_file() and starts_with(path, _FIRST_MARK)


def members_of(archive: SourceFile) -> dict[str, Member]:
    """List the files in a zip by their names. Zarr may write a name again, and then the last one counts."""
    with reading(archive.path), _explaining(archive.path):
        if not zipfile.is_zipfile(archive.path):
            raise IncompleteSourceError(
                f"{archive.path} is truncated, or a part of a zip: it lacks the list of its contents. "
                "Copy it again, whole, from where it was written."
            )
        contents = _OpenZip(archive.path)
    files = (each for each in contents.infolist() if not each.is_dir())
    return {each.filename: Member(archive, contents, each.filename, each.file_size) for each in files}


@contextmanager
def opened(file: StoreFile) -> Iterator[IO[bytes]]:
    """Open one of a store's files for reading, whether the store is a folder or a zip."""
    with reading(file.path), _explaining(file.path):
        stream = file.opened_archive.open(file.name) if isinstance(file, Member) else file.path.open("rb")
        with stream:
            yield stream


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # a password, or a compression that Python lacks
        raise SourceError(
            f"{path} cannot be read ({reason(error)}). Unpack the zip, and convert the store."
        ) from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise SourceError(
            f"{path} is damaged ({reason(error)}). Copy it again from where it was written."
        ) from None


def omissions_of(archive: SourceFile, names: list[str]) -> Iterator[Omission]:
    """Yield what a zip holds that a restored one would not."""
    with reading(archive.path), archive.path.open("rb") as stream:
        stream.seek(archive.size - _LAST_RECORD_BYTES)
        if stream.read(len(_LAST_MARK)) != _LAST_MARK:
            yield Omission(f"the comment or other bytes at the end of {archive.path.name}", [archive.path])
    if odd := [name for name in names if {"", ".", ".."} & set(name.split("/"))]:
        yield Omission(f"{odd[0]} in {archive.path.name}, which is no plain name", [archive.path])


def zip_in_place(store: Path) -> None:
    """Replace a restored store's folder by a zip of the same name."""
    folder = store.rename(store.with_name(f"{store.name}.unpacked"))
    store.touch(PRIVATE_FILE)
    with zipfile.ZipFile(store, "w") as archive:
        for path in filter(Path.is_file, sorted(folder.rglob("*"))):
            archive.write(path, path.relative_to(folder).as_posix())
            path.unlink()
    shutil.rmtree(folder)
