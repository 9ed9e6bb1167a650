"""Holding a scan encoded in a backend's memory: from a .qem, or straight from another source."""

import os
import traceback
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from qem_dask.backends.backend import LEAST_FREE_MEMORY, SCRATCH_PER_COUNT, Arena, Backend
from qem_dask.backends.choice import choose_backend, get_backend
from qem_dask.backends.frames import HeldChunk
from qem_dask.codecs.base import Chunk, EncodedChunk, Encoding, checksum
from qem_dask.codecs.kernels import DoesNotFitError
from qem_dask.errors import GpuMemoryError, SourceError, TooLargeError
from qem_dask.sources.encoded import ChunkReader, EncodedSource, cut_at
from qem_dask.sources.qem import BodyReader
from qem_dask.sources.reader import Local
from qem_dask.sources.source import Source, opened_for_reading
from qem_dask.support import system
from qem_dask.support.memory import KIB, Allocator, Bytes, Indices, plain_bytes, split_range
from qem_dask.support.text import size_text, warn_user
from qem_dask.support.threads import usable_cores, within_memory

_RESIDENCY_SAMPLE = 64 * KIB


class _HeldBytes(Local, ChunkReader):
    """Held chunks as any backend can take them."""

    def __init__(self, backend: Backend, name: str, encoding: Encoding, held: list[HeldChunk]) -> None:
        super().__init__(name, encoding, [each.chunk for each in held])
        self.backend, self._held = backend, held

    def read_chunk(self, index: int, allocate: Allocator) -> tuple[Bytes, str]:
        data = self.backend.bytes_of(self._held[index])
        return data, checksum(data)


class Resident(_HeldBytes):
    """For its own backend, which works on the chunks in place. `source` serves any other, and saving."""

    def __init__(self, backend: Backend, loaded: Source, encoding: Encoding, held: list[HeldChunk]) -> None:
        super().__init__(backend, loaded.name, encoding, held)
        self._process = os.getpid()
        self._firsts = [block.first for chunk in held for block in chunk.streams]
        reader = _HeldBytes(backend, loaded.name, encoding, held)
        if isinstance(loaded, EncodedSource):
            self.source = replace(loaded, reader=reader, files=[])
        else:  # its master is packed now, so that saving needs none of its files
            self.source = EncodedSource(
                *(loaded.path, reader, loaded.shape, loaded.valid),
                description=loaded.describe(encoding, {})[0],
                keeps_chunks=[chunk.frame_range for chunk in self.chunks] == loaded.chunk_ranges(encoding),
                folder=Path(loaded.name).parent,
            )

    @property
    def is_usable(self) -> bool:
        """A forked child inherits no GPU."""
        return not self.backend.is_gpu or os.getpid() == self._process

    def for_backend(self, index: int, allocate: Allocator) -> HeldChunk:
        return self._held[index]

    def cut(self, positions: Indices | range) -> list[slice]:
        """One launch can fill a GPU. Cores each need work of their own."""
        low, high = (bisect_right(self._firsts, int(positions[end])) for end in (0, -1))
        step = -(-(high - low + 1) // (4 * usable_cores()))
        return cut_at(positions, [] if self.backend.is_gpu else self._firsts[low + step - 1 : high : step])


def load_scan(source: Source, asked: str, mirrors: Sequence[BodyReader]) -> Resident:
    if warning := choose_backend(asked).warning:
        warn_user(warning)
    backend = get_backend(asked)
    try:
        return _load(backend, source, mirrors)
    except (GpuMemoryError, TooLargeError):
        if asked != "auto" or not backend.is_gpu:
            raise
    warn_user(f"The GPU has too little free memory for {source.name}. Holding it in host memory instead.")
    return _load(get_backend("cpu"), source, mirrors)


def _load(backend: Backend, source: Source, mirrors: Sequence[BodyReader]) -> Resident:
    if isinstance(body := source.reader, BodyReader):
        for mirror in mirrors:
            if (mirror.digests, mirror.chunks) != (body.digests, body.chunks):
                raise SourceError(f"{mirror.name} is not a copy of {body.name}. Leave it out of mirrors.")
        with _filling(backend, source, body.body_bytes, ""):
            return Resident(backend, source, body.encoding, _hold_stored(backend, [body, *mirrors]))
    with source.reader.gathered(None, lambda frames: None, warn_user):
        for encoding in source.encodings(None):
            likely = min(source.frame_bytes(encoding) * source.frames, source.size)
            with suppress(DoesNotFitError), _filling(backend, source, likely * 2 // 3, "at least ") as room:
                return Resident(backend, source, encoding, _hold_encoded(backend, source, encoding, room))
    raise AssertionError("the last encoding holds any count")


@contextmanager
def _filling(backend: Backend, source: Source, needed: int, qualifier: str) -> Iterator[int]:
    """Yields the room for the scan. Enough stays free to work with it afterwards."""
    scratch = min(LEAST_FREE_MEMORY, SCRATCH_PER_COUNT * source.frames * source.valid.size)
    try:
        room = max(backend.measure_memory(reserved=needed) - scratch, 0)
        _check_room(backend, source, needed, room, qualifier)
        yield room
    except BaseException as error:
        # A notebook keeps the last traceback, whose frames would keep the memory.
        link: BaseException | None = error
        while link:
            traceback.clear_frames(link.__traceback__)
            link = link.__cause__ or link.__context__
        raise
    finally:
        backend.release(host=False)


def _check_room(backend: Backend, source: Source, needed: int, room: int, qualifier: str) -> None:
    if needed > room:
        raise TooLargeError(
            f"{source.name} needs {qualifier}{size_text(needed)} of {'GPU' if backend.is_gpu else 'host'} "
            f"memory, and {size_text(room)} is free, besides room to work in. "
            "qem_dask.open reads it lazily, in bounded memory."
        )


def _hold_stored(backend: Backend, copies: Sequence[BodyReader]) -> list[HeldChunk]:
    body = copies[0]
    # On the host the bytes stay where they are read to.
    allocate = backend.host_buffer if backend.is_gpu else plain_bytes

    def hold(arena: Arena, copy: BodyReader, index: int) -> HeldChunk:
        return backend.hold(body.encoding, copy.read(body.chunks[index].frame_range, allocate), arena)

    with closing(backend.arena(len(body.chunks))) as arena:
        held = within_memory(
            [partial(hold, arena, *job) for job in _reading_order(copies)], body.chunks[0].size
        )
    return sorted(held, key=lambda each: each.chunk.first)


def _reading_order(copies: Sequence[BodyReader]) -> list[tuple[BodyReader, int]]:
    """Cached chunks first, before reading the others can evict them. The rest alternate among the copies."""
    indices, cached = range(len(copies[0].chunks)), dict[int, BodyReader]()
    for copy in reversed(copies):
        with opened_for_reading(copy.path) as descriptor:
            cached |= {
                index: copy for index in indices if _seems_cached(copy, descriptor, copy.chunks[index])
            }
    rest = [index for index in indices if index not in cached]
    alternating = [(copies[turn % len(copies)], index) for turn, index in enumerate(rest)]
    return [(cached[index], index) for index in sorted(cached)] + alternating


def _seems_cached(copy: BodyReader, descriptor: int, chunk: Chunk) -> bool:
    """From a sample: asking about every page would cost a tenth of the load."""
    middle = chunk.offset + chunk.size // 2
    pages = system.cached_pages(
        descriptor, copy.body_offset + middle, min(_RESIDENCY_SAMPLE, chunk.stop - middle)
    )
    return pages is not None and bool(pages.all())


def _hold_encoded(backend: Backend, source: Source, encoding: Encoding, room: int) -> list[HeldChunk]:
    length = backend.batch_frames(encoding.lanes, encoding.codec.block_frames(encoding.chunk_frames))
    batches = [batch for chunk in source.chunk_ranges(encoding) for batch in split_range(chunk, length)]
    sizes: list[int] = []

    def hold(arena: Arena, frames: range) -> HeldChunk:
        held = backend.hold(encoding, source.reader.read(frames, backend.host_buffer), arena)
        sizes.append(held.chunk.size)
        # The estimate beforehand is rough; the chunks so far tell the size before memory runs out.
        if (taken := sum(sizes)) > room // 2:
            _check_room(backend, source, taken * len(batches) // len(sizes), room, "about ")
        return held

    with closing(backend.arena(len(batches))) as arena:
        held = within_memory(
            [partial(hold, arena, frames) for frames in batches], source.reader.stored_bytes(len(batches[0]))
        )
    source.check_unchanged()
    end = 0
    for index, each in enumerate(held):  # each was laid out as if it began the body
        sized = EncodedChunk(
            each.chunk.first, each.chunk.frames, None, tuple(array.size for array in each.chunk.arrays)
        )
        held[index] = each._replace(chunk=encoding.codec.place(sized, end))
        end = held[index].chunk.stop
    return held
