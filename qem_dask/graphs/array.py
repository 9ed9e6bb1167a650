"""A lazy scan on Dask: its reductions, and the scan as a Dask array."""

import uuid
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from qem_dask.backends.choice import get_backend
from qem_dask.format.encoding import Shape
from qem_dask.graphs import tasks
from qem_dask.graphs.driver import Call, run_in_order
from qem_dask.graphs.run import Run
from qem_dask.graphs.spans import chunks_per_span, cut_spans
from qem_dask.graphs.worker_side import Expectation
from qem_dask.memory import MIB, HostArray
from qem_dask.reading.fetch import fetch
from qem_dask.reading.indexing import parse_key
from qem_dask.reading.products import Product
from qem_dask.reading.resident import ResidentStore
from qem_dask.reading.stores import LazyStore

_DASK_CHUNK_BYTES = 160 * MIB
# A product decodes a part of each frame, or does little with it, so its tasks can be longer.
_SPAN_FACTOR = 4


def reduce_lazily(run: Run, store: LazyStore, files: Sequence[Expectation], product: Product) -> HostArray:
    units = [unit for unit in store.units() if product.wants(unit)]
    with run.crew_that_reaches(files) as crew:
        counts = len(units[0]) * store.valid.size
        longest = chunks_per_span(crew, len(units), max(counts // _SPAN_FACTOR, 1), turns=1)
        spans = (units[span.start : span.stop] for span in cut_spans(range(len(units)), longest))
        calls = (_reduce_call(store, span, product, counts * (2 + store.dtype.itemsize)) for span in spans)
        parts: list[HostArray] = []
        with closing(run_in_order(crew, calls, run.timeline)) as results:
            for part, _ in results:
                parts = [product.join([*parts, part])] if len(parts) > 16 else [*parts, part]
    return product.join(parts)


def _reduce_call(store: LazyStore, units: list[range], product: Product, scratch_bytes: int) -> Call:
    frames = range(units[0].start, units[-1].stop)
    return Call(
        "reduce",
        tasks.label(frames),
        tasks.reduce_span,
        (store.part(frames), units, product),
        0,
        scratch_bytes,
    )


def scan_tile(shape: Shape, itemsize: int, size: int) -> tuple[int, int]:
    """Whole scan rows, or a part of one, that take at most about `size` bytes."""
    frames = max(size // (shape[2] * shape[3] * itemsize), 1)
    frames = 1 << frames.bit_length() - 1  # a power of two tends to meet the file's blocks
    return (min(frames // shape[1], shape[0]), shape[1]) if frames >= shape[1] else (1, frames)


class _Indexable:
    """What `from_array` slices. A resident scan is read from memory here, and from its file elsewhere."""

    ndim = 4

    def __init__(self, lazy: LazyStore, resident: ResidentStore | None) -> None:
        self._lazy, self._resident = lazy, resident
        self.shape, self.dtype = lazy.shape, lazy.dtype

    def __reduce__(self) -> tuple[object, tuple[LazyStore, None]]:
        return _Indexable, (self._lazy, None)

    def __getitem__(self, key: object) -> Any:
        positions, pixels, arrange = parse_key(key, self.shape)
        backend = self._resident.backend if self._resident else get_backend("cpu")
        return arrange(fetch(self._resident or self._lazy, backend, positions, pixels, threads=1))


def dask_array(lazy: LazyStore, resident: ResidentStore | None, chunks: Any) -> Any:
    import dask.array

    return dask.array.from_array(
        _Indexable(lazy, resident),
        chunks=chunks or (*scan_tile(lazy.shape, lazy.dtype.itemsize, _DASK_CHUNK_BYTES), -1, -1),
        name=f"qem-read-{uuid.uuid4().hex}",
        meta=np.empty((0,) * 4, lazy.dtype),
    )
