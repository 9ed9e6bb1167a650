"""Where a scan's frames come from: a .qem or an HDF5 source, read as needed."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from qem_dask.backends.base import Array, Backend, Block
from qem_dask.backends.decoder import decode_values, hold_uploaded, in_batches, lanes_of, restore
from qem_dask.backends.encoder import dense_frames
from qem_dask.format.encoding import Encoding, Mask, Shape, split_range
from qem_dask.memory import HostArray
from qem_dask.reading.file import BodyReader
from qem_dask.reading.pieces import DensePiece, EncodedPiece
from qem_dask.reading.products import Product
from qem_dask.sources.stored import FrameReader, Indices, as_slice
from qem_dask.system import usable_cores

_STRIP_COUNTS = 2**21


class Destination(NamedTuple):
    """The array that frames are collected in. Use it inside `working`."""

    backend: Backend
    array: Array

    @property
    def _is_near(self) -> bool:
        return isinstance(self.array, self.backend.xp.ndarray)

    def put(self, rows: Indices, frames: Array) -> None:
        target = as_slice(rows)
        if self._is_near:
            self.array[target if isinstance(target, slice) else self.backend.upload(rows)] = frames
        else:
            self.array[target] = self.backend.download(frames)

    def room(self, rows: Indices) -> Array | None:
        """Those rows, if the backend can write straight to them."""
        return self.array[target] if self._is_near and isinstance(target := as_slice(rows), slice) else None


class Store(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def valid(self) -> Mask: ...

    def readers(
        self, backend: Backend, positions: Indices, pixels: Indices | None, into: Destination
    ) -> list[Callable[[], None]]:
        """Jobs that between them deliver every position, and may run side by side."""


class LazyStore(Store, Protocol):
    """Picklable, and worked through unit by unit."""

    def units(self) -> list[range]: ...

    def part(self, frames: range) -> "LazyStore":
        """Cheap to send to a task that needs only these frames."""

    def reduce(self, backend: Backend, unit: range, product: Product) -> HostArray: ...


def scratch_for(backend: Backend, dtype: np.dtype[Any]) -> int:
    return backend.batch_counts * (2 + dtype.itemsize)


def grouped(owners: Indices) -> Iterator[tuple[int, Indices]]:
    """Each distinct owner, with the rows that it owns."""
    order = np.argsort(owners, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1) if owners.size else ():
        yield int(owners[rows[0]]), rows


def deliver_from_blocks(
    backend: Backend,
    encoding: Encoding,
    wanted: Sequence[tuple[Block, Indices]],
    positions: Indices,
    pixels: Indices | None,
    into: Destination,
) -> None:
    """Decode the blocks in `wanted`, each of which comes with its rows of `positions`."""
    lanes = (encoding.pixels if pixels is None else pixels.size) * encoding.lanes_per_pixel
    remaining = iter(wanted)
    for batch in in_batches([block for block, _ in wanted], lanes, backend.batch_counts):
        rows, picks, start = [], [], 0
        for block, (_, owned) in zip(batch, remaining, strict=False):
            rows.append(owned)
            picks.append(positions[owned] - block.first + start)
            start += block.frames
        targets, picked = np.concatenate(rows), np.concatenate(picks)
        needs_no_copy = encoding.is_stored_as_is and np.array_equal(picked, np.arange(start))
        if needs_no_copy and (room := into.room(targets)) is not None:
            backend.decode_streams(batch, lanes_of(encoding, pixels), room.view(np.uint16))
        else:
            values = _picked_values(backend, encoding, batch, pixels, picked)
            into.put(targets, restore(backend, encoding, values, pixels))
            del values


def _picked_values(
    backend: Backend, encoding: Encoding, blocks: Sequence[Block], pixels: Indices | None, picks: Indices
) -> Array:
    frames = sum(block.frames for block in blocks)
    if backend.name == "cuda" or picks.size > frames // 8:
        rows = as_slice(picks)
        return decode_values(backend, encoding, blocks, pixels)[
            rows if isinstance(rows, slice) else backend.upload(rows)
        ]
    # A few frames still cost their whole blocks. In strips, every core helps, and little memory is touched.
    wanted = np.arange(encoding.pixels) if pixels is None else pixels
    width = max(_STRIP_COUNTS // frames // 256, 1) * 256
    strips = np.split(wanted, range(width, wanted.size, width))
    return np.hstack(
        list(
            _strip_threads().map(lambda strip: decode_values(backend, encoding, blocks, strip)[picks], strips)
        )
    )


@cache
def _strip_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(usable_cores(), "qem-strip")


if hasattr(os, "register_at_fork"):  # a data loader's forked workers inherit no threads
    os.register_at_fork(after_in_child=_strip_threads.cache_clear)


@dataclass(frozen=True, eq=False)
class FileStore:
    body: BodyReader

    @property
    def shape(self) -> Shape:
        return self.body.encoding.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.body.encoding.dtype

    @property
    def valid(self) -> Mask:
        return self.body.encoding.valid

    def units(self) -> list[range]:
        return [chunk.frame_range for chunk in self.body.chunks]

    def part(self, frames: range) -> "FileStore":
        return FileStore(
            self.body.part(range(self.body.chunk_holding(frames[0]), self.body.chunk_holding(frames[-1]) + 1))
        )

    def readers(
        self, backend: Backend, positions: Indices, pixels: Indices | None, into: Destination
    ) -> list[Callable[[], None]]:
        body = self.body

        def read(index: int, rows: Indices) -> None:
            chunk, data = body.chunks[index], body.read_chunk(index, backend.host_buffer)
            with body.naming_damage(), backend.working(scratch_for(backend, self.dtype)):
                blocks = hold_uploaded(backend, body.encoding, chunk, data).streams
                owners = (positions[rows] - chunk.first) // blocks[0].frames
                wanted = [(blocks[owner], rows[owned]) for owner, owned in grouped(owners)]
                deliver_from_blocks(backend, body.encoding, wanted, positions, pixels, into)

        owners = np.searchsorted([chunk.first for chunk in body.chunks], positions, "right") - 1
        return [partial(read, index, rows) for index, rows in grouped(owners)]

    def reduce(self, backend: Backend, unit: range, product: Product) -> HostArray:
        body, index = self.body, self.body.chunk_holding(unit.start)
        data = body.read_chunk(index, backend.host_buffer)
        with body.naming_damage(), backend.working(scratch_for(backend, self.dtype)):
            held = hold_uploaded(backend, body.encoding, body.chunks[index], data)
            return np.array(product.of(EncodedPiece(backend, body.encoding, *held)))


@dataclass(frozen=True, eq=False)
class SourceStore:
    reader: FrameReader
    shape: Shape
    valid: Mask = field(repr=False)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.reader.dtype

    def units(self) -> list[range]:
        return split_range(range(self.shape[0] * self.shape[1]), self._unit_frames)

    def part(self, frames: range) -> "SourceStore":
        return replace(self, reader=self.reader.part(frames))

    def readers(
        self, backend: Backend, positions: Indices, pixels: Indices | None, into: Destination
    ) -> list[Callable[[], None]]:
        def read(rows: Indices) -> None:
            stored = self.reader.read(positions[rows], backend.host_buffer)
            self.reader.part(range(positions[rows[0]], positions[rows[-1]] + 1)).check_unchanged()
            with backend.working(scratch_for(backend, self.dtype)):
                piece = DensePiece(backend, 0, dense_frames(backend, self.reader, stored))
                into.put(rows, next(piece.counts(pixels))[1])

        order = np.argsort(positions, kind="stable")
        return [
            partial(read, order[part.start : part.stop])
            for part in split_range(range(order.size), self._unit_frames)
        ]

    def reduce(self, backend: Backend, unit: range, product: Product) -> HostArray:
        stored = self.reader.read(unit, backend.host_buffer)
        self.reader.check_unchanged()
        with backend.working(scratch_for(backend, self.dtype)):
            return np.array(
                product.of(DensePiece(backend, unit.start, dense_frames(backend, self.reader, stored)))
            )

    @property
    def _unit_frames(self) -> int:
        return max(512 * 192 * 192 // max(self.valid.size, 64), 1)  # a launch takes only so many frames
