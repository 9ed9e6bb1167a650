"""Giving a scan as a Dask array."""

import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from qem_dask.analysis.filling import Filler
from qem_dask.analysis.indexing import fetch, parse_key
from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import get_backend
from qem_dask.codecs.base import Shape
from qem_dask.sources.source import Reader, Source
from qem_dask.util.memory import MIB, Indices

_DASK_CHUNK_BYTES = 160 * MIB
_ReaderFactory = Callable[[], tuple[Reader, Backend]]
_FillerFactory = Callable[[Indices | None], Filler]


def scan_tile(shape: Shape, itemsize: int, size: int) -> tuple[int, int]:
    """Return the rows and columns of a part of the scan whose frames take at most about `size` bytes."""
    frames = max(size // (shape[2] * shape[3] * itemsize), 1)
    frames = 1 << frames.bit_length() - 1  # a power of two tends to meet the file's blocks
    return (min(frames // shape[1], shape[0]), shape[1]) if frames >= shape[1] else (1, frames)


def default_chunks(source: Source) -> tuple[int, ...]:
    """Return the shape of a Dask chunk: whole frames, in whole scan rows where those fit."""
    return *scan_tile(source.shape, source.dtype.itemsize, _DASK_CHUNK_BYTES), *source.shape[2:]


class _Indexable:
    """A scan's counts with its bad pixels filled, for Dask to slice.

    A resident scan is read from memory in this process, and from its file in any other.
    """

    ndim = 4

    def __init__(
        self, shape: Shape, lazy: Reader, nearest: _ReaderFactory | None, make_filler: _FillerFactory
    ) -> None:
        self.shape, self.dtype = shape, lazy.dtype
        self._lazy = lazy
        self._nearest = nearest
        self._make_filler = make_filler

    def __reduce__(self) -> tuple[object, ...]:
        return _Indexable, (self.shape, self._lazy, None, self._make_filler)

    def __getitem__(self, key: object) -> Any:
        positions, pixels, arrange = parse_key(key, self.shape)
        reader, backend = self._nearest() if self._nearest else (self._lazy, get_backend("cpu"))
        filler = self._make_filler(pixels)
        return arrange(filler.at(positions, fetch(reader, backend, positions, filler.needed, in_task=True)))


def dask_array(source: Source, nearest: _ReaderFactory, chunks: Any, make_filler: _FillerFactory) -> Any:
    """Return the scan as a lazy Dask array. `nearest` gives the quickest reader in this process."""
    import dask.array

    return dask.array.from_array(
        _Indexable(source.shape, source.reader, nearest, make_filler),
        chunks=chunks or default_chunks(source),
        name=f"qem-read-{uuid.uuid4().hex}",
        meta=np.empty((0,) * 4, source.dtype),
    )
