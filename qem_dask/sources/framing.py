"""Checking a chunk's lengths before an HDF5 filter plugin sees them.

The bitshuffle and LZ4 plugins trust those lengths: a damaged one can crash them, or leave part of
the frame as whatever was in memory.
"""

import math
import struct

import h5py
import numpy as np

from qem_dask.sources.shards import FrameArray
from qem_dask.sources.stored import Indices

_HEADER = struct.Struct(">QI")
_LENGTH = struct.Struct(">I")
_FRAMED = ("bitshuffle+LZ4", "bitshuffle+zstd", "LZ4")


def first_misframed_slot(array: FrameArray, dataset: h5py.Dataset, slots: Indices) -> int | None:
    if array.chunks is None or array.storage not in _FRAMED:
        return None
    leading = array.chunks[:-2]
    origins = np.stack(np.unravel_index(slots, array.shape[:-2]), axis=1) // leading * leading
    examples: dict[tuple[int, ...], int] = {}
    for origin, slot in zip(origins.tolist(), slots.tolist(), strict=True):
        examples.setdefault(tuple(origin), slot)
    (rows, columns), (height, width) = array.detector, array.chunks[-2:]
    corners = [(row, column) for row in range(0, rows, height) for column in range(0, columns, width)]
    chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize
    granule = 1 if array.storage == "LZ4" else 8 * array.dtype.itemsize
    for origin, slot in sorted(examples.items()):
        for corner in corners:
            skipped, chunk = dataset.id.read_direct_chunk((*origin, *corner))
            if not (len(chunk) == chunk_bytes if skipped else _is_well_framed(chunk, chunk_bytes, granule)):
                return slot
    return None


def _is_well_framed(chunk: bytes, decoded_bytes: int, granule: int) -> bool:
    """Blocks decode to whole granules; what is left of the frame follows them as it is."""
    leftover = decoded_bytes % granule
    try:
        declared, block_bytes = _HEADER.unpack_from(chunk)
        if declared != decoded_bytes or not 0 < block_bytes < 2**31 or block_bytes % granule:
            return False
        at = _HEADER.size
        for _ in range(0, decoded_bytes - leftover, block_bytes):
            at += _LENGTH.size + _LENGTH.unpack_from(chunk, at)[0]
    except struct.error:
        return False
    return at + leftover <= len(chunk)
