"""Filling a backend's memory from a .qem, or straight from a source."""

import hashlib
import threading
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from qem_dask import system
from qem_dask.backends.arena import Arena
from qem_dask.backends.base import Array, Backend, DoesNotFitError
from qem_dask.backends.candidates import candidate_encodings, estimate_frame_bytes, first_frame
from qem_dask.backends.decoder import hold_lastingly
from qem_dask.backends.encoder import EncodedChunk, encode_chunk, scratch_bytes
from qem_dask.errors import SourceError, TooLargeError
from qem_dask.format.codecs import COMPACT, Chunk
from qem_dask.format.encoding import Encoding, split_range
from qem_dask.format.envelope import hash_block_count, hash_block_range
from qem_dask.memory import KIB, Bytes, available_memory
from qem_dask.reading.fetch import side_by_side
from qem_dask.reading.file import PIECE_BYTES, BodyReader
from qem_dask.reading.resident import ResidentStore
from qem_dask.sink.ledger import Ledger
from qem_dask.sources.files import opened_for_reading
from qem_dask.sources.source import Source
from qem_dask.text import size_text
from qem_dask.timeline import Timeline

_RESIDENCY_SAMPLE = 64 * KIB


def load_file(backend: Backend, copies: Sequence[BodyReader]) -> ResidentStore:
    """`copies` are the file and its mirrors. Every SHA-256 block is checked."""
    body = copies[0]
    for mirror in copies[1:]:
        if (mirror.digests, mirror.chunks) != (body.digests, body.chunks):
            raise SourceError(f"{mirror.name} is not a copy of {body.name}. Leave it out of mirrors.")
    _check_room(backend, body.name, body.body_bytes, backend.free_memory())
    with _freeing_on_failure(backend):
        return _load_body(backend, copies)


def load_source(backend: Backend, source: Source) -> ResidentStore:
    frame = first_frame(source.reader)
    for encoding in candidate_encodings(source, frame):
        likely = min(estimate_frame_bytes(encoding, frame) * source.frames, source.size)
        _check_room(backend, source.name, likely * 2 // 3, backend.free_memory(), "at least ")
        try:
            with _freeing_on_failure(backend):
                return _encode_source(backend, source, encoding)
        except DoesNotFitError:
            continue
    raise AssertionError("the last encoding holds any count")


def _check_room(backend: Backend, name: str, needed: int, free: int, qualifier: str = "") -> None:
    if needed > free:
        raise TooLargeError(
            f"{name} needs {qualifier}{size_text(needed)} of {'GPU' if backend.name == 'cuda' else 'host'} "
            "memory, "
            f"and {size_text(free)} is free. qem_dask.open reads it lazily, in bounded memory."
        )


@contextmanager
def _freeing_on_failure(backend: Backend) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A notebook keeps the last traceback, whose frames would keep the memory.
        link: BaseException | None = error
        while link:
            traceback.clear_frames(link.__traceback__)
            link = link.__cause__ or link.__context__
        raise
    finally:
        backend.release(host=False)


def _load_body(backend: Backend, copies: Sequence[BodyReader]) -> ResidentStore:
    body = copies[0]
    held = [backend.lasting_buffer(body.body_bytes)]  # in a list, so that a failure can let go of it
    try:
        with ThreadPoolExecutor(1, "qem-upload") as uploader:
            load = partial(_load_block, backend, uploader, held)
            side_by_side(backend, [partial(load, *source) for source in _reading_order(copies)])
        data = [held[0][chunk.offset : chunk.stop] for chunk in body.chunks]
    finally:
        held.clear()
    with body.naming_damage():
        return _resident(backend, body.name, body.encoding, body.chunks, data)


def _resident(
    backend: Backend, name: str, encoding: Encoding, chunks: Sequence[Chunk], data: list[Array]
) -> ResidentStore:
    arena = Arena(backend, len(chunks))
    jobs = [
        partial(hold_lastingly, backend, encoding, chunk, part, arena)
        for chunk, part in zip(chunks, data, strict=True)
    ]
    held = side_by_side(backend, jobs, _threads(backend, encoding) if encoding.codec is COMPACT else 1)
    return ResidentStore(backend, name, encoding, chunks, data, held)


def _reading_order(copies: Sequence[BodyReader]) -> list[tuple[BodyReader, int]]:
    """Cached blocks first, before reading the others can evict them. The rest alternate among the copies."""
    blocks = range(hash_block_count(copies[0].body_bytes))
    cached: dict[int, BodyReader] = {}
    for copy in reversed(copies):
        with opened_for_reading(copy.path) as descriptor:
            cached |= {block: copy for block in blocks if _seems_cached(copy, descriptor, block)}
    rest = [block for block in blocks if block not in cached]
    alternating = [(copies[turn % len(copies)], block) for turn, block in enumerate(rest)]
    return [(cached[block], block) for block in sorted(cached)] + alternating


def _seems_cached(copy: BodyReader, descriptor: int, block: int) -> bool:
    """From a sample: asking about every page would cost a tenth of the load."""
    extent = hash_block_range(block, copy.body_bytes)
    middle = extent[len(extent) // 2]
    pages = system.cached_pages(
        descriptor, copy.body_offset + middle, min(_RESIDENCY_SAMPLE, extent.stop - middle)
    )
    return pages is not None and bool(pages.all())


def _load_block(
    backend: Backend, uploader: Executor, held: list[Array], copy: BodyReader, block: int
) -> None:
    hasher = hashlib.sha256()
    staging: Bytes | None = backend.host_buffer(PIECE_BYTES) if backend.name == "cuda" else None
    with opened_for_reading(copy.path) as descriptor:
        for stretch in split_range(hash_block_range(block, copy.body_bytes), PIECE_BYTES):
            target = held[0][stretch.start : stretch.stop]
            host = target if staging is None else staging[: len(stretch)]
            copy.fill(descriptor, host, stretch.start)
            upload = None if staging is None else uploader.submit(_upload, backend, target, host)
            hasher.update(host.data)
            if upload:
                upload.result()
    copy.compare_digest(block, hasher.hexdigest())


def _upload(backend: Backend, target: Array, data: Bytes) -> None:
    with backend.working(0):
        backend.copy([(target, data)])


def _encode_source(backend: Backend, source: Source, encoding: Encoding) -> ResidentStore:
    ranges, room = encoding.chunk_ranges(range(encoding.frames)), backend.free_memory()
    encoded: dict[int, EncodedChunk] = {}
    arena, lock, taken = Arena(backend, len(ranges)), threading.Lock(), 0

    def encode(frames: range) -> None:
        nonlocal taken
        encoded[frames.start] = encode_chunk(backend, encoding, source.reader, frames, Timeline(), arena.take)
        with lock:
            taken += encoded[frames.start].data.size
            # The estimate beforehand is rough; the chunks so far tell the size before memory runs out.
            if taken > room // 2:
                _check_room(backend, source.name, taken * len(ranges) // len(encoded), room, "about ")

    try:
        side_by_side(backend, [partial(encode, frames) for frames in ranges], _threads(backend, encoding))
        source.check_unchanged()
        ledger = Ledger(encoding.codec)
        chunks = [ledger.add(encoded[frames.start]) for frames in ranges]
        data = [encoded[frames.start].data for frames in ranges]
    finally:
        encoded.clear()
        arena.close()
    return _resident(backend, source.name, encoding, chunks, data)


def _threads(backend: Backend, encoding: Encoding) -> int | None:
    """A GPU limits itself. Cores must not take more scratch than the host has."""
    affordable = available_memory() // 2 // scratch_bytes(backend, encoding)
    return None if backend.name == "cuda" else max(min(system.usable_cores(), affordable), 1)
