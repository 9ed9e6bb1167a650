"""Loading a scan, encoded, into a backend's memory: from a .qem, or straight from another source."""

import os
import threading
import traceback
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask.backends.backend import LEAST_FREE_MEMORY, SCRATCH_PER_COUNT, Arena, Backend
from qem_dask.backends.choice import choose_backend, get_backend
from qem_dask.backends.frames import CodedFrames, LoadedChunk
from qem_dask.codecs.base import Chunk, EncodedChunk, Encoding, checksum
from qem_dask.codecs.kernels import DoesNotFitError
from qem_dask.codecs.reductions import KeptImage
from qem_dask.errors import GpuMemoryError, SourceError, TooLargeError
from qem_dask.format.envelope import Description
from qem_dask.sources.encoded import ChunkReader, EncodedSource, cut_at
from qem_dask.sources.qem import BodyReader
from qem_dask.sources.source import ProcessLocal, Source
from qem_dask.storage import system
from qem_dask.storage.files import opened_for_reading
from qem_dask.util.callbacks import with_progress
from qem_dask.util.memory import KIB, Allocator, Bytes, Indices, Mask, plain_bytes, split_range
from qem_dask.util.text import size_text, warn_user
from qem_dask.util.threads import in_parallel, usable_cores, within_memory

_RESIDENCY_SAMPLE = 64 * KIB
_GPU_PARTITIONS = 4


class _LoadedBytes(ProcessLocal, ChunkReader):
    """A reader of loaded chunks as plain bytes, which any backend can decode."""

    def __init__(self, backend: Backend, name: str, encoding: Encoding, in_memory: list[LoadedChunk]) -> None:
        super().__init__(name, encoding, [each.chunk for each in in_memory])
        self.backend, self._in_memory = backend, in_memory

    def read_chunk(self, index: int, allocate: Allocator) -> tuple[Bytes, str]:
        data = self.backend.bytes_of(self._in_memory[index])
        return data, checksum(data)

    def decoded_by(self, backend: Backend, *, bit_for_bit: bool = True) -> ChunkReader:
        if backend is not self.backend or isinstance(self, _InPlace):
            return self
        return _InPlace(backend, self.name, self.encoding, self._in_memory)


class _InPlace(_LoadedBytes):
    """A reader of loaded chunks where they lie, which only their own backend can decode."""

    def for_backend(self, index: int, allocate: Allocator) -> LoadedChunk:
        return self._in_memory[index]

    def stored_bytes(self, frames: int) -> int:
        return 0

    def with_cache(self, chunks: int, decoder: Backend) -> ChunkReader:
        return self


class LastImage(NamedTuple):
    """The image that a GPU keeps of a loaded scan, and the mask that it is of, if any yet."""

    image: KeptImage
    mask: Mask | None = None
    cost: int = 0  # of making such an image anew, in pixels to decode


class Resident(_InPlace):
    """A scan in a backend's memory, and the reader with which that backend works on it in place.

    `source` gives the same scan to any other backend, and to `save`.
    """

    def __init__(
        self,
        backend: Backend,
        loaded: Source,
        encoding: Encoding,
        in_memory: list[LoadedChunk],
        description: Description | None = None,
    ) -> None:
        """Hold the chunks of `loaded`. An original comes with the `description` of its copy."""
        super().__init__(backend, loaded.name, encoding, in_memory)
        self._process = os.getpid()
        self._summing = threading.Lock()
        self._last_images: deque[LastImage] = deque(maxlen=1)
        self.keeps_an_image = backend.keeps_images and encoding.codec.has_sums and encoding.lanes_are_counts
        self.valid_key = np.packbits(encoding.valid).tobytes()  # equal where stored sums hold the same pixels
        self._hold(in_memory)
        self._firsts = [block.first for block in self._whole.streams]
        reader = _LoadedBytes(backend, loaded.name, encoding, in_memory)
        if isinstance(loaded, EncodedSource):
            self.source = replace(loaded, reader=reader, files=[])
        else:  # its master is packed now, so that saving needs none of its files
            assert description
            self.source = EncodedSource(
                *(loaded.path, reader, loaded.shape, loaded.valid),
                description=description,
                keeps_chunks=[chunk.frame_range for chunk in self.chunks] == loaded.chunk_ranges(encoding),
                folder=Path(loaded.name).parent,
            )

    @property
    def is_usable(self) -> bool:
        """Whether this process can read the chunks. A forked child inherits no GPU."""
        return not self.backend.is_gpu or os.getpid() == self._process

    def read(self, positions: Indices | range, allocate: Allocator) -> CodedFrames:
        """Read frames. A long range gets all the blocks as one chunk, which spares Python much work."""
        if isinstance(positions, range) and len(positions) > 2 * self.chunks[0].frames:
            return CodedFrames(positions, self.encoding, [self._whole], self.damage)
        return super().read(positions, allocate)

    def take_last_image(self) -> LastImage:
        """Take the last image for one's own use, or a new one if it is taken or there is none."""
        try:
            return self._last_images.pop()
        except IndexError:
            is_bytes = self.encoding.stored_dtype.itemsize == 1
            return LastImage(KeptImage(self._whole.streams, self._whole.sums, is_bytes))

    def keep_last_image(self, last: LastImage) -> None:
        self._last_images.append(last)

    def make_sums(self) -> None:
        """Compute the tile sums that speed up virtual images, if the codec stores none and they fit."""
        if self._whole.sums or not self.encoding.lanes_are_counts:
            return
        with self._summing, suppress(GpuMemoryError), closing(self.backend.arena(len(self.chunks))) as arena:
            if not self._whole.sums:
                chunks = (self.read(chunk.frame_range, plain_bytes) for chunk in self.chunks)
                self._hold(in_parallel([partial(self.backend.with_sums, each, arena) for each in chunks]))

    def _hold(self, in_memory: list[LoadedChunk]) -> None:
        encoding = self.encoding
        streams = [block for chunk in in_memory for block in chunk.streams]
        sums = [block for chunk in in_memory for block in chunk.sums]
        self._in_memory = in_memory
        self._whole = LoadedChunk(Chunk(0, encoding.frames, ()), plain_bytes(0), streams, sums)

    def cut(self, positions: Indices | range) -> list[slice]:
        """Cut positions into several partitions for each core, or into few for a GPU.

        One launch fills a GPU with the standard codec. The others decode in batches, which do so together.
        """
        if self.backend.is_gpu:
            partitions = 1 if self.encoding.codec.has_sums else _GPU_PARTITIONS
        else:
            partitions = 4 * usable_cores()
        low, high = (bisect_right(self._firsts, int(positions[end])) for end in (0, -1))
        step = -(-(high - low + 1) // partitions)
        return cut_at(positions, self._firsts[low + step - 1 : high : step])


def load_scans(sources: Sequence[Source], asked: str, mirrors: Sequence[BodyReader]) -> list[Resident]:
    """Load all of the sources into one backend's memory, or raise and load none."""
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
    """Load the sources. `copies` lists the identical .qem files of each, and is empty for an original."""
    stored = {index: own for index, own in enumerate(copies) if own}
    # The size of what is not encoded yet is a rough guess, so only what surely cannot fit is refused.
    sizes = [
        own[0].body_bytes
        if own
        else min(each.frame_bytes(each.encodings()[0]) * each.frames, each.size) * 2 // 3
        for each, own in zip(sources, copies, strict=True)
    ]
    with _reserving_memory(backend, sources, sum(sizes), "" if all(copies) else "at least ") as check_room:
        in_memory = zip(stored, _load_stored(backend, list(stored.values())), strict=True)
        residents = {
            index: Resident(backend, sources[index], stored[index][0].encoding, own)
            for index, own in in_memory
        }
        for index, source in enumerate(sources):
            if index not in residents:
                residents[index] = _load_original(
                    backend, source, partial(check_room, sum(sizes) - sizes[index])
                )
                sizes[index] = residents[index].chunks[-1].stop
        return [residents[index] for index in range(len(sources))]


@contextmanager
def _reserving_memory(
    backend: Backend, sources: Sequence[Source], needed: int, qualifier: str
) -> Iterator[Callable[[int, int], None]]:
    """Check that `needed` bytes fit with room to work in, and free them if loading fails.

    The context gives a function that checks a better estimate.
    """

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


def _load_stored(backend: Backend, files: Sequence[Sequence[BodyReader]]) -> list[list[LoadedChunk]]:
    """Load the chunks of .qem files, each given as its copies. Reading runs on from one into the next."""
    # On the host the bytes stay where they are read to.
    allocate = backend.host_buffer if backend.is_gpu else plain_bytes

    def load_chunk(arena: Arena, copy: BodyReader, index: int) -> LoadedChunk:
        return backend.load(copy.encoding, copy.read(copy.chunks[index].frame_range, allocate), arena)

    with ExitStack() as stack:
        arenas = [stack.enter_context(closing(backend.arena(len(own[0].chunks)))) for own in files]
        jobs = [
            partial(load_chunk, arena, *job)
            for arena, own in zip(arenas, files, strict=True)
            for job in _reading_order(own)
        ]
        in_memory = iter(
            within_memory(with_progress(jobs), max((own[0].chunks[0].size for own in files), default=0))
        )
    return [sorted(islice(in_memory, len(own[0].chunks)), key=lambda each: each.chunk.first) for own in files]


def _reading_order(copies: Sequence[BodyReader]) -> list[tuple[BodyReader, int]]:
    """Return which copy to read each chunk from, in order.

    Cached chunks come first, before reading others can evict them. The rest alternate among the copies.
    """
    indices = range(len(copies[0].chunks))
    cached: dict[int, BodyReader] = {}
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
    """Tell whether a chunk is in the page cache, from a sample. All pages would cost a tenth of a load."""
    middle = chunk.offset + chunk.size // 2
    pages = system.cached_pages(
        descriptor, copy.body_offset + middle, min(_RESIDENCY_SAMPLE, chunk.stop - middle)
    )
    return pages is not None and bool(pages.all())


def _load_original(backend: Backend, source: Source, check_room: Callable[[int], None]) -> Resident:
    """Encode an original into memory, with the first of its encodings that holds its counts."""
    with source.reader.staged(None, lambda frames: None, warn_user):
        for encoding in source.encodings():
            with suppress(DoesNotFitError):
                return Resident(
                    backend, source, encoding, *_encode_chunks(backend, source, encoding, check_room)
                )
    raise AssertionError("the last encoding holds any count")


def _encode_chunks(
    backend: Backend, source: Source, encoding: Encoding, check_room: Callable[[int], None]
) -> tuple[list[LoadedChunk], Description]:
    """Encode an original's frames into chunks in a backend's memory, and describe it as the last finish."""
    block = encoding.codec.block_frames(encoding.chunk_frames)
    length = source.reader.batch_frames(backend.batch_frames(encoding.lanes, block), block)
    batches = [batch for chunk in source.chunk_ranges(encoding) for batch in split_range(chunk, length)]
    sizes: list[int] = []

    def load_chunk(arena: Arena, frames: range) -> LoadedChunk:
        in_memory = backend.load(encoding, source.reader.read(frames, backend.host_buffer), arena)
        sizes.append(in_memory.chunk.size)
        # The estimate beforehand is rough; the chunks so far tell the size once they take half of the room.
        check_room(sum(sizes) * min(len(batches), 2 * len(sizes)) // len(sizes))
        return in_memory

    with closing(backend.arena(len(batches))) as arena:
        jobs: list[Callable[[], Any]] = [
            *with_progress([partial(load_chunk, arena, frames) for frames in batches]),
            partial(source.describe, encoding, {}),
        ]
        *in_memory, (description, _) = within_memory(jobs, source.reader.stored_bytes(len(batches[0])))
    source.check_unchanged()
    end = 0
    for index, each in enumerate(in_memory):  # each was laid out as if it began the body
        sized = EncodedChunk(
            each.chunk.first, each.chunk.frames, None, tuple(array.size for array in each.chunk.arrays)
        )
        in_memory[index] = each._replace(chunk=encoding.codec.place(sized, end))
        end = in_memory[index].chunk.stop
    return in_memory, description
