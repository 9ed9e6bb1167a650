"""Writing an output so that nothing is lost or leaked.

A bad name is refused early. The file is written under a temporary name, no more open than its sources, and
gets its final name only once it is synced.
"""

import errno
import math
import os
import re
import secrets
import shutil
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import h5py
from numpy.lib.format import MAGIC_PREFIX

from qem_dask.errors import DiskFullError, MismatchError, OutputError, UsageError
from qem_dask.format.envelope import MAGIC
from qem_dask.storage import system
from qem_dask.storage.access import Access
from qem_dask.storage.files import names_starting, reading, reusing_listings, starts_with
from qem_dask.storage.readback import FromStorage
from qem_dask.util.memory import MIB, Bytes
from qem_dask.util.text import reason, size_text
from qem_dask.util.threads import Background

_OTHER_FORMATS = (".h5", ".hdf5", ".nxs", ".emd", ".hspy", ".npy", ".zarr")
_DETECTOR_FORMATS = re.compile(
    r"\.(blo|dm[345]|emi|gtg|hdr|mib|mrcs?|npz|raw|seq|ser|tiff?|tpx3|tvips)", re.I
)
_LARGEST_PLACEHOLDER = 16 * MIB
_IN_A_ZARR_ARRAY = re.compile(r"zarr\.json|c?[0-9.]*|\..*|Thumbs\.db")
PARTIAL_INFIX = ".partial-"
# Writing waits for the disk this far behind its head. Much closer, and a fast disk's queue runs dry.
_DIRTY_BYTES = 384 * MIB
# The page cache holds a file in pieces up to this large, and writes each back whole.
_FOLIO_BYTES = 2 * MIB


def new_token() -> str:
    """Make the random part of a temporary name.

    It ends in a checksum, so that no person's choice of name passes for ours.
    """
    return _with_checksum(secrets.token_hex(4))


def is_token(text: str) -> bool:
    return len(text) == 16 and text == _with_checksum(text[:8])


def _with_checksum(half: str) -> str:
    return f"{half}{zlib.crc32(os.fsencode(half)):08x}"


@dataclass(frozen=True)
class Output:
    """The final name of a file or folder that is to be written."""

    path: Path
    overwrite: bool = False
    access: Access = field(default_factory=Access)

    def made_from(self, sources: Iterable[Path]) -> "Output":
        """Return the same output, limited to be no more open than these files."""
        return replace(self, access=Access.of(sources, self.path))

    def create(self, path: Path, flags: int) -> int:
        """Open a file that goes with this output, making it if need be, and return its descriptor."""
        descriptor = system.open_file(path, flags | os.O_CREAT)
        self.access.grant(path)
        return descriptor

    def check(self, sources: Iterable[Path], *, replaceable: bool = True) -> None:
        """Refuse to replace a source, ever, or anything else without `overwrite`."""
        with self.writing():
            if not self.path.parent.is_dir():
                raise OutputError(
                    f"Cannot write {self.path}: {self.path.parent} is not a folder. Create it first."
                )
            if not (self.path.exists() or self.path.is_symlink()):
                return
            if self.path.exists() and any(_contains(self.path, source) for source in sources):
                raise OutputError(
                    f"{self.path} is a source, and sources are never replaced. Choose another output."
                )
            if not replaceable:
                raise OutputError(
                    f"{self.path} already exists, and may be an original. Choose another name or folder."
                )
            if not self.overwrite:
                raise self._exists()
            self._spare_originals()

    def check_as_qem(self, sources: Iterable[Path]) -> None:
        """Refuse as `check` does, for an output that is to hold a .qem.

        Also refuse the suffix of a format that `export` writes, and an existing file that may be a scan in
        another format.
        """
        self.check(sources)
        if self.path.suffix.lower() in _OTHER_FORMATS:
            raise UsageError(
                f"{self.path} would hold a .qem under another format's name. "
                "End the name in .qem; export writes the other formats."
            )
        with self.writing():
            if _may_be_a_scan_of_another_kind(self.path):
                raise self._spared("is not a .qem, and perhaps an original")

    def check_space(self, needed: int) -> None:
        with self.writing():
            free = shutil.disk_usage(self.path.parent).free
        if free < needed:
            raise DiskFullError(
                f"Cannot write {self.path}: it needs at least {size_text(needed)}, and its disk has "
                f"{size_text(free)} free. Make room, or choose another output."
            )

    def partial_path(self, token: str) -> Path:
        return self.path.with_name(f"{self.path.name}{PARTIAL_INFIX}{token}")

    def partials(self) -> list[Path]:
        """List the temporary files of this output. Their names prove them to be ours."""
        prefix = self.path.name + PARTIAL_INFIX
        with reusing_listings():  # one that is missed is only left for a later run to remove
            tokens = [name.removeprefix(prefix) for name in names_starting(self.path.parent, prefix)]
        return [self.partial_path(token) for token in tokens if is_token(token)]

    def remove_partials(self) -> None:
        for path in self.partials():
            remove(path)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yield a temporary name.

        What is written and synced there is published, or removed after an error.
        """
        partial = self.partial_path(new_token())
        try:
            yield partial
            self.publish(partial)
        finally:
            remove(partial)

    def publish(self, partial: Path) -> None:
        """Give a synced file or folder the final name, in one step, and make the name durable."""
        with self.writing():
            if self.overwrite:
                self._spare_originals()  # one may have come since the run began
            if self.overwrite and not partial.is_dir():
                if starts_with(self.path, MAGIC):
                    if not starts_with(partial, MAGIC):
                        raise self._spared("is a .qem, perhaps an only copy")
                    self.access.grant(partial, like=self.path)
                system.replace(partial, self.path)
            elif self.overwrite and self.path.exists():
                # A folder cannot be replaced in one step; the old one is whole until the new one is in place.
                old = self.path.with_name(f"{self.path.name}.replaced-{new_token()}")
                system.replace(self.path, old)
                system.replace(partial, self.path)
                remove(old)
            else:
                try:
                    system.rename_without_replacing(partial, self.path)
                except FileExistsError:
                    raise self._exists() from None
        self.sync_folder()

    def sync_folder(self) -> None:
        try:
            system.sync_path(self.path.parent)
        except OSError as error:
            raise OutputError(
                f"{self.path} was written, but its folder could not be synced: {reason(error)}. "
                "It may vanish in a crash, so keep the source, and check the disk."
            ) from None

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a failure to write into an error that names the output."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise DiskFullError(
                    f"Cannot write {self.path}: {reason(error)}. Make room, or choose another output."
                ) from None
            raise OutputError(
                f"Cannot write {self.path}: {reason(error)}. Check its folder and disk, "
                "or choose another output."
            ) from None

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """Turn a failed sync into an error that discards the work, since the kernel may then call lost pages
        clean.
        """
        try:
            yield
        except OSError as error:
            raise OutputError(
                f"Cannot write {self.path}: syncing to disk failed ({reason(error)}). Check the disk, "
                "then run again."
            ) from None

    def _spare_originals(self) -> None:
        if _is_zarr_array(self.path):
            if others := [name for name in os.listdir(self.path) if not _IN_A_ZARR_ARRAY.fullmatch(name)]:
                raise self._spared(f"holds more than a Zarr array, such as {min(others)}")
        elif self.path.exists() and not self.path.is_file():
            raise OutputError(f"{self.path} is neither a file nor a Zarr array. Choose another output.")
        elif os.access(self.path, os.R_OK) and h5py.is_hdf5(self.path):
            raise self._spared("is an HDF5 file, perhaps an original")

    def _spared(self, why: str) -> OutputError:
        return OutputError(f"{self.path} {why}. Choose another output, or move that file away.")

    def _exists(self) -> OutputError:
        return OutputError(
            f"{self.path} already exists. Use --overwrite, which keeps under another name a .qem that holds "
            "anything more than the new one. Or choose another output."
            if starts_with(self.path, MAGIC)
            else f"{self.path} already exists. Choose another output or, if you do not need it, --overwrite."
        )


def verdict_path(path: Path) -> Path:
    """Return the path of the file that records a later verification of the .qem at `path`."""
    return path.with_name(f"{path.name}.verified")


def remove(path: Path) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _contains(output: Path, source: Path) -> bool:
    return source.exists() and any(map(output.samefile, (source, *source.resolve().parents)))


def _may_be_a_scan_of_another_kind(path: Path) -> bool:
    """Tell whether a file may be an original, and not a placeholder or a damaged .qem."""
    if not path.is_file() or starts_with(path, MAGIC) or not (size := path.stat().st_size):
        return False
    is_large = size > _LARGEST_PLACEHOLDER and path.suffix.lower() != ".qem"
    return is_large or starts_with(path, MAGIC_PREFIX) or bool(_DETECTOR_FORMATS.fullmatch(path.suffix))


def _is_zarr_array(path: Path) -> bool:
    """Tell whether a path is one Zarr array. A group is not, since its arrays may be named as chunks are."""
    is_node = any((path / name).is_file() for name in ("zarr.json", ".zarray"))
    return path.suffix == ".zarr" and is_node and not any(path.glob("*/zarr.json"))


class PartialFile:
    """A file that is being written under a temporary name."""

    def __init__(self, output: Output, path: Path, *, create: bool, keep_cached: bool = True) -> None:
        self.output, self.path, self._keep_cached = output, path, keep_cached
        # Starting write-back takes time too, so it has a thread of its own.
        self._flusher = Background("flush")
        self._started: deque[tuple[int, int, Future[None]]] = deque()
        with output.writing():
            self._descriptor = (
                output.create(path, os.O_RDWR | os.O_EXCL) if create else system.open_file(path, os.O_RDWR)
            )

    def write(self, data: bytes | Bytes, offset: int) -> None:
        with self.output.writing():
            system.write_at(self._descriptor, data, offset)

    def append(self, data: Bytes, offset: int) -> None:
        """Write at rising offsets, keeping the dirty pages bounded."""
        self.write(data, offset)
        # Only whole folios are sent off: the next write would have to wait for a partial one.
        start, stop = whole_folios(offset), whole_folios(offset + data.size)
        if stop > start:
            flush = self._flusher.start(
                partial(system.write_back, self._descriptor, start, stop - start, wait=False)
            )
            self._started.append((start, stop, flush))
        with self.output.syncing():
            if self._started and stop - self._started[0][0] > _DIRTY_BYTES:
                first, last = self._started[0][0], self._join_flushes(stop - _DIRTY_BYTES)
                system.write_back(self._descriptor, first, last - first, wait=True)
                if not self._keep_cached:  # now it costs no time
                    self._flusher.start(partial(system.drop_cached, self._descriptor, first, last - first))

    def read(self, data: Bytes, offset: int) -> int:
        with self.output.writing():
            return system.read_into(self._descriptor, data, offset)

    def truncate(self, size: int) -> None:
        with self.output.writing():
            os.ftruncate(self._descriptor, size)

    def sync(self) -> None:
        with self.output.syncing():
            self._join_flushes(math.inf)
            system.sync_file(self._descriptor)

    def drop_cached(self) -> None:
        """Make the next read come from storage. Only synced pages can be dropped."""
        with self.output.writing():
            system.drop_cached(self._descriptor)

    def close(self) -> None:
        self._flusher.stop()
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            with self.output.syncing():  # a network file system may report a failed write only now
                os.close(descriptor)
                self._join_flushes(math.inf)

    def _join_flushes(self, before: float) -> int:
        """Raise what the flushes that start before an offset raised. Returns where they stop."""
        stop = 0
        while self._started and self._started[0][0] < before:
            _, stop, flush = self._started.popleft()
            if not flush.cancelled():
                flush.result()
        return stop


def write_whole(output: Output, content: bytes, *, verify: bool = False) -> bool:
    """Write and publish a small file. Returns whether it was read back from storage first."""
    with output.staged() as path:
        with closing(PartialFile(output, path, create=True)) as file:
            file.write(content, 0)
            file.sync()
        if not verify:
            return False
        storage = FromStorage([path])
        with reading(path):
            if path.read_bytes() != content:
                raise MismatchError(f"{output.path} did not read back as written. Check its disk.")
        return storage.is_sure


def whole_folios(offset: int) -> int:
    return offset - offset % _FOLIO_BYTES
