"""The work that runs on workers. Each task takes a backend and a timeline, and may run twice."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask.backends.base import Backend
from qem_dask.backends.encoder import EncodedChunk, batch_frames, encode_chunk
from qem_dask.errors import WorkerError
from qem_dask.format.codecs import Chunk
from qem_dask.format.encoding import Encoding, split_range
from qem_dask.graphs.worker_side import parked
from qem_dask.memory import HostArray
from qem_dask.reading.comparison import Findings, compare_chunk, read_witness, second_opinion, validate_chunk
from qem_dask.reading.file import PIECE_BYTES, BodyReader
from qem_dask.reading.products import Product
from qem_dask.reading.stores import LazyStore
from qem_dask.sink.output import Output
from qem_dask.sink.partial import PartialFile
from qem_dask.sink.pipeline import check_intact
from qem_dask.sources.files import SourceFile
from qem_dask.sources.stored import FrameReader, Indices
from qem_dask.timeline import Timeline


class Span(NamedTuple):
    reader: FrameReader
    encoding: Encoding
    frames: range
    hashed: Sequence[SourceFile] = ()  # hashed while the page cache still holds them


class EncodedSpan(NamedTuple):
    chunks: list[EncodedChunk]
    digests: dict[Path, str]


class Target(NamedTuple):
    """A partial file, as a task on another host finds it."""

    output: Output
    path: Path
    body_offset: int

    def opened(self) -> closing[PartialFile]:
        return closing(PartialFile(self.output, self.path, create=False))


def label(frames: range) -> str:
    return f"frames {frames.start}-{frames.stop - 1}"


def encode_span(backend: Backend, timeline: Timeline, span: Span) -> EncodedSpan:
    reader, encoding = span.reader, span.encoding
    jobs: list[Callable[[], Any]] = [
        partial(hash_source_file, backend, timeline, file) for file in span.hashed
    ]
    jobs += [
        partial(encode_chunk, backend, encoding, reader, frames, timeline)
        for frames in encoding.chunk_ranges(span.frames)
    ]
    results = backend.run_all(jobs, reader.stored_bytes(batch_frames(backend, encoding)))
    reader.check_unchanged()
    digests = {file.path: digest for file, digest in zip(span.hashed, results, strict=False)}
    return EncodedSpan(results[len(span.hashed) :], digests)


def hash_source_file(backend: Backend, timeline: Timeline, file: SourceFile) -> str:
    with timeline.stage("hash source"):
        return file.sha256()


def encode_and_park(backend: Backend, timeline: Timeline, span: Span, key: str) -> EncodedSpan:
    """Keep the bytes here for `write_parked`, and report only their sizes and checksums."""
    encoded = encode_span(backend, timeline, span)
    parked.put(key, encoded.chunks)
    return encoded._replace(chunks=[chunk._replace(data=None) for chunk in encoded.chunks])


def write_parked(
    backend: Backend,
    timeline: Timeline,
    span: Span,
    key: str,
    target: Target,
    places: list[tuple[Chunk, str]],
) -> None:
    chunks = parked.take(key) or encode_span(backend, timeline, span._replace(hashed=())).chunks
    if [chunk.checksum for chunk in chunks] != [checksum for _, checksum in places]:
        raise WorkerError(
            f"Two encodings of {places[0][0]} onwards differ. Check the workers' memory, then run again."
        )
    with timeline.stage("write"):
        write_chunks(target, chunks, [place for place, _ in places])


def write_chunks(target: Target, chunks: Sequence[EncodedChunk], places: Sequence[Chunk]) -> None:
    """Only bytes with the checksum that the header will hold are written, so a late write changes nothing."""
    with target.opened() as file:
        for encoded, chunk in zip(chunks, places, strict=True):
            check_intact(encoded, chunk)
            file.append(encoded.data, target.body_offset + chunk.offset)
        file.sync()


def hash_written(backend: Backend, timeline: Timeline, target: Target, block: range) -> str:
    hasher, buffer = hashlib.sha256(), np.empty(PIECE_BYTES, np.uint8)
    with timeline.stage("hash"), target.opened() as file:
        for piece in split_range(block, PIECE_BYTES):
            hasher.update(buffer[: file.read(buffer[: len(piece)], target.body_offset + piece.start)].data)
    return hasher.hexdigest()


def check_span(
    backend: Backend,
    timeline: Timeline,
    body: BodyReader,
    blocks: range,
    source: FrameReader | None,
    sampled: Indices | None,
) -> Findings:
    """Check some SHA-256 blocks and all of `body`'s chunks, against `source` if there is one."""

    def check_block(block: int) -> None:
        with timeline.stage("hash"):
            body.check_block(block, backend.host_buffer)

    jobs: list[Callable[[], Any]] = [partial(check_block, block) for block in blocks]
    indices, host_bytes = range(len(body.chunks)), max(chunk.size for chunk in body.chunks)
    if source is None:
        jobs += [partial(validate_chunk, backend, body, index, timeline) for index in indices]
        return Findings.of(backend.run_all(jobs, host_bytes)[len(blocks) :])
    if sampled is not None and sampled.size:
        jobs.append(partial(read_witness, source, sampled, timeline))
    leading = len(jobs)
    jobs += [partial(compare_chunk, backend, body, index, source, sampled, timeline) for index in indices]
    results = backend.run_all(jobs, host_bytes + source.stored_bytes(batch_frames(backend, body.encoding)))
    findings, parts = zip(*results[leading:], strict=True)
    samples = [sample for part in parts for sample in part]
    confirmed = second_opinion(results[len(blocks)], samples) if samples else Findings()
    source.check_unchanged()
    return Findings.of([*findings, confirmed])


def reduce_span(
    backend: Backend, timeline: Timeline, store: LazyStore, units: list[range], product: Product
) -> HostArray:
    unit_bytes = len(units[0]) * store.valid.size // 4
    jobs = [partial(store.reduce, backend, unit, product) for unit in units]
    return product.join(backend.run_all(jobs, unit_bytes))
