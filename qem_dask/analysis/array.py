"""Working on a scan with Dask: computing its products, and giving it as a Dask array."""

import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from qem_dask.analysis.filling import Filler
from qem_dask.analysis.indexing import fetch, parse_key
from qem_dask.analysis.products import Product
from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import get_backend
from qem_dask.codecs.base import Shape
from qem_dask.execution.graph import Step
from qem_dask.execution.run import start_run
from qem_dask.execution.workers import chunks_per_span, cut_spans, run_jobs
from qem_dask.sources.source import Reader, Source
from qem_dask.util.callbacks import report_share
from qem_dask.util.memory import MIB, HostArray, Indices

_DASK_CHUNK_BYTES = 160 * MIB
# A product decodes a part of each frame, or does little with it, so its tasks can be longer.
_SPAN_FACTOR = 4
_ReaderFactory = Callable[[], tuple[Reader, Backend]]
_FillerFactory = Callable[[Indices | None], Filler]


def reduce_lazily(source: Source, backend: str, product: Product) -> HostArray:
    """Compute a product from the scan's file, on the active cluster or else on threads."""
    partitions = product.partitions(source.reader, source.frames)
    counts = max(max(map(len, partitions)), source.reader.block_frames) * source.valid.size
    with start_run(backend=backend, progress=False) as run, run.workers([source], or_here=True) as workers:
        longest = chunks_per_span(workers.members, len(partitions), max(counts // _SPAN_FACTOR, 1), turns=1)
        steps = []
        for span in cut_spans([range(index, index + 1) for index in range(len(partitions))], longest):
            own = partitions[span[0].start : span[-1].stop]
            frames = range(own[0][0], own[-1][-1] + 1)
            arguments = (source.reader.part(frames), own, product)
            steps.append(Step(_reduce_span, arguments, scratch_bytes=counts * (2 + source.dtype.itemsize)))
        parts: list[HostArray] = []
        for done, part in enumerate(workers.in_order("reduce", steps, 8 * source.valid.size), 1):
            report_share(done / len(steps))
            parts = [product.join([*parts, part])] if len(parts) > 16 else [*parts, part]
    return product.join(parts)


def _reduce_span(
    backend: Backend, reader: Reader, partitions: list[Indices | range], product: Product
) -> HostArray:
    parts = run_jobs(
        backend, product.jobs(backend, reader, partitions), reader.stored_bytes(len(partitions[0]))
    )
    reader.check_unchanged()
    return product.join(parts)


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
        return arrange(filler(fetch(reader, backend, positions, filler.needed, in_task=True)))


def dask_array(source: Source, nearest: _ReaderFactory, chunks: Any, make_filler: _FillerFactory) -> Any:
    """Return the scan as a lazy Dask array. `nearest` gives the quickest reader in this process."""
    import dask.array

    return dask.array.from_array(
        _Indexable(source.shape, source.reader, nearest, make_filler),
        chunks=chunks or default_chunks(source),
        name=f"qem-read-{uuid.uuid4().hex}",
        meta=np.empty((0,) * 4, source.dtype),
    )
