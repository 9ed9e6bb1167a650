"""A shard: a run of frames in one HDF5 data set, and how that data set is stored."""

import math
from typing import Any, NamedTuple

import h5py
import numpy as np

from qem_dask.errors import SourceError
from qem_dask.sources.hdf5.checked import CheckedDataset
from qem_dask.sources.hdf5.filters import BITSHUFFLE_LZ4, are_ours
from qem_dask.sources.stored import counts_type
from qem_dask.storage.files import SourceFile


class FrameArray(NamedTuple):
    """A data set whose last two axes are frames. A frame's *slot* counts along all other axes."""

    file: SourceFile
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # as readers give it
    chunks: tuple[int, ...] | None
    storage: str  # in words
    allocates_by_frame: bool  # then the chunk index tells exactly which frames were written
    kernels_decode: bool
    needs_plugin: bool
    header_address: int | None  # of its object header, where our index reader can use it

    @property
    def slots(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def has_few_bytes(self) -> bool:
        """Its file could not hold a B-tree entry for each frame."""
        return self.slots * 48 > self.file.size

    @property
    def storage_text(self) -> str:
        decoder = (
            "by the kernels" if self.kernels_decode else "by h5py" if self.needs_plugin else "on the CPU"
        )
        return f"{self.storage}, decoded {decoder}"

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
    checked = CheckedDataset(dataset)
    for code, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise SourceError(
                f"{file.path} needs HDF5 filter {code} ({name.decode(errors='replace')}), which is not "
                "installed. Install its plugin, or rewrite the file with h5repack."
            )
    names = [each.name for each in checked.filters]
    shape, dtype, chunks = dataset.shape, dataset.dtype, dataset.chunks
    creation = opened.id.get_create_plist()
    allocates_by_frame = (
        chunks is not None
        and math.prod(chunks[:-2]) == 1
        and settings.get_alloc_time() == h5py.h5d.ALLOC_TIME_INCR
    )
    kernels_decode = (
        names == [BITSHUFFLE_LZ4]
        and allocates_by_frame
        and lists_chunks_truly(dataset)
        and chunks[-2:] == shape[-2:]
        and dtype.kind != "b"
        and dtype.itemsize in (1, 2, 4)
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
        counts_type(dtype),
        chunks,
        storage,
        allocates_by_frame,
        kernels_decode,
        not are_ours(checked.filters, checked.chunk_bytes),
        address,
    )


def lists_chunks_truly(dataset: h5py.Dataset) -> bool:
    """HDF5 (2.0 included) may list chunks at wrong places if the one unlimited axis is not the first."""
    limits = dataset.maxshape
    return limits[0] is None or limits.count(None) != 1
