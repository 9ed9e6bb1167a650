"""Open HDF5 files, explain why one cannot be opened, and follow links without HDF5's guesswork.

When a linked file is absent, HDF5 tries the working directory and says nothing. So the converter never lets
HDF5 follow an external link.
"""

import errno
import filecmp
import os
import posixpath
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import h5py
import hdf5plugin  # noqa: F401  (registers the filters)

from qem_dask.errors import IncompleteSourceError, QemError, SourceError
from qem_dask.storage.files import HDF5_SIGNATURE, reading
from qem_dask.storage.system import read_into
from qem_dask.util.memory import plain_bytes

_MOST_LINK_HOPS = 16
_DISK_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE)
# What h5py raises for a damaged file.
HDF5_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)
_SMALLEST_USER_BLOCK = 512  # larger ones are powers of two
_LONGEST_SUPERBLOCK = 128
# By the superblock's version: where it gives the width of an address, and where its addresses start.
_SUPERBLOCK_FIELDS = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}
_CONTINUATION_MESSAGE, _TIME_MESSAGE = 16, 18
_FIRST_READ, _LARGEST_BLOCK, _MOST_BLOCKS = 8192, 65536, 64
_LONGEST_PREFIX = 34  # of an object header
_CHECKSUM_BYTES = 4


class Location(NamedTuple):
    """The file that holds an HDF5 object, and the object's path there."""

    path: Path
    name: str  # within the file; every link on the way is a hard link


class NotHdf5Error(SourceError):
    """A file has no HDF5 signature."""


def missing_file(path: Path) -> IncompleteSourceError:
    """Make the error for a file that is not there, saying so if the file is still being written."""
    unfinished = path.with_name(path.name + ".tmp")
    hint = f" ({unfinished.name} is still being written)" if unfinished.exists() else ""
    return IncompleteSourceError(f"{path} is missing{hint}.")


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open a file for reading, whatever locks it has. HDF5's errors in the block become SourceErrors."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe would block
        raise SourceError(f"{path} is not a file. Put the acquisition's own file there.")
    try:
        with ExitStack() as stack, _open(path, stack) as file:
            yield file
    except QemError:
        raise
    except HDF5_ERRORS as error:
        raise _diagnose(path, error) from None


def _open(path: Path, stack: ExitStack) -> h5py.File:
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "locking" in str(error):  # this process has it open already, and the settings must match
            return h5py.File(path, "r")
        if "already open for write" not in str(error):
            raise
    # The newest file format is also marked while a writer holds it, or if one crashed. HDF5 heeds
    # the mark only through drivers that can lock. Should the writer go on, the time stamps tell.
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_fileobj_driver(h5py.h5fd.fileobj_driver, stack.enter_context(path.open("rb")))
    return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, access))


def _diagnose(path: Path, error: Exception) -> SourceError:
    """Turn an error of HDF5 into one that names the file, the likely cause and the way out."""
    with reading(path), path.open("rb") as file:
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise OSError(error.errno, os.strerror(error.errno))
        start = file.read(_LONGEST_SUPERBLOCK)
    if start.startswith(HDF5_SIGNATURE) and (b"NCSAfami" in start or b"NCSAmult" in start):
        return SourceError(f"{path} is one part of an HDF5 file in several parts. Join them with h5repack.")
    surplus, advice = bytes_past_end(path), "Copy it again from where it was recorded."
    if surplus is not None and surplus < 0:
        return IncompleteSourceError(f"{path} is truncated: it lacks {-surplus:,} bytes or more. {advice}")
    if "signature not found" in str(error):
        return NotHdf5Error(
            f"{path} is not HDF5, nor of another kind that qem_dask knows. Pass a scan's _master.h5, or a "
            "file that ends in .mib, .xml, .raw, .dm3, .dm4, .mrc, .blo, .npy, .zarr or .zip. "
            "Read any other in Python, and convert the array."
        )
    if "lock" in str(error).partition("(")[2].split():
        return SourceError(
            f"{path} is locked. Close the program that holds it, or unset HDF5_USE_FILE_LOCKING."
        )
    if "bad superblock version" in str(error):
        return SourceError(
            f"{path} says that it is in a later version of HDF5. Upgrade h5py, or else check the file."
        )
    if surplus:  # a writer brings the superblock up to date last
        return IncompleteSourceError(
            f"{path} was not closed by its writer, or is damaged ({error}). {advice}"
        )
    return SourceError(f"{path} is damaged ({error}). {advice}")


def linked_path(holder: Path, target: str) -> Path:
    """Find the file that `holder` names. An absolute name may date from before the folder was moved."""
    if not (target.startswith("/") or (":" in target and PureWindowsPath(target).is_absolute())):
        return _relative_to(holder, target)
    named, beside = Path(os.path.normpath(target)), _relative_to(holder, PureWindowsPath(target).name)
    if not (named.is_absolute() and os.path.exists(named)):
        return beside
    if beside == holder or not os.path.exists(beside):
        return holder if named.samefile(holder) else named
    with reading(named):
        if named.samefile(beside) or filecmp.cmp(named, beside):
            return beside
    raise SourceError(
        f"{holder} links to {named}, but a different {beside.name} lies beside it. "
        "Move away the one that is not part of this acquisition."
    )


def _relative_to(holder: Path, name: str) -> Path:
    """Resolve a relative name. If `holder` is a symbolic link, the file may lie beside either end."""
    near = holder.parent / name
    if ".." in near.parts:
        near = near.parent.resolve() / near.name
    if os.path.exists(near) or not holder.is_symlink():
        return near
    return _relative_to(holder.resolve(), name)


def locate(file: h5py.File, name: str, hops: int = _MOST_LINK_HOPS) -> Location | None:
    """Follow `name` through soft and external links. Returns None if nothing has that name."""
    path, reached = Path(file.filename), "/"
    parts = [part for part in name.split("/") if part not in ("", ".")]
    for index, part in enumerate(parts):
        group = file[reached]
        link = group.get(part, getlink=True) if isinstance(group, h5py.Group) else None
        if link is None or not hops:
            return None
        if isinstance(link, h5py.HardLink):
            reached = posixpath.join(reached, part)
        elif isinstance(link, h5py.SoftLink):
            return locate(file, posixpath.join(reached, link.path, *parts[index + 1 :]), hops - 1)
        else:
            target = linked_path(path, link.filename)
            if not target.exists():
                raise missing_file(target)
            with open_hdf5(target) as other:
                return locate(other, posixpath.join(link.path, *parts[index + 1 :]), hops - 1)
    return Location(path, reached)


@contextmanager
def open_object(holder: h5py.File, location: Location) -> Iterator[Any]:
    """Open the object at `location`, which is in the open file `holder` or in another."""
    if location.path == Path(holder.filename):
        yield holder[location.name]
    else:
        with open_hdf5(location.path) as file:
            yield file[location.name]


def bytes_past_end(path: Path) -> int | None:
    """Count the bytes after the end that the superblock records. HDF5 ignores such bytes.

    The result is negative for a truncated file, and None if there is no superblock that can be read.
    """
    with reading(path), path.open("rb", buffering=0) as file:
        size, start = os.fstat(file.fileno()).st_size, 0
        while not (block := file.read(_LONGEST_SUPERBLOCK)).startswith(HDF5_SIGNATURE):
            if size < len(HDF5_SIGNATURE) and HDF5_SIGNATURE.startswith(block):
                return size - _LONGEST_SUPERBLOCK
            start = file.seek(max(2 * start, _SMALLEST_USER_BLOCK))
            if start >= size:
                return None
    if len(block) < _LONGEST_SUPERBLOCK:  # with its root group, every file is longer
        return len(block) - _LONGEST_SUPERBLOCK
    if (version := block[len(HDF5_SIGNATURE)]) not in _SUPERBLOCK_FIELDS:
        return None
    width_at, at = _SUPERBLOCK_FIELDS[version]
    width = block[width_at]
    base, end = (int.from_bytes(block[at + index * width :][:width], "little") for index in (0, 2))
    return size - (start + end - base)


# Reading metadata without HDF5, which takes a millisecond for each file and holds a global lock


class UnusualFileError(Exception):
    """A file is damaged, or has a form that is left to HDF5."""


class _Block(NamedTuple):
    """A run of metadata, which HDF5 reads as a whole."""

    address: int
    place: range  # among all that was read
    has_checksum: bool
    pointer: range | None  # the field that gives its address, if that differs from file to file


class Metadata:
    """Reads the blocks of a file's metadata, and keeps them one after another.

    A *field* is a range of the kept bytes. Addresses and sizes have 8 bytes.
    """

    def __init__(self, descriptor: int, base: int = 0) -> None:
        """Read an open file, whose addresses count from `base`: the end of its user block."""
        self._descriptor, self._base = descriptor, base
        self._start = self._read(0, _FIRST_READ)
        self.kept = bytearray()
        self.blocks: list[_Block] = []
        self.varying: list[range] = []  # the fields in which files with the same objects differ

    def __getitem__(self, field: range) -> bytes:
        return bytes(self.kept[field.start : field.stop])

    def number(self, field: range) -> int:
        return int.from_bytes(self.kept[field.start : field.stop], "little")

    def block(
        self, address: int, size: int, *, has_checksum: bool = False, pointer: range | None = None
    ) -> range:
        """Read and keep a block. Returns its field, without the checksum."""
        content, place = self._bytes(address, size), range(len(self.kept), len(self.kept) + size)
        self.kept += content
        self.blocks.append(_Block(address, place, has_checksum, pointer))
        if len(content) != size or len(self.blocks) > _MOST_BLOCKS:
            raise UnusualFileError
        if has_checksum:
            self.varying.append(place[-_CHECKSUM_BYTES:])
            return place[:-_CHECKSUM_BYTES]
        return place

    def messages(self, address: int) -> Iterator[tuple[int, int, range]]:
        """Yield the type, flags and field of an object header's messages.

        The header's times, and the addresses of its further blocks, are noted as `varying`.
        """
        header = self._bytes(address, _LONGEST_PREFIX).ljust(_LONGEST_PREFIX, b"\0")
        is_new = header.startswith(b"OHDR\x02")
        if is_new:
            has_times, has_limits, has_order = header[5] & 0x20, header[5] & 0x10, header[5] & 0x04
            times = slice(6, 22 if has_times else 6)
            at = times.stop + (4 if has_limits else 0)
            start = at + (1 << (header[5] & 3))
            size = int.from_bytes(header[at:start], "little") + _CHECKSUM_BYTES
            prefix = struct.Struct("<BHB2x" if has_order else "<BHB")
        elif header[0] == 1:
            times, start, size = slice(0), 16, int.from_bytes(header[8:12], "little")
            prefix = struct.Struct("<HHB3x")
        else:
            raise UnusualFileError
        first = self.block(address, start + size, has_checksum=is_new)
        self.varying.append(first[times])
        areas = [first[start:]]
        for area in areas:  # which grow meanwhile
            at = 0
            while at + prefix.size <= len(area):
                kind, size, flags = prefix.unpack_from(self.kept, area[at])
                at += prefix.size + size
                content = area[at - size : at]
                if kind == _CONTINUATION_MESSAGE:
                    pointer, length = content[:8], self.number(content[8:16])
                    self.varying.append(pointer)
                    further = self.block(self.number(pointer), length, has_checksum=is_new, pointer=pointer)
                    areas.append(further[4 * is_new :])
                elif kind == _TIME_MESSAGE:
                    self.varying.append(content[4:8])
                else:
                    yield kind, flags, content

    def read_superblock(self) -> tuple[int, range]:
        """Keep the superblock. Returns the address of the root group, and the field with the file's size."""
        version = self._start[len(HDF5_SIGNATURE) :][:1]
        if not self._start.startswith(HDF5_SIGNATURE) or version not in (b"\0", b"\2", b"\3"):
            raise UnusualFileError
        is_old = version == b"\0"
        block = self.block(0, 96 if is_old else 48, has_checksum=not is_old)
        width_at, at = _SUPERBLOCK_FIELDS[version[0]]
        base, extension, _, driver_or_root = struct.unpack_from("<4q", self[block], at)
        is_plain = (base, extension, *self[block[width_at : width_at + 2]]) == (0, -1, 8, 8)
        if not is_plain or (is_old and driver_or_root != -1):
            raise UnusualFileError
        self.varying.append(end := block[at + 16 : at + 24])
        return self.number(block[64:72]) if is_old else int(driver_or_root), end

    def read_members(self, symbol_table: range) -> None:
        """Keep the blocks in which a small group of the oldest format lists its members."""
        tree = self.block(self.number(symbol_table[:8]), 48)
        heap = self.block(self.number(symbol_table[8:16]), 32)
        if self[tree[:8]] != b"TREE\0\0\1\0":  # a leaf with one entry
            raise UnusualFileError
        members = self.number(tree[32:40])
        self.block(members + 8, 40 * self.number(self.block(members, 8)[6:]))
        self.block(self.number(heap[24:]), self.number(heap[8:16]))

    def read_alike(self, model: "Metadata") -> bool:
        """Keep the blocks that `model` has of another file, and tell whether only varying fields differ.

        Nothing is parsed, so this costs little more than opening the file.
        """
        for address, place, _, pointer in model.blocks:
            self.kept += self._bytes(self.number(pointer) if pointer else address, len(place))
            if len(self.kept) != place.stop:
                return False
        masked = self.kept.copy()
        for field in model.varying:
            masked[field.start : field.stop] = model.kept[field.start : field.stop]
        checksummed = (block.place for block in model.blocks if block.has_checksum)
        return masked == model.kept and all(
            self[place] == model[place] or _has_valid_checksum(self[place]) for place in checksummed
        )

    def _bytes(self, address: int, size: int) -> bytes:
        if not (0 <= address < 2**62 and size <= _LARGEST_BLOCK):
            raise UnusualFileError
        is_at_start = address + size <= len(self._start)
        return self._start[address : address + size] if is_at_start else self._read(address, size)

    def _read(self, address: int, size: int) -> bytes:
        buffer = plain_bytes(size)
        return buffer[: read_into(self._descriptor, buffer, self._base + address)].tobytes()


def _has_valid_checksum(block: bytes) -> bool:
    """Check the last four bytes of a block of metadata, which are Bob Jenkins' lookup3 hash of the others."""
    size, mask = len(block) - _CHECKSUM_BYTES, 0xFFFFFFFF
    rounds = list(struct.iter_unpack("<3I", block[:size] + bytes(-size % 12)))
    a = b = c = 0xDEADBEEF + size
    for left, (x, y, z) in zip(reversed(range(len(rounds))), rounds, strict=True):
        a, b, c = (a + x) & mask, (b + y) & mask, (c + z) & mask
        for turn in (4, 6, 8, 16, 19, 4) if left else ():
            a, b, c = b, (c + b) & mask, ((a - c) ^ (c << turn | c >> 32 - turn)) & mask
    a, b, c = c, a, b
    for turn in (14, 11, 25, 16, 4, 14, 24):
        a, b, c = b, c, ((a ^ c) - (c << turn | c >> 32 - turn)) & mask
    return c == int.from_bytes(block[size:], "little")
