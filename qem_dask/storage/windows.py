"""Windows' own file calls, for `system.py`. Python offers none of these there."""

import ctypes
import errno
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic, sleep

import numpy as np

assert sys.platform == "win32"

import msvcrt
from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPDWORD, LPVOID

_READ, _WRITE = 0x80000000, 0x40000000
_SHARE_WRITING, _SHARE_ALL = 2, 7  # all: reading, writing, and deleting or renaming
_READ_ATTRIBUTES, _BASIC_INFORMATION = 0x80, 0
_NO_BUFFERING, _FOLDERS_TOO = 0x20000000, 0x02000000
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_REPLACE_EXISTING, _WRITE_THROUGH = 1, 8
_EXCLUSIVE_AT_ONCE = 3
_ACCESS_DENIED, _SHARING_VIOLATION, _LOCK_VIOLATION, _END_OF_FILE = 5, 32, 33, 38
_LONGEST_TRANSFER = 1 << 30
_LARGEST_SECTOR = 1 << 16
_UNIX_EPOCH = 116_444_736_000_000_000  # in Windows' ticks of 100 ns
# A lock keeps others from reading its bytes, so it takes one that no file has.
_LOCKED_BYTE = 1 << 62
# Virus scanners, indexers and our own readers hold a file for a moment.
_TIMEOUT_SECONDS, _PAUSE_SECONDS = 5.0, 0.02


class _Overlapped(ctypes.Structure):
    _fields_ = (("status", LPVOID), ("count", LPVOID), ("offset", ctypes.c_uint64), ("event", HANDLE))


_kernel, _Place = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.POINTER(_Overlapped)
_kernel.CreateFileW.argtypes = (LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
_kernel.CreateFileW.restype = HANDLE
_kernel.ReadFile.argtypes = _kernel.WriteFile.argtypes = (HANDLE, LPVOID, DWORD, LPDWORD, _Place)
_kernel.LockFileEx.argtypes = (HANDLE, DWORD, DWORD, DWORD, DWORD, _Place)
_kernel.CloseHandle.argtypes = (HANDLE,)
_kernel.GetFileInformationByHandleEx.argtypes = (HANDLE, DWORD, LPVOID, DWORD)
_kernel.MoveFileExW.argtypes = (LPCWSTR, LPCWSTR, DWORD)


def open_file(path: Path, flags: int) -> int:
    """Open a file so that it can be renamed or deleted meanwhile, which `os.open` does not allow."""
    access = _READ | _WRITE if flags & os.O_RDWR else _WRITE if flags & os.O_WRONLY else _READ
    creation = _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS if flags & os.O_CREAT else _OPEN_EXISTING
    return msvcrt.open_osfhandle(_open(path, access, creation=creation), os.O_NOINHERIT)


def preadv(descriptor: int, buffers: list[memoryview], offset: int) -> int:
    return _transfer("ReadFile", msvcrt.get_osfhandle(descriptor), buffers[0], offset)


def pwrite(descriptor: int, data: memoryview, offset: int) -> int:
    return _transfer("WriteFile", msvcrt.get_osfhandle(descriptor), data, offset)


def read_from_disk(path: Path, offset: int, size: int) -> memoryview:
    """Read past the system's cache, which needs whole sectors and a buffer that starts on a page."""
    skipped = offset % _LARGEST_SECTOR
    buffer = memoryview(mmap.mmap(-1, -(-(skipped + size) // _LARGEST_SECTOR) * _LARGEST_SECTOR))
    with _closing(_open(path, _READ, flags=_NO_BUFFERING)) as handle:
        count = _transfer("ReadFile", handle, buffer, offset - skipped)
    return buffer[skipped : min(count, skipped + size)]


def is_open_for_writing(path: Path) -> bool:
    """Tell whether any program, also on another host of a share, has a file open for writing.

    For that instant, none can open it to write.
    """
    try:
        with _closing(_open(path, _READ, sharing=_SHARE_ALL & ~_SHARE_WRITING)):
            return False
    except OSError as error:
        return error.winerror == _SHARING_VIOLATION


def changed_ns(path: Path) -> int:
    """Return what `st_ctime_ns` gives on other systems. On Windows that field is the time of creation."""
    times = (ctypes.c_int64 * 5)()  # created, read, written, changed; then the attributes
    with _closing(_open(path, _READ_ATTRIBUTES, flags=_FOLDERS_TOO)) as handle:
        if not _kernel.GetFileInformationByHandleEx(handle, _BASIC_INFORMATION, times, ctypes.sizeof(times)):
            raise _last_error(path)
    return (int(times[3]) - _UNIX_EPOCH) * 100


def try_lock(descriptor: int) -> bool | None:
    handle, place = msvcrt.get_osfhandle(descriptor), _Overlapped(offset=_LOCKED_BYTE)
    if _kernel.LockFileEx(handle, _EXCLUSIVE_AT_ONCE, 0, 1, 0, place):
        return True
    return False if ctypes.get_last_error() == _LOCK_VIOLATION else None


def rename(source: Path, target: Path, *, replace: bool) -> None:
    """Rename with write-through, because Windows cannot sync a folder."""
    flags = _WRITE_THROUGH | (_REPLACE_EXISTING if replace else 0)
    deadline = monotonic() + _TIMEOUT_SECONDS
    while not _kernel.MoveFileExW(os.fspath(source), os.fspath(target), flags):
        if ctypes.get_last_error() not in (_ACCESS_DENIED, _SHARING_VIOLATION):
            raise _last_error(source)
        if monotonic() > deadline:
            raise PermissionError(errno.EACCES, "It is open in a program, or read-only", os.fspath(target))
        sleep(_PAUSE_SECONDS)


def _open(
    path: Path, access: int, *, sharing: int = _SHARE_ALL, creation: int = _OPEN_EXISTING, flags: int = 0
) -> int:
    handle: int = _kernel.CreateFileW(os.fspath(path), access, sharing, None, creation, flags, None)
    if handle == HANDLE(-1).value:
        raise _last_error(path)
    return handle


@contextmanager
def _closing(handle: int) -> Iterator[int]:
    try:
        yield handle
    finally:
        _kernel.CloseHandle(handle)


def _transfer(call: str, handle: int, view: memoryview, offset: int) -> int:
    """Read or write at an offset. Windows runs one handle's calls serially, so each task opens its own."""
    address, size = np.frombuffer(view, np.uint8).ctypes.data, min(view.nbytes, _LONGEST_TRANSFER)
    count = DWORD()
    succeeded = getattr(_kernel, call)(handle, address, size, count, _Overlapped(offset=offset))
    if not succeeded and ctypes.get_last_error() != _END_OF_FILE:
        raise _last_error()
    return count.value


def _last_error(path: Path | None = None) -> OSError:
    code = ctypes.get_last_error()
    return OSError(None, ctypes.FormatError(code).rstrip(". \r\n"), path and os.fspath(path), code)
