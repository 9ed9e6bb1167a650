"""A scan held encoded in a backend's memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qem_dask.backends.base import Array, Backend
from qem_dask.backends.decoder import HeldChunk
from qem_dask.format.codecs import Chunk
from qem_dask.format.encoding import Encoding, Mask, Shape
from qem_dask.memory import Bytes, HostArray
from qem_dask.reading.fetch import side_by_side
from qem_dask.reading.file import naming_damage
from qem_dask.reading.pieces import EncodedPiece
from qem_dask.reading.products import Product
from qem_dask.reading.stores import Destination, deliver_from_blocks, grouped, scratch_for
from qem_dask.sources.stored import Indices
from qem_dask.system import usable_cores


class ResidentStore:
    def __init__(
        self,
        backend: Backend,
        name: str,
        encoding: Encoding,
        chunks: Sequence[Chunk],
        data: Sequence[Array],
        held: Sequence[HeldChunk],
    ) -> None:
        self.backend, self.encoding, self.chunks = backend, encoding, chunks
        self._name, self._data = name, data
        self._streams = [block for chunk in held for block in chunk.streams]
        self._pieces = [
            EncodedPiece(
                backend,
                encoding,
                [block for chunk in held[share] for block in chunk.streams],
                [block for chunk in held[share] for block in chunk.sums],
            )
            for share in self._shares(len(held))
        ]
        self._firsts = np.array([block.first for block in self._streams], np.int64)

    @property
    def shape(self) -> Shape:
        return self.encoding.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.encoding.dtype

    @property
    def valid(self) -> Mask:
        return self.encoding.valid

    def chunk_bytes(self, index: int) -> Bytes:
        with self.backend.working(0):
            return self.backend.download(self._data[index])

    def readers(
        self, backend: Backend, positions: Indices, pixels: Indices | None, into: Destination
    ) -> list[Callable[[], None]]:
        owners = np.searchsorted(self._firsts, positions, "right") - 1
        wanted = [(self._streams[owner], rows) for owner, rows in grouped(owners)]
        work = (
            partial(deliver_from_blocks, backend, self.encoding, wanted[share], positions, pixels, into)
            for share in self._shares(len(wanted))
        )
        return [partial(self._run, job) for job in work]

    def reduce(self, product: Product) -> HostArray:
        def reduce_share(piece: EncodedPiece) -> HostArray:
            return np.array(product.of(piece))

        wanted = (piece for piece in self._pieces if product.wants(piece.frames))
        jobs = [partial(self._run, partial(reduce_share, piece)) for piece in wanted]
        return product.join(side_by_side(self.backend, jobs))

    def _shares(self, blocks: int) -> list[slice]:
        """One launch can fill a GPU. Cores each need work of their own."""
        step = blocks if self.backend.name == "cuda" else -(-blocks // (4 * usable_cores()))
        return [slice(start, start + step) for start in range(0, blocks, step)]

    def _run(self, job: Callable[[], Any]) -> Any:
        with (
            naming_damage(self._name, self.chunks),
            self.backend.working(scratch_for(self.backend, self.dtype)),
        ):
            return job()
