"""Holding a scan encoded in a backend's memory: from a .qem, or straight from another source."""

import os
import threading
import traceback
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from qem_dask.backends.backend import LEAST_FREE_MEMORY, SCRATCH_PER_COUNT, Arena, Backend
from qem_dask.backends.choice import choose_backend, get_backend
from qem_dask.backends.frames import LoadedChunk
from qem_dask.codecs.base import Chunk, EncodedChunk, Encoding, checksum
from qem_dask.codecs.kernels import DoesNotFitError
from qem_dask.errors import GpuMemoryError, SourceError, TooLargeError
from qem_dask.sources.encoded import ChunkReader, EncodedSource, cut_at
from qem_dask.sources.qem import BodyReader
from qem_dask.sources.reader import Local
from qem_dask.sources.source import Source
from qem_dask.storage import system
from qem_dask.storage.files import opened_for_reading
from qem_dask.util.callbacks import with_progress
from qem_dask.util.memory import KIB, Allocator, Bytes, Indices, plain_bytes, split_range
from qem_dask.util.text import size_text, warn_user
from qem_dask.util.threads import in_parallel, usable_cores, within_memory

_RESIDENCY_SAMPLE = 64 * KIB


class _HeldBytes(Local, ChunkReader):
    """Held chunks as any backend can take them."""

    def __init__(self, backend: Backend, name: str, encoding: Encoding, held: list[LoadedChunk]) -> None:
        super().__init__(name, encoding, [each.chunk for each in held])
        self.backend, self._held = backend, held

    def read_chunk(self, index: int, allocate: Allocator) -> tuple[Bytes, str]:
        data = self.backend.bytes_of(self._held[index])
        return data, checksum(data)


class Resident(_HeldBytes):
    """For its own backend, which works on the chunks in place. `source` serves any other, and saving."""

    def __init__(self, backend: Backend, loaded: Source, encoding: Encoding, held: list[LoadedChunk]) -> None:
        super().__init__(backend, loaded.name, encoding, held)
        self._process, self._summing = os.getpid(), threading.Lock()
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

    def for_backend(self, index: int, allocate: Allocator) -> LoadedChunk:
        return self._held[index]

    def make_sums(self) -> None:
        """If the codec stores none, when a virtual image first needs them. Without room, it does without."""
        with self._summing, suppress(GpuMemoryError), closing(self.backend.arena(len(self.chunks))) as arena:
            if self.encoding.lanes_are_counts and not self._held[0].sums:
                chunks = (self.read(chunk.frame_range, plain_bytes) for chunk in self.chunks)
                self._held = in_parallel([partial(self.backend.with_sums, each, arena) for each in chunks])

    def cut(self, positions: Indices | range) -> list[slice]:
        """One launch can fill a GPU. Cores each need work of their own."""
        low, high = (bisect_right(self._firsts, int(positions[end])) for end in (0, -1))
        step = -(-(high - low + 1) // (4 * usable_cores()))
        return cut_at(positions, [] if self.backend.is_gpu else self._firsts[low + step - 1 : high : step])


def load_scans(sources: Sequence[Source], asked: str, mirrors: Sequence[BodyReader]) -> list[Resident]:
    """All of them in one backend's memory, or none."""
    copies = [[each.reader] if isinstance(each.reader, BodyReader) else [] for each in sources]
    for mirror in mirrors:
        twins = [
            own
            for own in copies
            if own and (own[0].digests, own[0].chunks) == (mirror.digests, mirror.chunks)
        ]
        if not twins:
            raise SourceError(f"{mirror.name} is not a copy of {_name_of(sources)}. Leave it out of mirrors.")
        for own in twins:
            own.append(mirror)
    if warning := choose_backend(asked).warning:
        warn_user(warning)
    backend = get_backend(asked)
    try:
        return _load(backend, sources, copies)
    except (GpuMemoryError, TooLargeError):
        if asked != "auto" or not backend.is_gpu:
            raise
    warn_user(
        f"The GPU has too little free memory for {_name_of(sources)}. Holding it in host memory instead."
    )
    return _load(get_backend("cpu"), sources, copies)


def _name_of(sources: Sequence[Source]) -> str:
    return (
        sources[0].name
        if len(sources) == 1
        else f"the list of {len(sources):,} scans from {sources[0].name} on"
    )


def _load(backend: Backend, sources: Sequence[Source], copies: Sequence[list[BodyReader]]) -> list[Resident]:
    stored = {index: own for index, own in enumerate(copies) if own}
    # The size of what is not encoded yet is a rough guess, so only what surely cannot fit is refused.
    sizes = [
        own[0].body_bytes
        if own
        else min(each.frame_bytes(each.encodings(None)[0]) * each.frames, each.size) * 2 // 3
        for each, own in zip(sources, copies, strict=True)
    ]
    with _filling(backend, sources, sum(sizes), "" if all(copies) else "at least ") as check_room:
        held = zip(stored, _hold_stored(backend, list(stored.values())), strict=True)
        residents = {
            index: Resident(backend, sources[index], stored[index][0].encoding, own) for index, own in held
        }
        for index, source in enumerate(sources):
            if index not in residents:
                residents[index] = _encoded(backend, source, partial(check_room, sum(sizes) - sizes[index]))
                sizes[index] = residents[index].chunks[-1].stop
        return [residents[index] for index in range(len(sources))]


@contextmanager
def _filling(
    backend: Backend, sources: Sequence[Source], needed: int, qualifier: str
) -> Iterator[Callable[[int, int], None]]:
    """Yields a check of a better estimate. Enough stays free to work with the scans afterwards."""

    def check_room(others: int, own: int, qualifier: str = "about ") -> None:
        if (size := others + own) > room:
            raise TooLargeError(
                f"{_name_of(sources)} needs {qualifier}{size_text(size)} of "
                f"{'GPU' if backend.is_gpu else 'host'} memory, and {size_text(room)} is free, besides room "
                "to work in. qem_dask.open reads it lazily, in bounded memory."
            )

    scratch = min(
        LEAST_FREE_MEMORY, SCRATCH_PER_COUNT * max(each.frames * each.valid.size for each in sources)
    )
    try:
        room = max(backend.measure_memory(reserved=needed) - scratch, 0)
        check_room(0, needed, qualifier)
        yield check_room
    except BaseException as error:
        # A notebook keeps the last traceback, whose frames would keep the memory.
        link: BaseException | None = error
        while link:
            traceback.clear_frames(link.__traceback__)
            link = link.__cause__ or link.__context__
        raise
    finally:
        backend.release(host=False)


def _hold_stored(backend: Backend, files: Sequence[Sequence[BodyReader]]) -> list[list[LoadedChunk]]:
    """Each file is given as its copies. Reading runs on from one into the next."""
    # On the host the bytes stay where they are read to.
    allocate = backend.host_buffer if backend.is_gpu else plain_bytes

    def hold(arena: Arena, copy: BodyReader, index: int) -> LoadedChunk:
        return backend.hold(copy.encoding, copy.read(copy.chunks[index].frame_range, allocate), arena)

    with ExitStack() as stack:
        arenas = [stack.enter_context(closing(backend.arena(len(own[0].chunks)))) for own in files]
        jobs = [
            partial(hold, arena, *job)
            for arena, own in zip(arenas, files, strict=True)
            for job in _reading_order(own)
        ]
        held = iter(
            within_memory(with_progress(jobs), max((own[0].chunks[0].size for own in files), default=0))
        )
    return [sorted(islice(held, len(own[0].chunks)), key=lambda each: each.chunk.first) for own in files]


def _reading_order(copies: Sequence[BodyReader]) -> list[tuple[BodyReader, int]]:
    """Cached chunks first, before reading the others can evict them. The rest alternate among the copies."""
    indices, cached = range(len(copies[0].chunks)), dict[int, BodyReader]()
    for copy in reversed(copies):
        if not isinstance(copy.path, Path):
            continue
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


def _encoded(backend: Backend, source: Source, check_room: Callable[[int], None]) -> Resident:
    with source.reader.gathered(None, lambda frames: None, warn_user):
        for encoding in source.encodings(None):
            with suppress(DoesNotFitError):
                return Resident(
                    backend, source, encoding, _hold_encoded(backend, source, encoding, check_room)
                )
    raise AssertionError("the last encoding holds any count")


def _hold_encoded(
    backend: Backend, source: Source, encoding: Encoding, check_room: Callable[[int], None]
) -> list[LoadedChunk]:
    block = encoding.codec.block_frames(encoding.chunk_frames)
    length = source.reader.batch_frames(backend.batch_frames(encoding.lanes, block), block)
    batches = [batch for chunk in source.chunk_ranges(encoding) for batch in split_range(chunk, length)]
    sizes: list[int] = []

    def hold(arena: Arena, frames: range) -> LoadedChunk:
        held = backend.hold(encoding, source.reader.read(frames, backend.host_buffer), arena)
        sizes.append(held.chunk.size)
        # The estimate beforehand is rough; the chunks so far tell the size once they take half of the room.
        check_room(sum(sizes) * min(len(batches), 2 * len(sizes)) // len(sizes))
        return held

    with closing(backend.arena(len(batches))) as arena:
        held = within_memory(
            with_progress([partial(hold, arena, frames) for frames in batches]),
            source.reader.stored_bytes(len(batches[0])),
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
