"""Where an HDF5 file says that it ends. HDF5 ignores whatever follows, and h5py cannot ask for the place."""

import os
from pathlib import Path

from qem_dask.storage.files import HDF5_SIGNATURE, reading

_SMALLEST_USER_BLOCK = 512  # larger ones are powers of two
_LONGEST_SUPERBLOCK = 128
# By the superblock's version: where it gives the width of an address, and where its addresses start.
_FIELDS = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}


def bytes_past_end(path: Path) -> int | None:
    """Count the bytes after the end that the superblock records.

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
    if (version := block[len(HDF5_SIGNATURE)]) not in _FIELDS:
        return None
    width_at, at = _FIELDS[version]
    width = block[width_at]
    base, end = (int.from_bytes(block[at + index * width :][:width], "little") for index in (0, 2))
    return size - (start + end - base)
