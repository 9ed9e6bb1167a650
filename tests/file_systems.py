"""Faults of disks, and file systems that lack a feature. `patch` is a `monkeypatch.setattr`.

A `call` is one of the operating system's points in `faults.POINTS`.
"""

import errno
import os
from types import SimpleNamespace

import faults


def failing(function, number, when=lambda *_: True):
    """Wrap a function, so that it raises the error `number` whenever `when` accepts its arguments."""

    def stand_in(*arguments, **options):
        if when(*arguments):
            raise OSError(number, os.strerror(number))
        return function(*arguments, **options)

    return stand_in


def fail(patch, call, number, when):
    """Make a call raise the error `number` whenever `when` accepts its arguments."""
    faults.swap(patch, call, failing(faults.current(call), number, when))


def observe(patch, call, observer):
    """Show `observer` the first argument of a call, each time before the call is made."""

    def observed(original, *arguments, **options):
        observer(arguments[0])
        return original(*arguments, **options)

    faults.wrap(patch, call, observed)


def write_at_most(patch, size):
    """Make the system take only the first `size` bytes of each write."""
    faults.wrap(
        patch, "system write", lambda pwrite, descriptor, data, at: pwrite(descriptor, data[:size], at)
    )


def lack_locks(patch):
    faults.swap(patch, "lock", lambda descriptor: None)


def lock_within_one_host(patch):
    """Grant every lock, as such a mount does when the holder is on another host."""
    faults.swap(patch, "lock", lambda descriptor: True)


def lack_no_replace_renames(patch):
    faults.swap(patch, "renameat2", None)


def lack_write_back(patch):
    faults.swap(patch, "sync_file_range", None)


def sync_as_macos(patch, refusal):
    """Sync a file as on a Mac that answers F_FULLFSYNC with the error `refusal`, if that is not None.

    Returns the syncs that were done, and the name of any error that was raised.
    """
    done = []
    system, _ = faults.locate("sync")
    full_sync = failing(lambda *_: done.append("full"), refusal or 0, lambda *_: refusal)
    patch(system, "sys", SimpleNamespace(platform="darwin"))
    patch(system, "fcntl", SimpleNamespace(F_FULLFSYNC=51, fcntl=full_sync), raising=False)
    patch(os, "fsync", lambda descriptor: done.append("plain"))
    try:
        system.sync_file(0)
    except OSError as error:
        done.append(errno.errorcode[error.errno])
    return done
