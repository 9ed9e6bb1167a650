"""What tests do differently on Windows, or cannot do there."""

import os
import re
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from faults import wait_until

IS_WINDOWS = sys.platform == "win32"
KILLED = signal.SIGTERM if IS_WINDOWS else -signal.SIGKILL  # the exit status of a process that psutil killed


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
needs_pipes = posix_only("named pipes among its files")


def literal(path):
    """For a pattern, in which Windows' backslashes would be escapes."""
    return re.escape(str(path))


def make_pipe(path):
    os.mkfifo(path)


@contextmanager
def while_frozen(process):
    """It suspends itself, and goes on afterwards."""
    process = psutil.Process(process.pid)
    try:
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()
