"""File operations that differ between operating systems."""

import ctypes
import errno
import mmap
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qem_dask.util.memory import MIB, Bytes

if sys.platform == "win32":
    from qem_dask.storage import windows

    positioned = windows  # has preadv and pwrite
else:
    import fcntl

    positioned = os

_AT_FDCWD, _RENAME_NOREPLACE = -100, 1
_WAIT_BEFORE, _START_WRITING, _WAIT_AFTER = 1, 2, 4
_MS_INVALIDATE = 2
# NFS, SMB2 and CIFS refuse a lease whenever their server has granted none, whoever has the file open.
_NETWORK_FILE_SYSTEMS = {0x6969, 0xFE534D42, 0xFF534D42}
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM}
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700  # the modes of new files, until `Access.grant` opens them up


def _c_function(name: str, result: Any, *arguments: Any) -> Callable[..., Any] | None:
    """Find a function of the C library, or return None where the system lacks it."""
    if sys.platform == "win32":
        return None
    function = getattr(ctypes.CDLL(None, use_errno=True), name, None)
    if function is None:
        return None
    return ctypes.CFUNCTYPE(result, *arguments, use_errno=True)(
        ctypes.cast(function, ctypes.c_void_p).value or 0
    )


_int, _long, _text, _pointer = ctypes.c_int, ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p
_renameat2 = _c_function("renameat2", _int, _int, _text, _int, _text, _int)
_sync_file_range = _c_function("sync_file_range", _int, _int, _long, _long, _int)
_mmap = _c_function("mmap", _long, _pointer, _long, _int, _int, _int, _long)
_munmap = _c_function("munmap", _int, _pointer, _long)
_mincore = _c_function("mincore", _int, _pointer, _long, _pointer)
_msync = _c_function("msync", _int, _pointer, _long, _int)
_fstatfs = _c_function("fstatfs", _int, _int, _pointer)


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def open_file(path: Path, flags: int = os.O_RDONLY) -> int:
    """Open a file. One that this creates is private, until `Access.grant` opens it up."""
    if sys.platform == "win32":
        return windows.open_file(path, flags)
    return os.open(path, flags, PRIVATE_FILE)


def read_into(descriptor: int, buffer: Bytes, offset: int) -> int:
    """Fill `buffer` from `offset`. Returns the bytes read: fewer only at the end of the file."""
    done = 0
    while done < buffer.size:
        if sys.platform == "win32" or hasattr(os, "preadv"):
            count = positioned.preadv(descriptor, [buffer[done:].data], offset + done)
        else:  # a Python that was built for macOS 10
            count = len(data := os.pread(descriptor, min(buffer.size - done, 64 * MIB), offset + done))
            buffer[done : done + count] = np.frombuffer(data, np.uint8)
        if not count:
            break
        done += count
    return done


def write_at(descriptor: int, data: bytes | Bytes, offset: int) -> None:
    view = memoryview(data) if isinstance(data, bytes) else data.data
    while view:
        count = positioned.pwrite(descriptor, view, offset)
        view, offset = view[count:], offset + count


def sync_file(descriptor: int) -> None:
    if sys.platform == "darwin":  # plain fsync leaves the data in the drive's cache
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (*_UNSUPPORTED, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def sync_path(path: Path) -> None:
    """Sync a file or a folder. Some systems cannot sync a folder, and do not need to."""
    is_folder = path.is_dir()
    if is_folder and sys.platform == "win32":
        return
    descriptor = open_file(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        sync_file(descriptor)
    except OSError as error:
        if not is_folder or error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def write_back(descriptor: int, offset: int, size: int, *, wait: bool) -> None:
    """Move a range towards the disk, to bound dirty pages. This makes nothing durable."""
    if _sync_file_range is not None:
        flags = _WAIT_BEFORE | _START_WRITING | _WAIT_AFTER if wait else _START_WRITING
        if _sync_file_range(descriptor, offset, size, flags) == 0:
            return
        # The kernel reports a failed write once, so an error here must not be left to fsync.
        if ctypes.get_errno() not in _UNSUPPORTED:
            raise _last_error()
    if wait and sys.platform != "win32":  # Windows holds a fast writer back by itself
        os.fsync(descriptor)


def drop_cached(descriptor: int, offset: int = 0, size: int = 0) -> None:
    """Drop a range's clean pages from the page cache, where the system offers that. Size 0 is the rest."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)
    elif _msync:  # macOS
        rest = os.fstat(descriptor).st_size - offset
        with _mapped(descriptor, offset, min(size or rest, rest)) as mapping:
            if mapping:
                _msync(*mapping, _MS_INVALIDATE)


def cached_pages(descriptor: int, offset: int, size: int) -> NDArray[np.bool_] | None:
    """Tell which pages of a range are in the page cache, or return None where that cannot be asked."""
    if sys.platform == "linux" and os.geteuid() not in (0, os.fstat(descriptor).st_uid):
        return None  # it would call every page cached
    with _mapped(descriptor, offset, size) as mapping:
        if not (mapping and _mincore):
            return None
        pages = np.empty(-(-mapping[1] // mmap.PAGESIZE), np.uint8)
        failed = _mincore(*mapping, pages.ctypes.data)
    return None if failed else (pages & 1).astype(bool)


@contextmanager
def _mapped(descriptor: int, offset: int, size: int) -> Iterator[tuple[int, int] | None]:
    """Yield the address and size of a read-only mapping of a range's pages, or None if there can be none."""
    skipped, address = offset % mmap.PAGESIZE, -1
    if _mmap and size > 0:
        address = _mmap(None, skipped + size, 1, 1, descriptor, offset - skipped)  # read-only, shared
    try:
        yield None if address == -1 else (address, skipped + size)
    finally:
        if _munmap and address != -1:
            _munmap(address, skipped + size)


def read_past_cache(path: Path, offset: int, size: int) -> memoryview | None:
    """Read from the disk itself, or return None where that cannot be done. Give multiples of 64 KiB."""
    if sys.platform == "win32":
        return windows.read_from_disk(path, offset, size)
    if not hasattr(os, "O_DIRECT"):
        return None
    buffer = memoryview(mmap.mmap(-1, size))  # it must start on a page
    try:
        with open(open_file(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
            file.seek(offset)
            return buffer[: file.readinto(buffer)]
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            return None
        raise


def is_open_for_writing(path: Path) -> bool | None:
    """Ask the kernel whether any process has a file open, or mapped, for writing. None if it will not say.

    Linux grants a read lease only on a file that has no writer, and only to the file's owner or to root.
    """
    if sys.platform == "win32":
        return windows.is_open_for_writing(path)
    if sys.platform != "linux":
        return None
    try:
        descriptor = open_file(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        return True if isinstance(error, BlockingIOError) else None  # a file server holds a write lease
    try:
        # A writer who comes during the lease has us signalled. This signal is ignored, and SIGIO is fatal.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return None if _is_on_network(descriptor) else True
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return False


def is_locked_by_a_writer(path: Path) -> bool:
    """Tell whether a file is locked as HDF5 locks one that it writes. Anyone may ask, also over NFS."""
    if sys.platform == "win32":
        return False
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _is_on_network(descriptor: int) -> bool:
    status = (ctypes.c_ulong * 32)()  # room for a struct statfs, whose first field is the type
    return bool(_fstatfs and _fstatfs(descriptor, status) == 0 and status[0] in _NETWORK_FILE_SYSTEMS)


def is_in_memory(descriptor: int) -> bool:
    """Tell whether a file lies on a Linux tmpfs, the only writable file system that has seals."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # a Python built on old headers lacks the name
            fcntl.fcntl(descriptor, fcntl.F_GET_SEALS)
            return True
    return False


def changed_ns(path: Path, status: os.stat_result) -> int:
    """Return when a file's bytes or attributes last changed. No copy can set this time."""
    if sys.platform == "win32":
        return windows.changed_ns(path)
    return status.st_ctime_ns


def try_lock(descriptor: int) -> bool | None:
    """Lock a file until it is closed.

    Returns False if it is locked already, or None where there are no locks.
    """
    if sys.platform == "win32":
        return windows.try_lock(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def replace(source: Path, target: Path) -> None:
    if sys.platform == "win32":
        windows.rename(source, target, replace=True)
    else:
        os.replace(source, target)


def rename_without_replacing(source: Path, target: Path) -> None:
    """Give a file or folder its final name, or raise FileExistsError."""
    if sys.platform == "win32":
        windows.rename(source, target, replace=False)
        return
    if _renameat2 is not None:
        old, new = os.fsencode(source), os.fsencode(target)
        if _renameat2(_AT_FDCWD, old, _AT_FDCWD, new, _RENAME_NOREPLACE) == 0:
            return
        if ctypes.get_errno() not in _UNSUPPORTED:
            raise _last_error()
    if source.is_dir() or not _link(source, target):
        _rename_onto_claim(source, target)


def _link(source: Path, target: Path) -> bool:
    try:
        os.link(source, target)
    except OSError as error:
        # NFS may report failure for a link that it made.
        if not (target.exists() and target.samefile(source)):
            if error.errno in _UNSUPPORTED:
                return False
            raise
    source.unlink()
    return True


def _rename_onto_claim(source: Path, target: Path) -> None:
    if source.is_dir():
        target.mkdir()
    else:
        os.close(open_file(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
    try:
        os.rename(source, target)
    except OSError:
        (os.rmdir if source.is_dir() else os.unlink)(target)
        raise


def bytes_in(paths: Iterable[Path]) -> int:
    """Add up the sizes of files, and of all the files in folders."""
    return sum(each.stat().st_size for path in paths for each in (path, *path.rglob("*")) if each.is_file())
