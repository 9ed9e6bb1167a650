"""What tests do differently on Windows, or cannot do there."""

import asyncio
import ctypes
import os
import re
import selectors
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

IS_WINDOWS = sys.platform == "win32"
IS_WINE = IS_WINDOWS and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
KILLED = signal.SIGTERM if IS_WINDOWS else -signal.SIGKILL  # the exit status of a process that psutil killed


def _never_sleeping_long(select):
    return lambda selector, timeout=None: select(selector, 0.1 if timeout is None else timeout)


if IS_WINE:  # which now and then loses the byte that is to wake an event loop, such as Zarr's
    for selector in (asyncio.IocpProactor, selectors.SelectSelector):
        selector.select = _never_sleeping_long(selector.select)


def posix_only(lacking):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows has no {lacking}")


def _can_link():
    """Windows allows it only to some users, and Wine only pretends."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "link").symlink_to("target")
        except OSError:
            return False
        return Path(folder, "link").is_symlink()


CAN_LINK = _can_link()
windows_only = pytest.mark.skipif(not IS_WINDOWS, reason="only Windows behaves so")
needs_symlinks = pytest.mark.skipif(not CAN_LINK, reason="symbolic links cannot be made here")
kills_a_peer = pytest.mark.skipif(IS_WINE, reason="Wine may keep the connections of a killed process open")
meets_a_hang = pytest.mark.skipif(IS_WINE, reason="Wine does not tell the processor time of another process")
lists_sockets = pytest.mark.skipif(IS_WINE, reason="Wine does not say which process has a socket")
needs_tmpfs = pytest.mark.skipif(
    sys.platform != "linux" or not os.path.isdir("/dev/shm"), reason="there is no tmpfs"
)
needs_pipes = posix_only("named pipes among its files")


def literal(path):
    """For a pattern, in which Windows' backslashes would be escapes."""
    return re.escape(str(path))


def make_pipe(path):
    os.mkfifo(path)


@contextmanager
def while_frozen(driver):
    """It was started to `pause`, and goes on once it is finished."""
    assert driver.stdout.readline() == "paused\n", driver.communicate()
    process = psutil.Process(driver.pid)
    process.suspend()
    try:
        yield
    finally:
        process.resume()
