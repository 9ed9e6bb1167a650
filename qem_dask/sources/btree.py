"""A reader for the chunk index that Dectris files have: HDF5's version 1 B-tree.

h5py's `chunk_iter` holds a global lock for 13 ms a shard, which a GPU cannot wait for. This reader
returns None for anything that it does not expect, and the caller then asks h5py.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qem_dask import _native
from qem_dask.format.encoding import Mask
from qem_dask.sources.shards import FrameArray
from qem_dask.sources.stored import Indices
from qem_dask.system import read_into

_LAYOUT_MESSAGE, _CONTINUATION_MESSAGE = 8, 16
_CHUNKED_WITH_BTREE = (3, 2)  # the layout message's version and class
_UNEXPECTED, _ORDERLY = 0, 2  # verdicts of kernels/cpu/btree.c
# Index nodes lie between the chunks. Reading across a gap this small beats another system call.
LARGEST_GAP = 65536
_HEADER_READ, _MOST_HEADER_BLOCKS = 4096, 16


class ChunkIndex(NamedTuple):
    """By slot. Only an array that the kernels decode has addresses and sizes."""

    written: Mask
    packed: Mask  # written with its filter applied
    addresses: Indices
    sizes: Indices
    is_orderly: bool = False  # every chunk is packed, and follows closely on the one before


def read_chunk_index(array: FrameArray) -> ChunkIndex | None:
    if array.header_address is None:
        return None
    flags, places = np.empty((2, array.slots), bool), np.empty((2, array.slots), np.int64)
    columns = (flags[0], flags[1], places[0], places[1])
    with array.file.opened() as descriptor:
        root = _btree_address(descriptor, array.header_address, len(array.shape))
        if root is None:
            return None
        shape = np.array(array.shape, np.uint64)
        verdict = _native.index_chunks(descriptor, root, array.file.size, LARGEST_GAP, shape, *columns)
    return None if verdict == _UNEXPECTED else ChunkIndex(*columns, verdict == _ORDERLY)


def _btree_address(descriptor: int, header_address: int, rank: int) -> int | None:
    try:
        for kind, content in _messages(descriptor, header_address):
            if kind == _LAYOUT_MESSAGE:
                version, layout, axes, address = struct.unpack_from("<BBBq", content)
                expected = (version, layout) == _CHUNKED_WITH_BTREE and axes == rank + 1
                return int(address) if expected and address > 0 else None
    except (struct.error, IndexError):
        pass
    return None


def _messages(descriptor: int, header_address: int) -> Iterator[tuple[int, bytes]]:
    """An object header's messages. Adding attributes can push any of them into a later block."""
    header = _read_block(descriptor, header_address)
    start, stop, prefix = _message_area(header)
    frame = 4 if header.startswith(b"OHDR") else 0  # a signature before a later block, a checksum after
    blocks = [header[start:stop]]
    for block in blocks:
        at = 0
        while at + prefix.size <= len(block):
            kind, size, _ = prefix.unpack_from(block, at)
            at += prefix.size + size
            yield kind, block[at - size : at]
            if kind == _CONTINUATION_MESSAGE and len(blocks) < _MOST_HEADER_BLOCKS:
                address, length = struct.unpack_from("<qq", block, at - size)
                blocks.append(_read_block(descriptor, max(address, 0))[frame : length - frame])


def _read_block(descriptor: int, address: int) -> bytes:
    buffer = np.empty(_HEADER_READ, np.uint8)
    return buffer[: read_into(descriptor, buffer, address)].tobytes()


def _message_area(header: bytes) -> tuple[int, int, struct.Struct]:
    """Where an object header's first messages start and stop, and the prefix of each."""
    if header.startswith(b"OHDR\x02"):
        flags = header[5]
        has_times, has_limits, has_order = flags & 0x20, flags & 0x10, flags & 0x04
        at = 6 + (16 if has_times else 0) + (4 if has_limits else 0)
        start = at + (1 << (flags & 3))
        size = int.from_bytes(header[at:start], "little")
        return start, start + size, struct.Struct("<BHB2x" if has_order else "<BHB")
    size = int.from_bytes(header[8:12], "little") if header[0] == 1 else 0
    return 16, 16 + size, struct.Struct("<HHB3x")
