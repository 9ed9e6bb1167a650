"""The files that a user names: their paths, reading them, and noticing that one has changed."""

import hashlib
import math
import os
import re
import stat
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache, wraps
from pathlib import Path
from typing import NamedTuple, TypeVar, TypeVarTuple

from qem_dask.errors import IncompleteSourceError, SourceUnreadableError, UsageError
from qem_dask.storage.system import changed_ns, open_file
from qem_dask.storage.urls import Url, is_url, without_secrets
from qem_dask.util.text import reason

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
PERMISSIONS = stat.S_IRWXU | stat.S_IRWXG | stat.S_IRWXO
# A path, and the size and time that it must have. Plain values, which any version can unpickle.
FileStamp = tuple[str, int | None, int | None]
_PIECE_BYTES = 16 << 20
PathLike = str | os.PathLike[str]
# One letter is a Windows drive. pathlib turns // into /, after which only a familiar scheme gives a URL away.
_URL = re.compile(
    r"([\w+.-]+::)*[a-z][\w+.-]+://|(s3a?|gs|gcs|az|abfss?|hdfs|https?|s?ftp|ssh|smb|file):[/\\]",
    re.IGNORECASE,
)


def as_path(given: PathLike) -> Path:
    """Make an absolute path of what a user gave.

    Symbolic links stay, except those that a `..` steps out of.
    """
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"Expected a path, not {type(given).__name__}.")
    if not os.fspath(given):
        raise UsageError("A path is empty. Write . for the working directory.")
    if _URL.match(os.fspath(given)):
        raise UsageError(
            f"{without_secrets(os.fspath(given))} is a URL, and this needs a local or mounted disk. Give a "
            "path on one. Only a .qem that is read may be at http://, https:// or s3://, given as text."
        )
    path = Path()
    for part in Path(os.path.expanduser(given)).absolute().parts:
        if part == ".." and os.path.islink(path):
            path = Path(os.path.realpath(path))
        path = path.parent if part == ".." else path / part
    return path


def as_location(given: PathLike | Url) -> Path | Url:
    """Make a path or a URL of what a user gave for a .qem that is only read."""
    if isinstance(given, Url):
        return given
    return Url.parse(str(given)) if is_url(given) else as_path(given)


class SourceFile(NamedTuple):
    """A file that is only read, with its size and times when it was found."""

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
    """Make the error for a source that changed during a run."""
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
    """Turn a failure to read into an error that names the file."""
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


# Finding a file's neighbours. To list a large folder anew for each of its files would take quadratic time.

_LARGE_FOLDER = 100  # names
_LISTING_LIFETIME = 10  # times as long as it took to make
_reused_since = ContextVar("reused since", default=math.inf)
_Listing = TypeVar("_Listing", bound=Sized)
_Arguments = TypeVarTuple("_Arguments")


@contextmanager
def reusing_listings(since: float = 0.0) -> Iterator[None]:
    """Let a large folder's `reusable` listings be reused for a moment, if made `since` a monotonic time.

    So a file that another program has only just made may be missed, as if it had come a moment later.
    """
    token = _reused_since.set(since)
    try:
        yield
    finally:
        _reused_since.reset(token)


def reusable(make: Callable[[*_Arguments], _Listing]) -> Callable[[*_Arguments], _Listing]:
    """Decorate a function that lists or indexes a folder, so that `reusing_listings` applies to it."""

    @lru_cache(8)
    def kept_for(*arguments: *_Arguments) -> list[tuple[_Listing, float, float]]:
        return []  # it gets the latest listing, when that was begun, and when it expires

    @wraps(make)
    def latest(*arguments: *_Arguments) -> _Listing:
        kept, began = kept_for(*arguments), time.monotonic()
        for listing, made, expiry in kept:
            if made > _reused_since.get() and began < expiry:
                return listing
        listing = make(*arguments)
        if len(listing) >= _LARGE_FOLDER:
            now = time.monotonic()
            kept[:] = [(listing, began, now + _LISTING_LIFETIME * (now - began))]
        return listing

    return latest


@reusable
def names_in(folder: Path) -> Sequence[str]:
    """List the names in a folder, in order."""
    return sorted(os.listdir(folder))


def names_starting(folder: Path, start: str) -> list[str]:
    """List the names in a folder that begin with `start`, in order."""
    names = names_in(folder)
    first = bisect_left(names, start)
    stop = bisect_left(names, True, first, key=lambda name: not name.startswith(start))
    may_be_old = len(names) >= _LARGE_FOLDER
    return [name for name in names[first:stop] if not may_be_old or os.path.lexists(folder / name)]


def size_of(place: Path | Url) -> int:
    return place.size() if isinstance(place, Url) else SourceFile.at(place).size


def pieces_of(place: Path | Url) -> Iterator[bytes]:
    """Read a whole file, a piece at a time."""
    if isinstance(place, Url):
        size = place.size()
        for offset in range(0, size, _PIECE_BYTES):
            place.read_into(memoryview(piece := bytearray(min(size - offset, _PIECE_BYTES))), offset)
            yield bytes(piece)
        return
    with reading(place), place.open("rb") as file:
        yield from iter(lambda: file.read(_PIECE_BYTES), b"")
