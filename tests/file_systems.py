"""Faults of disks, and file systems that lack a feature. `patch` is a `monkeypatch.setattr`."""

import errno
import os
from types import SimpleNamespace

from qem_dask.storage import system

# The named calls to the operating system. All but `open`, which takes a path, take a descriptor first.
CALLS = {
    "open": "open_file",
    "write": "write_at",
    "write back": "write_back",
    "sync": "sync_file",
    "lock": "try_lock",
}


def failing(function, number, when=lambda *_: True):
    """Wrap a function, so that it raises the error `number` whenever `when` accepts its arguments."""

    def stand_in(*arguments, **options):
        if when(*arguments):
            raise OSError(number, os.strerror(number))
        return function(*arguments, **options)

    return stand_in


def fail(patch, call, number, when):
    """Make a call raise the error `number` whenever `when` accepts its arguments."""
    patch(system, CALLS[call], failing(getattr(system, CALLS[call]), number, when))


def observe(patch, call, observer):
    """Show `observer` the first argument of a call, each time before the call is made."""
    original = getattr(system, CALLS[call])

    def observed(*arguments, **options):
        observer(arguments[0])
        return original(*arguments, **options)

    patch(system, CALLS[call], observed)


def write_at_most(patch, size):
    """Make the system take only the first `size` bytes of each write."""
    pwrite = system.positioned.pwrite
    patch(system.positioned, "pwrite", lambda descriptor, data, at: pwrite(descriptor, data[:size], at))


def lack_locks(patch):
    patch(system, CALLS["lock"], lambda descriptor: None)


def lock_within_one_host(patch):
    """Grant every lock, as such a mount does when the holder is on another host."""
    patch(system, CALLS["lock"], lambda descriptor: True)


def lack_no_replace_renames(patch):
    patch(system, "_renameat2", None)


def lack_write_back(patch):
    patch(system, "_sync_file_range", None)


def sync_as_macos(patch, refusal):
    """Sync a file as on a Mac that answers F_FULLFSYNC with the error `refusal`, if that is not None.

    Returns the syncs that were done, and the name of any error that was raised.
    """
    done = []
    full_sync = failing(lambda *_: done.append("full"), refusal or 0, lambda *_: refusal)
    patch(system, "sys", SimpleNamespace(platform="darwin"))
    patch(system, "fcntl", SimpleNamespace(F_FULLFSYNC=51, fcntl=full_sync), raising=False)
    patch(os, "fsync", lambda descriptor: done.append("plain"))
    try:
        system.sync_file(0)
    except OSError as error:
        done.append(errno.errorcode[error.errno])
    return done
