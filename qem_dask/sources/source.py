"""A scan that has been opened: its files as they were then, what it is, and what a copy of it must say."""

import hashlib
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask.codecs.base import Encoding, Shape
from qem_dask.errors import IncompleteSourceError, MismatchError, SourceUnreadableError
from qem_dask.format.calibration import Quantities
from qem_dask.format.document import Description
from qem_dask.format.header import Header, Origin
from qem_dask.sources.options import read_added_flags
from qem_dask.sources.reader import Reader, Witness
from qem_dask.support.fields import Json
from qem_dask.support.memory import HostArray, Mask, split_range
from qem_dask.support.system import changed_ns, open_file
from qem_dask.support.text import listed, reason, shape_text

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
PERMISSIONS = stat.S_IRWXU | stat.S_IRWXG | stat.S_IRWXO
DERIVATION_KEY = "derived"  # in the selection of a copy that `derive` changed
# A path, and the size and time that it must have. Plain values, which any version can unpickle.
Expectation = tuple[str, int | None, int | None]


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
    def expectation(self) -> Expectation:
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


@dataclass(frozen=True, eq=False)
class Source(ABC):
    path: Path | None  # None for an array
    reader: Reader
    shape: Shape
    valid: Mask
    _: KW_ONLY
    files: list[SourceFile] = field(default_factory=list)  # the master, shards, then companions
    folders: list[SourceFile] = field(default_factory=list)  # of a store: itself, then each before its own
    warnings: list[str] = field(default_factory=list)
    opener: Callable[[], "Source"] | None = None
    summon_witness: Callable[[], Witness] | None = None

    @property
    def name(self) -> str:
        return str(self.path) if self.path else "the array"

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.reader.dtype

    @property
    def frames(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def size(self) -> int:
        """Bytes on disk, or of the dense array."""
        return sum(file.size for file in self.files) or self.frames * self.valid.size * self.dtype.itemsize

    @property
    def originals(self) -> list[Path]:
        """Its own files, which no output may replace. See also `was_converted_from`."""
        return [file.path for file in self.files]

    @property
    def listed_paths(self) -> list[Path]:
        """Its files as headers and reports list them: a store counts as one."""
        return [file.path for file in self.folders[:1] or self.files]

    def was_converted_from(self, path: Path) -> bool:
        """Tell whether this is a copy of a source that lay at `path`, which no output may then replace."""
        return False

    def listed_digests(self, digests: Sequence[str]) -> list[str]:
        """Turn the SHA-256 of each of `files` into one for each entry of a header's `source_files`."""
        return list(digests)

    @property
    def dark_frame(self) -> HostArray | None:
        """What products subtract from each frame."""
        return None

    @property
    def expectations(self) -> list[Expectation]:
        """What a worker on any host must find."""
        return [file.expectation for file in self.files]

    def relative_name(self, path: Path) -> str:
        assert self.path
        return relative_name(path, self.path)

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()

    def was_touched(self) -> bool:
        """Then only comparing it again can tell whether it has changed."""
        return any(file.at(file.path) != file for file in self.files)

    def reopened(self) -> "Source":
        return self.opener() if self.opener else self

    def with_added_flags(self, mask: object) -> "Source":
        """`mask` is a user's: None, an array or a .npy file."""
        if mask is None:
            return self
        return replace(self, valid=self.valid & ~read_added_flags(mask, self.shape[2:]))

    @cached_property
    def witness(self) -> Witness | None:
        return self.summon_witness() if self.summon_witness else None

    @property
    @abstractmethod
    def scientific(self) -> Json:
        """The `scientific_metadata` of a copy."""

    @abstractmethod
    def facts(self) -> Json:
        """What `info` says of this kind of source alone."""

    @abstractmethod
    def encodings(self, codec: str | None) -> list[Encoding]:
        """The ways to store it, to be tried in order. Only the last is sure to hold every count."""

    @abstractmethod
    def frame_bytes(self, encoding: Encoding) -> int:
        """Roughly what a frame will take, for sizing tasks before any has run."""

    def chunk_ranges(self, encoding: Encoding) -> list[range]:
        """The frames of each chunk of a copy."""
        return split_range(range(self.frames), encoding.chunk_frames)

    @abstractmethod
    def describe(
        self, encoding: Encoding, overrides: Quantities, *, source_hashes: bool = False
    ) -> tuple[Description, int]:
        """What the header of a copy says, and where its body can start."""

    def description_of_copy(self) -> Description:
        return self.describe(self.encodings(None)[0], {})[0]

    @abstractmethod
    def paths_of(self, relative_names: Sequence[str]) -> tuple[Path, ...]:
        """The files that an `Origin` names."""

    def compare_header(self, header: Header, name: object) -> Origin:
        """Raise unless a copy has this source's shape, type and mask. Returns what else it lacks."""
        encoding = header.encoding
        if (encoding.shape, encoding.dtype) != (self.shape, self.dtype):
            held, wanted = (f"{shape_text(each.shape)} {each.dtype}" for each in (encoding, self))
            raise self.mismatch(name, f"it holds {held}, the source {wanted}.")
        # An array has no mask of its own to compare.
        if self.path and (differing := np.argwhere(encoding.valid != self.valid)).size:
            raise self.mismatch(
                name, f"the masks differ at pixels {listed(map(tuple, differing.tolist()), 5)}."
            )
        return self._lacking_in(header, name)

    def mismatch(
        self, name: object, cause: str, *details: str, kind: type[MismatchError] = MismatchError
    ) -> MismatchError:
        return kind(
            f"{name} does not match {self.name}: {cause}", *details, "Keep the source, and convert it again."
        )

    @abstractmethod
    def _lacking_in(self, header: Header, name: object) -> Origin: ...
