"""Consecutive frames in a backend's memory, encoded or dense, as the products see them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qem_dask.backends.base import Array, Backend, Block
from qem_dask.backends.decoder import decode_values, download_joined, frames_of, in_batches, restore
from qem_dask.format.encoding import Encoding, Mask
from qem_dask.memory import HostArray
from qem_dask.sources.stored import Indices

# Products keep no other scratch, so they can afford larger batches, which a GPU needs to be full.
_BATCHES_AT_ONCE = {"cuda": 2}


def product_counts(backend: Backend) -> int:
    return backend.batch_counts * _BATCHES_AT_ONCE.get(backend.name, 1)


class EncodedPiece(NamedTuple):
    backend: Backend
    encoding: Encoding
    streams: Sequence[Block]
    sums: Sequence[Block]

    @property
    def holds_counts(self) -> bool:
        return self.encoding.lanes_are_counts

    @property
    def frames(self) -> range:
        return frames_of(self.streams)

    def counts(
        self, pixels: Indices | None, chosen: Mask | None = None
    ) -> Iterator[tuple[Indices | slice, Array]]:
        """Positions, and frames x pixels in batches. Blocks without a `chosen` position are skipped.

        Counts that fit stay uint16; the values of flagged pixels mean nothing.
        """
        blocks = [b for b in self.streams if chosen is None or chosen[b.first : b.first + b.frames].any()]
        lanes = (self.encoding.pixels if pixels is None else pixels.size) * self.encoding.lanes_per_pixel
        for batch in in_batches(blocks, lanes, product_counts(self.backend)):
            values = decode_values(self.backend, self.encoding, batch, pixels)
            if not self.encoding.lanes_are_counts:
                values = restore(self.backend, self.encoding, values, pixels)
            yield _positions(batch), values
            del values

    def total_fields(self, fields: Indices) -> HostArray:
        batches = in_batches(self.sums, 0, product_counts(self.backend))
        return download_joined(self.backend, [self.backend.total_fields(batch, fields) for batch in batches])


class DensePiece(NamedTuple):
    backend: Backend
    first: int
    frames: Array

    @property
    def holds_counts(self) -> bool:
        return bool(self.frames.dtype.kind == "u")

    def counts(
        self, pixels: Indices | None, chosen: Mask | None = None
    ) -> Iterator[tuple[Indices | slice, Array]]:
        frames = self.frames if pixels is None else self.frames.take(self.backend.upload(pixels), axis=1)
        yield slice(self.first, self.first + len(frames)), frames


Piece = EncodedPiece | DensePiece


def _positions(blocks: Sequence[Block]) -> Indices | slice:
    frames = frames_of(blocks)
    if len(frames) == sum(block.frames for block in blocks):
        return slice(frames.start, frames.stop)
    return np.concatenate([np.arange(block.first, block.first + block.frames) for block in blocks])
