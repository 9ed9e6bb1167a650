"""A shard: a run of frames in one HDF5 data set, and how that data set is stored."""

import math
import struct
from typing import Any, NamedTuple

import h5py
import numpy as np

from qem_dask.errors import SourceError
from qem_dask.sources.source import SourceFile
from qem_dask.support.memory import Indices

BITSHUFFLE, PLAIN_LZ4 = 32008, 32004
_BITSHUFFLE_CODECS = {2: "bitshuffle+LZ4", 3: "bitshuffle+zstd"}
_FILTER_NAMES = {1: "gzip", 2: "shuffle", 3: "checksum", BITSHUFFLE: "bitshuffle", PLAIN_LZ4: "LZ4"}
_HEADER = struct.Struct(">QI")
_LENGTH = struct.Struct(">I")
_FRAMED = ("bitshuffle+LZ4", "bitshuffle+zstd", "LZ4")


class FrameArray(NamedTuple):
    """A data set whose last two axes are frames. A frame's *slot* counts along all other axes."""

    file: SourceFile
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # in native byte order
    chunks: tuple[int, ...] | None
    storage: str  # in words
    allocates_by_frame: bool  # then the chunk index tells exactly which frames were written
    kernels_decode: bool
    header_address: int | None  # of its object header, where our index reader can use it

    @property
    def slots(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def detector(self) -> tuple[int, int]:
        return self.shape[-2], self.shape[-1]


class Shard(NamedTuple):
    """Frame `first + i` of the acquisition is slot `slot + i * stride` of the array."""

    array: FrameArray
    first: int
    frames: int
    slot: int = 0
    stride: int = 1

    @property
    def stop(self) -> int:
        return self.first + self.frames


def describe_array(file: SourceFile, opened: h5py.File, dataset: h5py.Dataset) -> FrameArray:
    path, settings = dataset.name, dataset.id.get_create_plist()
    if settings.get_external_count():
        raise SourceError(
            f"{file.path}: {path} keeps its data in raw files outside HDF5, where missing data "
            "cannot be told from zeros. Copy it into the file with h5repack."
        )
    filters = [settings.get_filter(index) for index in range(settings.get_nfilters())]
    for code, _, _, name in filters:
        if not h5py.h5z.filter_avail(code):
            raise SourceError(
                f"{file.path} needs HDF5 filter {code} ({name.decode(errors='replace')}), which is not "
                "installed. Install its plugin, or rewrite the file with h5repack."
            )
    names = [_filter_name(code, values) for code, _, values, _ in filters]
    shape, dtype, chunks = dataset.shape, dataset.dtype, dataset.chunks
    creation = opened.id.get_create_plist()
    allocates_by_frame = (
        chunks is not None
        and math.prod(chunks[:-2]) == 1
        and settings.get_alloc_time() == h5py.h5d.ALLOC_TIME_INCR
    )
    kernels_decode = (
        names == [_BITSHUFFLE_CODECS[2]]
        and allocates_by_frame
        and lists_chunks_truly(dataset)
        and chunks[-2:] == shape[-2:]
        and dtype.itemsize in (1, 2, 4)
        and filters[0][2][2] == dtype.itemsize
        and dataset.id.get_type().equal(h5py.h5t.py_create(dtype.newbyteorder("<")))
        and not creation.get_userblock()
    )
    address = None
    if kernels_decode and creation.get_sizes() == (8, 8):
        # h5o.get_info has the address too, but walks the whole chunk index on the way.
        address = opened.id.links.get_info(path.encode()).u
    storage = "+".join(names) or ("uncompressed" if chunks else "contiguous")
    return FrameArray(
        file,
        path,
        shape,
        dtype.newbyteorder("="),
        chunks,
        storage,
        allocates_by_frame,
        kernels_decode,
        address,
    )


def lists_chunks_truly(dataset: h5py.Dataset) -> bool:
    """HDF5 (2.0 included) may list chunks at wrong places if the one unlimited axis is not the first."""
    limits = dataset.maxshape
    return limits[0] is None or limits.count(None) != 1


def _filter_name(code: int, values: tuple[int, ...]) -> str:
    if code == BITSHUFFLE and len(values) > 4 and values[4] in _BITSHUFFLE_CODECS:
        return _BITSHUFFLE_CODECS[values[4]]
    return _FILTER_NAMES.get(code, f"filter {code}")


def first_misframed_slot(array: FrameArray, dataset: h5py.Dataset, slots: Indices) -> int | None:
    """The plugins trust a chunk's lengths: a damaged one can crash them, or leave old memory in the frame."""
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
