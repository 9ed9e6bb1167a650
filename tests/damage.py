"""What disks and copies do to files."""

import errno
import os

import faults
import numpy as np
import pytest


def overwrite(path, start, size, fill=None):
    """With noise in which no byte stays as it was, or with one value."""
    content = np.fromfile(path, np.uint8)
    part = content[start : start + size]
    part[:] = part ^ np.random.default_rng(start).integers(1, 256, part.size) if fill is None else fill
    content.tofile(path)


def fail_reads(monkeypatch, path, start, size):
    """As bad sectors do, until the file is replaced."""
    if not hasattr(*faults.locate("system read")):
        pytest.skip("the fault is planted in preadv")
    status = path.stat()

    def failing(preadv, descriptor, buffers, offset):
        is_hit = offset < start + size and start < offset + sum(each.nbytes for each in buffers)
        if is_hit and os.path.samestat(status, os.fstat(descriptor)):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return preadv(descriptor, buffers, offset)

    os.link(path, path.with_name(".pinned"))  # so that no later file gets its number
    faults.wrap(monkeypatch.setattr, "system read", failing)


def parity_of(path):
    return path.with_name(f"{path.name}.parity")
